import socket
import zlib

import pytest

from streamgrid.errors import ProtocolError
from streamgrid.protocol import messages
from streamgrid.protocol.messages import Heartbeat, Refused
from streamgrid.transport.control_connection import ControlConnection


@pytest.fixture
async def ends():
    ends = [await ControlConnection.over(sock) for sock in socket.socketpair()]
    yield ends
    for end in ends:
        end.abort()


async def test_routine_messages_arrive_whole_among_others_in_a_fraction_of_their_size(ends):
    sender, receiver = ends
    routine = [Refused(f"{list(range(100))} {number}") for number in range(50)]
    for message in routine:
        sender.send_routine(message)
        sender.send(Heartbeat())
        assert [await receiver.receive(), await receiver.receive()] == [message, Heartbeat()]
    assert receiver.bytes_received < sum(len(messages.encode(each)) for each in routine) / 5


async def test_a_routine_message_may_be_as_large_as_any_other(ends):
    sender, receiver = ends
    sender.send_routine(large := Refused("x" * 2**20))
    assert await receiver.receive() == large


@pytest.mark.parametrize(
    "body",
    [b"not zlib", zlib.compress(bytes(2**24)), zlib.compress(messages.encode(Heartbeat()))],
    ids=["damaged", "too long", "ends the stream"],
)
async def test_a_bad_compressed_message_is_refused(body):
    ours, theirs = socket.socketpair()
    with theirs:
        receiver = await ControlConnection.over(ours)
        theirs.sendall((2**31 | len(body)).to_bytes(4) + body)
        with pytest.raises(ProtocolError):
            await receiver.receive()
        receiver.abort()
