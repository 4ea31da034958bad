"""What the parts of the receiver share: the destination, the terms of the sync, and the replies."""

import os
import sqlite3
import stat
from dataclasses import dataclass, field
from itertools import count

from streamgrid.files.durability import SyncBatch
from streamgrid.files.staging import move_unless_taken
from streamgrid.tasks.folder.attributes import Restorer
from streamgrid.tasks.folder.events import Action, Change, Problem
from streamgrid.tasks.folder.excludes import Excludes
from streamgrid.tasks.folder.messages import Reply, Want
from streamgrid.tasks.folder.staging_names import StagingNames
from streamgrid.tasks.folder.tree import Tree


@dataclass
class Workspace:
    tree: Tree
    names: StagingNames
    restorer: Restorer
    excludes: Excludes
    scratch: sqlite3.Connection
    deletes: bool
    is_dry_run: bool
    has_only_copy: bool
    """The source removes what has been stored here."""
    has_receipts: bool
    replies: list[Reply] = field(default_factory=list)
    unsynced: SyncBatch = field(default_factory=SyncBatch)
    unanswered: int = 0
    """How many Wants the sender has yet to answer."""
    obstacle: str | None = None
    """Why nothing may be deleted in this pass."""

    def want(self, want: Want) -> None:
        self.replies.append(want)
        self.unanswered += 1

    def change(self, action: Action, path: bytes) -> None:
        self.replies.append(Change(action, path))

    def fail(self, path: bytes, what: str, error: OSError) -> None:
        self.replies.append(Problem.of(path, what, error))

    def collide(self, path: bytes) -> None:
        text = "collides with a name that the destination takes for the same, as by ignoring case"
        self.replies.append(Problem(path, text))
        self.obstacle = "names collide"

    def save_only_copy(self, path: bytes, status: os.stat_result) -> bool:
        """Renames a file that is about to be replaced, if it may be the only copy of its data."""
        if not (self.has_only_copy and stat.S_ISREG(status.st_mode) and status.st_size):
            return False
        if not self.is_dry_run:
            folder, name = self.tree.locate(path)
            next(n for n in count(1) if move_unless_taken(name, b"%s.~%d~" % (name, n), folder))
        self.change(Action.BACKUP, self.tree.only or path)
        return True
