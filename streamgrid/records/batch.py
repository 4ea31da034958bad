"""Batches of records that know where they came from, and decode no more than is asked for.

Invariant: `JsonLines` answers every question just as `Values` would of the decoded lines.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from functools import cached_property
from io import BytesIO
from itertools import compress
from typing import Any, NamedTuple, Self

from streamgrid.errors import TaskError
from streamgrid.records.formats import json_lines
from streamgrid.records.number_spelling import BASES

Column = list[Any]
Problems = dict[int, str]
"""What is wrong with a batch's bad records, by row."""
_ROWS = list(range(2**14))
"""Going through these row numbers takes a third of the time that making them does."""


class Reject(NamedTuple):
    reason: str
    record: Any
    """The record, or its bytes if it could not be read."""
    source: str = ""
    line: int | None = None


class Records(ABC):
    def __init__(
        self,
        items: list[Any],
        source: str = "",
        lines: Sequence[int] = (),
        header: Sequence[str] = (),
        modified: float | None = None,
    ) -> None:
        self.items = items
        self.source = source
        """The file, or the stream, that the records were read from."""
        self.lines = lines
        """The line of the source on which each record begins. Empty if that is not known."""
        self.header = header
        """The columns of the records' table. With a header, even an empty batch is sent."""
        self.modified = modified
        """When the file was last written, in seconds since 1970. None if there is no file."""
        self._columns: dict[str, Column] = {}

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: slice) -> Self:
        part = type(self)(
            self.items[rows], self.source, self.lines[rows], self.header, self.modified
        )
        part._columns = {name: column[rows] for name, column in self._columns.items()}
        return part

    def select(self, mask: Sequence[object]) -> Self:
        rows = [*compress(_ROWS if len(self) <= len(_ROWS) else range(len(self)), mask)]
        if len(rows) == len(self):
            return self

        if isinstance(lines := self.lines, range) and lines:  # which is slow to index
            first = lines.start
            lines = [first + row for row in rows]
        elif lines:
            lines = [lines[row] for row in rows]
        items = [*compress(self._each_item(), mask)]
        part = type(self)(items, self.source, lines, self.header, self.modified)
        part._columns = {name: [each[row] for row in rows] for name, each in self._columns.items()}
        return part

    def joined(self, other: "Records") -> Self | None:
        """Both batches as one, or None unless they are of one kind and source."""
        is_alike = type(other) is type(self) and other.source == self.source
        if not is_alike or bool(other.lines) != bool(self.lines):
            return None
        lines = [*self.lines, *other.lines]
        return type(self)(self.items + other.items, self.source, lines, self.header, other.modified)

    def without(self, rows: Problems) -> Self:
        return self.select([row not in rows for row in range(len(self))]) if rows else self

    def columns(self, fields: Sequence[str]) -> list[Column]:
        """A missing field is None. The columns are shared, so leave them as they are.

        A name with dots is the field of that very name, or else a path into nested records.
        """
        if missing := tuple(name for name in top_level(fields) if name not in self._columns):
            self._columns |= self._extract(missing)
        return [self._nested(name) if "." in name else self._columns[name] for name in fields]

    def rejects(self, problems: Problems) -> list[Reject]:
        return [
            Reject(
                reason, self[row : row + 1].decoded()[0], self.source, *self.lines[row : row + 1]
            )
            for row, reason in sorted(problems.items())
        ]

    @abstractmethod
    def decoded(self) -> list[Any]:
        """Records whose fields the caller may set."""

    @abstractmethod
    def _extract(self, names: tuple[str, ...]) -> dict[str, Column]: ...

    def _each_item(self) -> Iterable[Any]:
        return self.items

    def _nested(self, name: str) -> Column:
        root, *steps = name.split(".")
        found = self._columns[root]
        for step in steps:
            found = [item_of(value, step) for value in found]
        pairs = zip(self._columns[name], found, strict=True)
        return [inner if flat is None else flat for flat, inner in pairs]


class Values(Records):
    """A batch whose items are the records themselves."""

    def decoded(self) -> list[Any]:
        return [item.copy() if type(item) is dict else item for item in self.items]

    def _extract(self, names: tuple[str, ...]) -> dict[str, Column]:
        try:
            return {name: [item.get(name) for item in self.items] for name in names}
        except AttributeError:
            stray = next(item for item in self.items if not isinstance(item, dict))
            raise TaskError(f"{stray!r:.80} has no fields; send records that are dicts") from None


class PartialAggregates(Values):
    """What a combiner has summed. Each item is a pair: a group's fields, and its accumulators."""

    def _extract(self, names: tuple[str, ...]) -> dict[str, Column]:
        return Values([fields for fields, _ in self.items])._extract(names)


class JsonLines(Records):
    """Each item is a JSON object in UTF-8, with a newline at its end and nowhere else.

    It holds its items, its text or both, and makes the one from the other when that is asked for.
    """

    @classmethod
    def of(cls, text: bytes) -> Self:
        batch = cls([])
        batch.text = text
        return batch.compact()

    def __len__(self) -> int:
        return len(self.lines or self.items)

    def compact(self) -> Self:
        """Keeps only the text. Lines that wait in a queue cost more than splitting it again."""
        _ = self.text
        vars(self).pop("items", None)
        return self

    @cached_property
    def items(self) -> list[bytes]:  # type: ignore[override]
        return BytesIO(self.text).readlines()

    @cached_property
    def text(self) -> bytes:
        """All the lines, joined. Whoever has that text already may set it."""
        return b"".join(self.items)

    def check(self, fields: Iterable[str]) -> bool:
        """Whether all lines are plainly objects. The pass also gets the columns of `fields`."""
        columns = json_lines.read_fields(self.items, top_level(fields))
        self._columns |= columns or {}
        return columns is not None

    def decoded(self) -> list[Any]:
        return json_lines.read_all(self.text)

    def _extract(self, names: tuple[str, ...]) -> dict[str, Column]:
        return json_lines.read_fields(self.text, names) or Values(self.decoded())._extract(names)

    def _each_item(self) -> Iterable[bytes]:
        return self.items if "items" in vars(self) else BytesIO(self.text)


def top_level(fields: Iterable[str]) -> tuple[str, ...]:
    """The keys of a record on which these fields depend."""
    return tuple(dict.fromkeys(key for name in fields for key in (name, name.partition(".")[0])))


def item_of(value: Any, key: Any) -> Any:
    """`value[key]`, or a part of a date; None if there is none."""
    if isinstance(value, date | time | timedelta):
        return None if callable(part := getattr(value, key, None)) else part
    try:
        return value[key]
    except (LookupError, TypeError):
        return None


def types_in(column: Column) -> set[type]:
    """Where all values are whole numbers, `int` stands for `bool` too.

    Summing or joining a column tells its types several times sooner than asking each value.
    """
    with suppress(TypeError, ArithmeticError):
        if column and type(column[0]) is int and type(sum(column)) is int:
            return {int}
        if column and type(column[0]) is str:
            "".join(column)
            return {str}
    return {BASES.get(kind, kind) for kind in set(map(type, column))}


def without_nan(column: Column) -> Column:
    return [value if value == value else None for value in column]
