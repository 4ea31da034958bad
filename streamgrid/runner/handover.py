"""What a moving task takes with it, and how that crosses to its successor."""

import time
from typing import Self

import msgspec
from msgspec import Struct

from streamgrid.protocol import messages, values
from streamgrid.protocol.frames import PIECE, Frame, Kind
from streamgrid.protocol.messages import StateFollows
from streamgrid.protocol.orders import Counters
from streamgrid.runner.context import RunningContext
from streamgrid.runner.streams import Streams
from streamgrid.transport.ledger import Inbox, Outbox
from streamgrid.transport.wire import Wire


class InputPosition(Struct, frozen=True):
    consumed: int
    ended: bool


class OutputBacklog(Struct, frozen=True):
    """Carrying these is why a task need not emit the same thing twice."""

    consumed: int
    frames: list[tuple[Kind, memoryview]]


class Snapshot(Struct, frozen=True):
    state: bytes
    counters: Counters
    inputs: dict[str, InputPosition]
    outputs: dict[str, OutputBacklog]
    result: bytes | None
    """Set if the coroutine has returned, and only its last frames are left to deliver."""

    @classmethod
    def take(cls, ctx: RunningContext, streams: Streams, result: bytes | None) -> Self:
        """Raises UnencodableError if the state cannot travel."""
        return cls(
            values.encode(ctx.saved_state if result is None else {}, "ctx.state"),
            ctx.counters,
            {
                name: InputPosition(end.inbox.consumed, end.inbox.ended)
                for name, end in streams.inputs.items()
            },
            {
                name: OutputBacklog(
                    end.outbox.consumed,
                    [(frame.kind, memoryview(frame.payload)) for frame in end.outbox.frames],
                )
                for name, end in streams.outputs.items()
            },
            result,
        )

    def restore(self, ctx: RunningContext, streams: Streams) -> None:
        ctx.restore(values.decode(self.state), self.counters)
        for name, position in self.inputs.items():
            streams.inputs[name].inbox = Inbox(position.consumed, position.ended)
        for name, backlog in self.outputs.items():
            streams.outputs[name].outbox = Outbox(backlog.consumed, backlog.frames)


async def send(wire: Wire, snapshot: Snapshot, parked_at: float) -> None:
    data = memoryview(msgspec.msgpack.encode(snapshot))
    wire.send_message(StateFollows(len(data), time.monotonic() - parked_at))
    for at in range(0, len(data), PIECE):
        wire.send(Frame(Kind.CHUNK, payload=data[at : at + PIECE]))
        await wire.drain()


async def receive(wire: Wire, round_trip: float) -> tuple[Snapshot, float]:
    """The snapshot, and when by our own clock the predecessor parked."""
    header = await wire.receive_message()
    if not isinstance(header, StateFollows):
        raise messages.unexpected(header)
    parked_at = time.monotonic() - round_trip / 2 - header.parked_for
    data = bytearray()
    while len(data) < header.size:
        data += await wire.receive(Kind.CHUNK)
    return msgspec.msgpack.decode(data, type=Snapshot), parked_at
