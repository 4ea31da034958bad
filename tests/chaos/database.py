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


async def run(folder: Path, postgres: Postgres, seed: int, rounds: int) -> list[str]:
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
        job = await bed.submit(tasks, recovery={"checkpoint_every": "50ms"})
        for number in range(1, rounds + 1):
            await _until_more_rows(postgres)
            print(f"{number}: {await _strike(bed, postgres, chance)}", flush=True)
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


async def _strike(bed: Bed, postgres: Postgres, chance: random.Random) -> str:
    """Each of the two faults comes after a pause of its own, so they overlap in every way."""
    kill_at, stop_at = (round(chance.uniform(0, 0.8), 2) for _ in range(2))
    how, downtime = chance.choice((SIGINT, SIGQUIT)), chance.uniform(0, 0.2)

    async def kill() -> None:
        await asyncio.sleep(kill_at)
        async with killed(Victim(bed, "b")):
            await asyncio.sleep(downtime)

    async def restart() -> None:
        await asyncio.sleep(stop_at)
        await asyncio.to_thread(postgres.stop, how)
        await asyncio.sleep(downtime)
        await asyncio.to_thread(postgres.start)

    await asyncio.gather(kill(), restart())
    return f"killed the worker at {kill_at} s, and sent the server {how.name} at {stop_at} s"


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
    parser.add_argument("--rounds", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="streamgrid-chaos-") as folder, Postgres() as postgres:
        problems = uvloop.run(run(Path(folder), postgres, options.seed, options.rounds))
    print("\n".join(problems) or f"each row is there once, after {options.rounds} rounds")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
