"""Counts, sums, extremes and means for each group. Missing values are passed over, as in SQL."""

import ast
import operator
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from streamgrid.errors import suggest
from streamgrid.records.batch import Column, Problems, Records
from streamgrid.records.expressions import Expression, parse
from streamgrid.records.keys import without_nan

Table = dict[Hashable, Any]

_NUMBERS = ({"bool", "int", "float"}, {"bool", "int", "Decimal"})
_ORDERED = (*_NUMBERS, {"str"}, {"datetime"}, {"date"}, {"timedelta"})
_MIXTURES = {"count": (), "sum": _NUMBERS, "mean": _NUMBERS, "min": _ORDERED, "max": _ORDERED}
"""The sets of types that each function can combine."""
_TABLES = {"mean": ("sum", "count")}
_MERGES: dict[str, Callable[[Any, Any], Any]] = {"min": min, "max": max}


class Tally:
    """One entry of `values`, such as `sum(bytes)`. Raises ValueError."""

    def __init__(self, text: str, saved: dict[str, Any]) -> None:
        match parse(re.sub(r"^\s*count\(\s*\*\s*\)\s*$", "count()", text)):
            case ast.Call(ast.Name("count"), [], []):
                self._function, self.argument = "count", None
            case ast.Call(ast.Name(name), [argument], []) if name in _MIXTURES:
                self._function, self.argument = name, Expression(ast.unparse(argument))
            case ast.Call(ast.Name(name)) if name not in _MIXTURES:
                known = "mean" if name in ("avg", "average") else name
                raise ValueError(f'there is no aggregate "{name}"; {suggest(known, _MIXTURES)}')
            case _:
                raise ValueError(
                    f"`{text:.80}` should be count(), or one of count, sum, min, max and mean of "
                    "an expression, as in sum(bytes)"
                )
        self._text = text
        self._types: set[str] = saved.setdefault("types", set())
        names = _TABLES.get(self._function, (self._function,)) if self.argument else ()
        self._tables: dict[str, Table] = {name: saved.setdefault(name, {}) for name in names}

    def read(self, batch: Records, problems: Problems) -> Column:
        """What `add` takes, once the rows with problems are out."""
        values = self.argument(batch, problems) if self.argument else batch.items
        if not self._tables:
            return values
        if float in (kinds := set(map(type, values))):
            values = without_nan(values)
        if self._function != "count" and not self._admits(*kinds):
            for row, value in enumerate(values):
                if row not in problems and not self._admits(type(value)):
                    problems[row] = self._explain(value)
        return values

    def add(self, groups: Sequence[Hashable], values: Column) -> None:
        for name, table in self._tables.items():
            get, pairs = table.get, zip(groups, values, strict=True)
            if name == "sum":
                for group, value in pairs:
                    if value is not None:
                        table[group] = get(group, 0) + value
            elif name == "count":
                for group, value in pairs:
                    table[group] = get(group, 0) + (value is not None)
            else:
                beats = operator.lt if name == "min" else operator.gt
                for group, value in pairs:
                    if value is not None and (group not in table or beats(value, table[group])):
                        table[group] = value

    def merge(self, group: Hashable, into: Hashable) -> None:
        for name, table in self._tables.items():
            if (value := table.pop(group, None)) is not None:
                merge = _MERGES.get(name, operator.add)
                table[into] = merge(table[into], value) if into in table else value

    def pop(self, group: Hashable, rows: int) -> Any:
        found = {name: table.pop(group, None) for name, table in self._tables.items()}
        if self._function == "mean":
            return found["sum"] / found["count"] if found["count"] else None
        return found.get("count", rows) or 0 if self._function == "count" else found[self._function]

    def _admits(self, *kinds: type) -> bool:
        types = self._types | {kind.__name__ for kind in kinds if kind is not type(None)}
        if admitted := any(types <= mixture for mixture in _MIXTURES[self._function]):
            self._types |= types
        return admitted

    def _explain(self, value: Any) -> str:
        after = f" after {' and '.join(sorted(self._types))} values" if self._types else ""
        hint = "; int() and float() turn text into a number" if isinstance(value, str) else ""
        return f"`{self._text}` cannot take {value!r:.60}{after}{hint}"


class Tallies:
    """A row of named tallies for each group."""

    def __init__(self, texts: Mapping[str, str], saved: dict[str, Any]) -> None:
        self.rows: Counter[Hashable] = saved.setdefault("rows", Counter())
        """How many records each group has, oldest group first."""
        own = saved.setdefault("values", {})
        self._tallies = {
            name: Tally(text, own.setdefault(name, {})) for name, text in texts.items()
        }

    @property
    def fields(self) -> list[str]:
        arguments = (tally.argument for tally in self._tallies.values())
        return [name for argument in arguments if argument for name in argument.fields]

    def read(self, batch: Records, problems: Problems) -> list[Column]:
        return [tally.read(batch, problems) for tally in self._tallies.values()]

    def add(self, groups: Sequence[Hashable], columns: Sequence[Column]) -> None:
        self.rows.update(groups)
        for tally, column in zip(self._tallies.values(), columns, strict=True):
            tally.add(groups, column)

    def merge(self, group: Hashable, into: Hashable) -> None:
        self.rows[into] += self.rows.pop(group, 0)
        for tally in self._tallies.values():
            tally.merge(group, into)

    def pop(self, group: Hashable) -> dict[str, Any]:
        rows = self.rows.pop(group)
        return {name: tally.pop(group, rows) for name, tally in self._tallies.items()}
