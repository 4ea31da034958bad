"""Partitions of a kernel bed. They are rules on its router, so a link keeps its delay and loss.

Each lasts for the length of its block, and those of different victims may overlap.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from tests.testbed.faults import Victim
from tests.testbed.kernel import COORDINATOR

_HUB = COORDINATOR.partition(":")[0]


def data_cut(victim: Victim):
    """The worker's links to other workers go silent."""
    own = victim.bed.links.hosts[victim.worker]
    others = [host.subnet for host in victim.bed.links.hosts.values() if host is not own]
    outward = [f"iif {own.port} to {other}" for other in others]
    return _dropping(victim, [*outward, *(f"from {other} to {own.subnet}" for other in others)])


def control_cut(victim: Victim):
    """The coordinator hears nothing from the worker. If it is the victim itself, from anyone."""
    hosts = victim.bed.links.hosts
    if victim.worker:
        return _dropping(victim, [f"iif {hosts[victim.worker].port} to {_HUB}"])
    return _dropping(victim, [f"from {host.subnet} to {_HUB}" for host in hosts.values()])


@asynccontextmanager
async def isolated(victim: Victim) -> AsyncIterator[None]:
    async with data_cut(victim), control_cut(victim):
        yield


@asynccontextmanager
async def _dropping(victim: Victim, selectors: Sequence[str]) -> AsyncIterator[None]:
    async def change(verb: str) -> None:
        rules = [f"rule {verb} priority 0 {each} blackhole" for each in selectors]
        await victim.bed.links.router.batch("ip", rules)

    await change("add")
    try:
        yield
    finally:
        await change("delete")
