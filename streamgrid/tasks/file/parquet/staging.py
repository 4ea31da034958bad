"""Stages the rows of a Parquet file in a form that can be cut back to any checkpoint.

Each batch is a line of JSON, with its number of `rows` and an array for each column that it has,
under that column's number. That and these keys of the saved state are a stored format:

types       the type of each column, in the order of their numbers
published   the columns that the file is to have, where files before it have a say in that
rows        how many rows there are
longest     the length of the longest line
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamgrid.records.batch import Problems, Records
from streamgrid.records.columns.schema import MAX_COLUMNS, Schema
from streamgrid.records.columns.types import MIXED, NULL, Type, widened
from streamgrid.records.columns.values import TypeName, as_json
from streamgrid.records.formats.encoder import Encoder, WriteOptions
from streamgrid.records.formats.options import check_table, refuse_unused
from streamgrid.records.timestamps import Timestamps


@dataclass(frozen=True)
class ParquetOptions(WriteOptions):
    types: Mapping[str, TypeName] | None = None

    def __post_init__(self) -> None:
        refuse_unused(self, self.format, ("delimiter", "escape_formulas"))
        check_table(None, self.columns)


class RowStager(Encoder):
    def __init__(self, options: ParquetOptions, saved: dict[str, Any]) -> None:
        super().__init__(options, saved)
        self._schema = Schema(
            saved.setdefault("types", {}),
            options.types or {},
            Timestamps(),
            lambda name: not options.columns or name in options.columns,
            may_mix=True,
        )
        self._schema.expect(options.columns or options.types or ())

    def encode(self, batch: Records, problems: Problems) -> bytes:
        columns = self._schema.admit(batch, problems)
        if not (rows := len(batch) - len(problems)):
            return b""
        arrays = (
            b',"%d":[%b]' % (number, as_json(columns[name]))
            for number, name in enumerate(self._schema.types)
            if name in columns
        )
        line = b'{"rows":%d%b}\n' % (rows, b"".join(arrays))
        self._saved["longest"] = max(self._saved.get("longest", 0), len(line))
        self._saved["rows"] = self._saved.get("rows", 0) + rows
        return line

    def header(self) -> bytes:
        return b""


def carry_on(earlier: dict[str, Type], saved: dict[str, Any]) -> None:
    """Gives a complete file the columns of the `earlier` ones, and adds its own to those.

    So the files of a series can be read as one table. A mixture of types is not handed on.
    """
    own: dict[str, Type] = saved["types"]
    if len(earlier.keys() | own.keys()) > MAX_COLUMNS:
        earlier.clear()
    for name, kind in own.items():
        both = widened(before := earlier.get(name, NULL), kind)
        earlier[name] = before if kind == MIXED else kind if both == MIXED else both
    saved["published"] = earlier | {name: kind for name, kind in own.items() if kind == MIXED}
