"""Scenarios of `sync`."""

import json
import os
from contextlib import nullcontext, suppress
from functools import partial
from unittest.mock import patch

from streamgrid.files import durability
from streamgrid.files.durability import closing
from streamgrid.files.staging import move_unless_taken
from streamgrid.tasks.folder import receipts
from tests.power_cuts.sinks import mode_of, moving_by, published
from tests.testbed.conversation import ALONE, converse
from tests.testbed.trees import LONG_AGO, contents, make

SOURCE = {"in": {"new": b"fresh"}, "replaced": b"later"}
FILES = {"in/new": b"fresh", "replaced": b"later"}
OLD = b"old"


def receipted(path):
    names = set()
    for line in path.read_bytes().split(b"\n") if path.exists() else ():
        with suppress(ValueError):
            names.add(json.loads(line)["name"])
    return frozenset(names)


async def folder(disk, *, whole_disk=False):
    """No file is torn, a receipt is true and lasts, and in the end every file has one."""
    source, copy, log = disk.root.parent / "source", disk.root / "copy", disk.root / "receipts"
    if not source.exists():
        (make(source, SOURCE) / "replaced").chmod(0o640)
    if not disk.history:
        make(copy, {"replaced": OLD})
        disk.settle()

    found = {name: path.read_bytes() for name, path in published(copy).items()}
    assert "replaced" in found
    assert all(data in (FILES[name], OLD) for name, data in found.items())
    assert receipted(log) >= (disk.promised or frozenset())
    for name in receipted(log):
        assert (found.get(name), mode_of(copy / name)) == (FILES[name], mode_of(source / name))
    for name in (name for name, data in found.items() if data != OLD):
        os.utime(copy / name, ns=(LONG_AGO, LONG_AGO))  # the simulated disk keeps no such times

    def record(stored):
        with closing(os.open(disk.root, os.O_RDONLY)) as root:
            receipts.append(root, log.name, stored, "copy")
        disk.promise(receipted(log))

    batching = patch.object(durability, "_SYNCED_SINGLY", 0) if whole_disk else nullcontext()
    with batching:
        assert not converse(source, copy, has_receipts=True, on_receipts=record).problems
    assert receipted(log) == FILES.keys()


async def moved_file(disk):
    """The source's file is removed once it has been stored, in a folder that the sync has made."""
    source, copy = disk.root.parent / "source-to-move", disk.root / "new" / "copy"
    if disk.promised:
        assert (copy / "only").read_bytes() == b"copy"
        return
    make(source, {"only": b"copy"})
    converse(
        source, copy, ledger=ALONE, has_receipts=True, on_receipts=lambda _: disk.promise("stored")
    )


async def link_and_unlink(disk):
    """Without `renameat2`, a file that is renamed in an open folder keeps one of its names."""
    if not disk.history:
        make(disk.root, {"a": b"only"})
        disk.settle()
    assert b"only" in contents(disk.root).values()
    if (disk.root / "a").exists():
        with moving_by(links=True), closing(os.open(disk.root, os.O_RDONLY)) as root:
            move_unless_taken(b"a", b"b", root)


SCENARIOS = {
    "sync": folder,
    "sync of many files": partial(folder, whole_disk=True),
    "sync that removes": moved_file,
    "rename in a folder": link_and_unlink,
}
