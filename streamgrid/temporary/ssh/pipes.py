"""The two pipes of an ssh connection, at either of its ends.

sshd may give a command pipes, or one socket for both ways, and asyncio has no transport for either.
"""

import asyncio
import os
from collections.abc import Callable
from typing import NoReturn

from streamgrid.concurrency import Signal
from streamgrid.errors import ConnectError

_CHUNK = 256 * 2**10
_CLOSED = "the connection was closed"


class Pipes:
    """It does not own the descriptors. Reading and writing raise ConnectError at the end."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.bytes_received = 0
        self.has_ended = False
        self._incoming, self._outgoing = incoming, outgoing
        self._unread, self._unsent = bytearray(), bytearray()
        self._changed = Signal()
        for descriptor in (incoming, outgoing):
            os.set_blocking(descriptor, False)

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    async def read(self, size: int) -> bytearray:
        while len(self._unread) < size:
            await self._read_more()
        data = self._unread[:size]
        del self._unread[:size]
        return data

    async def read_line(self) -> bytearray:
        """A very long line comes in parts."""
        while (end := self._unread.find(b"\n")) < 0 and len(self._unread) < _CHUNK:
            await self._read_more()
        return await self.read(end + 1 or _CHUNK)

    def write(self, data: bytes) -> None:
        """Never waits. The data leaves while `keep_writing` runs."""
        self._unsent += data
        self._changed.notify()

    async def drain(self) -> None:
        await self._changed.until(lambda: self.backlog < _CHUNK)

    async def keep_writing(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            await self._changed.until(lambda: self._unsent)
            try:
                del self._unsent[: os.write(self._outgoing, self._unsent)]
            except BlockingIOError:
                await _until_ready(self._outgoing, loop.add_writer, loop.remove_writer)
            except OSError:
                self.has_ended = True
                raise ConnectError(_CLOSED) from None
            self._changed.notify()

    async def _read_more(self) -> None:
        self._unread += (data := await read_some(self._incoming))
        self.bytes_received += len(data)
        if not data:
            self.has_ended = True
            raise ConnectError(_CLOSED)


async def read_some(descriptor: int) -> bytes:
    """Reads from a descriptor that does not block. Returns nothing at its end."""
    loop = asyncio.get_running_loop()
    await asyncio.sleep(0)  # or a steady flow would starve everything else
    while True:
        try:
            return os.read(descriptor, _CHUNK)
        except BlockingIOError:
            await _until_ready(descriptor, loop.add_reader, loop.remove_reader)
        except OSError:
            return b""


async def _until_ready(
    descriptor: int, add: Callable[[int, Callable[[], None]], None], remove: Callable[[int], object]
) -> None:
    ready = asyncio.Event()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)
