"""All of one instance's keyed state."""

import asyncio
from collections.abc import Callable
from itertools import repeat
from typing import Any, TypeVar

from streamgrid.errors import TaskError
from streamgrid.protocol.value_codec import UnencodableError
from streamgrid.records.keyed.tables import Table
from streamgrid.runner.state.keyed.mapping import KeyedMapping
from streamgrid.runner.state.large_state import weigh

AnyTable = TypeVar("AnyTable", bound=Table)

_FREED_AT_ONCE = 20_000


class KeyedStore:
    def __init__(self) -> None:
        self.tables: dict[str, Table] = {}
        self._mappings: dict[str, KeyedMapping] = {}

    @property
    def entries(self) -> int:
        return sum(len(table.rows) for table in self.tables.values())

    @property
    def open_values(self) -> int:
        return sum(len(mapping.open) for mapping in self._mappings.values())

    def weight(self) -> int:
        """About how many bytes it would be once encoded."""
        return sum(
            weigh(table.rows) + sum(9 * len(column) for column in table.columns.values())
            for table in self.tables.values()
            if table.rows
        )

    def table(self, name: str, kind: type[AnyTable]) -> AnyTable:
        if name not in self.tables:
            self.tables[name] = kind()
        if type(table := self.tables[name]) is not kind:
            raise TaskError(f'its saved table "{name}" is of another kind; start the job afresh')
        return table

    def mapping(self, name: str, check_key: Callable[[Any], None]) -> KeyedMapping:
        if name not in self._mappings:
            self._mappings[name] = KeyedMapping(name, self.table(name, Table), check_key)
        return self._mappings[name]

    def flush(self) -> UnencodableError | None:
        """Brings the tables up to date. Returns the error of a value that cannot travel."""
        return next(filter(None, [each.flush() for each in self._mappings.values()]), None)

    async def dispose(self) -> None:
        """Frees the tables in slices, since all at once would hold up the runner's other tasks."""
        while self.tables:
            _, table = self.tables.popitem()
            for entries in table.dismantle():
                while entries:
                    if isinstance(entries, list):
                        del entries[-_FREED_AT_ONCE:]
                    else:
                        [*map(dict.popitem, repeat(entries, min(len(entries), _FREED_AT_ONCE)))]
                    await asyncio.sleep(0)
