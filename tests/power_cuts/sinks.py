"""Scenarios of the tasks that write: a single file, rolling files and a spool."""

import asyncio
import gzip
import stat
import threading
from contextlib import nullcontext, suppress
from functools import partial
from unittest.mock import AsyncMock, patch

import pytest

from streamgrid.api import TaskError
from streamgrid.api.spool_context import SpoolServerInfo
from streamgrid.files import staging
from streamgrid.records.batch import Values
from streamgrid.spooling import spool
from streamgrid.spooling.endpoints import Endpoint
from streamgrid.spooling.server import SpoolServer
from streamgrid.spooling.spool_files import files_in
from streamgrid.tasks.file.rolling import writer
from streamgrid.tasks.file.rolling.options import Roll
from streamgrid.tasks.file.write import write
from streamgrid.tasks.spool_client import EndpointSpec, run_sink
from tests.power_cuts.sink_context import FINISHED, SinkContext

OLD = b"old\n"
LINES = [b"one\n", b"two\n", b"three\n"]
NEW = b"".join(LINES)
RAGGED = [Values([{"a": 1}]), Values([{"a": 2, "b": 3}])]


def published(folder):
    """The files that a reader would find, by their paths within `folder`."""
    found = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*"))}
    shown = {name: path for name, path in found.items() if "/." not in f"/{name}"}
    return {name: path for name, path in shown.items() if path.is_file()}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def moving_by(links):
    """Without `renameat2`, as on macOS or NFS, a file is moved by a link and an unlink."""
    return patch.object(staging, "_renameat2", lambda: None) if links else nullcontext()


async def single_file(disk, if_exists, *, batches=LINES, new=NEW, links=False, **options):
    """The name has the old file or the whole new one, no backup is lost, and none is more open."""
    target, old = disk.root / "out", None if if_exists == "fail" else OLD
    if old and not disk.history:
        target.write_bytes(old)
        target.chmod(0o640)
        disk.settle()
    mode = 0o640 if old else 0o644
    for file in disk.root.iterdir():
        is_whole = (data := file.read_bytes()) in (old, new)
        assert not (data and mode_of(file) & ~(mode if is_whole else 0o600))
    if disk.promised != FINISHED:
        files = {name: path.read_bytes() for name, path in published(disk.root).items()}
        if if_exists == "backup":
            assert files.get("out") in (None, old, new)
            assert old in files.values()
        else:
            assert files.get("out") in (old, new)
        ctx = SinkContext(disk, batches, saves={0, 2, len(batches)})
        with moving_by(links):
            await write.function(ctx, str(target), if_exists=if_exists, **options)
        disk.promise(FINISHED)
    files = {name: path.read_bytes() for name, path in published(disk.root).items()}
    assert files.pop("out", None) == new
    assert new is None or mode_of(target) == mode
    assert files == ({"out.1": old} if if_exists == "backup" else {})


async def rolling_files(disk, path, batches, saves, expected, *, mode=None, links=False):
    """Each file appears once, whole and with its mode, in folders that are no more open."""

    def contents():
        found = {}
        for name, file in published(disk.root).items():
            assert mode_of(file) == int(mode or "644", 8)
            assert file.parent == disk.root or mode_of(file.parent) == 0o750
            found[name] = (gzip.decompress if name.endswith(".gz") else bytes)(file.read_bytes())
        return found

    assert contents().items() <= expected.items()
    if disk.promised != FINISHED:
        ctx, format = SinkContext(disk, batches, saves), "csv" if "{k}" in path else "bytes"
        with moving_by(links), patch.object(writer, "_LOOK_EVERY", None):
            await write.function(ctx, f"{disk.root}/{path}", format, roll=Roll(size=8), mode=mode)
        disk.promise(FINISHED)
    assert contents() == expected


class Stuck(Endpoint):
    """A command that has stopped reading."""

    def __init__(self, _):
        self._aborted = threading.Event()
        self.abort = self._aborted.set

    def write(self, data):
        self._aborted.wait()
        raise TaskError("it was ended")


async def lost_sink(disk, saves):
    """A sink's worker dies. Its spool then gets the rest, and is the only copy of all of it."""
    folder, lines = disk.root / "spools" / "job.sink", [b"%d\n" % each for each in range(5)]

    async def run(ctx, *, is_ending):
        small_files = patch.multiple(spool, _LEAST_FILE=4, _FILES=2**20)
        with small_files, SpoolServer(Stuck, print) as server:
            ctx.server = SpoolServerInfo(server.address, folder, is_ending=is_ending)
            await run_sink(ctx, EndpointSpec(2**20))

    if not disk.history:
        ctx = SinkContext(disk, lines[:3], saves)
        ctx.ready_to_commit = AsyncMock(side_effect=asyncio.CancelledError)
        with suppress(asyncio.CancelledError):
            await run(ctx, is_ending=False)
    if disk.promised != FINISHED:
        ctx = SinkContext(disk, lines, saves)
        ctx.resumed = True
        with pytest.raises(TaskError, match="cannot be taken up in mid-stream"):
            await run(ctx, is_ending=True)
        disk.promise(FINISHED)
    assert b"".join(each.read_bytes() for each in files_in(folder)) == b"".join(lines)


_BY_SIZE = {"00000001": b"one\ntwo\n", "00000002": b"three\n"}
_IN_FOLDERS = partial(
    rolling_files,
    path="{k}/{seq}",
    batches=[Values([{"k": "aaaaaaaa"}]), Values([{"k": "b"}])],
    saves={1, 2},
    expected={"aaaaaaaa/00000001": b"k\r\naaaaaaaa\r\n", "b/00000002": b"k\r\nb\r\n"},
    mode="640",
)

SCENARIOS = {
    "new file": partial(single_file, if_exists="fail"),
    "new file, by links": partial(single_file, if_exists="fail", links=True),
    "replace": partial(single_file, if_exists="replace"),
    "append": partial(single_file, if_exists="append", new=OLD + NEW),
    "backup": partial(single_file, if_exists="backup"),
    "backup, by links": partial(single_file, if_exists="backup", links=True),
    "replace by nothing": partial(
        single_file, if_exists="replace", batches=[], new=None, keep_empty=False
    ),
    "widened table": partial(
        single_file, if_exists="fail", batches=RAGGED, new=b"a,b\r\n1,\r\n2,3\r\n", format="csv"
    ),
    "rolling": partial(
        rolling_files, path="{seq}", batches=LINES, saves={0, 1, 2, 3}, expected=_BY_SIZE
    ),
    "rolling, by links": partial(
        rolling_files, path="{seq}", batches=LINES, saves={2, 3}, expected=_BY_SIZE, links=True
    ),
    "rolling, compressed": partial(
        rolling_files,
        path="{seq}.gz",
        batches=LINES,
        saves={2, 3},
        expected={f"{name}.gz": data for name, data in _BY_SIZE.items()},
    ),
    "rolling, in folders": _IN_FOLDERS,
    "rolling, in folders, by links": partial(_IN_FOLDERS, links=True),
    "lost sink": partial(lost_sink, saves={1, 4}),
    "lost sink, never saved": partial(lost_sink, saves=()),
}
