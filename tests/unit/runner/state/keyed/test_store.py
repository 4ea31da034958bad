"""Keyed state behaves as a dict does, and its copies miss no change."""

from collections import Counter, OrderedDict, defaultdict, deque
from copy import deepcopy
from decimal import Decimal
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgrid.errors import ProtocolError
from streamgrid.records.keyed import tables
from streamgrid.records.keyed.tables import Table, TimedTable
from streamgrid.records.keyed.timers import Timers
from streamgrid.runner.state.keyed import changes, mapping
from streamgrid.runner.state.keyed.blocks import BlockReader, pack_list, unpack_list
from streamgrid.runner.state.keyed.changes import Capture, Tracker
from streamgrid.runner.state.keyed.store import KeyedStore


def state_of(store):
    return store.mapping("state", lambda key: None)


def stream_of(capture):
    try:
        return b"".join(block for block, _ in capture.blocks())
    finally:
        capture.close()


def restored(stream):
    BlockReader(store := KeyedStore()).feed(stream)
    return store


class Saver:
    def __init__(self):
        self.store, self.stream = KeyedStore(), b""
        self.state = state_of(self.store)
        self.tracker = Tracker(self.store, may_give_up=True)

    def capture(self):
        assert self.store.flush() is None
        return self.tracker.capture(pinned=True)

    def save(self):
        self.stream += stream_of(capture := self.capture())
        return capture.count

    @property
    def saved(self):
        return dict(state_of(restored(self.stream)))


CONTAINERS = [
    lambda part: [part],
    lambda part: {"a": {"b": part}},
    lambda part: (1, (part,)),
    lambda part: deque([part]),
    lambda part: OrderedDict(a=part),
    lambda part: defaultdict(list, a=part),
    lambda part: part,
]


@pytest.mark.parametrize("wrap", CONTAINERS)
def test_a_change_through_a_reference_that_was_kept_is_never_missed(wrap):
    saver, part = Saver(), [1]
    saver.state["key"] = wrap(part)
    append = part.append
    del part
    saver.save()
    append(2)
    assert saver.save() == 1
    assert saver.saved == {"key": wrap([1, 2])}
    del append
    saver.save()
    assert not saver.store.open_values


def test_only_what_has_changed_is_saved_again():
    saver = Saver()
    saver.state.update({number: {"seen": Counter(), "tag": ("a", 1)} for number in range(50)})
    saver.save()
    assert sum(len(value) for value in saver.state.values()) == 100
    saver.state[7]["seen"]["x"] += 1
    assert saver.save() == 1
    assert saver.saved[7]["seen"] == {"x": 1}
    assert not saver.store.open_values


def test_a_value_that_cannot_travel_is_named_and_kept():
    saver = Saver()
    saver.state["key"] = value = {"lock": object()}
    assert str(saver.store.flush()).startswith("ctx.keyed('state')['key']['lock'] is of type")
    assert saver.state["key"] is value


KEYS = st.sampled_from([*range(8), "a", ("a", 1), ("a", 2), None])
VALUES = st.sampled_from([None, 1, 2**70, "\ud800", b"raw", Decimal("1.5"), (1, 2), [], [0]])
STEPS = st.sampled_from(["set", "set", "append", "hold", "poke", "pop", "begin", "read", "fail"])


@given(st.lists(st.tuples(STEPS, KEYS, VALUES), max_size=120), st.sampled_from([2, 1000]))
def test_a_save_holds_the_state_at_its_instant_whatever_happens_while_it_is_read(steps, few):
    saver, model, held = Saver(), {}, [[], []]
    state, capture = saver.state, None
    with patch.multiple(changes, _AT_ONCE=2, _FEW=few), patch.object(mapping, "MOST_OPEN", 3):
        for step, key, value in steps:
            if step == "set":
                state[key], model[key] = deepcopy(value), deepcopy(value)
            elif step in ("append", "hold") and type(model.get(key)) is list:
                for each in state, model:
                    each[key].append(step)
                held = [state[key], model[key]] if step == "hold" else held
            elif step == "poke":
                for each in held:
                    each.append(step)
            elif step == "pop":
                assert state.pop(key, "absent") == model.pop(key, "absent")
            elif step == "begin" and not capture:
                capture, expected, stream = saver.capture(), deepcopy(model), b""
                blocks = capture.blocks()
            elif step == "read" and capture:
                block, _ = next(blocks, (b"", 0))
                stream += block
                if not block:
                    capture, saver.stream = capture.close(), saver.stream + stream
                    assert [*saver.saved.items()] == [*expected.items()]
            elif step == "fail" and capture:
                capture = saver.tracker.take_back(capture)
        if capture:
            saver.tracker.take_back(capture)
        saver.save()
    assert [*saver.saved.items()] == [*state.items()] == [*model.items()]


@given(st.lists(st.tuples(st.sampled_from(["add", "add", "remove", "list"]), st.integers(0, 30))))
def test_a_table_lists_its_keys_as_they_were_whatever_happens_later(steps):
    with patch.multiple(tables, MANY=4, _UNLISTED=2):
        table, listings = Table(), []
        for step, key in [*(("add", key) for key in range(20)), *steps, ("list", 0)]:
            if step == "add":
                table.before_write([key])
                table.rows[key] = None
            elif step == "remove":
                table.remove(key)
            else:
                listings.append((table.keys_in_slices(3), [*table.rows]))
    for slices, expected in listings:
        assert [key for keys in slices for key in keys] == expected


def test_a_state_that_only_grows_is_never_saved_whole_again():
    saver = Saver()
    saver.state.update(dict.fromkeys(range(2000), 0))
    saver.save()
    saver.state.update(dict.fromkeys(range(2000, 9000), 0))
    assert saver.save() == 7000


def test_a_base_that_is_read_while_it_changes_is_made_exact_by_the_changes():
    saver = Saver()
    saver.state.update(dict.fromkeys(range(5000), 0))
    saver.save()
    base = b""
    for number, (block, _) in enumerate(Capture.of_all(saver.store).blocks()):
        base += block
        saver.state[number] = saver.state[4999 - number] = "changed"
        del saver.state[4000 + number]
    saver.stream = base
    saver.save()
    assert saver.saved == dict(saver.state)


def test_columns_and_times_come_back():
    store = KeyedStore()
    groups = store.table("groups", TimedTable)
    groups.before_write(keys := [(60, ("a", 1)), (0, ("b", 2))])
    groups.rows.update(dict.fromkeys(keys, 1))
    groups.column("sum")[keys[0]] = 5
    store.table("empty", Table)
    copy = restored(stream_of(Capture.of_all(store))).tables
    assert (copy["groups"].rows, copy["groups"].columns) == (groups.rows, groups.columns)
    assert (copy["groups"].earliest, copy["empty"].rows) == (0, {})


@pytest.mark.parametrize("items", [[], [(), ()], [(1, (2, 3)), (4, (5, 6))], [(1,), (1, 2), "a"]])
def test_a_list_of_keys_comes_back(items):
    assert unpack_list(pack_list(items)) == items


def test_damage_is_an_error_of_the_protocol():
    saver = Saver()
    saver.state.update(a=[1], b=2)
    saver.save()
    with pytest.raises(ProtocolError):
        restored(saver.stream.replace(b"state", b"other", 1))


def test_timers_fire_in_order_once_and_may_be_set_and_cancelled_meanwhile():
    timers = Timers(TimedTable(), lambda: 10, lambda key: None)
    for key, at in ("late", 11), ("b", 5), ("a", 1), ("b", 5), ("gone", 5):
        timers.set(key, at)
    fired = []
    for key, at in timers.due():
        fired.append((key, at))
        timers.cancel("gone", 5)
        if key == "a":
            timers.set("again", 7)
    assert fired == [("a", 1), ("b", 5), ("again", 7)]
    assert (len(timers), timers.earliest, timers.has_due) == (1, 11, False)
