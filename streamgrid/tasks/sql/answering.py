"""Holds the records of `sql`, and sends the answer for each window.

A window's rows stay in the state while its query runs, and are replaced by the whole answer before
any of that is sent. So the task can be saved at any stage, and no answer is part of one run and
part of another. These keys of its state are a stored format:

tables   the type of each field of each table
names    the fields that are held, in lower case, or None for all
closed   the window whose query is running: its chunks, the fields that its rows get, its bounds
header   the columns of the latest answer
ended    the query over the whole input has been begun

The table "answer" has the batches that are still to be sent, by number.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

from streamgrid.api.record_context import RecordContext
from streamgrid.errors import BadRecordError, TaskError
from streamgrid.records.batch import Column, Problems, Records, Values
from streamgrid.records.columns.schema import Schema
from streamgrid.records.columns.types import NULL, widened
from streamgrid.records.columns.values import DECLARED, TypeName
from streamgrid.records.keyed.tables import Table, TimedTable
from streamgrid.records.partitioning import fields_of, keys_of
from streamgrid.records.timestamps import Timestamps, as_datetime, as_text
from streamgrid.records.windowing.watermarks import Live, Tick
from streamgrid.records.windowing.windows import Windows
from streamgrid.tasks.compression import zstd
from streamgrid.tasks.input_checks import refuse_bytes
from streamgrid.tasks.records.window_option import BOUNDS, Window
from streamgrid.tasks.records.windowed import in_windows, warn_once
from streamgrid.tasks.sql.database import interruptibly
from streamgrid.tasks.sql.engine import Engine
from streamgrid.tasks.sql.held_rows import Claim, HeldRows
from streamgrid.tasks.sql.layout import Tables
from streamgrid.tasks.sql.query import Query
from streamgrid.units import format_size


class Answering:
    def __init__(
        self,
        ctx: RecordContext,
        query: Query,
        window: Window | None,
        by: Sequence[str],
        types: Mapping[str, TypeName],
        memory: int,
    ) -> None:
        self.fields = [*by]
        self._ctx, self._query, self._window = ctx, query, window
        self._declared, self._memory = types, memory
        self._held = HeldRows(ctx, TimedTable if window and window.size else Table)
        self._answer = ctx.table("answer", Table)
        self._tables: Tables = ctx.state.setdefault("tables", {})
        self._names = None if query.takes_all else {name.lower() for name in query.names}
        self._schemas: dict[str, Schema] = {}
        self._engine: Engine | None = None

    async def run(self) -> None:
        self._refuse_other_fields()
        self._refuse_narrower_types()
        try:
            await self._send_answer()
            if self._window:
                windows = self._window.open(self._ctx, self._held)
                await in_windows(self._ctx, self, windows, self._window)
            else:
                await self._over_all()
        finally:
            if self._engine:
                await asyncio.to_thread(self._engine.connection.close)
        await self._ctx.emit(Values([], header=self._ctx.state.get("header", ())))

    async def read(self, batch: Records, problems: Problems, *extra: Column) -> list[Column]:
        if self._held.size > self._memory:
            raise self._out_of_memory("the records that it holds take")
        keys, unfit = keys_of(batch, self.fields)
        self._ctx.look_for(self.fields, batch)
        for row in unfit:
            problems.setdefault(row, f"a list or a record cannot name a group: {keys[row]!r:.80}")
        table = self._ctx.input.origin.lower()
        columns = self._schema_of(table).admit(batch, problems)
        self._held.offer(table, count := len(batch) - len(problems), columns)
        await self._ctx.reject_all(batch.rejects(problems))
        good = [row not in problems for row in range(len(batch))]
        return [*([*compress(column, good)] for column in (keys, *extra)), [*range(count)]]

    async def close(self, windows: Windows, watermark: float) -> None:
        for key, start, end, held in windows.close(watermark):
            bounds = dict(zip(BOUNDS, (start, end), strict=True))
            fields = {name: as_text(at, windows.zone) for name, at in bounds.items()}
            await self._ask(held, fields | fields_of(key, self.fields), bounds)

    async def _over_all(self) -> None:
        ctx = self._ctx
        async for event in ctx.events:
            refuse_bytes(ctx, event)
            if isinstance(event, Records):
                keys, *rows = await self.read(event, {})
                self._held.add(keys, rows)
            elif isinstance(event, Tick) and event.source_event == Live(is_guess=False):
                raise BadRecordError(
                    "its input never ends, so its query would never run; "
                    "add a window, as in window: {size: 1min}"
                )
        if not ctx.state.get("ended"):
            ctx.state["ended"] = True
            await self._ask(self._held.pop(()), {}, {})

    async def _ask(self, held: Claim, fields: dict[str, Any], bounds: dict[str, int]) -> None:
        self._ctx.state["closed"] = held, fields, bounds
        await self._send_answer()

    async def _send_answer(self) -> None:
        ctx, answer = self._ctx, self._answer
        if "closed" in ctx.state:
            held, fields, bounds = ctx.state["closed"]
            batches = await ctx.wait(self._compute(held, fields, bounds))
            self._held.forget(held)
            answer.before_write(range(len(batches)))
            answer.rows.update(enumerate(batches))
            del ctx.state["closed"], batches
            self._take_note(fields)
        for number in sorted(answer.rows):
            records = ctx.unpack(zstd.decompress(answer.rows[number]))
            answer.remove(number)
            ctx.lineage = 0
            await ctx.emit(records)
            await ctx.safe_point()

    async def _compute(
        self, held: Claim, fields: dict[str, Any], bounds: dict[str, int]
    ) -> list[bytes]:
        """This changes no state, since the task may be saved while it runs."""
        if not self._engine:
            zone = self._window.timezone if self._window else "UTC"
            self._engine = await asyncio.to_thread(Engine, self._query, self._memory, zone)
        known = {table: dict(types) for table, types in self._tables.items()}
        answer = self._engine.run(known, self._held.chunks(held), bounds)
        return await interruptibly(
            self._engine.connection, partial(self._pack, answer, fields, bounds)
        )

    def _pack(
        self, answer: Iterable[list[dict[str, Any]]], fields: dict[str, Any], bounds: dict[str, int]
    ) -> list[bytes]:
        batches, size = [], 0
        moments = {name: as_datetime(at) for name, at in bounds.items()}
        try:
            for own in answer:
                records = [fields | record for record in own] if fields else own
                for name in moments.keys() & own[0].keys():
                    for record in records:
                        if record[name] == moments[name]:
                            record[name] = fields[name]
                batches.append(zstd.compress(self._ctx.pack(records), 1))
                if (size := size + len(batches[-1])) > self._memory:
                    raise self._out_of_memory("the answer to its query takes")
        except MemoryError:
            raise self._out_of_memory("its query needs") from None
        return batches

    def _take_note(self, fields: Mapping[str, Any]) -> None:
        assert self._engine
        self._ctx.state["header"] = [*dict.fromkeys([*fields, *self._engine.header])]
        for table in sorted(self._tables.keys() & self._query.tables.keys()):
            made_up = self._engine.tables[table].keys() - self._tables[table].keys()
            for name in sorted(made_up - fields.keys()):
                problem = f'no record of "{table}" has had a field "{name}" so far, so it is NULL'
                warn_once(self._ctx, f"{table} {name}", problem)

    def _schema_of(self, table: str) -> Schema:
        if table not in self._query.tables:
            raise TaskError(f'its query makes no use of the input "{table}"; remove that')
        if table not in self._schemas:
            window, names = self._window or Window(), self._names
            schema = self._schemas[table] = Schema(
                self._tables.setdefault(table, {}),
                self._declared,
                Timestamps(None, window.timezone),
                lambda name: names is None or name.lower() in names,
                may_mix=False,
            )
            if window.time_field:
                schema.read_times(
                    window.time_field, Timestamps(window.time_format, window.timezone)
                )
        return self._schemas[table]

    def _refuse_other_fields(self) -> None:
        """A job may be resumed with another query, if that needs no field which was let go."""
        held, names = self._ctx.state.get("names"), self._names
        if self._held.size and held is not None and (names is None or names - held):
            new = "all fields" if names is None else f'"{min(names - held)}"'
            raise BadRecordError(
                f"its query now uses {new}, which it did not keep of the records that it holds; "
                "change that back, or start the job afresh"
            )
        self._ctx.state["names"] = names

    def _refuse_narrower_types(self) -> None:
        """`types` converts records as they come, and DuckDB would round those that are held."""
        narrow = {name: kind for name, kind in self._declared.items() if kind in ("int", "bool")}
        for types in self._tables.values() if self._held.size else ():
            for name, kind in narrow.items():
                if widened(types.get(name, NULL), DECLARED[kind]) != DECLARED[kind]:
                    raise BadRecordError(
                        f'the records that it holds have values of "{name}" that are no {kind}; '
                        "change types back, or start the job afresh"
                    )

    def _out_of_memory(self, what: str) -> BadRecordError:
        window = self._window
        if not window:
            other = "add a window"
        elif window.time_field and window.lateness is None:
            other = "set window.lateness, so that windows close before a finite input ends"
        else:
            other = "shorten the window"
        return BadRecordError(
            f"{what} more than its memory of {format_size(self._memory)}; "
            f"raise memory, filter the records first, or {other}"
        )
