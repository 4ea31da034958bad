"""`map`, which changes the fields of each record or calls a user's function.

A function is called for about one slice of time. That gives the results for the first so many
records, in order, with no call left under way.
"""

import ast
import asyncio
import inspect
import math
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from traceback import extract_tb, format_exception
from typing import Any

from streamgrid import plugins
from streamgrid.api import TaskDefinition, task
from streamgrid.api.decorator import with_hints
from streamgrid.api.options import Names
from streamgrid.api.plan_hints import PlanHints, Traits
from streamgrid.api.record_context import RecordContext
from streamgrid.api.secret_context import SecretContext
from streamgrid.errors import BadRecordError, ConfigError, OptionError, StreamgridError, TaskError
from streamgrid.records.batch import Problems, Records, Reject, Values
from streamgrid.records.expressions.compiler import SecretOf
from streamgrid.tasks.input_checks import record_batches
from streamgrid.tasks.records import map_state
from streamgrid.tasks.records.map_fields import FieldChanges

MAX_CONCURRENCY = 10_000
_CALLS_AHEAD = 16
"""How many calls each of an async function's slots should have ahead of it."""
_AT_ONCE = 1024
"""Records that are made from one share its values, until each is encoded to be sent."""

Function = Callable[[Any], Any]
Work = FieldChanges | Function

SLICE = 0.05
ASYNC_SLICE = 0.5
"""This slice is longer, since concurrency falls at the end of each."""


def _hints(options: Mapping[str, Any]) -> PlanHints:
    secrets: dict[str, str] = {}
    _, *names = inspect.signature(_prepare).parameters
    work = _prepare(lambda name: secrets.setdefault(name, "unknown"), *(options[n] for n in names))
    fields = () if callable(work) else work.fields
    return PlanHints("records", "records", fields=fields, secrets=tuple(secrets))


@with_hints(_hints, Traits(imports_function=True))
@task(role="transform")
async def map_records(
    ctx: SecretContext,
    set: dict[str, str] | None = None,
    explode: str | None = None,
    rename: dict[str, str] | None = None,
    keep: Names | None = None,
    drop: Names | None = None,
    function: str | None = None,
    concurrency: int = 16,
) -> None:
    """Sets, renames and drops fields, or replaces each record with what a function returns."""
    work = _prepare(ctx.secret, set, explode, rename, keep, drop, function, concurrency)
    map_state.take_over(ctx)
    while left := map_state.take_left(ctx):
        await _apply(ctx, work, left, concurrency)
    is_concurrent = callable(work) and _is_async(work)
    async for batch in record_batches(ctx):
        if is_concurrent:
            batch = ctx.top_up(batch, concurrency * _CALLS_AHEAD)
        await _apply(ctx, work, batch, concurrency)
    if dropped := ctx.state.pop("dropped", 0):
        ctx.warn(
            f"{function} returned None for every record ({dropped:,} in all), so nothing was "
            "passed on; to keep a record, return it"
        )


async def _apply(ctx: RecordContext, work: Work, batch: Records, concurrency: int) -> None:
    """A slow function leaves the rest of the batch in the state, so the task can still move."""
    problems: Problems = {}
    if isinstance(work, FieldChanges):
        results = work.apply(batch, problems)
        work.watch(ctx, batch)
        await _send(ctx, batch, results, problems, work.rejects, work.header(batch.header))
        return
    records = batch.decoded()
    while True:
        problems = {}
        if _is_async(work):
            results = await _call_together(work, records, problems, concurrency)
        else:
            results = _call_in_turn(work, records, problems)
        if not ctx.state.get("returned"):
            _watch_for_none(ctx, work, results, problems)
        await _send(ctx, batch, results, problems, Records.rejects)
        if len(results) == len(records):
            ctx.state.pop("left", None)
            return
        batch, records = batch[len(results) :], records[len(results) :]
        if ctx.is_halting and map_state.is_last(ctx):  # or `stop` would wait for the whole queue
            batch = ctx.top_up(batch, math.inf)
            records += batch[len(records) :].decoded()
        map_state.leave(ctx, batch)
        await ctx.safe_point()


def _watch_for_none(
    ctx: RecordContext, function: Function, results: list[Any], problems: Problems
) -> None:
    """Counts the records that are dropped, until one is not."""
    if any(result is not None for result in results):
        ctx.state.pop("dropped", None)
        ctx.state["returned"] = True
    elif dropped := len(results) - len(problems):
        if "dropped" not in ctx.state and _forgets_to_return(function):
            raise TaskError(
                f"the function {function.__name__} returns nothing, so every record would be "
                "dropped; end it with `return record`, or `return None` if that is what you mean"
            )
        ctx.state["dropped"] = ctx.state.get("dropped", 0) + dropped


async def _send(
    ctx: RecordContext,
    batch: Records,
    results: list[Any],
    problems: Problems,
    rejects: Callable[[Records, Problems], list[Reject]],
    header: Sequence[str] = (),
) -> None:
    """`results` has a dict, a list of them or None for each of the batch's first rows."""
    rows: Sequence[int] = range(len(results))
    lines, step = batch.lines[: len(results)], len(results) or 1
    if problems or not {*map(type, results)} <= {dict}:
        results, rows = _flattened(results, problems)
        lines, step = lines and [lines[row] for row in rows], _AT_ONCE
    try:
        await ctx.reject_all(bad := rejects(batch, problems))
    except BadRecordError as error:
        if isinstance(reason := bad[0].reason, _Raised):
            raise BadRecordError(f"{error}\n{reason.traceback}") from None
        raise
    whole = Values(results, batch.source, lines, header, batch.modified)
    for at in range(0, len(whole) or 1, step):
        output = whole if len(whole) <= step else whole[at : at + step]
        try:
            await ctx.emit(output)
        except StreamgridError:
            if not (stuck := ctx.unsendable(output)):
                raise
            new = {rows[at + n]: why for n, why in stuck.items() if rows[at + n] not in problems}
            problems |= new
            await ctx.reject_all(rejects(batch, new))
            await ctx.emit(output.without(stuck))


def _flattened(results: list[Any], problems: Problems) -> tuple[list[Any], list[int]]:
    """The records among the results, and the row that each was made from."""
    records, rows = [], list[int]()
    for row, result in enumerate(results):
        if result is None or row in problems:
            continue
        made = result if isinstance(result, list) else [result]
        if all(isinstance(each, dict) for each in made):
            records += made
            rows += [row] * len(made)
        elif coroutines := [*filter(inspect.iscoroutine, made)]:
            for each in coroutines:
                each.close()
            problems[row] = "the function returned a coroutine; await it in an `async def`"
        else:
            problems[row] = (
                f"the function returned {result!r:.60}; return a dict, a list of dicts, or None"
            )
    return records, rows


def _prepare(
    secret: SecretOf,
    set: dict[str, str] | None,
    explode: str | None,
    rename: dict[str, str] | None,
    keep: list[str] | None,
    drop: list[str] | None,
    function: str | None,
    concurrency: int,
) -> Work:
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise OptionError("concurrency", f"it must be from 1 to {MAX_CONCURRENCY}")
    if keep == []:
        raise OptionError("keep", "name a field at least, or remove it")
    if any((set, explode, rename, keep, drop)) == bool(function):
        raise OptionError(
            "set",
            "map takes either set, explode, rename, keep and drop, as in "
            "set: {kb: bytes / 1000}, or else function",
        )
    if function:
        return _load(function)
    return FieldChanges(set or {}, explode or None, rename or {}, keep or (), drop or (), secret)


def _load(reference: str) -> Function:
    if ":" not in reference:
        raise OptionError("function", f'write module:name, as in "mine:{reference}" for mine.py')
    try:
        function = plugins.load(reference, {}, "function", inspect.isfunction)
    except ConfigError as error:
        raise OptionError("function", str(error)) from None
    if isinstance(function, TaskDefinition):
        raise OptionError("function", f'"{reference}" is a task; name it in uses, or drop @task')
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if not callable(function) or is_generator or not _takes_one(function):
        raise OptionError(
            "function", f'"{reference}" must take a record, and return one, a list or None'
        )
    return function


def _takes_one(function: Function) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # it is written in C, and does not say
        pass
    return True


class _Raised(str):
    """Why a record is bad. The traceback is formatted only for one that fails the job."""

    error: Exception

    @property
    def traceback(self) -> str:
        from_the_function = self.error.__traceback__ and self.error.__traceback__.tb_next
        return "".join(format_exception(None, self.error, from_the_function)).rstrip()


def _is_async(function: Function) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _forgets_to_return(function: Function) -> bool:
    """Whether the source returns no value, or only what `dict.update` gives, which is None."""
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    returned = (node.value for node in ast.walk(definition) if isinstance(node, ast.Return))
    return all(map(_is_nothing, returned))


def _is_nothing(value: ast.expr | None) -> bool:
    match value:
        case None | ast.Call(ast.Attribute(ast.Name(), "update")):
            return True
    return False


def _call_in_turn(function: Function, records: list[Any], problems: Problems) -> list[Any]:
    results: list[Any] = []
    clock = time.monotonic
    deadline = clock() + SLICE
    for record in records:
        try:
            result = function(record)
            results.append(result if result is record else _own(result))
        except Exception as error:
            problems[len(results)] = _explain(error)
            results.append(None)
        if clock() > deadline:
            break
    return results


async def _call_together(
    function: Function, records: list[Any], problems: Problems, concurrency: int
) -> list[Any]:
    results: list[Any] = []
    deadline = time.monotonic() + ASYNC_SLICE

    async def work() -> None:
        while (row := len(results)) < len(records):
            results.append(None)
            try:
                results[row] = _own(await function(records[row]))
            except asyncio.CancelledError:
                if (caller := asyncio.current_task()) and caller.cancelling():
                    raise
                problems[row] = "the function awaited something that was cancelled"
            except Exception as error:
                problems[row] = _explain(error)
            if time.monotonic() > deadline:
                return

    callers = [asyncio.create_task(work()) for _ in range(min(concurrency, len(records)))]
    try:
        await asyncio.gather(*callers)
    finally:
        for caller in callers:
            caller.cancel()
    return results


def _own(result: Any) -> Any:
    """A function may fill the same dict on every call."""
    if isinstance(result, list):
        return [each.copy() if isinstance(each, dict) else each for each in result]
    return result.copy() if isinstance(result, dict) else result


def _explain(error: Exception) -> str:
    """Raises the error again if it is about the task, rather than the record."""
    if isinstance(error, TaskError | MemoryError):
        raise error
    own = extract_tb(error.__traceback__)[1:2]
    where = "".join(f" at {each.filename.rpartition('/')[2]}:{each.lineno}" for each in own)
    text = f"the function raised {type(error).__name__}{where}: {error!s:.500}"
    reason = _Raised(text.removesuffix(": "))
    reason.error = error
    return reason
