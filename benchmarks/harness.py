"""What the benchmark scripts share: flags, a scratch folder, verdicts, and a stream to measure."""

import argparse
import asyncio
import sys
import tempfile
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import psutil
import uvloop

from streamgrid.emulation.scenario import Conditions
from streamgrid.units import parse_size
from tests.testbed.cluster import MBIT_100, RELAY, Bed
from tests.testbed.kernel import KernelBed, why_unavailable
from tests.testbed.stream import Stream

RELAYS = [f"r{number}" for number in range(1, 7)]
PAYLOAD = 1448 / 1514
"""The share of a kernel bed's rate that TCP's payload can have."""
CLEAN = Conditions(MBIT_100)

_T = TypeVar("_T")
_starting = asyncio.Lock()


class Targets:
    def __init__(self) -> None:
        self.missed = 0

    def check(self, met: bool, figure: str, target: str) -> None:
        self.missed += not met
        print(f"{'met   ' if met else 'MISSED'}  {figure}  (target: {target})", flush=True)


Case = Callable[[argparse.Namespace, Path, Targets], Awaitable[None]]


def main(
    cases: Case | Sequence[Case],
    description: str,
    folder: str | None = None,
    **defaults: str | int | float | dict[str, Any],
) -> None:
    """Exits 1 on a missed target.

    Each default becomes a flag. Text is a size, and a dict holds the arguments for argparse.
    """
    by_name = {case.__name__: case for case in (cases if isinstance(cases, Sequence) else [cases])}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dir", default=folder, help="where the files go")
    if len(by_name) > 1:
        parser.add_argument("--case", nargs="+", choices=by_name, help="default: all")
    parser.set_defaults(case=list(by_name))
    for name, default in defaults.items():
        kind = parse_size if isinstance(default, str) else type(default)
        usual = {"type": kind, "default": default, "help": f"default: {default}"}
        parser.add_argument(f"--{name}", **(default if kind is dict else usual))
    options, targets = parser.parse_args(), Targets()

    async def run_all() -> None:
        for name in options.case:
            with tempfile.TemporaryDirectory(prefix="streamgrid-bench-", dir=options.dir) as own:
                await _run(by_name[name], options, Path(own), targets)

    uvloop.run(run_all())
    sys.exit(bool(targets.missed))


async def _run(case: Case, options: argparse.Namespace, folder: Path, targets: Targets) -> None:
    """A case that breaks is a miss, and spares the cases after it."""
    began, before = time.monotonic(), psutil.cpu_times()
    try:
        await case(options, folder, targets)
    except Exception as error:
        traceback.print_exc()
        targets.check(False, f"{case.__name__} broke: {error!r:.200}", "runs to its end")
    seconds, busy = time.monotonic() - began, busy_share(before, psutil.cpu_times())
    print(f"        {case.__name__} took {seconds:.0f} s, the machine {busy:.0%} busy", flush=True)


def busy_share(before: Any, now: Any) -> float:
    """Time that a hypervisor stole counts as busy, since it was not to be had either."""
    spent = {name: getattr(now, name) - getattr(before, name) for name in now._fields}
    total = sum(spent.values())
    return total and 1 - (spent["idle"] + spent.get("iowait", 0)) / total


PARALLEL = {"type": int, "help": "beds side by side; by default, as many as two cores carry"}
"""The flag for the `limit` of `side_by_side`."""


async def side_by_side(limit: int, runs: Iterable[Coroutine[Any, Any, _T]]) -> list[_T]:
    """Returns the results in order. If a run breaks, raises that once the others have ended."""
    turns = asyncio.Semaphore(limit)

    async def in_turn(run: Coroutine[Any, Any, _T]) -> _T:
        async with turns:
            return await run

    results = await asyncio.gather(*map(in_turn, runs), return_exceptions=True)
    if errors := [result for result in results if isinstance(result, BaseException)]:
        raise BaseExceptionGroup(f"{len(errors)} of {len(results)} runs broke", errors)
    return results


@asynccontextmanager
async def own_bed(folder, workers, links, kind=KernelBed, **settings):
    """Beds start one at a time, which leaves a core to those that are being measured."""
    async with AsyncExitStack() as stack:
        own = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        async with _starting:
            bed = kind(own, workers, links, gently=True, **settings)
            await stack.enter_async_context(bed)
        yield bed


@asynccontextmanager
async def stream_on_own_bed(folder, relays=RELAYS, links=CLEAN, **pipeline):
    """The bed's links are the kernel's where those can be had, or else emulated."""
    workers = {"a": {}, "b": {}} | dict.fromkeys(relays, RELAY)
    async with own_bed(folder, workers, links, Bed if why_unavailable() else KernelBed) as bed:
        yield Stream(bed, bed.folder / "stop", pipeline)
