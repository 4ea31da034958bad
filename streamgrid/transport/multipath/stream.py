"""The two ends of a numbered stream of bytes, whose pieces may arrive in any order. No I/O.

Invariant: every byte that was written has arrived, or is queued in the SendStream, or is in a piece
that a connection has yet to acknowledge. Whoever holds such a piece must deliver or `requeue` it.
"""

import heapq
from bisect import bisect_right, insort
from collections import deque
from operator import itemgetter
from typing import NamedTuple

from streamgrid.errors import ProtocolError

Buffer = bytes | memoryview

INITIAL_CREDIT = 2**20
"""What may be sent before the receiver has said how much it will hold."""
_LARGE = 128 * 2**10
"""A buffer of this size begins a piece, so that neither end has to copy it."""
_MAX_HELD_PIECES = 2**17


class Piece(NamedTuple):
    start: int
    data: Buffer

    @property
    def stop(self) -> int:
        return self.start + len(self.data)

    def between(self, start: int, stop: int) -> "Piece":
        if start <= self.start and stop >= self.stop:
            return self
        start = max(start, self.start)
        return Piece(start, memoryview(self.data)[start - self.start : stop - self.start])


class SendStream:
    def __init__(self) -> None:
        self.sent = 0
        """The first byte that has never been sent."""
        self.backlog = 0
        """How many bytes have never been sent."""
        self._arrived = 0
        self._limit = INITIAL_CREDIT
        self._unsent: deque[Buffer] = deque()
        self._lost: list[tuple[int, int, Piece]] = []  # a heap; the middle number breaks ties
        self._requeued = 0

    @property
    def has_new(self) -> bool:
        return bool(self.backlog) and self.sent < self._limit

    @property
    def has_all_arrived(self) -> bool:
        return not self.backlog and self._arrived == self.sent

    @property
    def has_lost(self) -> bool:
        return bool(self._lost)

    def write(self, data: Buffer) -> None:
        """`data` is not copied, so it must not change."""
        if data:
            self._unsent.append(data)
            self.backlog += len(data)

    def cut_new(self, size: int) -> Piece:
        """Takes up to `size` bytes that have never been sent."""
        room = min(size, self._limit - self.sent)
        parts: list[Buffer] = []
        while room and self._unsent and not (parts and len(self._unsent[0]) >= _LARGE):
            part = self._unsent.popleft()
            if len(part) > room:
                self._unsent.appendleft(memoryview(part)[room:])
                part = memoryview(part)[:room]
            parts.append(part)
            room -= len(part)
            if len(part) >= _LARGE:
                break
        piece = Piece(self.sent, parts[0] if len(parts) == 1 else b"".join(parts))
        self.sent = piece.stop
        self.backlog -= len(piece.data)
        return piece

    def cut_lost(self, size: int) -> Piece:
        """Takes up to `size` of the earliest bytes that are to be sent again."""
        *_, piece = heapq.heappop(self._lost)
        self.requeue(piece.between(piece.start + size, piece.stop))
        return piece.between(piece.start, piece.start + size)

    def requeue(self, piece: Piece) -> None:
        if piece.data and piece.stop > self._arrived:
            self._requeued += 1
            heapq.heappush(self._lost, (piece.start, self._requeued, piece))

    def withdraw(self, arrived: Piece) -> None:
        """A piece that was requeued has arrived after all."""
        self._forget(arrived.start, arrived.stop)

    def acknowledge(self, arrived: int, limit: int) -> None:
        """Takes the receiver's word that it has all before `arrived`, and room up to `limit`."""
        if arrived > self.sent:
            raise ProtocolError(f"byte {arrived} acknowledged, of {self.sent} sent")
        self._arrived, self._limit = max(self._arrived, arrived), max(self._limit, limit)
        if self._lost and self._lost[0][0] < arrived:
            self._forget(0, arrived)

    def _forget(self, start: int, stop: int) -> None:
        self._lost = [each for each in self._lost if each[0] < start or each[2].stop > stop]
        heapq.heapify(self._lost)


class ReceiveStream:
    def __init__(self) -> None:
        self.arrived = 0
        """The first byte that has not arrived."""
        self.held = 0
        """How many bytes have arrived beyond a gap."""
        self.limit = INITIAL_CREDIT
        """The first byte for which there is no room."""
        self._ahead: list[Piece] = []  # in order, and none overlaps another

    def receive(self, piece: Piece) -> list[Buffer]:
        """Returns the bytes that are now in order. Each is returned once, however often it came."""
        if piece.stop > self.limit:
            raise ProtocolError("the peer sent more than it had credit for")
        if piece.start > self.arrived and len(self._ahead) >= _MAX_HELD_PIECES:
            raise ProtocolError("the peer sent too many pieces out of order")
        if piece.start == self.arrived and not self._ahead:
            self.arrived = piece.stop
            return [piece.data]
        for start, stop in self._gaps_within(piece):
            new = bytes(piece.between(start, stop).data)  # a view would keep the whole piece alive
            insort(self._ahead, Piece(start, new), key=itemgetter(0))
            self.held += stop - start
        ready = []
        for each in self._ahead:
            if each.start > self.arrived:
                break
            ready.append(each.data)
            self.arrived = each.stop
            self.held -= len(each.data)
        del self._ahead[: len(ready)]
        return ready

    def _gaps_within(self, piece: Piece) -> list[tuple[int, int]]:
        gaps, start = [], max(piece.start, self.arrived)
        index = max(0, bisect_right(self._ahead, start, key=itemgetter(0)) - 1)
        while index < len(self._ahead) and (held := self._ahead[index]).start < piece.stop:
            gaps.append((start, held.start))
            start = max(start, held.stop)
            index += 1
        return [(start, stop) for start, stop in (*gaps, (start, piece.stop)) if start < stop]
