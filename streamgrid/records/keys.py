"""Which instance gets a key. Saved state depends on the answer, so this is a stored format.

Keys that Python holds equal, such as 1, 1.0 and True, get the same one in every process.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any

from xxhash import xxh3_64_intdigest

from streamgrid.records.batch import Column, Records

_REMEMBERED = 2**14


def keys_of(batch: Records, fields: Sequence[str]) -> Column:
    """The one field's values, or else tuples. NaN, which equals nothing, counts as missing."""
    columns = [without_nan(column) for column in batch.columns(fields)]
    if len(columns) == 1:
        return columns[0]
    return list(zip(*columns, strict=True)) if columns else [()] * len(batch)


class Partition(dict[Any, int]):
    """Remembers the recent keys, since a lookup is far cheaper than a hash."""

    def __init__(self, fields: Sequence[str], count: int) -> None:
        self._fields, self._count = fields, count

    def __missing__(self, key: Any) -> int:
        if len(self) >= _REMEMBERED:
            self.clear()
        index = self[key] = self.index_of(key)
        return index

    def index_of(self, key: Any) -> int:
        return xxh3_64_intdigest(_spell(key)) % self._count

    def split(self, batch: Records) -> list[Records]:
        keys = keys_of(batch, self._fields)
        try:
            indices = bytes(map(self.__getitem__, keys))
        except TypeError:  # a list or a dict
            indices = bytes(map(self.index_of, keys))
        only = (bytes(index) + b"\1" + bytes(255 - index) for index in range(self._count))
        return [batch.select(indices.translate(table)) for table in only]


def without_nan(column: Column) -> Column:
    if float not in set(map(type, column)):
        return column
    return [value if value == value else None for value in column]


def _spell(key: Any) -> bytes:
    match key:
        case str():
            return key.encode(errors="surrogatepass")
        case bytes() | bytearray():
            return bytes(key)
        case int() | float() | Decimal() | Fraction():
            try:
                return b"%x/%x" % key.as_integer_ratio()
            except (OverflowError, ValueError):  # not finite
                return b"inf"
        case datetime() if key.tzinfo:
            return key.astimezone(UTC).isoformat().encode()
        case Mapping():
            return b",".join(sorted(map(_spell, key.items())))
        case Set():
            return b",".join(sorted(map(_spell, key)))
        case Iterable():
            return b",".join(map(_spell, key))
    return str(key).encode()
