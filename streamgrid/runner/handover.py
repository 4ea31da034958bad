"""What a moving task takes with it, and how that crosses to its successor.

First comes the snapshot, in chunks. Then, for each output, come the frames that its consumer has
yet to take, which is why a task need never emit the same thing twice. They go newest first: the
consumer is still taking the oldest, and whatever it has taken by then need not be sent at all.
"""

import time
from collections import deque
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


class Snapshot(Struct, frozen=True):
    state: bytes
    counters: Counters
    inputs: dict[str, InputPosition]
    emitted: dict[str, int]
    """How many frames each output has been given."""
    result: bytes | None
    """Set if the coroutine has returned, and only its last frames are left to deliver."""

    @classmethod
    def take(cls, ctx: RunningContext, streams: Streams, result: bytes | None) -> Self:
        """Raises UnencodableError if the state cannot travel."""
        inboxes = {name: receiver.inbox for name, receiver in streams.inputs.items()}
        return cls(
            values.encode(ctx.saved_state if result is None else {}, "ctx.state"),
            ctx.counters,
            {name: InputPosition(inbox.consumed, inbox.ended) for name, inbox in inboxes.items()},
            {name: sender.outbox.emitted for name, sender in streams.outputs.items()},
            result,
        )


async def send(wire: Wire, snapshot: Snapshot, streams: Streams, parked_at: float) -> None:
    """Only while the task stays parked."""
    data = memoryview(msgspec.msgpack.encode(snapshot))
    wire.send_message(StateFollows(len(data), time.monotonic() - parked_at))
    for at in range(0, len(data), PIECE):
        wire.send(Frame(Kind.CHUNK, payload=data[at : at + PIECE]))
        await wire.drain()
    for name in snapshot.emitted:
        outbox = streams.outputs[name].outbox
        for frame in reversed(outbox.frames):
            if frame.number < outbox.consumed:
                break
            wire.send(frame)
            await wire.drain()
        wire.send(Frame(Kind.CHUNK))


async def receive(
    wire: Wire, ctx: RunningContext, streams: Streams, round_trip: float
) -> tuple[bytes | None, float]:
    """Restores `ctx` and `streams`. Returns any result, and by our clock when the task parked."""
    header = await wire.receive_message()
    if not isinstance(header, StateFollows):
        raise messages.unexpected(header)
    parked_at = time.monotonic() - round_trip / 2 - header.parked_for
    data = bytearray()
    while len(data) < header.size:
        data += (await wire.receive(Kind.CHUNK)).payload
    snapshot = msgspec.msgpack.decode(data, type=Snapshot)

    ctx.restore(values.decode(snapshot.state), snapshot.counters)
    for name, position in snapshot.inputs.items():
        streams.inputs[name].inbox = Inbox(position.consumed, position.ended)
    for name, emitted in snapshot.emitted.items():
        backlog = deque[Frame]()
        while (frame := await wire.receive(*Kind)).kind is not Kind.CHUNK:
            backlog.appendleft(frame)
        streams.outputs[name].outbox = Outbox(emitted - len(backlog), backlog)
    return snapshot.result, parked_at
