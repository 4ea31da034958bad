"""Scenarios of the spool of a source that never ends, such as `tcp.listen` with `forever`."""

import re
from functools import partial
from queue import Queue
from unittest.mock import patch

from streamgrid.spooling import spool, stream
from streamgrid.spooling.endpoints import Endpoint
from streamgrid.spooling.protocol import OpenRequest, SpoolOp

WHOLE_LINES = re.compile(rb"([0-9]{3}[a-c]\n)*")


class Senders(Endpoint):
    resumable = True

    def __init__(self):
        self.lines = Queue()
        self.read = self.lines.get

    def abort(self):
        self.lines.put(b"")


def take(source, *, wait):
    """Returns all the data that the task can be sent, and with `wait` at least some."""
    data = b""
    with source.changed:
        while (message := source.next_message()) or (wait and not data):
            if not message:
                assert source.changed.wait(10)
                continue
            op, _, payload = message
            assert op is not SpoolOp.FAILED, payload
            assert b"spool was lost" not in payload
            data += payload if op is SpoolOp.DATA else b""
    return data


async def endless_source(disk, *, from_format_1=False):
    """Whatever the task was sent since its checkpoint is sent again, and all else is whole lines.

    The promise is the checkpoint's offset, with all that has been sent.
    """
    folder = disk.root / "spools" / "job.source"
    if from_format_1 and not disk.history:
        folder.mkdir(parents=True)
        spool.Spool(folder, 2**20).append(b"000a\n000")
        disk.settle()
    saved, sent_before = disk.promised or (0, b"")
    life = len(disk.history) % 1000  # so that no run gets the lines of an earlier one
    request = OpenRequest(
        key="", is_sink=False, capacity=2**20, resumed=bool(saved), warned=0, folder=str(folder)
    )
    source = stream.SpooledStream(senders := Senders(), request, print, lambda: True)
    with (
        patch.multiple(spool, _LEAST_FILE=10, _FILES=2**20),
        patch.object(stream, "_SYNC_EVERY", 0),
    ):
        try:
            source.start(saved)
            with source.changed:
                source.rewind(saved, 0)
            sent = sent_before[:saved] + take(source, wait=False)
            assert sent.startswith(sent_before)
            assert WHOLE_LINES.fullmatch(sent)
            disk.promise((saved, sent))
            for letter in b"abc" if disk.is_recording else b"":
                senders.lines.put(line := b"%03d%c\n" % (life, letter))
                assert take(source, wait=True) == line
                disk.promise((saved, sent := sent + line))
            disk.promise((saved := max(saved, len(sent) - 2), sent))
            with source.changed:
                source.handle(SpoolOp.COMMIT, saved, b"", lambda: True)
        finally:
            source.abort()


SCENARIOS = {
    "endless source": endless_source,
    "endless source, from format 1": partial(endless_source, from_format_1=True),
}
