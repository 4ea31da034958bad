"""How a job is brought into each phase, and held there for long enough to be hit.

A phase is a block that yields a test of whether the job is in it now, and that lets the job go on
as it is left. Phases use only links, status, files, and gates in the workload's own tasks.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

from streamgrid import JobStatus
from tests.chaos.stage import BLIND_RELAY, FAST, RELAYS, Stage
from tests.testbed.faults import Victim, killed
from tests.testbed.workloads import Gate

_LONG_DELAY = 0.4
_SLOW_UPLINK = 500e3


@asynccontextmanager
async def streaming(stage: Stage):
    yield lambda status: all(task.state == "running" for task in status.tasks.values())


@asynccontextmanager
async def preparing(stage: Stage):
    """The successor cannot reach the source."""
    await stage.choose_move()
    with stage.bed.links.silenced(stage.target, ["a", BLIND_RELAY]):
        stage.begin_move()
        yield _noted("preparing")


@asynccontextmanager
async def parking(stage: Stage):
    """The task lingers over a batch."""
    with _shut(stage.gate("batch")) as gate:
        await stage.until(lambda _: gate.reached_at)
        await stage.choose_move()
        stage.begin_move()
        yield _noted("waiting for a safe point")


@asynccontextmanager
async def _prepared_move(stage: Stage, cut_from: str, note: str):
    """Once the successor has dialled, its paths to the worker of task `cut_from` go silent."""
    with ExitStack() as stack:
        async with parking(stage) as is_parking:
            worker = (await stage.until(is_parking)).tasks[cut_from].worker
            stack.enter_context(stage.bed.links.silenced(stage.target, [worker, BLIND_RELAY]))
        yield _noted(note)


@asynccontextmanager
async def barrier_in_flight(stage: Stage):
    """`stamp` has passed the barrier on, more recently than it could have reached the sinks."""
    for relay in RELAYS:
        stage.bed.links.set(relay, "b", FAST, _LONG_DELAY)
    try:
        with _shut(stage.gate("barrier")) as gate:
            yield lambda _: time.time() - (gate.reached_at or 0) < _LONG_DELAY
    finally:
        for relay in RELAYS:
            stage.bed.links.set(relay, "b", FAST)


@asynccontextmanager
async def uploading(stage: Stage):
    """A new state file on the coordinator's disk is not yet as long as the state."""

    def states() -> set[Path]:
        return set(stage.bed.state_dir.glob("coordinator/checkpoints/*/*.state"))

    def is_uploading(_: JobStatus) -> bool:
        with suppress(FileNotFoundError):
            return any(0 < path.stat().st_size < stage.lag for path in states() - earlier)
        return False

    await stage.until(lambda status: status.tasks["stamp"].bytes_out)
    earlier = states()
    with _slow_uplinks(stage):
        yield is_uploading


@asynccontextmanager
async def _at_gate(stage: Stage, name: str, *, near_the_end: bool = False):
    with _shut(stage.gate(name)) as gate:
        if near_the_end:
            stage.hurry()
        yield lambda _: gate.reached_at


@asynccontextmanager
async def restoring(stage: Stage):
    """The relay's runner has been killed, and `stamp` is fetching its state back, slowly."""
    status = await stage.until(lambda s: s.checkpoint and s.checkpoint.state_bytes >= stage.lag)
    with _slow_uplinks(stage):
        async with killed(Victim(stage.bed, status.tasks["relay"].worker, "runner")):
            yield _noted("restoring its saved state")


MOVE_PHASES = {
    "move: preparing": preparing,
    "move: waiting for a safe point": parking,
    "move: handing over": partial(_prepared_move, cut_from="stamp", note="handing over"),
    "move: reconnecting": partial(_prepared_move, cut_from="read", note="reconnecting"),
}
UPLOAD_PHASES = {"checkpoint: state uploading": uploading, "restoring": restoring}
LAST_PHASES = {
    "checkpoint: the final one": partial(_at_gate, name="last-sync", near_the_end=True),
    "committing": partial(_at_gate, name="commit", near_the_end=True),
}
PHASES = {
    "streaming": streaming,
    **MOVE_PHASES,
    "checkpoint: barrier in flight": barrier_in_flight,
    "checkpoint: sink syncing": partial(_at_gate, name="sync"),
    **UPLOAD_PHASES,
    **LAST_PHASES,
}


def _noted(ending: str):
    return lambda status: (status.tasks["stamp"].note or "").endswith(ending)


@contextmanager
def _shut(gate: Gate) -> Iterator[Gate]:
    gate.shut()
    try:
        yield gate
    finally:
        gate.open()


@contextmanager
def _slow_uplinks(stage: Stage) -> Iterator[None]:
    with ExitStack() as stack:
        for relay in RELAYS:
            stack.enter_context(stage.bed.uplinks[relay].limited(_SLOW_UPLINK))
        yield
