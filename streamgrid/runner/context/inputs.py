"""A task's inputs as one series of events. Nothing here waits."""

import math
from collections import deque
from collections.abc import Mapping

import msgspec

from streamgrid.api.record_context import Event, FileBoundary, InputEnded
from streamgrid.files.permissions import Access
from streamgrid.protocol.frames import NO_LINEAGE, Frame, Kind
from streamgrid.records.batch import Records
from streamgrid.records.windowing.watermarks import Live, SourceEvent, Tick
from streamgrid.runner.context import batch_framing
from streamgrid.transport.channel.sender_receiver import ChannelReceiver

_decode_access = msgspec.msgpack.Decoder(Access).decode
_decode_tick = msgspec.msgpack.Decoder(tuple[float, float, SourceEvent | None]).decode


class InputGate:
    """Each input numbers its own lineages from 0. Here they are numbered across all inputs."""

    def __init__(self, inputs: Mapping[str, ChannelReceiver], lineages: Mapping[str, int]) -> None:
        self.origin = ""
        self.lineage: int | None = None
        self.bytes_taken = 0
        self._inputs = inputs
        self._turns = deque(inputs)
        """The inputs whose end has yet to be told. They take turns, so that none starves."""
        self._endings = deque[Tick]()
        self._lineages: dict[str, range] = {}
        first = 0
        for origin in inputs:
            self._lineages[origin] = range(first, first := first + lineages.get(origin, 0))

    @property
    def ready(self) -> bool:
        inboxes = (self._inputs[origin].inbox for origin in self._turns)
        return bool(self._endings) or any(inbox.ready or inbox.ended for inbox in inboxes)

    def take(self) -> Event | Access | None:
        if self._endings:
            return self._endings.popleft()
        for _ in range(len(self._turns)):
            receiver = self._inputs[origin := self._turns[0]]
            self._turns.rotate(-1)
            frame = receiver.take() if receiver.inbox.ready else None
            if receiver.inbox.ended:
                return self._end(origin)
            if frame and frame.kind is Kind.TICK:
                return self._tick(origin, frame)
            if frame and frame.kind is Kind.ACCESS:
                return _decode_access(frame.payload)
            if frame:
                self.origin, self.lineage = origin, self._lineage_of(origin, frame)
                self.bytes_taken += len(frame.payload)
                return FileBoundary() if frame.kind is Kind.BREAK else batch_framing.unpack(frame)
        return None

    def top_up(self, batch: Records, lineage: int | None, size: float) -> Records:
        """Joins the like batches that are waiting to `batch`. It drops ticks that need not come."""
        for origin in self._turns:
            own = self._lineages[origin]
            if origin == self.origin or lineage in own or not own:  # others keep their ticks
                batch = self._top_up_from(origin, batch, lineage, size)
        return batch

    def take_notice(self) -> Access | Live | None:
        """Takes what may overtake the records before it. `Live` may not, on its way to a window."""
        for origin in self._turns:
            receiver = self._inputs[origin]
            if (frame := receiver.inbox.head) and frame.kind is Kind.ACCESS:
                receiver.take()
                return _decode_access(frame.payload)
            event = frame and frame.kind is Kind.TICK and _read_tick(0, frame).source_event
            if isinstance(event, Live) and not self._lineages[origin]:
                receiver.take()
                return event
        return None

    def _top_up_from(
        self, origin: str, batch: Records, lineage: int | None, size: float
    ) -> Records:
        receiver = self._inputs[origin]
        while len(batch) < size and (frame := receiver.inbox.head):
            if frame.kind in (Kind.RECORDS, Kind.JSON_LINES):
                more = batch_framing.unpack(frame)
                same_lineage = self._lineage_of(origin, frame) == lineage
                if not (
                    isinstance(more, Records) and same_lineage and (both := batch.joined(more))
                ):
                    break
                batch = both
                self.bytes_taken += len(frame.payload)
            elif frame.kind is not Kind.TICK or _read_tick(0, frame).must_arrive:
                break
            receiver.take()
        return batch

    def _end(self, origin: str) -> InputEnded:
        self._turns.remove(origin)
        self._endings += (Tick(lineage, math.inf) for lineage in self._lineages[origin])
        self.lineage = None
        return InputEnded(origin)

    def _tick(self, origin: str, frame: Frame) -> Tick | None:
        """That a source is live matters even beyond a task that begins a lineage of its own."""
        tick = _read_tick(
            NO_LINEAGE if (lineage := self._lineage_of(origin, frame)) is None else lineage, frame
        )
        return None if lineage is None and not isinstance(tick.source_event, Live) else tick

    def _lineage_of(self, origin: str, frame: Frame) -> int | None:
        lineages = self._lineages[origin]
        return lineages[frame.lineage] if 0 <= frame.lineage < len(lineages) else None


def _read_tick(lineage: int, frame: Frame) -> Tick:
    return Tick(lineage, *_decode_tick(frame.payload))
