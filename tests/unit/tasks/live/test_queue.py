"""What a live queue sends and drops, also across restarts."""

from copy import deepcopy

from hypothesis import given
from hypothesis import strategies as st

from streamgrid.spooling.spool import Spool
from streamgrid.tasks.live.queue import Entry, EntryKind, LiveQueue

MAX_AGE = 2.0


class Rig:
    def __init__(self):
        self.spool, self.now = Spool(None, 2**20), 0.0
        self.start({"head": 0, "end": 0, "gaps": []})

    def start(self, state):
        self.state = state
        self.queue = LiveQueue(self.spool, state, self._note, is_repeatable=True)

    def put(self, data, lead_in=b""):
        self.queue.put(Entry(EntryKind.BYTES, self.now, data, lead_in))

    def send(self, size=0):
        return self.queue.take(size).entry.data if self.queue.expire(self.now, MAX_AGE) else b""

    def _note(self, gap, is_new):
        self.state["gaps"][len(self.state["gaps"]) - (not is_new) :] = [gap]


def test_only_what_is_too_old_is_dropped_and_counted_with_its_times():
    rig = Rig()
    for rig.now in 0, 1, 2:
        rig.put(b"%d\n" % rig.now)
    assert rig.send() == b"0\n"
    rig.now = 3.5
    assert rig.send(100) == b"2\n"
    ((began, ended, size),) = [(gap.began, gap.ended, gap.size) for gap in rig.state["gaps"]]
    assert (began, ended, size) == (1, 1, 2)


def test_after_a_gap_video_goes_on_at_a_key_frame_with_its_lead_in():
    rig = Rig()
    rig.put(b"I1", b"<")
    rig.put(b"p", None)
    assert rig.send() == b"I1"
    rig.now = 3
    rig.put(b"q", None)
    assert rig.send() == b""
    for data, lead_in in (b"r", None), (b"I2", b"<"), (b"s", None), (b"I3", b"<"):
        rig.put(data, lead_in)
    assert rig.send(1000) == b"<I2sI3"
    assert [gap.size for gap in rig.state["gaps"]] == [3]


def test_a_dropped_boundary_between_files_is_made_up_for():
    rig = Rig()
    rig.queue.put(Entry(EntryKind.BREAK))
    rig.now = 3
    rig.put(b"next\n")
    rig.queue.expire(rig.now, MAX_AGE)
    assert rig.queue.take(0).follows_break


STEPS = st.sampled_from(["feed", "feed", "send", "send", "wait", "save", "restart"])


@given(st.lists(st.tuples(STEPS, st.integers(1, 4)), max_size=80))
def test_restarts_repeat_exactly_what_was_sent_and_every_byte_is_sent_or_counted(steps):
    rig, delivered = Rig(), b""
    fed = sent = 0
    saved = deepcopy(rig.state), fed, sent

    def feed(count):
        rig.put(b"".join(b"%05d\n" % number for number in range(fed, fed + count)))
        return fed + count

    def send(size):
        data = rig.send(size)
        assert data.startswith(delivered[sent : sent + len(data)])
        return delivered + data[len(delivered) - sent :], sent + len(data)

    most_fed = 0
    for step, amount in steps:
        if step == "feed":
            most_fed = max(most_fed, fed := feed(amount))
        elif step == "send":
            delivered, sent = send(40 * amount)
        elif step == "wait":
            rig.now += amount / 2
        elif step == "save":
            saved = deepcopy(rig.state), fed, sent
        else:
            state, fed, sent = deepcopy(saved)
            rig.start(state)
    fed = feed(most_fed - fed + 1)
    while rig.queue.expire(rig.now, MAX_AGE):
        delivered, sent = send(100)
    numbers = [int(line) for line in delivered.splitlines()]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == fed - 1
    assert len(delivered) + sum(gap.size for gap in rig.state["gaps"]) == 6 * fed
