"""Built-in tasks that need no server, each saved part of the way.

Some states hold paths, inodes and times, which no checkout can reproduce. A stored save has a
placeholder for each, and the files that the task had written by then.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import duckdb
import msgspec

from streamgrid.api import StopReason
from streamgrid.protocol import value_codec
from streamgrid.protocol.frames import Kind
from streamgrid.protocol.status import Counters
from streamgrid.runner.context import batch_framing
from streamgrid.runner.state.large_state import EncodedState
from streamgrid.tasks.file.follow.file_bytes import OpenFile
from streamgrid.testing.case import Case
from streamgrid.testing.instance import SavedTask, TrialInstance

ROWS = [{"time": 1_772_366_400 + 600 * n, "host": f"h{n % 2}", "n": n} for n in range(24)]
BATCHES = [ROWS[start : start + 4] for start in range(0, len(ROWS), 4)]
BLOCKS = [b"%d whole\nand %d cut " % (n, n) for n in range(6)]
TABLE = b"n,text\n" + b"".join(b'%d,"two\nlines"\n' % n for n in range(40_000))
"""A file is read in blocks, and this one takes three."""
ARRAY = b"[%b]" % b",".join(b'{"n": %d, "text": "a, ]"}' % n for n in range(30_000))
TRACES = b"".join(b"%d failed\n  at one\n  at two\n" % n for n in range(30_000))
PARQUET = Path(__file__).with_name("job").joinpath("rows.parquet").read_bytes()
SYSLOG = [[{"line": f"{month} 31 12:00:00 h app: hi"}] for month in ("Oct", "Dec", "Jan") * 2]
MULTILINE = {"format": "lines", "multiline": {"start": r"^\d"}}
HOURLY = {"size": "1h", "time_field": "time", "lateness": "1h"}
QUERY = "SELECT host, median(n) AS n FROM input GROUP BY host ORDER BY host"


class Plan(NamedTuple):
    """Stored saves were made by these, so none may change."""

    task: str
    path: str | None
    options: dict[str, Any]
    inputs: list | None = None
    given: dict[str, bytes] | None = None

    def set_up(self, folder):
        folder.mkdir()
        for name, data in (self.given or {}).items():
            (folder / name).write_bytes(data)
            os.utime(folder / name, (0, len(data)))  # or its two times could not be told apart

    def case(self, folder, **changes):
        place = {"path": folder / self.path} if self.path else {}
        if self.task == "sql.write":
            place = {"url": f"sqlite:///{place['path']}"}
        return Case(self.task, self.inputs, place | self.options | changes)


PLANS = {
    "read": Plan("file.read", "in", {}, given={"in": TABLE}),
    "read-glob": Plan("file.read", "*", {"format": "csv"}, given={"a": TABLE, "b": b"n\n1\n"}),
    "follow": Plan("file.read", "log", {"format": "csv", "follow": True}, given={"log": TABLE}),
    "write": Plan("file.write", "out", {}, BLOCKS),
    "append": Plan(
        "file.write",
        "out.csv",
        {"format": "csv", "if_exists": "append"},
        BATCHES,
        {"out.csv": b"n,host,time\r\n-1,h,0\r\n"},
    ),
    "roll": Plan("file.write", "{seq}", {"roll": {"size": 40}}, BLOCKS),
    "roll-by-time": Plan(
        "file.write",
        "{host}/{period:%H}-{seq}.jsonl",
        {"format": "jsonl", "roll": {"period": "1h", "time_field": "time"}},
        BATCHES,
    ),
    "read-array": Plan("file.read", "in", {"format": "json"}, given={"in": ARRAY}),
    "read-multiline": Plan("file.read", "in", MULTILINE, given={"in": TRACES}),
    "read-parquet": Plan("file.read", "in", {"format": "parquet"}, given={"in": PARQUET}),
    "write-parquet": Plan("file.write", "out.parquet", {"format": "parquet"}, BATCHES),
    "roll-parquet": Plan(
        "file.write",
        "{period:%H}-{seq}.parquet",
        {"format": "parquet", "roll": {"period": "1h", "time_field": "time"}},
        BATCHES,
    ),
    "decode-multiline": Plan("decode", None, MULTILINE, [b"  more\n" + b for b in BLOCKS]),
    "parse": Plan("parse", None, {"format": "syslog", "year": 2024}, SYSLOG),
    "dedupe": Plan("dedupe", None, {"by": "host", "within": "1h", "time_field": "time"}, BATCHES),
    "dedupe-for-good": Plan("dedupe", None, {"by": "n"}, BATCHES * 2),
    "sql": Plan("sql", None, {"query": QUERY}, BATCHES),
    "sql-windows": Plan("sql", None, {"query": QUERY, "window": HOURLY}, BATCHES),
    "sql-write": Plan("sql.write", "out.db", {"table": "rows"}, BATCHES),
}


async def make_save(plan, folder):
    def is_midway(save):
        return save.taken >= 3 if plan.inputs else save.counters.bytes_out > 0

    plan.set_up(folder)
    with patch("tempfile.tempdir", str(folder.parent)):  # where a follower notes how it began
        save, output = await run(plan.case(folder), parks_at=is_midway)
    placeholders = {fact: name for name, fact in _facts(folder).items() if fact}
    return value_codec.encode(
        {
            "state": _replaced(save.decode_state(), placeholders, (str(folder), "$FOLDER")),
            "keyed": save.keyed,
            "taken": save.taken,
            "counters": msgspec.to_builtins(save.counters),
            "emitted": len(output),
            "written": {n: d for n, d in contents(folder).items() if n not in (plan.given or {})},
        }
    )


async def resume(plan, folder, stored):
    """How much the task had emitted, and the rest."""
    plan.set_up(folder)
    stored = value_codec.decode(stored)
    for name, data in stored["written"].items():
        (folder / name).mkdir() if data is None else (folder / name).write_bytes(data)
    state = _replaced(stored["state"], _facts(folder), ("$FOLDER", str(folder)))
    counters = msgspec.convert(stored["counters"], Counters)
    save = save_of(state, stored["taken"], counters, stored.get("keyed", ()))
    return stored["emitted"], await run_to_end(plan, folder, save)


def save_of(state, taken, counters, keyed=()):
    return SavedTask(1, (), False, taken, counters, b"".join(EncodedState(state).chunks()), keyed)


async def run_to_end(plan, folder, origin=None):
    ending = {}
    if "follow" in plan.options:
        ending["follow"] = False
        with (folder / plan.path).open("ab") as log:
            log.write(b"-1,added meanwhile\n")
    return (await run(plan.case(folder, **ending), origin))[1]


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in sorted(folder.rglob("*"))
    }


def meanings(folder):
    """Like `contents`, with the rows of each file whose bytes are a library's choice."""
    found = contents(folder)
    for name in found:
        if name.endswith(".parquet"):
            found[name] = duckdb.read_parquet(str(folder / name)).fetchall()
        elif name.endswith(".db"):
            with closing(sqlite3.connect(folder / name)) as database:
                found[name] = database.execute("SELECT * FROM rows").fetchall()
    return found


async def run(case, origin=None, parks_at=None):
    output = []

    def take(frame, _):
        is_raw = frame.kind is Kind.BYTES
        output.extend(
            frame.payload if is_raw else batch_framing.as_given(batch_framing.unpack(frame))
        )

    instance = TrialInstance(case, origin, parks_at, take)
    await instance.settle()
    if instance.save:
        await instance.ctx.make_durable()
    await instance.retire(StopReason.SUSPENDED)
    return instance.save, output


def _facts(folder):
    facts = {}
    for path in filter(os.path.isfile, folder.rglob("*")):
        name, status = path.relative_to(folder), path.stat()
        with OpenFile(str(path), status.st_ino) as file:
            facts[f"$inode {name}"], facts[f"$generation {name}"] = file.identity
        facts |= {f"$mtime {name}": status.st_mtime_ns, f"$ctime {name}": status.st_ctime_ns}
    return facts


def _replaced(value, facts, folders):
    match value:
        case dict():
            return dict(_replaced(list(value.items()), facts, folders))
        case list() | tuple():
            return type(value)(_replaced(each, facts, folders) for each in value)
        case int() | str() if value in facts:
            return facts[value]
        case str():
            return value.replace(*folders)
    return value
