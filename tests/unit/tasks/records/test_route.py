"""`route`, and the inputs that name its outputs."""

import pytest

from streamgrid import ConfigError
from streamgrid.client.validation import load
from streamgrid.testing import run_task

ROUTES = [{"name": "none", "condition": "n is None"}, {"name": "big", "condition": "n > 5"}]
COUNT = {"uses": "aggregate", "with": {"by": "k", "values": {"n": "count()"}}}
ALL = ["split.none", "split.big", "split._unmatched"]


def tasks_of(inputs, routes=ROUTES, parallelism=1, **others):
    split = {"uses": "route", "inputs": ["read"], "with": {"routes": routes}}
    tasks = {
        "read": {"uses": "file.read", "with": {"path": "in.jsonl", "format": "jsonl"}},
        "split": split | {"parallelism": parallelism},
        "next": {"uses": "relay", "inputs": inputs},
    }
    return load({"tasks": tasks | others}, local=True).spec.tasks


def test_a_condition_sees_only_what_earlier_ones_left():
    records = [{}, {"n": 9}, {"n": "x"}, {"n": 1}]
    options = {"routes": ROUTES, "unmatched": "reject", "on_error": "skip"}
    outcome = run_task("route", [records], options=options)
    assert outcome.records == records[:2]
    assert [each["reason"][:14] for each in outcome.rejects] == ["`n > 5` failed", "it matches no "]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([*ALL, "split.bgi"], r'\[3\]: .* unknown input "split.bgi"; did you mean "split.big"'),
        (ALL[::2], r'\["routes"\]\[1\]: .* no task reads; put "split.big"'),
        (ALL[:2], "or set unmatched: drop"),
        (["split"], "has several outputs; name any of"),
        ([*ALL, "read.big"], 'unknown input "read.big"'),
        ([*ALL, "split.big"], 'the input "split.big" twice'),
        ([*ALL[1:], {"from": "split.none", "via": {"a": "b"}}], "the same via"),
    ],
)
def test_mistakes_in_outputs_are_refused(inputs, message):
    with pytest.raises(ConfigError, match=message):
        tasks_of(inputs)


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ({"name": "big", "condition": "n"}, "is there twice"),
        ({"name": "_unmatched", "condition": "n"}, "cannot name a route"),
        ({"name": "odd", "condition": "n = 1"}, "compare with =="),
        ({"name": "odd", "when": "n"}, 'lacks "condition"'),
    ],
)
def test_mistakes_in_routes_are_refused_at_their_place(route, message):
    with pytest.raises(ConfigError, match=rf'\["routes"\]\[2\]: .*{message}'):
        tasks_of(ALL, [*ROUTES, route])


def test_a_task_cannot_have_the_name_of_an_output():
    with pytest.raises(ConfigError, match="has the name of an output"):
        tasks_of(ALL, **{"split.big": {"uses": "relay", "inputs": ["read"]}})


def test_outputs_reach_combiners_and_keep_their_via():
    inputs = [{"from": "split.big", "via": {"role": "relay"}}]
    tasks = tasks_of(ALL[::2], parallelism=2, sum=COUNT | {"inputs": inputs, "parallelism": 2})
    outputs = {"next": ("_unmatched", "none"), "sum.partial.1": ("big",)}
    assert tasks["split.1"].wiring.outputs == outputs
    assert tasks["next"].inputs == ("split.0", "split.1")
    assert tasks["sum.partial.1"].via == {"split.1": {"role": "relay"}}
