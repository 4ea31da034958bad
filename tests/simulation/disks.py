"""What outlasts a host's processes."""

import sqlite3


class Disk:
    def __init__(self, note):
        self._note = note
        self.drafts = {}
        self.published = {}
        self._databases = {}

    def connect(self, path):
        """Stands in for `sqlite3.connect`. A transaction is one step, so no kill can split it."""
        if path not in self._databases:
            self._databases[path] = _Database(":memory:")
            self._databases[path].on_commit = lambda: self._note("database written", path.name)
        return self._databases[path]

    def discard(self):
        for database in self._databases.values():
            sqlite3.Connection.close(database)


class _Database(sqlite3.Connection):
    def __exit__(self, *failure):
        super().__exit__(*failure)
        if not any(failure):
            self.on_commit()

    def close(self):
        """Leaves it for the next process."""
