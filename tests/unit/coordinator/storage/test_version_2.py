"""Corners of versions 1 and 2 that their samples in tests/compatibility do not hold."""

import msgspec

from streamgrid.coordinator.job.job_record import JobRecord
from streamgrid.coordinator.storage.version_2 import upgraded_job
from streamgrid.protocol.status import TaskState

PLACED = {"worker": "a", "incarnation": "old", "epoch": 1}


def upgraded(tasks=None, **fields):
    def spec(inputs, detour=None, **wiring):
        common = {"uses": "relay", "options": b"", "labels": {}}
        return common | {"inputs": inputs, "detour": detour, "wiring": wiring}

    specs = {
        "clean": spec([], rejects="kept.via"),
        "kept.via": spec(["clean"], ["clean", "kept"], shares={"clean": 0.0}),
        "kept": spec(["kept.via"], origins={"kept.via": "clean"}),
    }
    record = {
        "id": "id",
        "spec": {"name": "job", "tasks": specs, "scheduler": {"uses": "static", "options": b""}},
        "submitted_at": 0.0,
        "tasks": {key: {"state": "running", "placement": PLACED} for key in specs} | (tasks or {}),
        "move": None,
        "setback": None,
    }
    data = upgraded_job(msgspec.msgpack.encode(record | fields))
    return msgspec.msgpack.decode(data, type=JobRecord)


def test_rejects_go_straight_to_their_writer():
    clean, kept = upgraded().spec.tasks.values()
    assert (clean.wiring.rejects, kept.inputs) == ("kept", ("clean",))
    assert (kept.via, kept.wiring.shares) == ({"clean": {}}, {"clean": 0.0})


def test_a_move_or_a_failure_of_the_relay_is_forgotten():
    move = {"task": "kept.via", "source": PLACED, "target": PLACED, "reason": ""}
    record = upgraded(move=move, setback={"since": 0.0, "task": "kept.via"})
    assert (record.migration, record.streaks) == (None, [])


def test_restarts_in_a_row_still_count():
    [streak] = upgraded(setback={"since": 0.0, "task": "kept", "crashes": 3}).streaks
    assert (streak.task, streak.crashes) == ("kept", 3)


def test_what_only_the_relay_had_is_sent_again():
    finished = {"state": "finished", "placement": PLACED, "result": b"\xc0"}
    record = upgraded({"clean": finished, "kept": {"state": "pending", "placement": None}})
    assert record.tasks["clean"].state is TaskState.RUNNING
    assert upgraded({"clean": finished}).tasks["clean"].state is TaskState.FINISHED


def test_a_damaged_record_does_not_stop_the_upgrade():
    assert [upgraded_job(data) for data in (b"\xc1", b"\x01")] == [b"\xc1", b"\x01"]
