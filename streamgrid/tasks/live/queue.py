"""The queue of a live stream, on a spool: what is sent next, and what is dropped.

Invariant: what is sent after a gap begins with an entry that has a lead-in.

A sink that has delivered at once must be sent the same bytes after a restart, although by then they
are too old. So if the input is repeatable too, the spool also records how far it has been sent, and
is kept through a restart. The queue then passes over the input that it already has, and sends again
exactly what it had sent.

The spool is a series of entries, each the msgpack of an `Entry` after its length. That is a stored
format, and so are these state keys, beside those of a Buffer.

gap       the open gap: when its first data and its last arrived, and its size
resend    the ranges of the spool that were sent before a restart, and have yet to be sent again
surplus   how much of the coming input is in the spool already
break     whether a boundary between two files has been dropped, and is to be made up for
"""

import struct
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamgrid.records.gaps import Gap
from streamgrid.spooling.spool import Spool

_LENGTH = struct.Struct("!I")
_MAX_SLACK = 0.25
"""A gap drops up to these seconds more than it must, so that the next does not follow at once."""


class EntryKind(IntEnum):
    BYTES = 1
    RECORDS = 2
    BREAK = 3
    SENT = 4


class Entry(Struct, frozen=True, array_like=True):
    kind: EntryKind
    at: float = 0.0
    """When it came into the job."""
    data: bytes = b""
    lead_in: bytes | None = b""
    """What to send first if the stream goes on here after a gap. None if it cannot."""
    sent: tuple[int | None, int] = (None, 0)
    """For SENT, the range of the spool. Without a start it continues the range before it."""

    @property
    def weight(self) -> int:
        return 1 if self.kind is EntryKind.BREAK else len(self.data)


class Parcel(NamedTuple):
    """What to send next."""

    entry: Entry
    follows_break: bool
    follows_gap: Gap | None


_decode = msgspec.msgpack.Decoder(Entry).decode


class LiveQueue:
    """A method that raises OSError leaves the queue whole, and can be called again."""

    def __init__(
        self,
        spool: Spool,
        state: dict[str, Any],
        on_gap: Callable[[Gap, bool], None],
        *,
        is_repeatable: bool,
    ) -> None:
        """`on_gap` is given the open gap each time that it grows, and whether it is a new one."""
        self._spool, self._state, self._on_gap = spool, state, on_gap
        self._is_repeatable = is_repeatable
        self._resend: list[list[int]] = state.setdefault("resend", [])
        self._cached: tuple[int, Entry, int] | None = None
        for entry, _ in self._entries(state["end"]):
            state["surplus"] = state.get("surplus", 0) + entry.weight
            if entry.kind is EntryKind.SENT:
                start, end = entry.sent
                if start is None and self._resend:
                    self._resend[-1][1] = end
                else:
                    self._resend.append([start or 0, end])
        state["end"] = spool.end

    def put(self, entry: Entry) -> None:
        known = min(self._state.get("surplus", 0), entry.weight)
        if known < entry.weight:
            self._append(replace(entry, data=entry.data[known:]))
        if known:
            self._state["surplus"] -= known

    def expire(self, now: float, max_age: float) -> Entry | None:
        """Drops what is too old, and what depends on that. Returns the entry that is then first."""
        state, before, first = self._state, self._state.get("gap"), None
        try:
            for entry, end in self._entries(state["head"]):
                if entry.kind is not EntryKind.SENT:
                    if self._is_kept(entry, now, max_age):
                        first = entry
                        break
                    self._drop(entry)
                state["head"] = end
        finally:
            if state.get("gap") != before:
                self._on_gap(Gap(*state["gap"]), not before)
        return first

    def take(self, size: int) -> Parcel:
        """Takes the first entry, which `expire` has just returned, and bytes up to about `size`."""
        state, gap = self._state, self._state.get("gap")
        entries = self._entries(state["head"])
        first, end = next(entries)
        parts = [(gap and first.lead_in) or b"", first.data]
        for entry, later_end in entries if first.kind is EntryKind.BYTES else ():
            is_alike = entry.kind in (EntryKind.BYTES, EntryKind.SENT)
            is_beyond = self._resend and end >= self._resend[0][1]
            if not is_alike or is_beyond or later_end - state["head"] > size:
                break
            parts.append(entry.data)
            end = later_end
        if self._is_repeatable and not self._resend:
            self._append(Entry(EntryKind.SENT, sent=(state["head"] if gap else None, end)))
        state["head"] = end
        if self._resend and end >= self._resend[0][1]:
            del self._resend[0]
        state.pop("gap", None)
        joined = replace(first, data=b"".join(parts))
        return Parcel(joined, state.pop("break", False), gap and Gap(*gap))

    def _is_kept(self, entry: Entry, now: float, max_age: float) -> bool:
        if self._resend:
            return bool(self._state["head"] >= self._resend[0][0])
        if "gap" not in self._state:
            return now - entry.at <= max_age
        slack = min(max_age / 4, _MAX_SLACK)
        return now - entry.at <= max_age - slack and entry.lead_in is not None

    def _drop(self, entry: Entry) -> None:
        began, _, size = self._state.get("gap") or (entry.at, 0.0, 0)
        self._state["gap"] = [began, entry.at, size + len(entry.data)]
        if entry.kind is EntryKind.BREAK:
            self._state["break"] = True

    def _append(self, entry: Entry) -> None:
        data = msgspec.msgpack.encode(entry)
        self._spool.append(_LENGTH.pack(len(data)) + data)
        self._state["end"] = self._spool.end

    def _entries(self, offset: int) -> Iterator[tuple[Entry, int]]:
        """Yields each entry from `offset` on, with the offset of the next."""
        while offset < self._spool.end:
            if not (self._cached and self._cached[0] == offset):
                (length,) = _LENGTH.unpack(self._spool.read(offset, _LENGTH.size))
                entry = _decode(self._spool.read(start := offset + _LENGTH.size, length))
                self._cached = offset, entry, start + length
            _, entry, offset = self._cached
            yield entry, offset
