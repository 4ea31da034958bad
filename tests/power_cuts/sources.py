"""Scenarios of the spool of a source that never ends, and of a recording's backlog."""

import asyncio
import re
from functools import partial
from queue import Queue
from unittest.mock import patch

from streamgrid.api.spool_context import Outlet
from streamgrid.spooling import spool, stream
from streamgrid.spooling.endpoints import Endpoint
from streamgrid.spooling.protocol import OpenRequest, SpoolOp
from streamgrid.tasks.live.backlog import backlog
from tests.power_cuts.sink_context import SinkContext

WHOLE_LINES = re.compile(rb"([0-9]{3}[a-c]\n)*")
WHOLE_REQUESTS = re.compile(rb"([0-9]{3}[a-c]\nend\n)*")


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


class Clients(Endpoint):
    resumable = acknowledges = True

    def serve(self):
        """The scenario makes the offers itself."""


async def acknowledged_requests(disk):
    """Each request that was acknowledged is sent, and every other is sent whole or not at all.

    The promise is the checkpoint's offset, with all up to the end of the last such request.
    """
    saved, acknowledged = disk.promised or (0, b"")
    life, folder = len(disk.history) % 1000, disk.root / "spools" / "job.source"
    request = OpenRequest(
        key="", is_sink=False, capacity=2**20, resumed=True, warned=0, folder=str(folder)
    )
    source = stream.SpooledStream(Clients(), request, print, lambda: True)
    with (
        patch.multiple(spool, _LEAST_FILE=20, _FILES=2**20),
        patch.object(stream, "_SYNC_EVERY", 0),
    ):
        try:
            source.start(saved)
            with source.changed:
                source.rewind(saved, 0)
            taken = acknowledged[:saved] + take(source, wait=False)
            assert taken.startswith(acknowledged)
            assert WHOLE_REQUESTS.fullmatch(taken)
            for letter in b"abc" if disk.is_recording else b"":
                source.offer(lines := b"%03d%c\nend\n" % (life, letter)).result(10)
                disk.promise((saved, taken := taken + lines))
        finally:
            source.abort()


class BacklogContext(SinkContext):
    """The link carries nothing until the input has ended."""

    outlet = Outlet(2**20, 0.0, False)

    def __init__(self, disk, batches):
        super().__init__(disk, batches, saves={1, 3})
        self.private_folder = disk.root / "spools" / "job.backlog"
        self.sent, self._has_ended = b"", asyncio.Event()
        self.until_room = self._has_ended.wait

    async def wait(self, awaitable):
        self._has_ended.set()
        return await awaitable

    async def emit(self, data):
        self.sent += data


async def recordings_backlog(disk):
    """All that a checkpoint has covered is still there to be sent."""
    ctx = BacklogContext(disk, batches := [b"one ", b"two ", b"three ", b"four"])
    await backlog(ctx, max_backlog=2**20)
    assert ctx.sent == b"".join(batches)


SCENARIOS = {
    "recording's backlog": recordings_backlog,
    "endless source": endless_source,
    "acknowledged requests": acknowledged_requests,
    "endless source, from format 1": partial(endless_source, from_format_1=True),
}
