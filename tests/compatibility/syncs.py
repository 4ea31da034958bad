"""What a sync leaves for its next run: a journal in the destination, and a ledger at the source.

They refer to paths and inodes, which no checkout can reproduce. A sample has placeholders instead.
"""

import os
import shutil
import sqlite3
from contextlib import closing, suppress

from streamgrid.tasks.folder.source.removal import Ledger
from streamgrid.tasks.folder.staging_names import StagingNames
from tests.testbed.conversation import converse

FILES = {b"one": b"first", b"\xfftwo": b"second"}


class KilledError(Exception):
    pass


def kill(_):
    raise KilledError


def fill(folder):
    folder.mkdir()
    for name, data in FILES.items():
        (path := folder / os.fsdecode(name)).write_bytes(data)
        os.utime(path, (0, 0))
    return folder


def make(sample, folder):
    sample.mkdir()
    source = fill(folder / "source")
    with suppress(KilledError):  # once the files are published, and before they have receipts
        converse(source, folder / "copy", has_receipts=True, on_receipts=kill)
    [journal] = (folder / "copy").glob("*.journal1")
    shutil.copy(journal, sample / "journal1")
    converse(source, folder / "first", ledger=Ledger(sample / "removals.ledger1", "run", 2))
    with closing(sqlite3.connect(sample / "removals.ledger1", isolation_level=None)) as ledger:
        placeholders = b"$SOURCE", "$DESTINATION", "$IDENTITY"
        ledger.execute("UPDATE stored SET source = ?, destination = ?, identity = ?", placeholders)
        ledger.execute("VACUUM")


def restore_journal(sample, source, destination):
    name = StagingNames(bytes(source)).journal(1)
    shutil.copy(sample / "journal1", destination / os.fsdecode(name))
