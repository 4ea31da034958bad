"""Two jobs on JSON lines: ordinary pipelines beside DuckDB, Bytewax and a plain loop, in turns.

A keeps the errors and adds a field with a Python function. B sums bytes for each host.
Start-up is the time that the same job takes on 100 lines. Every output is checked.
"""

import asyncio
import socket
import subprocess
import sys
import time
from functools import partial
from statistics import median

import psutil

from benchmarks.harness import main
from benchmarks.records import workload
from tests.testbed.cluster import STREAMGRID, Bed, within

STOCK = "Bytewax, stock"
"""This contender is run only once, since it is ten times slower than the rest."""
TARGETS = {"A": ("Bytewax, tuned, 1", 0.9), "B": ("DuckDB, 1", 0.65)}
"""For each job, a rival and the share of its rate that one process should reach."""


async def start(*command):
    return await asyncio.create_subprocess_exec(
        *map(str, command), stderr=subprocess.PIPE, stdout=subprocess.DEVNULL
    )


async def finish(*processes):
    for process in processes:
        _, errors = await process.communicate()
        assert process.returncode == 0, errors.decode()


async def script(name, job, source, output):
    module = f"benchmarks.records.{name}"
    await finish(await start(sys.executable, "-m", module, job, source, output))


async def bytewax(style, processes, job, source, output):
    flow = f"benchmarks.records.flows:{style}({job!r}, '{source}', '{output}')"
    command = [sys.executable, "-m", "bytewax.run", flow]
    if processes == 1:
        await finish(await start(*command))
        return
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        command += ["-a", ";".join(f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two))]
    first = await start(*command, "-i", 0)
    # The second process would sleep for a second whenever it happened to dial too soon.
    await within(30, psutil.Process(first.pid).net_connections)
    await finish(first, await start(*command, "-i", 1))


async def submitted(bed, processes, job, source, output):
    status = await bed.client.wait(
        await bed.submit(workload.pipeline(job, source, output, processes))
    )
    assert status.state == "succeeded", status.error


async def run_command(bed, job, source, output):
    path = bed.write("run.yaml", {"tasks": workload.pipeline(job, source, output)})
    await finish(await start(*STREAMGRID, "run", path))


async def timed(contender, job, source, output, answer):
    began = time.monotonic()
    await contender(job, source, output)
    seconds = time.monotonic() - began
    assert workload.digest(workload.read(output)) == answer, f"{contender} is wrong on {job}"
    (output / "out.jsonl").unlink()
    return seconds


async def benchmark(options, folder, targets):
    sources = (
        workload.generate(folder / "few", 100),
        workload.generate(folder / "all", options.lines),
    )
    (output := folder / "output").mkdir()
    async with Bed(folder, {"a": {}}) as bed:
        contenders = {
            "DuckDB, 1": partial(script, "in_sql"),
            "plain loop": partial(script, "by_hand"),
            STOCK: partial(bytewax, "stock", 1),
            "Bytewax, tuned, 1": partial(bytewax, "tuned", 1),
            "Bytewax, fused, 1": partial(bytewax, "fused", 1),
            "Bytewax, fused, 2": partial(bytewax, "fused", 2),
            "streamgrid, 1": partial(submitted, bed, 1),
            "streamgrid, 2": partial(submitted, bed, 2),
            "streamgrid run, 1": partial(run_command, bed),
        }
        for job in "AB":
            answers = {source: workload.right_answer(job, source) for source in sources}
            times = {name: {source: [] for source in sources} for name in contenders}
            for run in range(options.runs):
                for name, contender in contenders.items():
                    if run and name == STOCK:
                        continue
                    for source, answer in answers.items():
                        times[name][source].append(
                            await timed(contender, job, source, output, answer)
                        )
            report(job, times, options.lines, targets)


def report(job, times, lines, targets):
    print(f"{job}, by processes{'start-up':>15}{'k records/s without':>22}{'with':>8}")
    rates = {}
    for name, each in times.items():
        start_up, whole = map(median, each.values())
        rates[name] = lines / (whole - start_up) / 1000
        print(f"{name:<20}{start_up:8.2f} s{rates[name]:22,.0f}{lines / whole / 1000:8,.0f}")
    rival, least = TARGETS[job]
    ratio = rates["streamgrid, 1"] / rates[rival]
    targets.check(
        ratio >= least, f"{job}: streamgrid, 1 is {ratio:.2f} times {rival}", f"at least {least}"
    )


if __name__ == "__main__":
    main(benchmark, __doc__, lines=2_000_000, runs=5)
