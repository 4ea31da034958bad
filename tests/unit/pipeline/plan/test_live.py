"""Which consumers of a source with `max_lag` are live, and which sinks deliver at once."""

import pytest

from streamgrid import ConfigError
from streamgrid.client.validation import load
from streamgrid.protocol import value_codec

PLAIN = {"uses": "exec", "with": {"command": ["camera"]}, "worker": "a"}
FEED = PLAIN | {"max_lag": "2s"}
PLAY = {"uses": "exec", "with": {"command": ["player"]}, "inputs": ["feed"], "worker": "b"}
KEEP = {"uses": "file.write", "with": {"path": "/copy"}, "inputs": ["feed"], "worker": "b"}
LOG = {"uses": "file.read", "with": {"path": "/log", "follow": True}, "worker": "a"}
RELAY = {"uses": "relay", "inputs": ["feed"]}


def edge(task, **keys):
    return task | {"inputs": [{"from": "feed", **keys}]}


def after(task, source):
    return task | {"inputs": [source]}


@pytest.fixture
def planned(write):
    return lambda **tasks: load(write("p.yaml", {"tasks": tasks}), local=False).spec


@pytest.mark.parametrize(
    ("tasks", "inputs"),
    [
        ({"play": PLAY, "keep": KEEP}, {"play": "feed.live", "keep": "feed.backlog"}),
        ({"keep": KEEP}, {"keep": "feed.live"}),
        (
            {"play": edge(PLAY, live=False), "keep": edge(KEEP, live=True)},
            {"play": "feed.backlog", "keep": "feed.live"},
        ),
        ({"one": PLAY, "two": PLAY}, {"one": "feed.live.one", "two": "feed.live.two"}),
        (
            {"play": PLAY, "relay": RELAY, "keep": after(KEEP, "relay")},
            {"play": "feed.live", "relay": "feed.backlog"},
        ),
    ],
)
def test_a_consumer_that_stores_is_a_recording_beside_a_live_one(planned, tasks, inputs):
    spec = planned(feed=FEED, **tasks)
    assert {name: spec.tasks[name].inputs[0] for name in inputs} == inputs
    assert {spec.tasks[name].worker for name in inputs.values()} == {"a"}


def test_the_keys_may_stand_among_the_options_and_via_stays_on_the_link(planned):
    feed = PLAIN | {"with": {"command": ["camera"], "max_lag": "1s", "cut_at": "keyframes"}}
    spec = planned(feed=feed, play=edge(PLAY, via={"role": "relay"}))
    options = value_codec.decode(spec.tasks["feed.live"].options)
    assert (options["max_lag"], options["cut_at"]) == (1.0, "keyframes")
    assert spec.tasks["play"].via == {"feed.live": {"role": "relay"}}


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"play": PLAY | {"max_lag": "1s"}}, "which is for a source"),
        ({"feed": FEED | {"max_lag": "0s"}}, "max_lag"),
        ({"feed": PLAIN | {"cut_at": "lines"}}, "goes with max_lag"),
        ({"feed": PLAIN, "play": edge(PLAY, live=True)}, '"feed" has no max_lag'),
        ({"feed": FEED | {"worker": None}}, "give it worker: NAME"),
        (
            {"relay": RELAY, "play": after(PLAY, "relay"), "keep": after(KEEP, "relay")},
            'the recording "keep", which would lack',
        ),
    ],
)
def test_what_cannot_be_meant_is_refused(planned, tasks, message):
    with pytest.raises(ConfigError, match=message):
        planned(**{"feed": FEED, "play": PLAY} | tasks)


@pytest.mark.parametrize(
    ("tasks", "is_at_once"),
    [
        ({"play": PLAY}, True),
        ({"feed": FEED, "play": PLAY}, True),
        ({"relay": RELAY, "play": after(PLAY, "relay")}, True),
        ({"pack": RELAY | {"uses": "compress"}, "play": after(PLAY, "pack")}, False),
        ({"other": PLAIN, "play": PLAY | {"inputs": ["feed", "other"]}}, False),
        ({"feed": LOG, "play": PLAY}, False),
    ],
)
def test_only_one_chain_of_deterministic_tasks_repeats(planned, tasks, is_at_once):
    assert ("play" in planned(**{"feed": PLAIN} | tasks).with_repeatable_input()) is is_at_once
