"""How the loader pairs `folder.read` with `folder.write`, and the wiring that it refuses."""

import pytest

from streamgrid import ConfigError
from streamgrid.client.validation import load
from streamgrid.protocol import value_codec

READ = {"uses": "folder.read", "with": {"path": "/data"}, "worker": "a"}
WRITE = {"uses": "folder.write", "with": {"path": "/copy"}, "inputs": ["read"], "worker": "b"}
MOVE = READ | {"with": {"path": "/data/out", "remove_source": True}}
OTHER = WRITE | {"worker": "c"}
BOTH = {"read": READ, "write": WRITE, "other": OTHER}
FILE = {"uses": "file.read", "with": {"path": "/file"}, "worker": "a"}
CHECK = {"uses": "checksum", "inputs": ["read"]}


@pytest.fixture
def planned(write):
    return lambda tasks: load(write("p.yaml", {"tasks": tasks}), local=False).spec.tasks


def test_each_destination_gets_a_source_of_its_own(planned):
    tasks = planned(BOTH | {"other": OTHER | {"inputs": [{"from": "read", "via": {"k": "v"}}]}})
    inputs = {name: [*task.inputs] for name, task in tasks.items()}
    assert inputs == {"read.0": [], "read.1": [], "write": ["read.0"], "other": ["read.1"]}
    assert tasks["other"].via == {"read.1": {"k": "v"}}
    assert value_codec.decode(tasks["read.1"].options)["_destinations"] == 2


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"check": CHECK}, "must feed folder.write and nothing else"),
        (
            {"relay": CHECK | {"uses": "relay"}, "write": WRITE | {"inputs": ["relay"]}},
            "via adds relays",
        ),
        ({"read": FILE}, "must have one folder.read as its only input"),
        ({"more": READ, "write": WRITE | {"inputs": ["read", "more"]}}, "only input"),
        ({"write": WRITE | {"parallelism": 2}}, "parallelism"),
        ({"move": MOVE, "to": OTHER | {"inputs": ["move"]}}, "files that another task reads"),
        (
            BOTH
            | {
                "next": FILE | {"with": {}, "needs": {"path": "read"}},
                "c": CHECK | {"inputs": ["next"]},
            },
            "a result for each destination",
        ),
        ({"read": READ | {"with": {"path": "/data", "exclude": ["/"]}}}, "not a pattern of names"),
    ],
)
def test_wrong_wiring_is_refused(planned, tasks, message):
    with pytest.raises(ConfigError, match=message):
        planned({"read": READ, "write": WRITE} | tasks)
