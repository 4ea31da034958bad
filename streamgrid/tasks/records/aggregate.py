"""`aggregate`, and the combiner that the loader puts before its instances."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, islice
from typing import Any

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.options import Names
from streamgrid.api.plan_hints import PlanHints, Traits
from streamgrid.api.record_context import RecordContext
from streamgrid.errors import OptionError, TaskError
from streamgrid.records.batch import Column, PartialAggregates, Problems, Records, Values
from streamgrid.records.expressions import field_names
from streamgrid.records.keyed.tables import Table, TimedTable
from streamgrid.records.partitioning import fields_of, keys_of
from streamgrid.records.timestamps import as_text
from streamgrid.records.windowing.accumulators import Accumulator, Accumulators
from streamgrid.records.windowing.windows import Windows
from streamgrid.tasks.input_checks import blaming, keep_fixed, record_batches
from streamgrid.tasks.records import aggregate_state
from streamgrid.tasks.records.aggregate_state import GROUPS
from streamgrid.tasks.records.window_option import BOUNDS, Window
from streamgrid.tasks.records.windowed import in_windows

_ROWS_AT_ONCE = 1000
MAX_GROUPS = 20_000


def _hints(options: Mapping[str, Any]) -> PlanHints:
    by, values, window = tuple(options["by"] or ()), options["values"], options["window"]
    _check(by, values, window)
    timed = (window.time_field,) if window and window.time_field else ()
    accumulators = Accumulators(values, {})
    fields = (*by, *accumulators.fields, *timed)
    combiner = "aggregate.combine" if accumulators.are_additive and not window else None
    return PlanHints(
        "records",
        "records",
        fields=fields,
        groups_by=by,
        event_time=bool(timed),
        keeps_late=bool(timed),
        begins_lineage=True,
        combiner=combiner,
    )


@with_hints(_hints, Traits(record_key=aggregate_state.record_key))
@task(role="transform")
async def aggregate(
    ctx: RecordContext,
    values: dict[str, str],
    by: Names | None = None,
    window: Window | None = None,
) -> None:
    """Counts, sums and averages for each group: over the whole input, or in windows of time."""
    _check(by := by or [], values, window)
    earlier = aggregate_state.earlier_states(ctx)
    keep_fixed(ctx, by=by, values=values, window=window and window.essence)
    table = ctx.table(GROUPS, TimedTable if window and window.size else Table)
    groups = _Groups(ctx, by, Accumulators(values, ctx.state.setdefault("tallies", {}), table))
    windows = window.open(ctx, groups.accumulators) if window else None
    options = {"values": values, "by": by, "window": window}
    while earlier:
        aggregate_state.take_over(ctx, earlier.pop(0), options, groups.accumulators, windows)
    if window and windows:
        await in_windows(ctx, groups, windows, window)
    else:
        await _over_all(ctx, groups)
    await ctx.emit(Values([], header=_header(by, values, window)))


@task(role="transform")
async def combine(
    ctx: RecordContext, values: dict[str, str], by: Names, window: None = None
) -> None:
    """Sums records ahead of the exchange, where that is exact, and passes on any other batch."""
    keep_fixed(ctx, by=by, values=values)
    accumulators = Accumulators(values, ctx.state.setdefault("tallies", {}))
    fields = [*by, *accumulators.fields]

    async def flush() -> None:
        sums = [[fields_of(key, by), accumulators.take_parts(key)] for key in [*accumulators.rows]]
        await ctx.emit(PartialAggregates(sums))

    async for batch in record_batches(ctx):
        batch.columns(fields)  # all in one pass
        ctx.look_for(fields, batch)
        keys, unfit = keys_of(batch, by)
        if not (unfit or field_names.objection(by, batch)) and (
            columns := accumulators.read_whole(batch)
        ):
            accumulators.add(keys, columns)
        else:
            await ctx.emit(batch)
        if len(accumulators.rows) > MAX_GROUPS:
            await flush()
    await flush()


class _Groups:
    """Reads batches into columns, and sends finished groups as rows."""

    def __init__(self, ctx: RecordContext, by: Sequence[str], accumulators: Accumulators) -> None:
        self.by, self.accumulators = by, accumulators
        self._ctx = ctx
        self.fields = [*by, *accumulators.fields]

    async def read(self, batch: Records, problems: Problems, *extra: Column) -> list[Column]:
        batch.columns(self.fields)  # all in one pass
        self._ctx.look_for(self.fields, batch)
        if objection := field_names.objection(self.by, batch):
            raise TaskError(f"by: {objection}")
        keys, unfit = keys_of(batch, self.by)
        for row in unfit:
            problems.setdefault(row, f"a list or a record cannot name a group: {keys[row]!r:.80}")
        columns = [keys, *extra, *self.accumulators.read(batch, problems)]
        if not problems:
            return columns
        await self._ctx.reject_all(batch.rejects(problems))
        good = [row not in problems for row in range(len(batch))]
        return [list(compress(column, good)) for column in columns]

    async def close(self, windows: Windows, watermark: float) -> None:
        await self.send(
            {name: as_text(at, windows.zone) for name, at in zip(BOUNDS, bounds, strict=True)}
            | fields_of(key, self.by)
            | values
            for key, *bounds, values in windows.close(watermark)
        )

    async def send(self, rows: Iterator[dict[str, Any]]) -> None:
        """Taking a row must remove it from the state."""
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            self._ctx.lineage = 0
            await self._ctx.emit(some)
            await self._ctx.safe_point()


async def _over_all(ctx: RecordContext, groups: _Groups) -> None:
    accumulators = groups.accumulators
    if not (groups.by or ctx.resumed):
        accumulators.begin(())  # as in SQL, an empty input has a count too
    async for batch in record_batches(ctx):
        if isinstance(batch, PartialAggregates):
            for key, (_, parts) in zip(keys_of(batch, groups.by).values, batch.items, strict=True):
                accumulators.absorb(key, parts)
        else:
            keys, *values = await groups.read(batch, {})
            accumulators.add(keys, values)
    await groups.send(
        fields_of(key, groups.by) | accumulators.pop(key) for key in list(accumulators.rows)
    )


def _header(by: Iterable[str], values: Iterable[str], window: Window | None) -> list[str]:
    return [*(BOUNDS if window else ()), *by, *values]


def _check(by: Sequence[str], values: Mapping[str, str], window: Window | None) -> None:
    if not values:
        raise OptionError("values", "name at least one, as in {n: count()}")
    if objection := field_names.objection(by):
        raise OptionError("by", objection)
    for name in (header := _header(by, values, window)):
        if header.count(name) > 1:
            option = "values" if name in values else "by"
            raise OptionError(option, f'the output would have two fields called "{name}"')
    for name, text in values.items():
        with blaming(f"values.{name}"):
            Accumulator(text, {})
    if window:
        window.check()
