"""A run in which one fault is aimed at one role, while the job is held in one phase."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from streamgrid import JobStatus
from tests.chaos.outcome import Outcome, check_aftermath
from tests.chaos.phases import PHASES
from tests.chaos.plan import FAULTS, INLINED, TASK_AT, Plan, Role
from tests.chaos.stage import BLIND_RELAY, Stage, is_relaying
from tests.testbed.faults import Victim
from tests.testbed.files import sha256
from tests.testbed.uplinks import UplinkBed

TIME_TO_FINISH, TIME_TO_NOTICE = 90, 15


class Output(NamedTuple):
    sha256: str
    sums: dict[str, int]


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
        if (
            await outcome.has_succeeded(bed)
            and (output := await _output(stage, status)) != expected
        ):
            outcome.problems.append(f"its output is {output}, and not {expected}")
        if plan.role.place == "blind relay" and status.restarts > outcome.restarts_before:
            outcome.problems.append(f"a relay cost a restart: {status.recoveries[-1].reason}")
        await check_aftermath(bed, outcome)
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


async def _output(stage: Stage, status: JobStatus) -> Output:
    return Output(await asyncio.to_thread(sha256, stage.copy), status.tasks["witness"].result)


@contextmanager
def _stage(bed: UplinkBed, state: int) -> Iterator[Stage]:
    with tempfile.TemporaryDirectory(dir=bed.folder) as folder:
        yield Stage(bed, Path(folder), state)
