"""What a run of a task comes to, and how two runs differ."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from streamgrid.protocol import value_codec

Files = Mapping[str, bytes | None]
"""Contents by path. None stands for a file that does not exist."""

_EXCERPT = 24
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxdict = _brief.maxlist = 12


class CheckError(AssertionError):
    """The task would not survive a move or a crash, or it did not end."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a task emitted and returned, as the tasks after it would get it."""

    data: bytes
    """Its batches of bytes, joined."""
    records: list[Any]
    """Its batches of records, joined."""
    result: Any
    rejects: list[Any] = field(default_factory=list)
    """The entries of its rejects file: late records, and with `on_error: skip` bad ones."""
    late: int = 0
    """How many records came after a window of theirs had closed."""
    replies: list[bytes] = field(default_factory=list)
    """What it passed to `ctx.reply`. A crash takes back none of it."""
    warnings: list[str] = field(default_factory=list)
    """The latest warnings that it would add to its job's."""


def output_difference(got: Outcome, expected: Outcome) -> str | None:
    if difference := _bytes_difference("its output", got.data, expected.data):
        return difference
    for name in ("records", "rejects"):
        lists = getattr(got, name), getattr(expected, name)
        if (at := _first_mismatch(*lists)) is not None:
            found, wanted = (_record(each, at) for each in lists)
            return f"{name}[{at}] is {found} instead of {wanted}"
    return None


def result_difference(got: Outcome, expected: Outcome) -> str | None:
    if same(got.result, expected.result):
        return None
    return f"its result is {_brief.repr(got.result)} instead of {_brief.repr(expected.result)}"


def files_difference(got: Files, expected: Files) -> str | None:
    for path, wanted in expected.items():
        if (found := got.get(path)) is not None and wanted is not None:
            if difference := _bytes_difference(path, found, wanted):
                return difference
        elif found != wanted:
            return f"{path} is {'missing' if found is None else 'left behind'}"
    return None


def _bytes_difference(what: str, got: bytes, expected: bytes) -> str | None:
    if got == expected:
        return None
    at = _first_mismatch(got, expected)
    assert at is not None
    found, wanted = (each[at : at + _EXCERPT] or "nothing" for each in (got, expected))
    return f"from byte {at}, {what} has {found!s} instead of {wanted!s}"


def _first_mismatch(got: Sequence[Any], expected: Sequence[Any]) -> int | None:
    for at, pair in enumerate(zip(got, expected, strict=False)):
        if not same(*pair):
            return at
    return None if len(got) == len(expected) else min(len(got), len(expected))


def same(one: Any, other: Any) -> bool:
    """Neither test will do alone: NaN is unequal to itself, and equal sets may encode apart."""
    return bool(one == other) or value_codec.encode(one) == value_codec.encode(other)


def _record(records: list[Any], at: int) -> str:
    return _brief.repr(records[at]) if at < len(records) else "nothing"
