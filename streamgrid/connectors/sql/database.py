"""Writing blocks of rows to a table once, whatever the database. Every call blocks.

Invariant: rows are committed only together with their writer's *position*, which is a row of the
table `streamgrid_positions`, and which the transaction locks and reads first. So it does no harm to
write the same blocks again, be it after a lost answer or from an instance that has been replaced.

That table is a stored format.

writer   the random id in the task's state
task     the job and the task, for people to read
blocks   how many of its blocks are in the table
refused  the rows of those that are not, until a checkpoint has them as rejects: a JSON list of
         [block, row, reason]
updated  when it last wrote
"""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import groupby, islice
from typing import Any, ClassVar, NamedTuple

from streamgrid.connectors.sql import rows
from streamgrid.connectors.sql.rows import Cell, Kind, Kinds, Row
from streamgrid.connectors.sql.target import Target, quoted
from streamgrid.errors import FixableError

POSITIONS = "streamgrid_positions"
LOST = (
    f"by its table {POSITIONS}, it has lost rows that it had confirmed, as after a failover or a "
    "restore; to go on without them, resume the job"
)
_POSITION_COLUMNS = (
    "writer text PRIMARY KEY, task text, blocks bigint, refused text, updated timestamptz"
)
_ROWS_AT_ONCE = 5000
_MAX_REASON = 300

Place = tuple[int, int]
"""The number of a block, and of a row in it."""
Refusals = dict[Place, str]


class Column(NamedTuple):
    name: str
    type: str
    has_default: bool


class Position(NamedTuple):
    blocks: int
    refused: Refusals


class Delivery(NamedTuple):
    writer: str
    task: str
    blocks: Mapping[int, bytes]
    """Consecutive blocks, all of which a checkpoint covers."""
    rejected: Refusals
    """Rows to leave out, since they are among the rejects already."""
    confirmed: int
    """The database has said that it has this many blocks."""
    settled: int
    """No restart will ask what was refused of the blocks before this one."""
    skips: bool
    """The task is known to go on after a bad record."""


class RowRefusedError(Exception):
    """Nothing was written. The row is to be rejected before the next try."""

    def __init__(self, place: Place, reason: str) -> None:
        self.place, self.reason = place, reason


class Database(ABC):
    BEGIN: ClassVar[Sequence[str]]
    INSERT: ClassVar[str]
    MARK: ClassVar[str]
    """What comes before the number of a bound value."""

    def __init__(self, target: Target, name: str) -> None:
        self.target = target
        self.name = name
        self.active_at = time.monotonic()
        """When it last began a statement."""
        self._table = target.in_schema(target.table)
        self._positions = target.in_schema(POSITIONS)

    def position(self, writer: str) -> Position:
        """Also shows that the login and the rights will do, and leaves no row behind."""
        with self._session(writer):
            if not self._columns_of(POSITIONS):
                self._begin_altering()
                self._execute(f"CREATE TABLE IF NOT EXISTS {self._positions} ({_POSITION_COLUMNS})")
                self._execute("COMMIT")
            return self._lock_position(writer)

    def write(self, delivery: Delivery) -> Position:
        """Raises RowRefusedError, unless the task skips bad records."""
        writer, end = delivery.writer, max(delivery.blocks) + 1
        with self._session(writer):
            faults = self._make_room(rows.merged(map(rows.kinds_in, delivery.blocks.values())))
            if (position := self._lock_position(writer)).blocks >= end:
                return position
            if position.blocks < delivery.confirmed:
                raise self.failure(LOST)
            refused = {at: why for at, why in position.refused.items() if at[0] >= delivery.settled}
            refused |= delivery.rejected
            unwritten = (
                ((number, index), row)
                for number, block in delivery.blocks.items()
                if number >= position.blocks
                for index, row in enumerate(rows.rows_in(block))
                if (number, index) not in delivery.rejected
            )
            for place, reason in self._write_rows(unwritten, faults):
                if not (delivery.skips and self._in_transaction):
                    raise RowRefusedError(place, reason[:_MAX_REASON])
                refused[place] = reason[:_MAX_REASON]
            listed = json.dumps([[*place, reason] for place, reason in refused.items()])
            task, blocks, refusals, key = self._marks(4)
            self._execute(
                f"UPDATE {self._positions} SET task = {task}, blocks = {blocks}, "
                f"refused = {refusals}, updated = CURRENT_TIMESTAMP WHERE writer = {key}",
                [delivery.task, end, listed, writer],
            )
            self._execute("COMMIT")
            return Position(end, refused)

    def failure(self, cause: object) -> FixableError:
        return FixableError(f"cannot write to {self._table} in {self.name}: {cause}")

    @abstractmethod
    def interrupt(self) -> None:
        """Makes the call that is under way fail. Unlike the others, this is for any thread."""

    @abstractmethod
    def close(self) -> None: ...

    def _lock_position(self, writer: str) -> Position:
        """Begins a transaction. It waits for one of the same writer, even one that is new."""
        [key] = self._marks(1)
        self._begin()
        self._execute(
            f"INSERT INTO {self._positions} (writer, blocks, refused) VALUES ({key}, 0, '[]') "
            "ON CONFLICT (writer) DO UPDATE SET writer = excluded.writer",
            [writer],
        )
        [(blocks, refused)] = self._execute(
            f"SELECT blocks, refused FROM {self._positions} WHERE writer = {key}", [writer]
        )
        return Position(blocks, {(block, row): why for block, row, why in json.loads(refused)})

    # Columns.

    def _make_room(self, kinds: Kinds) -> dict[str, str]:
        """Creates the table and the columns that are missing. Says why a field can have none."""
        faults = {name: fault for name in kinds if (fault := self._fault_in_name(name))}
        kinds = {name: kind for name, kind in kinds.items() if name not in faults}
        table, key = self.target.table, self.target.key
        if not (kinds and self._lacking(kinds)):
            return faults
        self._begin_altering()  # and look again, since another writer may have been quicker
        lacking = self._lacking(kinds)
        if not self._columns_of(table):
            if bad := next((name for name in key if name in faults), None):
                raise self.failure(f"upsert: {faults[bad]}")
            first = [self._definition(name, kinds[name]) for name in key or lacking[:1]]
            primary = [f"PRIMARY KEY ({', '.join(map(quoted, key))})"] if key else []
            self._execute(f"CREATE TABLE {self._table} ({', '.join(first + primary)})")
        present = set(self._columns_of(table))
        for name in lacking:
            if self._fold(name) not in present:
                present.add(self._fold(name))
                definition = self._definition(name, kinds[name])
                if fault := self._add_column(f"ALTER TABLE {self._table} ADD COLUMN {definition}"):
                    faults[name] = fault
        self._execute("COMMIT")
        return faults

    def _lacking(self, kinds: Kinds) -> list[str]:
        """A field that has only been null gets no column yet, since its type is not known."""
        columns = self._columns_of(self.target.table)
        typed = [name for name, kind in kinds.items() if kind and self._fold(name) not in columns]
        if not columns:
            return typed or list(kinds)
        return typed if self.target.new_fields == "add" else []

    def _definition(self, name: str, kind: Kind | None) -> str:
        return f"{quoted(name)} {self._type_for(kind or Kind.TEXT)}"

    # Rows.

    def _write_rows(
        self, unwritten: Iterator[tuple[Place, Row]], faults: Mapping[str, str]
    ) -> Iterator[tuple[Place, str]]:
        """Yields the rows that are refused."""
        columns = self._columns_of(self.target.table)
        while some := list(islice(unwritten, _ROWS_AT_ONCE)):
            fitted: list[tuple[Place, dict[Column, Cell]]] = []
            names = {name for _, row in some for name in row}
            column_for = {name: columns.get(self._fold(name)) for name in names}
            for place, row in some:
                try:
                    fitted.append((place, self._fit(row, column_for, faults)))
                except ValueError as error:
                    yield place, str(error)
            if not self.target.key:  # NULL says the same, and lets the rows share a statement
                blank = {
                    each: None for each in column_for.values() if each and not each.has_default
                }
                fitted = [(place, blank | cells) for place, cells in fitted]
            for _, alike in groupby(fitted, lambda each: each[1].keys()):
                yield from self._write_alike(list(alike))

    def _fit(
        self, row: Row, column_for: Mapping[str, Column | None], faults: Mapping[str, str]
    ) -> dict[Column, Cell]:
        """Raises ValueError."""
        cells: dict[Column, Cell] = {}
        for name, cell in row.items():
            if (column := column_for[name]) in cells:
                raise ValueError(f"it has two fields for the column {name!r:.80}")
            if column:
                cells[column] = cell
            elif cell is not None and self.target.new_fields != "ignore":
                why = f" ({faults[name]})" if name in faults else ""
                raise ValueError(f"the table has no column for its field {name!r:.80}{why}")
        if not cells:
            raise ValueError("it has no field that the table has a column for")
        return cells

    def _write_alike(
        self, fitted: Sequence[tuple[Place, dict[Column, Cell]]]
    ) -> Iterator[tuple[Place, str]]:
        columns = list(fitted[0][1])
        binders = [(column, self._binder_for(column)) for column in columns]
        values = [[bind(cells[column]) for column, bind in binders] for _, cells in fitted]
        for index, reason in self._insert([quoted(each.name) for each in columns], values):
            yield fitted[index][0], f"{self.name} refused it: {reason}"

    def _insertion(self, names: Sequence[str]) -> str:
        """A statement for one row, so that the last of several with one key prevails."""
        marks = ", ".join(self._marks(len(names)))
        statement = f"{self.INSERT} INTO {self._table} ({', '.join(names)}) VALUES ({marks})"
        if not (key := [*map(quoted, self.target.key)]):
            return statement
        changes = ", ".join(f"{name} = excluded.{name}" for name in names if name not in key)
        action = f"UPDATE SET {changes}" if changes else "NOTHING"
        return f"{statement} ON CONFLICT ({', '.join(key)}) DO {action}"

    def _marks(self, count: int) -> list[str]:
        return [f"{self.MARK}{number + 1}" for number in range(count)]

    def _begin(self) -> None:
        for statement in self.BEGIN:
            self._execute(statement)

    def _roll_back(self) -> None:
        with suppress(Exception):  # a connection that cannot has lost its transaction anyway
            if self._in_transaction:
                self._execute("ROLLBACK")

    # What differs between databases.

    @abstractmethod
    def _session(self, writer: str) -> AbstractContextManager[None]:
        """Connects if need be, explains the driver's errors, and rolls back what is left open."""

    @property
    @abstractmethod
    def _in_transaction(self) -> bool: ...

    @abstractmethod
    def _execute(self, statement: str, values: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def _begin_altering(self) -> None:
        """Begins a transaction in which no other writer creates or alters a table."""

    @abstractmethod
    def _columns_of(self, table: str) -> dict[str, Column]:
        """By their folded names. A table that is missing has none."""

    @abstractmethod
    def _fold(self, name: str) -> str:
        """The same for all names that mean one column."""

    @abstractmethod
    def _fault_in_name(self, name: str) -> str | None: ...

    @abstractmethod
    def _type_for(self, kind: Kind) -> str: ...

    @abstractmethod
    def _add_column(self, statement: str) -> str | None:
        """Returns the error if the table has as many columns as it can."""

    @abstractmethod
    def _binder_for(self, column: Column) -> Callable[[Cell], Any]: ...

    @abstractmethod
    def _insert(self, names: Sequence[str], values: list[list[Any]]) -> Iterable[tuple[int, str]]:
        """Inserts rows in order, and yields the index of each that is refused, with the reason."""
