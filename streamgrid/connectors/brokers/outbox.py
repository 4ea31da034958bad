"""The messages that a sink has taken and its broker has yet to confirm. No I/O.

These keys of the task's state are a stored format. In order of age:

unsent    the (topic, key, payload) of each message that is being sent
spooled   batches that wait, each as such a list in msgpack, compressed with zlib
latest    the messages of the batch that is being gathered
"""

import zlib
from collections import deque
from typing import Any

from msgspec import msgpack

BrokerMessage = tuple[str, bytes | None, bytes | None]

BATCH = 2**20
_OVERHEAD = 100
_unpack = msgpack.Decoder(list[BrokerMessage]).decode


class Outbox:
    def __init__(self, state: dict[str, Any]) -> None:
        self.unsent: list[BrokerMessage] = state.setdefault("unsent", [])
        self._spooled: deque[bytes] = state.setdefault("spooled", deque())
        self._latest: list[BrokerMessage] = state.setdefault("latest", [])
        self._latest_size = sum(map(_size_of, self._latest))
        self.spooled_size = sum(map(len, self._spooled))

    @property
    def is_empty(self) -> bool:
        return not (self.unsent or self._spooled or self._latest)

    @property
    def batches(self) -> int:
        return bool(self.unsent) + len(self._spooled) + bool(self._latest)

    @property
    def has_whole_batch(self) -> bool:
        return self._latest_size >= BATCH

    def add(self, message: BrokerMessage) -> None:
        self._latest.append(message)
        self._latest_size += _size_of(message)

    def spool(self) -> None:
        """Packs the latest batch, since every checkpoint must encode and carry what waits."""
        self._spooled.append(packed := zlib.compress(msgpack.encode(self._latest), 1))
        self.spooled_size += len(packed)
        self._forget_latest()

    def advance(self) -> int:
        """Makes the oldest batch `unsent`, if none is. Returns how much of the spool that frees."""
        if self.unsent:
            return 0
        if not self._spooled:
            self.unsent += self._latest
            self._forget_latest()
            return 0
        packed = self._spooled.popleft()
        self.unsent += _unpack(zlib.decompress(packed))
        self.spooled_size -= len(packed)
        return len(packed)

    def _forget_latest(self) -> None:
        self._latest.clear()
        self._latest_size = 0


def _size_of(message: BrokerMessage) -> int:
    topic, key, payload = message
    return _OVERHEAD + len(topic) + len(key or b"") + len(payload or b"")
