"""Free ports, and a listening endpoint with its spool but with the test in place of its task."""

import json
import socket
from contextlib import contextmanager, suppress

from streamgrid.spooling.protocol import OpenRequest, SpoolOp
from streamgrid.spooling.stream import SpooledStream

PATIENCE = 30


def free_port():
    """A port that is free for both TCP and UDP."""
    while True:
        with (
            socket.create_server(("127.0.0.1", 0)) as tcp,
            socket.socket(type=socket.SOCK_DGRAM) as udp,
            suppress(OSError),
        ):
            udp.bind(tcp.getsockname())
            return tcp.getsockname()[1]


class Listening:
    def __init__(self, stream):
        self.stream, self.data, self.warnings = stream, b"", []
        self.is_done, self.failure = False, None

    @property
    def records(self):
        return [json.loads(line) for line in self.data.split(b"\n")[:-1]]

    def tell(self, op, offset=0):
        with self.stream.changed:
            self.stream.handle(op, offset, b"", lambda: True)

    def until(self, condition):
        with self.stream.changed:
            while not condition():
                op, _, payload = self.stream.changed.wait_for(self.stream.next_message, PATIENCE)
                self.data += payload if op is SpoolOp.DATA else b""
                self.warnings += [payload.decode()] if op is SpoolOp.WARNING else []
                self.failure = payload.decode() if op is SpoolOp.FAILED else self.failure
                self.is_done |= op is SpoolOp.DONE

    def take(self, count):
        self.until(lambda: self.data.count(b"\n") >= count)
        return self.records

    def drain(self):
        self.tell(SpoolOp.CLOSE)
        self.until(lambda: self.is_done)
        return self.records


@contextmanager
def listening(endpoint, folder, **request):
    request = {"capacity": 2**28, "resumed": True, "folder": str(folder)} | request
    opening = OpenRequest(key="", is_sink=False, warned=0, **request)
    stream = SpooledStream(endpoint, opening, print, lambda: True)
    stream.start(0)
    with stream.changed:
        stream.rewind(0, 0)
    task = Listening(stream)
    try:
        yield task
    finally:
        task.tell(SpoolOp.CLOSE)
        stream.abort()
