"""Keyed state as a stream of bounded blocks. This is a stored format.

A block is the msgpack of a `Block`, after its length. A list of keys or values is one value in the
value codec or, if all are tuples of one length, a list of such lists, one for each place.
"""

import gc
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import compress
from typing import Any

import msgspec
from msgspec import Struct

from streamgrid.errors import ProtocolError
from streamgrid.protocol import value_codec
from streamgrid.protocol.frames import PIECE, Frame, Kind
from streamgrid.records.keyed.tables import MANY, Table, TimedTable
from streamgrid.runner.state.keyed.store import KeyedStore
from streamgrid.runner.state.large_state import Buffer
from streamgrid.transport.net.connection import Connection

_LENGTH = struct.Struct("!Q")


class Op(IntEnum):
    BEGIN = 1
    """The table is empty, and its rows follow."""
    WRITE = 2
    REMOVE = 3


class Block(Struct, frozen=True, array_like=True):
    op: Op
    table: str
    is_timed: bool
    keys: Any = None
    values: Any = None
    columns: dict[str, Any] = {}
    """None stands for a key that a column lacks."""

    def pack(self) -> bytes:
        data = msgspec.msgpack.encode(self)
        return _LENGTH.pack(len(data)) + data


_decode = msgspec.msgpack.Decoder(Block).decode


async def send_block(connection: Connection, block: bytes) -> None:
    """A block is sent whole, even if this is cancelled."""
    chunks = (memoryview(block)[at : at + PIECE] for at in range(0, len(block), PIECE))
    connection.send(*(Frame(Kind.CHUNK, payload=chunk) for chunk in chunks))
    await connection.drain()


def pack_list(items: Sequence[Any]) -> Any:
    if {*map(type, items)} == {tuple} and len({*map(len, items)}) == 1 and items[0]:
        return [pack_list(place) for place in zip(*items, strict=True)]
    return value_codec.encode_quickly([*items])


def unpack_list(packed: Any) -> list[Any]:
    if isinstance(packed, list):
        return [*zip(*map(unpack_list, packed), strict=True)]
    items: list[Any] = value_codec.decode(packed)
    return items


def spare_the_collector() -> None:
    """Each full collection would stop the runner for as long as it takes to visit every entry."""
    gc.freeze()


class BlockReader:
    """Applies a stream of blocks to a store, however it is cut. Damage raises ProtocolError."""

    def __init__(self, store: KeyedStore, keeps: Callable[[str, Any], bool] | None = None) -> None:
        """With `keeps`, only the keys for which that is true are taken."""
        self.entries = 0
        self._store, self._keeps = store, keeps
        self._unread = bytearray()

    def feed(self, chunk: Buffer) -> None:
        self._unread += chunk
        while len(self._unread) >= _LENGTH.size:
            if (end := _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]) > len(self._unread):
                return
            data = bytes(memoryview(self._unread)[_LENGTH.size : end])
            del self._unread[:end]
            try:
                self._apply(_decode(data))
            except (TypeError, ValueError, LookupError, RecursionError) as error:
                raise ProtocolError(f"cannot decode keyed state: {error!r:.200}") from None

    def finish(self) -> None:
        if self._unread:
            raise ProtocolError("keyed state is cut short")

    def _apply(self, block: Block) -> None:
        if block.op is Op.BEGIN:
            self._store.tables[block.table] = TimedTable() if block.is_timed else Table()
            return
        table, keys = self._store.tables[block.table], unpack_list(block.keys)
        self.entries += len(keys)
        if block.op is Op.REMOVE:
            for key in keys:
                table.remove(key)
            return
        lists = [keys, *map(unpack_list, (block.values, *block.columns.values()))]
        if self._keeps:
            kept = [self._keeps(block.table, key) for key in keys]
            lists = [[*compress(each, kept)] for each in lists]
        before = len(table.rows)
        write(table, lists[0], lists[1], dict(zip(block.columns, lists[2:], strict=True)))
        if before < MANY <= len(table.rows):
            spare_the_collector()


def write(table: Table, keys: list[Any], values: list[Any], columns: dict[str, list[Any]]) -> None:
    table.before_write(keys)
    table.rows.update(zip(keys, values, strict=True))
    for name, own in columns.items():
        present = [value is not None for value in own]
        table.column(name).update(compress(zip(keys, own, strict=True), present))
