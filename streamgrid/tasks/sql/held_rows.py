"""The rows that `sql` holds for its open windows. These tables of keyed state are a stored format.

groups   for each group, pairs of a table's name and how many chunks it has there
chunks   by group, table and number: the msgpack of a `Chunk`, compressed with zstd
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from streamgrid.api.record_context import RecordContext
from streamgrid.records.batch import Column
from streamgrid.records.columns.values import as_json
from streamgrid.records.keyed.tables import Table
from streamgrid.tasks.compression import zstd

Claim = dict[str, Any]
"""For each table of a closed window, its group and its number of chunks."""

_SMALL = 16 * 2**10
"""A chunk of fewer bytes takes in the next, so that a trickle of records is stored compactly."""


class Chunk(NamedTuple):
    rows: int
    columns: dict[str, bytes]
    """Each column's values in JSON, with commas between them."""

    @classmethod
    def joined(cls, chunks: Sequence["Chunk"]) -> "Chunk":
        names = {name: None for chunk in chunks for name in chunk.columns}
        columns = {name: b",".join(chunk.column(name) for chunk in chunks) for name in names}
        return cls(sum(chunk.rows for chunk in chunks), columns)

    @classmethod
    def unpack(cls, data: bytes) -> "Chunk":
        return msgspec.msgpack.decode(zstd.decompress(data), type=cls)

    def pack(self) -> bytes:
        return zstd.compress(msgspec.msgpack.encode(self), 1)

    def column(self, name: str) -> bytes:
        return self.columns.get(name) or (b"null," * self.rows)[:-1]


class HeldRows:
    """The `Groups` of `sql`. The one column that `add` takes has numbers of offered rows."""

    def __init__(self, ctx: RecordContext, kind: type[Table]) -> None:
        self.table, self._chunks = ctx.table("groups", kind), ctx.table("chunks", Table)
        self.size = sum(map(len, self._chunks.rows.values()))
        self._offered: tuple[str, int, Mapping[str, Column]] = "", 0, {}

    def offer(self, table: str, rows: int, columns: Mapping[str, Column]) -> None:
        self._offered = table, rows, columns

    def add(self, groups: Sequence[Hashable], columns: Sequence[Column]) -> None:
        table, count, offered = self._offered
        by_group: dict[Hashable, list[int]] = {}
        for group, row in zip(groups, columns[0], strict=True):
            by_group.setdefault(group, []).append(row)
        for group, rows in by_group.items():
            own = {
                name: as_json(column if len(rows) == count else [column[row] for row in rows])
                for name, column in offered.items()
            }
            self._append(group, table, Chunk(len(rows), own))

    def take_parts(self, group: Hashable) -> list[Any]:
        parts = [*self.chunks(claim := self.pop(group)).items()]
        self.forget(claim)
        return parts

    def absorb(self, group: Hashable, parts: Sequence[Any]) -> None:
        for table, chunks in parts:
            for data in chunks:
                self._append(group, table, Chunk.unpack(data))

    def pop(self, group: Hashable) -> Claim:
        """Closes a group. Its chunks stay until `forget`."""
        claim = {table: (group, count) for table, count in self.table.rows.get(group, ())}
        self.table.remove(group)
        return claim

    def chunks(self, claim: Claim) -> dict[str, list[bytes]]:
        return {
            table: [self._chunks.rows[group, table, number] for number in range(count)]
            for table, (group, count) in claim.items()
        }

    def forget(self, claim: Claim) -> None:
        for table, (group, count) in claim.items():
            for number in range(count):
                self.size -= len(self._chunks.rows[group, table, number])
                self._chunks.remove((group, table, number))

    def _append(self, group: Hashable, table: str, chunk: Chunk) -> None:
        counts = dict(self.table.rows.get(group, ()))
        number = counts.get(table, 0)
        if number and _is_small(last := self._chunks.rows[group, table, number - 1]):
            chunk, number = Chunk.joined([Chunk.unpack(last), chunk]), number - 1
            self.size -= len(last)
        self._chunks.before_write([key := (group, table, number)])
        self._chunks.rows[key] = data = chunk.pack()
        self.size += len(data)
        self.table.before_write([group])
        self.table.rows[group] = tuple((counts | {table: number + 1}).items())


def in_stretches(packed: Iterable[bytes], size: int) -> Iterator[Chunk]:
    """Unpacks chunks, and joins them into ones of about `size` bytes."""
    chunks, total = [], 0
    for chunk in map(Chunk.unpack, packed):
        chunks.append(chunk)
        if (total := total + chunk.rows + sum(map(len, chunk.columns.values()))) >= size:
            yield Chunk.joined(chunks)
            chunks, total = [], 0
    if chunks:
        yield Chunk.joined(chunks)


def _is_small(data: bytes) -> bool:
    return (zstd.get_frame_info(data).decompressed_size or 0) < _SMALL
