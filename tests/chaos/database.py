"""Kills the worker of a `sql.write` and restarts its PostgreSQL, at random, while rows flow.

Each row must end up once, in the table or among the rejects, and as a checkpoint covered it: the
source marks its rows afresh after each restart, so a row that was written early would show.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from signal import SIGINT, SIGQUIT

import uvloop

from tests.testbed.cluster import PATIENCE, Bed
from tests.testbed.faults import Victim, killed
from tests.testbed.postgres import Postgres

SOURCE = """
import asyncio, os, random
from streamgrid import task

@task(role="source")
async def rows(ctx, until: str):
    state = ctx.state
    while not os.path.exists(until):
        first = state.get("count", 0)
        numbers = range(first, first + random.randint(1, 99))
        batch = [{"n": n, "mark": random.getrandbits(30)} for n in numbers]
        await ctx.emit(batch)
        state["count"] = first + len(batch)
        state["marks"] = state.get("marks", 0) + sum(row["mark"] for row in batch)
        await ctx.wait(asyncio.sleep(0.02))
    return dict(state)
"""
REFUSED_EVERY = 997
FAULTS = ("worker", "runner", "shutdown", "crash", "worker and crash")


async def run(folder: Path, postgres: Postgres, seed: int, faults: int) -> list[str]:
    """Returns what went wrong."""
    chance, stop, rejects = random.Random(seed), folder / "stop", folder / "rejects"
    postgres.query(f"CREATE TABLE t (n bigint CHECK (n % {REFUSED_EVERY} > 0), mark bigint)")
    async with Bed(folder, {"a": {}, "b": {}}) as bed:
        bed.write("numbered.py", SOURCE)
        options = {"url": postgres.url, "table": "t", "on_error": "skip", "rejects": rejects}
        tasks = {
            "rows": {"uses": "numbered:rows", "with": {"until": stop}, "worker": "a"},
            "land": {"uses": "sql.write", "with": options, "inputs": ["rows"], "worker": "b"},
        }
        job = await bed.submit(tasks, recovery={"checkpoint_every": "50ms", "restarts": faults})
        for number in range(1, faults + 1):
            await _until_more_rows(postgres)
            await asyncio.sleep(chance.uniform(0, 0.3))
            await _strike(fault := chance.choice(FAULTS), bed, postgres, chance.uniform(0, 0.3))
            print(f"{number}: {fault}", flush=True)
        stop.touch()
        status = await bed.client.wait(job)
    if status.state != "succeeded":
        return [f"it is {status.state}: {status.error}"]
    rejected = [json.loads(line)["record"] for line in rejects.read_text().splitlines()]
    written = postgres.query("SELECT n, mark FROM t")
    print(f"{len(written)} rows, {len(rejected)} rejects, {status.restarts} restarts")
    return _audit(
        written + [(row["n"], row["mark"]) for row in rejected], **status.tasks["rows"].result
    )


async def _strike(fault: str, bed: Bed, postgres: Postgres, downtime: float) -> None:
    async def kill(victim: Victim) -> None:
        async with killed(victim):
            await asyncio.sleep(downtime)

    async def restart() -> None:
        await asyncio.to_thread(postgres.stop, SIGINT if fault == "shutdown" else SIGQUIT)
        await asyncio.sleep(downtime)
        await asyncio.to_thread(postgres.start)

    async with asyncio.TaskGroup() as group:
        if fault.startswith(("worker", "runner")):
            group.create_task(kill(Victim(bed, "b", "runner" if fault == "runner" else "host")))
        if fault.endswith(("shutdown", "crash")):
            group.create_task(restart())


async def _until_more_rows(postgres: Postgres) -> None:
    with postgres.connect() as connection:

        def count() -> tuple:
            return connection.execute("SELECT count(*) FROM t").fetchone()

        before = count()
        async with asyncio.timeout(PATIENCE):
            while count() == before:
                await asyncio.sleep(0.05)


def _audit(rows: list[tuple[int, int]], count: int, marks: int) -> list[str]:
    seen, sent = Counter(n for n, _ in rows), Counter(range(count))
    found = {"lost": sent - seen, "repeated": seen - sent}
    problems = [
        f"{len(some)} rows were {how}, from {min(some)}" for how, some in found.items() if some
    ]
    if sum(mark for _, mark in rows) != marks:
        problems.append("some rows are not those that the checkpoints covered")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.database", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the faults, but not the timing")
    parser.add_argument("--faults", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="streamgrid-chaos-") as folder, Postgres() as postgres:
        problems = uvloop.run(run(Path(folder), postgres, options.seed, options.faults))
    print("\n".join(problems) or f"each row is there once, after {options.faults} faults")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
