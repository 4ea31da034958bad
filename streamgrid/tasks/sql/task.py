"""`sql`: its options, and what it tells the loader."""

import asyncio
from collections.abc import Mapping
from typing import Any

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.options import Names
from streamgrid.api.plan_hints import INPUTS, PlanHints
from streamgrid.api.record_context import RecordContext
from streamgrid.errors import OptionError
from streamgrid.records.columns.values import TypeName
from streamgrid.records.expressions import field_names
from streamgrid.tasks.input_checks import keep_fixed
from streamgrid.tasks.records.window_option import Window
from streamgrid.tasks.sql import require_duckdb
from streamgrid.units import Size

_LEAST_MEMORY = 32 * 2**20


def _hints(options: Mapping[str, Any]) -> PlanHints:
    by, window = tuple(options["by"] or ()), options["window"]
    _check(window, by, options["memory"])
    from streamgrid.tasks.sql import engine, query

    parsed = query.parse(options["query"])
    if options[INPUTS]:
        parsed.check_tables(options[INPUTS])
    engine.check(parsed, has_bounds=bool(window))
    timed = (window.time_field,) if window and window.time_field else ()
    return PlanHints(
        "records",
        "records",
        groups_by=by if window and window.gap else None,
        needs_key=True,
        event_time=bool(timed),
        keeps_late=bool(timed),
        begins_lineage=True,
    )


@with_hints(_hints)
@task(role="transform")
async def sql(
    ctx: RecordContext,
    query: str,
    window: Window | None = None,
    by: Names | None = None,
    types: dict[str, TypeName] | None = None,
    memory: Size = 2**30,
) -> None:
    """Runs a SELECT over the whole input, or over each window of time. Each input is a table."""
    _check(window, tuple(by or ()), memory)
    from streamgrid.tasks.sql.answering import Answering
    from streamgrid.tasks.sql.query import parse

    keep_fixed(ctx, by=by, window=window and window.essence)
    parsed = await asyncio.to_thread(parse, query)
    await Answering(ctx, parsed, window, by or [], types or {}, memory).run()


def _check(window: Window | None, by: tuple[str, ...], memory: int) -> None:
    require_duckdb("query")
    if window:
        window.check()
    if by and not (window and window.gap):
        raise OptionError("by", "it is for sessions, which window.gap sets; use GROUP BY")
    if objection := field_names.objection(by):
        raise OptionError("by", objection)
    if not _LEAST_MEMORY <= memory < 2**60:
        raise OptionError("memory", "it must be 32 MiB or more")
