"""What outlasts a host's processes. Checkpoints are real files, in a folder of the schedule's."""

import errno
import sqlite3
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class StagingFile:
    """A sink's unfinished output."""

    records: list = field(default_factory=list)
    synced: int = 0
    committed: int = 0
    writer: tuple | None = None
    """The job and the process that have it open."""


class Disk:
    def __init__(self, world):
        self.staging_files = defaultdict(StagingFile)
        self.published = {}
        self.full_until = 0.0
        self._world = world
        self._databases = {}

    @property
    def is_full(self):
        return self._world.loop.now < self.full_until

    def connect(self, path):
        """Stands in for `sqlite3.connect`. A transaction is one step, so no kill can split it."""
        if path not in self._databases:
            self._databases[path] = _Database(self, path.name)
        return self._databases[path]

    def commit(self, what):
        """Stands in for making a write durable."""
        if self.is_full:
            raise OSError(errno.ENOSPC, "no space left on device")
        self._world.note(f"wrote {what}")

    def lose_power(self):
        for staged in self.staging_files.values():
            del staged.records[staged.synced :]

    def discard(self):
        for database in self._databases.values():
            sqlite3.Connection.close(database)


class _Database(sqlite3.Connection):
    def __init__(self, disk, name):
        super().__init__(":memory:")
        self._disk, self._name = disk, name

    def __exit__(self, *failure):
        try:
            self._disk.commit(self._name)
        except OSError:
            self.rollback()
            raise
        return super().__exit__(*failure)

    def close(self):
        """Leaves it for the next process."""
