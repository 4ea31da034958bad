"""What the cells of a CSV column stand for. Only what is plainly a number becomes one."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple

from streamgrid.records.batch import Column, Problems

Kind = Literal["text", "int", "float", "number"]

_MARKS = ".", ","
_WHOLE = r"(?:0|[1-9][0-9]{0,17})"
_INTEGER = re.compile(rf"-?{_WHOLE}")
_INTEGERS = re.compile(rf"(?:-?{_WHOLE}\n)*+")
_IDENTIFIER = re.compile(
    r"0[0-9]+|[0-9]{19,}|\+[0-9]{7,}|[0-9]{3}( [0-9]{3}){2}|[0-9]{1,3}(\.[0-9]{1,3}){3}"
)
"""Digits that would not survive as a number, a telephone number, or an IP address."""
_PLACEHOLDERS = {"", "-", "--", "?", "n/a", "#n/a", "na", "nan", "none", "null", "\\n"}
_MOST_DIGITS = 17


class Cells(NamedTuple):
    """How to read one column."""

    kind: Kind
    mark: str | None = None
    """The decimal mark, where that is known."""
    sure: bool = False
    """The mark was given, so the other one can only separate thousands."""

    def read(self, name: str, cells: Sequence[str], problems: Problems) -> Column:
        if self.kind == "text":
            return list(cells)
        if self.kind != "float" and _INTEGERS.fullmatch("\n".join([*cells, ""])):
            with suppress(ValueError):
                return list(map(int, cells))
        values = []
        for row, cell in enumerate(cells):
            try:
                values.append(self._value(cell))
            except ValueError as error:
                values.append(None)
                problems.setdefault(row, f'"{cell:.80}" in column "{name}" {error}')
        return values

    def _value(self, cell: str) -> Any:
        if not (text := cell.strip()):
            return None
        if self.kind == "number" and _IDENTIFIER.fullmatch(text):
            return cell
        readings = _readings(text)
        if (own := readings.get(self.mark or "")) and (self.sure or own.plain):
            number = own.number
        elif len(numbers := {each.number for each in readings.values()}) == 1 and not self.mark:
            [number] = numbers
        elif readings:
            raise ValueError(
                'may be read in more than one way; set decimal to "," or ".", '
                "or make the column text with types"
            )
        elif self.kind == "number":
            return cell
        else:
            return self._forced(text)
        if self.kind == "int" and number != int(number):
            raise ValueError("is not a whole number; change types")
        return (
            int(number) if self.kind == "int" else float(number) if self.kind == "float" else number
        )

    def _forced(self, text: str) -> int | float:
        with suppress(ValueError):
            if not (self.mark == "," and "." in text):
                return (
                    int(text) if self.kind == "int" else float(text.replace(self.mark or ".", "."))
                )
        raise ValueError(f"is not of type {self.kind}; change types")


def kind_of(sample: Iterable[str]) -> Kind:
    """A column holds numbers if most of its cells do, and none looks like an identifier."""
    filled = telling(sample)
    if any(map(_IDENTIFIER.fullmatch, filled)):
        return "text"
    return "number" if 2 * sum(map(is_number, filled)) >= len(filled) else "text"


def telling(cells: Iterable[str]) -> list[str]:
    """Those that say something of their column, which an empty one or `n/a` does not."""
    return [text for cell in cells if (text := cell.strip()).lower() not in _PLACEHOLDERS]


def marks_in(sample: Iterable[str]) -> Collection[str]:
    """The decimal marks that some cell proves."""
    found = (_readings(cell.strip()) for cell in sample)
    return {mark for readings in found if len(readings) == 1 for mark in readings}


def is_number(text: str) -> bool:
    return bool(_readings(text))


class _Reading(NamedTuple):
    number: int | float
    plain: bool
    """It has a decimal mark, or else no separators: it cannot be a list, as 100,200 might."""


def _readings(text: str) -> dict[str, _Reading]:
    """What it would be with each decimal mark."""
    text = text.replace("\N{MINUS SIGN}", "-")  # as spreadsheets write it in some languages
    if _INTEGER.fullmatch(text):
        return dict.fromkeys(_MARKS, _Reading(int(text), True))
    readings = {}
    for mark in _MARKS:
        if found := _pattern(mark).fullmatch(text):
            sign, whole, fraction, exponent = found.groups("")
            digits = re.sub(r"\D", "", whole)
            if not (whole or fraction) or len((digits + fraction).strip("0")) > _MOST_DIGITS:
                continue
            if not (fraction or exponent):
                readings[mark] = _Reading(int(sign + digits), digits == whole)
            elif not fraction and exponent[1:].isdigit():
                continue  # 12e3 is more likely hexadecimal
            elif abs(number := float(f"{sign}{digits}.{fraction}{exponent}")) < float("inf"):
                readings[mark] = _Reading(number, True)
    return readings


@cache
def _pattern(mark: str) -> re.Pattern[str]:
    between = f"[{',' if mark == '.' else '.'} '\u00a0\u202f]"
    whole = rf"{_WHOLE}|[1-9][0-9]{{0,2}}(?:{between}[0-9]{{3}}){{1,5}}"
    return re.compile(rf"([-+]?)({whole})?(?:[{mark}]([0-9]+))?([eE][-+]?[0-9]+)?")
