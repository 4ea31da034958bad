"""One chaos run: start the job, hit it as planned, see it through, and look at what is left."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGKILL
from typing import Any, NamedTuple

from streamgrid import JobStatus
from tests.chaos.phases import PHASES
from tests.chaos.plan import FAULTS, INLINED, TASK_AT, Plan, Role
from tests.chaos.stage import BLIND_RELAY, Stage, is_relaying
from tests.testbed.cluster import within
from tests.testbed.faults import Victim, send
from tests.testbed.files import sha256
from tests.testbed.leaks import stray_files, stray_processes
from tests.testbed.uplinks import UplinkBed

TIME_TO_FINISH, TIME_TO_NOTICE, TIME_TO_CLEAN_UP = 90, 15, 15


class Output(NamedTuple):
    sha256: str
    sums: dict[str, int]


@dataclass
class Outcome:
    plan: Plan
    landed: bool = False
    """The victim was there to be hit, while the job was seen to be in the planned phase."""
    restarts_before: int = 0
    status: JobStatus | None = None
    problems: list[str] = field(default_factory=list)
    log: list[dict[str, Any]] = field(default_factory=list)


async def clean_run(bed: UplinkBed, source: Path) -> Output:
    with _stage(bed, INLINED) as stage:
        await stage.start(source, "static")
        stage.hurry()
        status = await bed.client.wait(stage.job, TIME_TO_FINISH)
        assert status.state == "succeeded", status.error
        return await _output(stage, status)


async def run(bed: UplinkBed, source: Path, plan: Plan, expected: Output) -> Outcome:
    """A bed on which a run has had problems is not fit for another."""
    outcome = Outcome(plan)
    for daemon in bed.daemons:
        daemon.events.clear()
    with _stage(bed, plan.state) as stage:
        await stage.start(source, plan.scheduler)
        try:
            async with asyncio.timeout(TIME_TO_FINISH):
                await _disturb(stage, plan, outcome)
                await bed.client.wait(stage.job)
        except TimeoutError:
            outcome.problems.append("it did not finish")
        finally:
            await stage.background.close()
        status = outcome.status = await stage.status()
        if status.state != "succeeded":
            outcome.problems.append(f"it is {status.state}: {status.error or status.waiting_for}")
            await bed.client.cancel(stage.job)
        elif (output := await _output(stage, status)) != expected:
            outcome.problems.append(f"its output is {output}, and not {expected}")
        if plan.role.place == "blind relay" and status.restarts > outcome.restarts_before:
            outcome.problems.append(f"a relay cost a restart: {status.recoveries[-1].reason}")
        outcome.problems += await _leftovers(bed)
    outcome.problems += [f"a daemon logged {e}" for each in bed.daemons for e in each.crashes()]
    outcome.log = _log(bed)
    return outcome


async def _disturb(stage: Stage, plan: Plan, outcome: Outcome) -> None:
    await stage.until(lambda s: s.state == "running" and s.tasks["read"].bytes_out >= plan.after)
    if plan.move_before:
        await stage.move(plan.move_before)
    if plan.role.place == "blind relay":
        await stage.until(is_relaying)
    async with AsyncExitStack() as fault:
        async with PHASES[plan.phase](stage) as in_phase:
            before = await stage.until(lambda s: in_phase(s) and _victim(stage, plan.role, s))
            outcome.restarts_before = before.restarts
            if before.state.ended or not (victim := _victim(stage, plan.role, before)):
                return
            await fault.enter_async_context(FAULTS[plan.fault](victim))
            outcome.landed = True
        if plan.brief is not None:
            await asyncio.sleep(plan.brief)
        elif plan.fault != "reset":
            await _noticed(stage, victim, before)
    for task in plan.moves_after:
        await stage.move(task)
    stage.hurry()


def _victim(stage: Stage, role: Role, status: JobStatus) -> Victim | None:
    if role.place == "coordinator":
        return Victim(stage.bed, None, role.part)
    if role.place == "move target":
        worker = stage.target
    elif role.place == "blind relay":
        worker = BLIND_RELAY
    elif role.place == "stateful" and stage.origin:
        worker = stage.origin
    else:
        worker = status.tasks[TASK_AT[role.place]].worker
    victim = Victim(stage.bed, worker, role.part)
    return victim if worker and victim.processes() else None


async def _noticed(stage: Stage, victim: Victim, before: JobStatus) -> None:
    """Waits until the job has failed over, given up a move or a relay, or begun to wait.

    Or, without a coordinator, until the workers have hung up on it. Some faults call for none of
    that, such as one to a worker that the job has just left.
    """

    def has_reacted(status: JobStatus) -> bool:
        return (
            status.restarts > before.restarts
            or status.aborted_migrations != before.aborted_migrations
            or "to return" in (status.waiting_for or "")
            or (victim.worker == BLIND_RELAY and not is_relaying(status))
        )

    with suppress(TimeoutError):
        async with asyncio.timeout(TIME_TO_NOTICE):
            if victim.worker:
                await stage.until(has_reacted)
            else:
                for worker in stage.bed.workers.values():
                    await worker.logged("not connected to the coordinator; retrying")


async def _leftovers(bed: UplinkBed) -> list[str]:
    """Stray processes are ended, once they have been counted."""
    await within(
        TIME_TO_CLEAN_UP, lambda: not (stray_files(bed) or stray_processes(bed, _log(bed)))
    )
    processes = stray_processes(bed, _log(bed))
    problems = [f"it left {each}" for each in (*stray_files(bed), *processes)]
    send(SIGKILL, processes)
    return problems


async def _output(stage: Stage, status: JobStatus) -> Output:
    return Output(await asyncio.to_thread(sha256, stage.copy), status.tasks["witness"].result)


def _log(bed: UplinkBed) -> list[dict[str, Any]]:
    names = {daemon: name for name, daemon in bed.workers.items()}
    names[bed.coordinator] = "coordinator"
    return [{"of": names.get(each, "killed")} | e for each in bed.daemons for e in each.events]


@contextmanager
def _stage(bed: UplinkBed, state: int) -> Iterator[Stage]:
    with tempfile.TemporaryDirectory(dir=bed.folder) as folder:
        yield Stage(bed, Path(folder), state)
