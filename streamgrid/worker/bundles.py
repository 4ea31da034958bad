"""Users' modules on a worker: one directory for each bundle, named by its hash."""

import asyncio
import shutil
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from streamgrid.concurrency import Signal
from streamgrid.errors import ProtocolError
from streamgrid.pipeline.bundle import Bundle
from streamgrid.protocol.messages import BundleData, FetchBundle, Message

_KEPT_UNUSED = 16


class BundleCache:
    """A cache that lasts as long as the daemon, so a crash leaves nothing half written in it."""

    def __init__(self, directory: Path, send: Callable[[Message], None]) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        self._directory = directory
        self._send = send
        self._unpacked: dict[str, Path] = {}  # least recently used first
        self._arrived: dict[str, bytes] = {}
        self._users = Counter[str]()
        self._changed = Signal()
        self._unpacking = asyncio.Lock()

    @asynccontextmanager
    async def use(self, digest: str) -> AsyncIterator[Path]:
        self._users[digest] += 1
        try:
            if digest not in self._unpacked:
                await self._fetch(digest)
            self._unpacked[digest] = self._unpacked.pop(digest)
            yield self._unpacked[digest]
        finally:
            self._users -= Counter([digest])
            unused = [each for each in self._unpacked if each not in self._users]
            for each in unused[:-_KEPT_UNUSED]:
                shutil.rmtree(self._unpacked.pop(each), ignore_errors=True)

    def receive(self, message: BundleData) -> None:
        if message.digest in self._users and message.digest not in self._unpacked:
            self._arrived[message.digest] = message.data
            self._changed.notify()

    def ask_again(self) -> None:
        """Call this after a reconnection, since a request or its answer may have been lost."""
        for digest in self._users.keys() - self._unpacked.keys():
            self._send(FetchBundle(digest))

    async def _fetch(self, digest: str) -> None:
        async with self._unpacking:
            if digest in self._unpacked:
                return
            self._send(FetchBundle(digest))
            await self._changed.until(lambda: digest in self._arrived)
            bundle = Bundle(self._arrived.pop(digest))
            if bundle.digest != digest:
                raise ProtocolError("the job's modules do not match their hash")
            self._directory.mkdir(exist_ok=True)
            directory = Path(tempfile.mkdtemp(prefix=f"{digest[:12]}-", dir=self._directory))
            await asyncio.to_thread(bundle.unpack, directory)
            self._unpacked[digest] = directory
