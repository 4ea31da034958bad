"""What becomes of the senders of `tcp.listen` with `forever` when its job is ended."""

import socket

import pytest

from streamgrid.spooling.endpoints.tcp import TcpLines
from streamgrid.spooling.protocol import OpenRequest, SpoolOp
from streamgrid.spooling.stream import SpooledStream


def said_until(stream, last):
    messages = []
    with stream.changed:
        while not messages or messages[-1][0] is not last:
            messages.append(stream.changed.wait_for(stream.next_message))
    return messages


@pytest.mark.parametrize("stays", [True, False])
def test_a_sender_that_is_cut_off_is_warned_of_and_later_ones_are_refused(stays):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    request = OpenRequest(
        key="", is_sink=False, capacity=2**20, resumed=False, warned=0, folder=None
    )
    stream = SpooledStream(
        TcpLines(*address, listens=True, deadline=60), request, print, lambda: True
    )
    stream.start(0)
    with stream.changed:
        stream.rewind(0, 0)
    with socket.create_connection(address) as sender:
        sender.sendall(b"whole\nhalf" if stays else b"last")
        if not stays:
            sender.shutdown(socket.SHUT_WR)
        said_until(stream, SpoolOp.DATA)
        with stream.changed:
            stream.handle(SpoolOp.CLOSE, 0, b"", lambda: True)
        warnings = [
            text for op, _, text in said_until(stream, SpoolOp.DONE) if op is SpoolOp.WARNING
        ]
        assert [b"a sender still connected" in each for each in warnings] == [True] * stays
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        if stays:
            sender.settimeout(10)
            with pytest.raises(ConnectionResetError):
                sender.recv(1)
