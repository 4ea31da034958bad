"""`lookup`, which adds fields from a table that is shipped with the job. It has no state."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.options import Names
from streamgrid.api.plan_hints import FOLDER, PlanHints, Traits
from streamgrid.api.record_context import RecordContext
from streamgrid.child_process import FILES
from streamgrid.errors import OptionError, TaskError, cause_of
from streamgrid.records.batch import Problems, Records, Values
from streamgrid.records.formats.csv.column_types import TypeInference
from streamgrid.records.formats.decoder import Decoder
from streamgrid.records.formats.options import CellType, DecimalMark, ReadOptions
from streamgrid.records.lookup_table import LookupTable
from streamgrid.tasks.input_checks import blaming, gather, record_batches

_FORMATS = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@dataclass(frozen=True)
class _Options:
    file: str
    match: Mapping[str, str]
    fields: list[str] | None
    rename: Mapping[str, str] | None
    encoding: str
    delimiter: str | None
    decimal: DecimalMark | None
    header_line: int | None
    columns: list[str] | None
    types: dict[str, CellType] | None

    def table(self, read: Callable[[str], bytes]) -> LookupTable:
        """Raises OptionError."""
        if not self.match:
            raise OptionError("match", "name a field and its column, as in {client: address}")
        try:
            rows = self._rows(read(self.file))
        except OSError as error:
            raise OptionError("file", f"cannot read {self.file}: {cause_of(error)}") from None
        with blaming("file"):
            return LookupTable(rows, [*self.match.values()], self.fields, self.rename or {})

    def _rows(self, data: bytes) -> Records:
        format = _FORMATS.get(PurePosixPath(self.file).suffix.lower(), "csv")
        reading = ReadOptions(
            format,
            self.encoding,
            delimiter=self.delimiter,
            decimal=self.decimal,
            header_line=self.header_line,
            columns=self.columns,
            types=self.types,
        )
        try:
            inference = TypeInference({})
            if format == "csv":
                Decoder(reading, self.file, {}, {}).count(data, inference, last=True)
            kinds = inference.kinds()
            for column in self.match.values():
                kinds[column] = "text"
            rows, rejects = Decoder(reading, self.file, {}, kinds).feed(data, last=True)
        except TaskError as error:
            raise OptionError("file", str(error)) from None
        if rejects:
            raise OptionError("file", f"{self.file}:{rejects[0].line}: {rejects[0].reason}")
        return rows


def _hints(options: Mapping[str, Any]) -> PlanHints:
    gather(_Options, options).table(lambda name: Path(options[FOLDER], name).read_bytes())
    return PlanHints("records", "records", fields=tuple(options["match"]))


@with_hints(_hints, Traits(ships="file"))
@task(role="transform")
async def lookup(
    ctx: RecordContext,
    file: str,
    match: dict[str, str],
    fields: Names | None = None,
    rename: dict[str, str] | None = None,
    missing: Literal["reject", "keep", "drop"] = "reject",
    encoding: str = "utf-8",
    delimiter: str | None = None,
    decimal: DecimalMark | None = None,
    header_line: int | None = None,
    columns: list[str] | None = None,
    types: dict[str, CellType] | None = None,
) -> None:
    """Adds to each record the fields of its row in a CSV or JSON file."""
    options = _Options(
        file, match, fields, rename, encoding, delimiter, decimal, header_line, columns, types
    )
    table, has_warned = options.table(_read_shipped), False
    async for batch in record_batches(ctx):
        problems: Problems = {}
        keys = [*zip(*batch.columns([*match]), strict=True)]
        ctx.look_for([*match], batch)
        misses = _fill(table, keys, records := batch.decoded(), problems)
        if missing == "reject":
            advice = "if such records are expected, set missing to keep or drop"
            problems |= {row: f"{table.explain_miss(keys[row])}; {advice}" for row in misses}
        elif misses and not has_warned:
            has_warned, fate = True, "dropped" if missing == "drop" else "passed on as they are"
            ctx.warn(f"{table.explain_miss(keys[misses[0]])}; such records are {fate}")
        header = batch.header and [*dict.fromkeys([*batch.header, *table.fields])]
        output = Values(records, batch.source, batch.lines, header, batch.modified)
        await ctx.reject_all(batch.rejects(problems))
        dropped = dict.fromkeys(misses if missing == "drop" else (), "")
        await ctx.emit(output.without(problems | dropped))


def _fill(table: LookupTable, keys: list[Any], records: list[Any], problems: Problems) -> list[int]:
    """Returns the rows of the records that found nothing."""
    misses = []
    for row, (key, record) in enumerate(zip(keys, records, strict=True)):
        try:
            found = table.find(key)
        except ValueError as error:
            problems[row] = f"it cannot be looked up: {error}"
            continue
        if found is None:
            misses.append(row)
            found = {name: None for name in table.fields if name not in record}
        record.update(found)
    return misses


def _read_shipped(name: str) -> bytes:
    """The name is the submitter's, so it must not lead to any other file of the worker."""
    path = PurePosixPath(name)
    if FILES not in os.environ or path.is_absolute() or ".." in path.parts:
        raise OptionError("file", f"{name} is not among the files in ${FILES}, which came with it")
    return Path(os.environ[FILES], name).read_bytes()
