"""Compares a task's disturbed run with its undisturbed one, and finds the resume to blame.

The task is resumed twice from each safe point. First it is stopped there, as for a move. Its
successor runs on to the next safe point or to its end, and crashes: what it emitted is thrown away,
and a third instance starts from the same save.
"""

import asyncio
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import uvloop

from streamgrid.api import StopReason, TaskDefinition
from streamgrid.errors import StreamgridError
from streamgrid.files.confinement import UNCONFINED
from streamgrid.protocol import value_codec
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.runner.context import batch_framing
from streamgrid.testing.case import Case, Inputs
from streamgrid.testing.differences import (
    CheckError,
    Files,
    Outcome,
    files_difference,
    output_difference,
    result_difference,
)
from streamgrid.testing.instance import SavedTask, TrialInstance
from streamgrid.units import format_duration

MAX_OUTPUT = 256 * 2**20
_MAX_REPEATS = 100
_PATIENCE = 20

_UNREPEATABLE = (
    "It is not deterministic, or one run leaves something for the next, as in a global variable "
    "or a database. Pass compare=False, and check the outcome yourself."
)
_AFTER_A_MOVE = (
    "It starts again from the top with only ctx.state, its keyed state and its timers. Most likely "
    "it keeps something in a local variable, such as a total, its position or the rest of a batch, "
    "or it resets its state as it starts. Keep all that it still needs in ctx.state or "
    "ctx.keyed(), up to date at each safe point."
)
_AFTER_A_CRASH = (
    "What it did after that safe point is done again, and most likely the first time left a trace "
    "outside its state. Undo that as it resumes, as by cutting a file back to a length kept in "
    "ctx.state, or make it harmless to do twice."
)


class Trial:
    """Resumes the task at most `resumes` times, and then leaves it alone.

    It ends early, without a result, once the task has emitted more than `expected` holds.
    """

    def __init__(
        self,
        case: Case,
        timeout: float,
        resumes: float = math.inf,
        expected: Outcome | None = None,
    ) -> None:
        self.resumed = 0
        self.latest: str | None = None
        """The latest resume, in words."""
        self._case = case
        self._timeout = timeout
        self._resumes = resumes
        self._expected = expected
        self._save: SavedTask | None = None
        self._seen: set[Hashable] = set()
        self._repeats = self._idle_saves = self._excused = 0
        self._data = bytearray()
        self._records: list[Any] = []
        self._rejects: list[Any] = []
        self._replies: list[bytes] = []
        self._unsaved: list[tuple[Frame, bool]] = []
        self._temporary_files: set[str] = set()
        self._instance: TrialInstance

    @property
    def crashed(self) -> bool:
        """The latest resume followed a crash."""
        return self.resumed > 0 and self.resumed % 2 == 0

    async def run(self) -> Outcome:
        self._start()
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                await self._see_it_through()
        except TimeoutError:
            if deadline.expired():
                raise self._endless(f"within {format_duration(self._timeout)}") from None
            raise
        finally:
            await self._retire(StopReason.CANCELLED)
            for path in self._temporary_files:
                with suppress(OSError):
                    UNCONFINED.remove_temporary(path)
        result = self._instance.result and value_codec.decode(self._instance.result)
        late = self._instance.ctx.counters.late
        return Outcome(
            data=bytes(self._data),
            records=self._records,
            result=result,
            rejects=self._rejects,
            late=late,
            replies=self._replies,
            warnings=[*self._instance.ctx.counters.warnings],
        )

    async def _see_it_through(self) -> None:
        while True:
            await self._instance.settle()
            if not (self._save or self._instance.met_safe_point):
                self._refuse_unsaved_work()
            self._keep_output()
            if not (save := self._instance.save) or self._has_overrun():
                return
            self._adopt(save)
            await self._move(save)
            if self.resumed < self._resumes:
                await self._crash()

    async def _move(self, save: SavedTask) -> None:
        if self._case.definition.movable:
            await self._resume(StopReason.MOVED, f"a move at {self._save}")
        else:
            await self._instance.ctx.make_durable()
            if self.resumed // 2 % 2:  # and every other commit is skipped
                await self._instance.ctx.commit(save.decode_state)
            await self._resume(StopReason.SUSPENDED, f"a stop at {self._save}")

    async def _crash(self) -> None:
        await self._instance.settle()
        if self._instance.save:
            await self._instance.ctx.make_durable()  # for a checkpoint that is never complete
        await self._resume(StopReason.SUSPENDED, f"a crash that takes it back to {self._save}")

    async def _resume(self, reason: StopReason, description: str) -> None:
        await self._retire(reason)
        self.resumed, self.latest = self.resumed + 1, description
        self._start()

    def _start(self) -> None:
        self._unsaved, self._excused = [], self._idle_saves // _PATIENCE
        parks_at = self._is_further if self.resumed < self._resumes else None
        self._instance = TrialInstance(self._case, self._save, parks_at, self._take_output)

    async def _retire(self, reason: StopReason) -> None:
        try:
            await self._instance.retire(reason)
        finally:
            self._replies += self._instance.replies
            self._temporary_files.update(self._instance.ctx.temporary_files)

    def _is_further(self, save: SavedTask) -> bool:
        """A resumed task may come straight back to its safe point, and must get past it.

        One that alters its state as it starts never seems to be back. So the longer a task goes
        without input or output, the more safe points it is excused.
        """
        if _situation(save) in self._seen and (save.wants_input or not self._unsaved):
            return False
        if self._excused and self._is_idle(save):
            self._excused -= 1
            return False
        return True

    def _is_idle(self, save: SavedTask) -> bool:
        earlier = self._save
        return bool(earlier and (save.taken, save.counters) == (earlier.taken, earlier.counters))

    def _adopt(self, save: SavedTask) -> None:
        self._idle_saves = self._idle_saves + 1 if self._is_idle(save) else 0
        self._repeats = self._repeats + 1 if _situation(save) in self._seen else 0
        if self._repeats == _MAX_REPEATS:
            raise CheckError(
                f'task "{self._case.name}" starts over each time that it resumes, and so never '
                f"ends: at {save} it has emitted {_MAX_REPEATS} times with no change to "
                "ctx.state; keep its position there, and go on from it"
            )
        self._seen.add(_situation(save))
        self._save = save

    def _take_output(self, frame: Frame, rejected: bool) -> None:
        self._unsaved.append((frame, rejected))
        if self._instance.ctx.counters.bytes_out > MAX_OUTPUT:
            self._instance.fail(self._endless(f"within {MAX_OUTPUT // 2**20} MiB of output"))

    def _keep_output(self) -> None:
        for frame, rejected in self._unsaved:
            if frame.kind is Kind.BYTES:
                self._data += frame.payload
            else:
                kept = self._rejects if rejected else self._records
                kept += batch_framing.as_given(batch_framing.unpack(frame))

    def _has_overrun(self) -> bool:
        if (expected := self._expected) is None:
            return False
        return len(self._data) > len(expected.data) or len(self._records) > len(expected.records)

    def _refuse_unsaved_work(self) -> None:
        """A task that is over at once needs no safe point."""
        ctx = self._instance.ctx
        if self._case.definition.checkpoint and (len(self._unsaved) > 1 or ctx.counters.bytes_in):
            raise CheckError(
                f'task "{ctx.name}" never reaches a safe point, so it would hold up every move and '
                "checkpoint; call `await ctx.safe_point()` between batches, outside any "
                "ctx.unsaveable() block, or declare it with @task(checkpoint=False)"
            )

    def _endless(self, bound: str) -> CheckError:
        advice = "give it less to do, or an end"
        if self.latest:
            advice = f"if it starts over after {self.latest}, keep its position in ctx.state"
        return CheckError(f'task "{self._case.name}" did not end {bound}; {advice}')


def _situation(save: SavedTask) -> Hashable:
    """A task that waits for the same batch at the same line is no further, whatever its state."""
    return save.stack, save.taken, None if save.wants_input else hash((save.state, save.keyed))


def run_task(
    task: TaskDefinition | str,
    inputs: Inputs | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    key: str | Sequence[str] = (),
    compare: bool = True,
    timeout: float = 10.0,
) -> Outcome:
    """Runs a task, saving it and resuming it at every safe point, and returns the outcome.

    Args:
        task: The decorated function, or its name as in `uses`.
        inputs: The batches of its one input, or those of several by the names of their senders.
            A `timedelta` among them is a silence of that length, in which timers come due.
        options: As under `with`.
        key: As in a pipeline. Each key of its keyed state must then begin with a record's key.
        compare: Also runs it undisturbed, and demands the same output, result and `OutputPath`
            files. False suits a task that is not deterministic, or has other side effects.
        timeout: The seconds that one run may take.

    Raises:
        CheckError: The task does not survive, or does not end. What it raises by itself is
            passed on as it is.
        ConfigError: The task, its inputs or its options cannot be used.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise StreamgridError("an event loop is running here; use `await run_task_async(...)`")
    return uvloop.run(
        run_task_async(task, inputs, options=options, key=key, compare=compare, timeout=timeout)
    )


async def run_task_async(
    task: TaskDefinition | str,
    inputs: Inputs | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    key: str | Sequence[str] = (),
    compare: bool = True,
    timeout: float = 10.0,
) -> Outcome:
    """`run_task`, on the running event loop."""
    case = Case(task, inputs, options or {}, key)
    if not case.definition.checkpoint:
        return await Trial(case, timeout, resumes=0).run()
    if compare:
        return await _Comparison(case, timeout).run()
    trial = Trial(case, timeout)
    try:
        return await trial.run()
    except Exception as error:
        if trial.latest and not isinstance(error, CheckError):
            error.add_note(f"The task had resumed after {trial.latest}.")
        raise


class _Deviation(NamedTuple):
    trial: Trial
    difference: str
    error: Exception | None = None


class _Comparison:
    _expected: Outcome
    _expected_files: Files

    def __init__(self, case: Case, timeout: float) -> None:
        self._case = case
        self._timeout = timeout
        self._original_files = _read(case.output_paths)

    async def run(self) -> Outcome:
        self._expected = await Trial(self._case, self._timeout, resumes=0).run()
        self._expected_files = _read(self._case.output_paths)
        if (deviation := await self._rerun(math.inf)) is None:
            return self._expected
        if by_itself := await self._rerun(0):
            raise self._failure(by_itself)
        raise self._failure(await self._narrow_down(deviation))

    async def _rerun(self, resumes: float) -> _Deviation | None:
        _put_back(self._original_files)
        trial = Trial(self._case, self._timeout, resumes, self._expected)
        try:
            outcome = await trial.run()
        except CheckError:
            raise
        except Exception as error:
            return _Deviation(trial, f"it raises {error!r}", error)
        difference = (
            output_difference(outcome, self._expected)
            or files_difference(_read(self._case.output_paths), self._expected_files)
            or result_difference(outcome, self._expected)
        )
        return _Deviation(trial, difference) if difference else None

    async def _narrow_down(self, deviation: _Deviation) -> _Deviation:
        """Bisects, since a loss may show long after the resume that caused it."""
        harmless = 0
        while deviation.trial.resumed - harmless > 1:
            resumes = (harmless + deviation.trial.resumed) // 2
            if earlier := await self._rerun(resumes):
                deviation = earlier
            else:
                harmless = resumes
        return deviation

    def _failure(self, deviation: _Deviation) -> CheckError:
        trial = deviation.trial
        if trial.latest is None:
            when, advice = "from one undisturbed run to the next", _UNREPEATABLE
        else:
            when = f"after {trial.latest}"
            advice = _AFTER_A_CRASH if trial.crashed else _AFTER_A_MOVE
        failure = CheckError(
            f'task "{self._case.name}" differs {when}: {deviation.difference}\n{advice}'
        )
        failure.__cause__ = deviation.error
        return failure


def _read(paths: Iterable[str]) -> Files:
    """Leaves out folders, devices and files that cannot be read."""
    files: dict[str, bytes | None] = {}
    for path in paths:
        with suppress(OSError):
            if not Path(path).exists():
                files[path] = None
            elif Path(path).is_file():
                files[path] = Path(path).read_bytes()
    return files


def _put_back(originals: Files) -> None:
    for path, content in _read(originals).items():
        if (original := originals[path]) == content:
            continue
        if original is None:
            Path(path).unlink()
        else:
            Path(path).write_bytes(original)
