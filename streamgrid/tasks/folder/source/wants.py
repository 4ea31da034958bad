"""What the receiver has asked for, and which of that is to be sent next."""

import heapq
import math
import sqlite3
import time
from collections import Counter, deque
from collections.abc import Iterator

import msgspec

from streamgrid.tasks.folder import delta
from streamgrid.tasks.folder.messages import Sign, Signed, Want

TABLE = "wants (batch BLOB)"

_FILES_AHEAD, _BYTES_AHEAD = 256, 64 * 2**20
"""Signatures are asked for this far ahead, which hides the round trips."""
_PAUSES = (0.1, 0.3, 1.0, 2.0)
"""Before each further attempt at a file that changed while it was read."""
_decode = msgspec.msgpack.Decoder(list[Want]).decode


class Wants:
    def __init__(self, scratch: sqlite3.Connection) -> None:
        self.uses_signatures = True
        self._scratch = scratch
        self._spilled = 0
        self._head = deque[Want]()
        self._signing: dict[bytes, Want] = {}
        self._signed = deque[tuple[Want, Signed]]()
        self._bytes_ahead = 0
        self._postponed: list[tuple[float, bytes, Want]] = []
        self._attempts = Counter[bytes]()

    @property
    def next_attempt_at(self) -> float:
        return self._postponed[0][0] if self._postponed else math.inf

    def extend(self, wants: list[Want]) -> None:
        if wants:
            self._scratch.execute("INSERT INTO wants VALUES (?)", [msgspec.msgpack.encode(wants)])
            self._spilled += 1

    def put_first(self, want: Want) -> None:
        self._head.appendleft(want)

    def postpone(self, want: Want) -> bool:
        """Returns False if the file has had all of its attempts."""
        if (attempts := self._attempts[want.path]) == len(_PAUSES):
            return False
        self._attempts[want.path] += 1
        want.has_version |= want.size >= delta.WORTH_SIGNING
        heapq.heappush(self._postponed, (time.monotonic() + _PAUSES[attempts], want.path, want))
        return True

    def end_pass(self) -> None:
        self._attempts.clear()

    def on_signed(self, signed: Signed) -> None:
        if want := self._signing.pop(signed.path, None):
            self._signed.append((want, signed))

    def requests(self) -> Iterator[Sign]:
        while (want := self._peek()) and self._needs_signing(want) and self._may_ask():
            self._signing[want.path] = self._head.popleft()
            self._bytes_ahead += want.size
            yield Sign(want.path)

    def take(self) -> tuple[Want, Signed | None] | None:
        if self._signed:
            self._bytes_ahead -= self._signed[0][0].size
            return self._signed.popleft()
        if (want := self._peek()) and not self._needs_signing(want):
            return self._head.popleft(), None
        return None

    def _needs_signing(self, want: Want) -> bool:
        return want.has_version and self.uses_signatures and not want.sha256

    def _may_ask(self) -> bool:
        ahead = len(self._signing) + len(self._signed)
        return ahead < 2 or (ahead < _FILES_AHEAD and self._bytes_ahead < _BYTES_AHEAD)

    def _peek(self) -> Want | None:
        if not self._head and self._postponed and self.next_attempt_at <= time.monotonic():
            self._head.append(heapq.heappop(self._postponed)[2])
        if not self._head and self._spilled:
            row, batch = self._scratch.execute("SELECT min(rowid), batch FROM wants").fetchone()
            self._scratch.execute("DELETE FROM wants WHERE rowid = ?", [row])
            self._head += _decode(batch)
            self._spilled -= 1
        return self._head[0] if self._head else None
