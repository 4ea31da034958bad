"""A small table in which records find their rows, where text equals the number that it spells."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from streamgrid.errors import listing, suggest
from streamgrid.records.batch import Records
from streamgrid.records.parsing.field_types import as_number, spelling

Row = dict[str, Any]
Key = tuple[Any, ...]

_TRUTHS = ("true", "false")


class LookupTable:
    def __init__(
        self,
        rows: Records,
        columns: Sequence[str],
        wanted: Sequence[str] | None,
        rename: Mapping[str, str],
    ) -> None:
        """`columns` are the key, and by default all others are `wanted`. Raises ValueError."""
        self._name, self._columns = rows.source, columns
        if not rows:
            raise ValueError(f"{self._name} has no rows")
        known = dict.fromkeys(name for row in rows.decoded() for name in row)
        wanted = wanted or [name for name in known if name not in columns]
        fields = {rename.get(name, name): name for name in (*wanted, *rename)}
        if len(fields) < len({*wanted, *rename}):
            raise ValueError(f"two columns of {self._name} would have one name; change rename")
        for name in (*columns, *fields.values()):
            if name not in known and name.partition(".")[0] not in known:
                raise ValueError(f'{self._name} has no column "{name}"; {suggest(name, known)}')
        self.fields = [*fields]
        self._by_text: dict[Key, Row] = {}
        self._by_value: dict[Key, list[Row]] = {}
        lines: dict[Key, int] = {}
        every = zip(rows.lines, *rows.columns([*columns, *fields.values()]), strict=True)
        for line, *cells in every:
            key, row = cells[: len(columns)], dict(zip(fields, cells[len(columns) :], strict=True))
            if all(cell in (None, "") for cell in key):
                continue
            try:
                text = _as_text(key)
            except ValueError as error:
                raise ValueError(f"{self._name}:{line}: its key {error}") from None
            if self._by_text.setdefault(text, row) != row:
                raise ValueError(
                    f"{self._name} has {self._shown(text)} on both line {lines[text]} and line "
                    f"{line}; remove one, or match more columns"
                )
            if lines.setdefault(text, line) == line:
                self._by_value.setdefault(_as_values(text), []).append(row)
        if not self._by_text:
            raise ValueError(f"{self._name} has nothing in {listing(columns)}")

    def find(self, key: Key) -> Row | None:
        """A number that is spelt like no key finds an equal one. Raises ValueError."""
        text = _as_text(key)
        if (row := self._by_text.get(text)) is not None or {*map(type, key)} == {str}:
            return row
        rows = self._by_value.get(_as_values(text), [])
        if any(other != rows[0] for other in rows):
            raise ValueError(f"{self._name} has several rows that equal {self._shown(text)}")
        return rows[0] if rows else None

    def explain_miss(self, key: Key) -> str:
        text = _as_text(key)
        miss = f"{self._name} has no row with {self._shown(text)}"
        if near := self._by_looks.get(_as_it_looks(text)):
            return f"{miss}, but has {self._shown(near)}"
        return f"{miss} (its first has {self._shown(next(iter(self._by_text)))})"

    @cached_property
    def _by_looks(self) -> dict[Key, Key]:
        return {_as_it_looks(text): text for text in self._by_text}

    def _shown(self, text: Key) -> str:
        pairs = zip(self._columns, text, strict=True)
        return " and ".join(f"{name} {value!r:.60}" for name, value in pairs)


def _as_text(key: Sequence[Any]) -> Key:
    return tuple("" if value is None else spelling(value) for value in key)


def _as_values(text: Key) -> Key:
    return tuple(each.lower() if each.lower() in _TRUTHS else as_number(each) for each in text)


def _as_it_looks(text: Key) -> Key:
    return tuple(as_number(each.strip().casefold().lstrip("+0")) for each in text)
