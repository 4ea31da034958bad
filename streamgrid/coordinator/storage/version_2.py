"""Brings the records of versions 1 and 2 of the database up to date, with their checkpoints.

Those ran a stream with `via` through a `relay` task, whose `detour` named the stream's ends.
That task had no state, and held no data at a checkpoint. Consumers saved their state under the
producer's name, and numbered their lineages in the order of their inputs, which is kept here.

Records are changed as plain msgpack, so that later changes to their classes cannot affect this.
"""

from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from streamgrid.coordinator.job.job_record import Checkpoint

Stored = dict[str, Any]


def upgraded_job(data: bytes) -> bytes:
    return _rewritten(data, _upgrade_job)


def upgraded_worker(data: bytes) -> bytes:
    return _rewritten(data, _list_address)


def upgraded_checkpoint(checkpoint: Checkpoint, tasks: Collection[str]) -> Checkpoint:
    """Leaves out the relay tasks, which are not among the `tasks` of the upgraded job."""
    return replace(
        checkpoint,
        snapshots={name: each for name, each in checkpoint.snapshots.items() if name in tasks},
        rounds={name: each for name, each in checkpoint.rounds.items() if name in tasks},
    )


def _rewritten(data: bytes, change: Callable[[Stored], None]) -> bytes:
    """A damaged record stays as it is, to be reported only if it is ever read."""
    try:
        change(record := msgspec.msgpack.decode(data))
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError):
        return data
    return msgspec.msgpack.encode(record)


def _list_address(worker: Stored) -> None:
    worker["addresses"] = [address] if (address := worker.pop("address")) else []


def _upgrade_job(job: Stored) -> None:
    _remove_relay_tasks(job)
    streak = job.pop("setback")  # there was one for the whole job
    job["streaks"] = [streak | {"cause": "it failed"}] if streak else []


def _remove_relay_tasks(job: Stored) -> None:
    specs, tasks = job["spec"]["tasks"], job["tasks"]
    for name in [name for name, spec in specs.items() if spec["detour"]]:
        relay = specs.pop(name)
        producer, consumer = relay["detour"]
        _rewire_producer(specs[producer]["wiring"], name, consumer)
        _rewire_consumer(specs[consumer], name, producer, relay)
        if tasks.pop(name)["state"] == "running" and not tasks[consumer]["placement"]:
            _take_back(tasks[producer])
        for field in ("move", "setback"):
            if job[field] and job[field]["task"] == name:
                job[field] = None


def _rewire_producer(wiring: Stored, relay: str, consumer: str) -> None:
    for route in wiring.get("routes", ()):
        route["instances"] = [consumer if each == relay else each for each in route["instances"]]
    if wiring.get("rejects") == relay:
        wiring["rejects"] = consumer


def _rewire_consumer(spec: Stored, name: str, producer: str, relay: Stored) -> None:
    wiring = spec["wiring"]
    spec["inputs"] = [producer if each == name else each for each in spec["inputs"]]
    spec.setdefault("via", {})[producer] = relay["labels"]
    wiring.setdefault("shares", {}).update(relay["wiring"].get("shares", {}))
    if name in wiring.get("trails", ()):
        wiring["trails"][producer] = wiring["trails"].pop(name)


def _take_back(producer: Stored) -> None:
    """A producer may have finished while its consumer had yet to start, and the relay had its data.

    It then counts as running, so the job finds it lost and goes back to its checkpoint.
    """
    if producer["state"] == "finished" and producer["placement"]:
        producer.update(state="running", result=None)
