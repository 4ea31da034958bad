"""The columns of a table, which grow in number and widen in type as records come."""

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from itertools import chain, compress
from typing import Any

from streamgrid.records.batch import Column, Problems, Records, Values
from streamgrid.records.columns import values
from streamgrid.records.columns.types import (
    MAX_DIGITS,
    MIXED,
    MOMENT,
    NULL,
    TEXT,
    TIME_TEXT,
    Type,
    as_sql,
    type_of,
    widened,
)
from streamgrid.records.columns.values import DECLARED, UNFIT, Convert, TypeName
from streamgrid.records.timestamps import Timestamps

MAX_COLUMNS = 2000

_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[-+]\d\d:[0-5]\d)", re.ASCII)


class Schema:
    """Invariant: `types` holds every value that `admit` has returned; no bad one widens it."""

    def __init__(
        self,
        types: dict[str, Type],
        declared: Mapping[str, TypeName],
        timestamps: Timestamps,
        wants: Callable[[str], bool],
        *,
        may_mix: bool,
    ) -> None:
        """Without `may_mix`, a record is bad if a field of it would make its column MIXED."""
        self.types = types
        self._converters: dict[str, Convert] = {
            name: values.converter(kind, timestamps) for name, kind in declared.items()
        }
        self._declared = {name: DECLARED[kind] for name, kind in declared.items()}
        self._wants, self._may_mix = wants, may_mix

    def read_times(self, name: str, timestamps: Timestamps) -> None:
        """Reads this field's text as times. Its numbers too, if it is declared a timestamp."""
        convert = values.converter("timestamp", timestamps)
        if self._declared.get(name) == MOMENT:
            self._converters[name] = convert
        elif name not in self._declared:
            self._converters[name] = lambda each: convert(each) if isinstance(each, str) else each

    def admit(self, batch: Records, problems: Problems) -> dict[str, Column]:
        """The simplified columns of the records that have no problem, old or new."""
        self.expect(batch.header)
        records = batch.items if isinstance(batch, Values) else batch.decoded()
        if not problems:
            try:
                return self._take(records)
            except ValueError:
                pass
        for row, record in enumerate(records):
            try:
                if row not in problems:
                    self._take([record])
            except ValueError as error:
                problems[row] = str(error)
        good = [*compress(records, (row not in problems for row in range(len(records))))]
        return {name: self._simplified(name, good) for name in self._names_in(good)}

    def expect(self, names: Iterable[str]) -> None:
        """Adds columns that may never have a value."""
        for name in filter(self._wants, names):
            self.types.setdefault(name, self._declared.get(name, NULL))

    def _take(self, records: list[Any]) -> dict[str, Column]:
        """Takes all of the records, or raises ValueError and takes none."""
        columns = {name: self._simplified(name, records) for name in self._names_in(records)}
        if len(self.types.keys() | columns.keys()) > MAX_COLUMNS:
            raise ValueError(f"its fields would make more than {MAX_COLUMNS:,} columns")
        self.types |= {name: self._widened(name, column) for name, column in columns.items()}
        return columns

    def _names_in(self, records: list[Any]) -> list[str]:
        if not all(issubclass(each, dict) for each in set(map(type, records))):
            raise ValueError("a row of a table must be a dict")
        names = dict.fromkeys(chain.from_iterable(records))
        try:
            "".join(names).encode()
        except UNFIT:
            raise ValueError("the names of its fields must be text") from None
        return [*filter(self._wants, names)]

    def _simplified(self, name: str, records: list[Any]) -> Column:
        column = [record.get(name) for record in records]
        try:
            if convert := self._converters.get(name):
                column = [None if value is None else convert(value) for value in column]
            return values.simplified(column)
        except UNFIT as error:
            raise ValueError(f'its field "{name}" does not fit a column: {error}') from None

    def _widened(self, name: str, column: Column) -> Type:
        before = self.types.get(name, NULL)
        if name in self._declared:
            return self._declared[name]
        own = type_of(column)
        if own == TEXT and before in (NULL, TIME_TEXT, MOMENT) and _are_times(column):
            own = TIME_TEXT
        after = widened(before, own)
        if after == MIXED and before != MIXED and not self._may_mix:
            cause = f"has more than {MAX_DIGITS} digits"
            if own != MIXED:
                cause = f"does not fit the {as_sql(before):.60} of earlier records"
            raise ValueError(
                f'its field "{name}" {cause}; give it a type, as in types: {{{name}: text}}'
            )
        return after


def _are_times(texts: Column) -> bool:
    try:
        return all(
            _TIME.fullmatch(text) and datetime.fromisoformat(text).astimezone(UTC)
            for text in set(texts) - {None}
        )
    except (ValueError, OverflowError):
        return False
