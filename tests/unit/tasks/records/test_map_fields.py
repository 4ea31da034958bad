"""`map` with `explode`, `rename`, `keep` and `drop`, and with a function that returns a list."""

from copy import deepcopy

import pytest

from streamgrid import TaskError
from streamgrid.records.batch import JsonLines, Values
from streamgrid.runner.context.record_context import RunningRecordContext
from streamgrid.tasks.records.map_fields import FieldChanges
from streamgrid.testing import run_task

USER = {"name": "Ada", "email": "a@b"}
RECORD = {"id": 1, "user": USER, "orders": [{"n": 1, "card": "4111"}, {"n": 2}]}


def changes(set=None, explode=None, rename=None, keep=(), drop=()):
    return FieldChanges(set or {}, explode, rename or {}, keep, drop, str)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"drop": ["user", "orders", "absent"]}, [{"id": 1}]),
        ({"keep": ["user.name", "id", "id.x"]}, [{"user": {"name": "Ada"}, "id": 1}]),
        ({"keep": "orders.n"}, [{"orders": [{"n": 1}, {"n": 2}]}]),
        ({"keep": "orders", "drop": "orders.card"}, [{"orders": [{"n": 1}, {"n": 2}]}]),
        ({"keep": "id", "set": {"mail": "user.email"}}, [{"id": 1, "mail": "a@b"}]),
        ({"rename": {"id": "user", "user": "id"}, "drop": "orders"}, [{"user": 1, "id": USER}]),
        ({"rename": {"id": "user"}, "drop": "orders"}, [{"user": 1}]),
        (
            {"rename": {"user.name": "who", "absent": "id"}, "drop": "orders"},
            [{"id": 1, "user": {"email": "a@b"}, "who": "Ada"}],
        ),
        (
            {"explode": "orders", "rename": {"orders.n": "n"}, "keep": "id"},
            [{"id": 1, "n": 1}, {"id": 1, "n": 2}],
        ),
        (
            {"set": {"part": 'user.email.split("@")'}, "explode": "part", "keep": "part"},
            [{"part": "a"}, {"part": "b"}],
        ),
    ],
)
def test_fields_are_changed_in_the_stated_order(options, expected):
    records = run_task("map", [[RECORD]], options=options).records
    assert [[*each.items()] for each in records] == [[*each.items()] for each in expected]


def test_drop_finds_every_spelling_of_a_name_and_leaves_its_input_alone():
    record = {"a.b.c": 1, "a": {"b.c": 2, "b": {"c": 3, "d": 4}}, "a.b": [{"c": 5}]}
    before = deepcopy(record)
    results = changes(drop=["a.b.c"]).apply(Values([record]), {})
    assert (results, record) == ([{"a": {"b": {"d": 4}}, "a.b": [{}]}], before)


def test_explode_loses_no_record():
    records = [{"o": {"t": [1, 2]}}, {"o": {"t": []}}, {"n": 1}, {"o": {"t": "12"}}]
    outcome = run_task("map", [records], options={"explode": "o.t", "on_error": "skip"})
    assert outcome.records == [{"o": {"t": 1}}, {"o": {"t": 2}}, {"o": {"t": None}}, {"n": 1}]
    assert [each["record"] for each in outcome.rejects] == records[3:]


def test_a_long_list_is_exploded_whole():
    outcome = run_task("map", [[{"n": [*range(2500)]}]], options={"explode": "n"})
    assert [record["n"] for record in outcome.records] == [*range(2500)]


@pytest.mark.parametrize(
    "options",
    [{"drop": "user.email"}, {"keep": "id"}, {"rename": {"user": "u"}, "drop": "u.email"}],
)
@pytest.mark.parametrize("expression", ["int(user.email)", "int(user)", "id / 0"])
def test_a_dropped_field_is_in_no_reject_or_error(options, expression):
    options = options | {"set": {"x": expression}}
    [reject] = run_task("map", [[RECORD]], options=options | {"on_error": "skip"}).rejects
    assert reject["record"]["id"] == 1
    with pytest.raises(TaskError, match="failed") as caught:
        run_task("map", [[RECORD]], options=options)
    assert "a@b" not in f"{reject} {caught.value}"


def test_the_header_follows_the_fields():
    work = changes({"kb": "size"}, rename={"a": "z"}, drop=["ip"])
    assert work.header(["a", "ip", "size"]) == ["z", "size", "kb"]
    assert changes(keep=["b", "a"]).header(["a", "ip", "b"]) == ["b", "a"]


def test_names_that_no_record_has_are_noted(monkeypatch):
    counts = {}
    monkeypatch.setattr(RunningRecordContext, "_count", lambda _, **new: counts.update(new))
    options = {"set": {"x": "idd"}, "rename": {"usr": "u"}, "drop": ["orders.card", "late", "pi"]}
    run_task("map", [JsonLines.of(b'{"orders":[{"card":1}]}\n{"late":1}\n')], options=options)
    assert counts["unseen"] == ("idd", "usr", "pi")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"a": "c", "b": "c"}}, '"a" is renamed to "c" too'),
        ({"rename": {"a": "b"}, "drop": "a.x"}, '"a.x" is "b.x" by then'),
        ({"keep": "a", "drop": "a"}, "in keep too"),
        ({"set": {"a": "1"}, "drop": "a"}, "would remove the new field"),
        ({"keep": []}, "name a field"),
        ({"drop": "a", "function": "json:loads"}, "or else function"),
    ],
)
def test_contradictions_are_refused(options, message):
    with pytest.raises(TaskError, match=message):
        run_task("map", [[RECORD]], options=options)


def repeat(record, shared={}):  # noqa: B006
    shared["n"] = record["n"]
    return [shared, "oops"] if record["n"] == 3 else [shared] * record["n"]


def test_a_function_may_return_a_list():
    options = {"function": f"{__name__}:repeat", "on_error": "skip"}
    outcome = run_task("map", [[{"n": n} for n in range(4)]], options=options)
    assert outcome.records == [{"n": 1}, {"n": 2}, {"n": 2}]
    assert [each["record"] for each in outcome.rejects] == [{"n": 3}]
