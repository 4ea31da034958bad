"""Counts, sums, extremes and means for each group. Missing values are passed over, as in SQL."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from types import NoneType
from typing import Any, cast

from streamgrid.errors import suggest
from streamgrid.records.batch import Column, Problems, Records, types_in, without_nan
from streamgrid.records.expressions.compiler import Expression, parse
from streamgrid.records.keyed.tables import Table
from streamgrid.records.number_spelling import type_of

ByGroup = dict[Hashable, Any]

_NUMBERS = ({"bool", "int", "float"}, {"bool", "int", "Decimal"})
_ORDERED = (*_NUMBERS, {"str"}, {"datetime"}, {"naive datetime"}, {"date"}, {"timedelta"})
_MIXTURES = {"count": (), "sum": _NUMBERS, "mean": _NUMBERS, "min": _ORDERED, "max": _ORDERED}
"""The sets of types that each function can combine."""
_DELICATE = {"Decimal", "datetime"}
"""Types of which not every value can be combined with every other."""
_EXTREMES = "min", "max"
_MOST_DIGITS = 100_000
_INTEGERS = {bool, int, NoneType}
_WHOLE = {"count": {*_INTEGERS, str}, "sum": _INTEGERS, "mean": _INTEGERS}
_TABLES = {"sum": ("whole", "inexact"), "mean": ("whole", "inexact", "count")}
"""Whole numbers are summed apart from others, so that their order makes no difference."""

_NUMERAL = r"[-+]?+[0-9]++(?:\.[0-9]++)?+(?:[eE][-+][0-9]{1,3})?+"
_ONE_NUMERAL, _ANY_NUMERAL = re.compile(_NUMERAL), re.compile(rf"\n{_NUMERAL}\n")
_BEFORE_NUMERALS, _AFTER_NUMERALS = "+", ":"


class Accumulator:
    """The state of one entry of `values`, such as `sum(bytes)`. Raises ValueError."""

    def __init__(
        self, text: str, saved: dict[str, Any], column: Callable[[str], ByGroup] | None = None
    ) -> None:
        """Its values are in the dicts that `column` returns, or else in `saved`."""
        match parse(re.sub(r"^\s*count\(\s*\*\s*\)\s*$", "count()", text)):
            case ast.Call(ast.Name("count"), [], []):
                self.function, self.argument = "count", None
            case ast.Call(ast.Name("count"), [ast.Compare() as test], []):
                instead = f"sum({ast.unparse(test):.80})"
                raise ValueError(f"`{text:.80}` would count false as well; write {instead}")
            case ast.Call(ast.Name(name), [argument], []) if name in _MIXTURES:
                self.function, self.argument = name, Expression(ast.unparse(argument))
            case ast.Call(ast.Name(name)) if name not in _MIXTURES:
                known = "mean" if name in ("avg", "average") else name
                raise ValueError(f'there is no aggregate "{name}"; {suggest(known, _MIXTURES)}')
            case _:
                raise ValueError(
                    f"`{text:.80}` should be count(), or one of count, sum, min, max and mean of "
                    "an expression, as in sum(bytes)"
                )
        self._text = text
        self.types: set[str] = saved.setdefault("types", set())
        """The types of the values so far, which later values must mix with."""
        names = _TABLES.get(self.function, (self.function,)) if self.argument else ()
        self._tables = {
            name: column(name) if column else saved.setdefault(name, {}) for name in names
        }

    def read(self, batch: Records, problems: Problems) -> tuple[Column, set[str]]:
        """The column that `add` takes once the bad rows are out, and the types in that column."""
        values = self.argument(batch, problems) if self.argument else batch.items
        if not self._tables:
            return values, set()
        if float in (kinds := types_in(values)):
            kinds = types_in(values := without_nan(values))
        return values, {kind.__name__ for kind in kinds - {NoneType} if self.function != "count"}

    def can_mix(self, types: set[str]) -> bool:
        all_types = self.types | types
        return not types or any(all_types <= mixture for mixture in _MIXTURES[self.function])

    def objection_to(self, value: Any) -> str | None:
        if not (types := self.types_of(value)):
            return None
        if isinstance(value, Decimal) and not (
            value.is_finite() and value.adjusted() < _MOST_DIGITS
        ):
            return f"`{self._text}` cannot take {value!r:.60}, which is out of range"
        if self.can_mix(types):
            return None
        could_fit = any(types <= mixture for mixture in _MIXTURES[self.function])
        after = f" after {' and '.join(sorted(self.types))} values" if could_fit else ""
        hint = "; int() and float() turn text into a number" if isinstance(value, str) else ""
        return f"`{self._text}` cannot take {value!r:.60}{after}{hint}"

    def types_of(self, value: Any) -> set[str]:
        if value is None or self.function == "count":
            return set()
        is_naive = isinstance(value, datetime) and not value.tzinfo
        return {"naive datetime" if is_naive else type_of(value).__name__}

    def read_whole(self, batch: Records, problems: Problems) -> Column:
        """Like `read`, but any value that cannot be summed exactly is a problem."""
        values = self.argument(batch, problems) if self.argument else batch.items
        if self._tables and not types_in(values) <= _WHOLE[self.function]:
            problems[0] = "not whole"
        self.types.add("int")
        return values

    def add(self, groups: Sequence[Hashable], values: Column) -> bool:
        """Returns True if the accumulator had surely met all of these groups before."""
        all_known = False
        for name, table in self._tables.items():
            pairs = zip(groups, values, strict=True)
            if name in ("whole", "inexact"):
                is_whole, integers = name == "whole", self.types & {"bool", "int"}
                own = integers if is_whole else self.types - integers
                if own == self.types:
                    all_known = _add_up(table, pairs)
                elif own:
                    _add_up(table, (pair for pair in pairs if isinstance(pair[1], int) is is_whole))
            elif name == "count":
                for group, value in pairs:
                    table[group] = table.get(group, 0) + (value is not None)
            else:
                keep = _keep_text if "str" in self.types else _keep
                keep(table, groups, values, least=name == "min")
        return all_known

    def take_parts(self, group: Hashable) -> list[Any]:
        return [table.pop(group, None) for table in self._tables.values()]

    def absorb(self, group: Hashable, parts: Sequence[Any]) -> None:
        for (name, table), value in zip(self._tables.items(), parts, strict=True):
            if name in _EXTREMES:
                keep = _keep_ranked if isinstance(value, str) else _keep
                keep(table, [group], [value], least=name == "min")
            elif value is not None:
                table[group] = table[group] + value if group in table else value

    def pop(self, group: Hashable, rows: int) -> Any:
        tables = self._tables
        if self.function == "count":
            return tables["count"].pop(group, 0) if tables else rows
        if self.function in _EXTREMES:
            return tables[self.function].pop(group, None)
        whole, inexact = tables["whole"].pop(group, None), tables["inexact"].pop(group, None)
        if self.function == "sum" and inexact is None:
            return whole
        count = tables["count"].pop(group, None) if self.function == "mean" else None
        if not (parts := [part for part in (whole, inexact) if part is not None]):
            return None
        try:
            return _finish(parts, count)
        except OverflowError:  # a whole number that no float can hold
            return _finish([*map(Decimal, parts)], count)


def _finish(parts: Sequence[Any], count: int | None) -> Any:
    return sum(parts) if count is None else sum(parts) / count


def _add_up(table: ByGroup, pairs: Iterable[tuple[Hashable, Any]]) -> bool:
    """Returns False if it met a new group or a missing value."""
    plain = True
    for group, value in pairs:
        try:
            table[group] += value
        except (KeyError, TypeError):
            plain = False
            if value is not None:
                table[group] = 0 + value  # which makes a number of True
    return plain


class Accumulators:
    """A row of named accumulators for each group."""

    def __init__(
        self, texts: Mapping[str, str], saved: dict[str, Any], table: Table | None = None
    ) -> None:
        """With a `table` the groups are keyed state, and `saved` has only their values' types."""
        self.table = table or Table()
        self.rows: ByGroup = table.rows if table else saved.setdefault("rows", Counter())
        """Every group, oldest first. The numbers of records are kept up only for a `count()`."""
        own = saved.setdefault("values", {})
        self._accumulators = {
            name: Accumulator(text, own.setdefault(name, {}), _columns(table, name))
            for name, text in texts.items()
        }

    @property
    def fields(self) -> list[str]:
        arguments = (accumulator.argument for accumulator in self._accumulators.values())
        return [name for argument in arguments if argument for name in argument.fields]

    def read(self, batch: Records, problems: Problems) -> list[Column]:
        """Only a record that passes every check has a say in which types may follow it."""
        accumulators = self._accumulators.values()
        columns, types = zip(
            *(accumulator.read(batch, problems) for accumulator in accumulators), strict=True
        )
        pairs = list(zip(accumulators, types, strict=True))
        if problems or not all(each.can_mix(own) and not own & _DELICATE for each, own in pairs):
            self._check_each(columns, problems)
        else:
            for accumulator, own in pairs:
                accumulator.types |= own
        return list(columns)

    @property
    def are_additive(self) -> bool:
        return all(accumulator.function in _WHOLE for accumulator in self._accumulators.values())

    def read_whole(self, batch: Records) -> list[Column] | None:
        """The columns, if they add up to the very same in any order and no record can be bad."""
        problems: Problems = {}
        columns = [
            accumulator.read_whole(batch, problems) for accumulator in self._accumulators.values()
        ]
        return None if problems else columns

    def add(self, groups: Sequence[Hashable], columns: Sequence[Column]) -> None:
        self.table.before_write(groups)
        accumulators = self._accumulators.values()
        known = [
            accumulator.add(groups, column)
            for accumulator, column in zip(accumulators, columns, strict=True)
        ]
        if not (any(known) and all(accumulator.argument for accumulator in accumulators)):
            Counter.update(cast(Counter[Hashable], self.rows), groups)  # any dict will do

    def take_parts(self, group: Hashable) -> list[Any]:
        """All that is known of a group, for `absorb` here or elsewhere."""
        if group in self.rows:
            self.table.before_removal(group)
        return [
            self.rows.pop(group, 0),
            *(each.take_parts(group) for each in self._accumulators.values()),
        ]

    def absorb(self, group: Hashable, parts: Sequence[Any]) -> None:
        self.table.before_write((group,))
        self.rows[group] = self.rows.get(group, 0) + parts[0]
        for accumulator, own in zip(self._accumulators.values(), parts[1:], strict=True):
            accumulator.absorb(group, own)

    def begin(self, group: Hashable) -> None:
        """Adds a group that has had no records."""
        self.table.before_write((group,))
        self.rows[group] = 0

    def allow_types_of(self, other: "Accumulators") -> None:
        for name, accumulator in self._accumulators.items():
            accumulator.types |= other._accumulators[name].types

    def pop(self, group: Hashable) -> dict[str, Any]:
        self.table.before_removal(group)
        rows = self.rows.pop(group)
        return {
            name: accumulator.pop(group, rows) for name, accumulator in self._accumulators.items()
        }

    def _check_each(self, columns: Sequence[Column], problems: Problems) -> None:
        for row, values in enumerate(zip(*columns, strict=True)):
            pairs = list(zip(self._accumulators.values(), values, strict=True))
            for accumulator, value in pairs:
                if objection := accumulator.objection_to(value):
                    problems.setdefault(row, objection)
            for accumulator, value in () if row in problems else pairs:
                accumulator.types |= accumulator.types_of(value)


def _columns(table: Table | None, value: str) -> Callable[[str], ByGroup] | None:
    return (lambda name: table.column(f"{name} {value}")) if table else None


def _keep(table: ByGroup, groups: Sequence[Hashable], values: Column, *, least: bool) -> None:
    """Keeps the least or the greatest value of each group, in Python's own order."""
    for group, value in zip(groups, values, strict=True):
        if value is not None and (
            group not in table or (value < table[group] if least else value > table[group])
        ):
            table[group] = value


def _keep_text(table: ByGroup, groups: Sequence[Hashable], texts: Column, *, least: bool) -> None:
    """Like `_keep_ranked`. Python's order is far quicker, and as good unless a number leads."""
    touched = set(groups)
    before = [*map(table.get, touched)]
    _keep(table, groups, texts, least=least)
    leaders = filter(None, [*before, *map(table.get, touched)])
    if _ANY_NUMERAL.search("\n".join(["", *leaders, ""])):
        _keep_ranked(table, [*touched, *groups], [*before, *texts], least=least)


def _keep_ranked(table: ByGroup, groups: Sequence[Hashable], texts: Column, *, least: bool) -> None:
    """Like `_keep`, but numbers that are written as text go by value: "9" < "120"."""
    found: dict[Hashable, set[str]] = {}
    for group, text in zip(groups, texts, strict=True):
        if text is not None:
            found.setdefault(group, {table.get(group, text)}).add(text)
    pick, edge = (min, _AFTER_NUMERALS) if least else (max, _BEFORE_NUMERALS)
    for group, rivals in found.items():
        table[group] = pick(rivals, key=lambda text: _rank(text, edge))


def _rank(text: str, edge: str) -> tuple[int, Decimal | int, str]:
    """Other text that beats some number in Python's order beats them all, as "5x" does."""
    if _ONE_NUMERAL.fullmatch(text):
        return 0, Decimal(text), text
    return -1 if text < edge else 1, 0, text
