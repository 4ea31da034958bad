"""Web logs as JSON lines, the two jobs on them as pipelines, and their right answers."""

import json
import random
from collections import Counter
from pathlib import Path

import msgspec

_STATUSES = (200, 200, 200, 200, 201, 304, 404, 500)
_LEVELS = {200: "info", 201: "info", 304: "info", 404: "warning", 500: "error"}


def generate(folder: Path, lines: int) -> Path:
    """Writes two files, so that two processes can read."""
    folder.mkdir()
    dice, encode = random.Random(1), msgspec.json.Encoder().encode_lines
    for part in range(2):
        with (folder / f"part-{part}.jsonl").open("wb") as file:
            for first in range(0, lines // 2, 10_000):
                numbers = range(first, min(first + 10_000, lines // 2))
                file.write(encode([request(number, dice) for number in numbers]))
    return folder


def request(number: int, dice: random.Random) -> dict:
    status = dice.choice(_STATUSES)
    return {
        "ts": 1_700_000_000 + number / 1000,
        "host": f"host-{dice.randrange(1000):04}",
        "level": _LEVELS[status],
        "status": status,
        "bytes": dice.randrange(100_000),
        "path": f"/api/v1/items/{dice.randrange(10**9)}",
    }


def pipeline(job: str, source: Path, output: Path, processes: int = 1) -> dict:
    many = {"parallelism": processes, "worker": "a"}
    read = {"path": source / "*.jsonl", "format": "jsonl"}
    tasks = {"read": {"uses": "file.read", "with": read, **many}}
    if job == "A":
        tasks["errors"] = {
            "uses": "filter",
            "with": {"where": "status >= 400"},
            "inputs": ["read"],
            **many,
        }
        tasks["last"] = {
            "uses": "map",
            "with": {"function": "workloads:add_kb"},
            "inputs": ["errors"],
            **many,
        }
    else:
        options = {"by": "host", "values": {"bytes": "sum(bytes)"}}
        tasks["last"] = {"uses": "aggregate", "with": options, "inputs": ["read"], **many}
    write = {"path": output / "out.jsonl", "format": "jsonl"}
    return tasks | {
        "write": {"uses": "file.write", "with": write, "inputs": ["last"], "worker": "a"}
    }


def right_answer(job: str, source: Path) -> tuple[int, int]:
    if job == "A":
        return digest(
            r | {"kb": r["bytes"] / 1024} for r in read(source, json.loads) if r["status"] >= 400
        )
    totals = Counter()
    for record in read(source, json.loads):
        totals[record["host"]] += record["bytes"]
    return digest({"host": host, "bytes": total} for host, total in totals.items())


def read(folder: Path, decode=msgspec.json.decode):
    for path in folder.iterdir():
        with path.open() as file:
            yield from map(decode, file)


def digest(records) -> tuple[int, int]:
    """The digest is the same for the same records in any order, within this process."""
    hashes = [hash(frozenset(record.items())) for record in records]
    return len(hashes), sum(hashes)
