"""One seed's cluster, job and faults, from the first process to the last check."""

import asyncio
import gc
import hashlib
from collections import Counter
from enum import Enum, auto
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest

from tests.simulation import bonds, graphs, keyed_state, system
from tests.simulation.checks import Checks
from tests.simulation.cluster import Cluster
from tests.simulation.faults import Faults
from tests.simulation.user import User
from tests.simulation.world import World

_TIME_TO_END = 200.0
"""Simulated seconds that a job has, once the last fault is over."""
_TIME_TO_CLEAR = 60.0
_TIME_LIMIT, _STEP_LIMIT = 1000.0, 500_000


class Theme(Enum):
    ANYTHING = auto()
    ENDLESS = auto()
    """The job has to be cancelled."""
    PATHS = auto()
    """Only relays, uplinks and connections fail, which must cost no restart."""
    NETWORK = auto()
    """No task is really lost, so the job must succeed, though it is allowed no restart."""
    COORDINATOR = auto()
    """Only the coordinator is lost, which must cost no restart."""


_THEMES = (
    *(Theme.ANYTHING, Theme.PATHS, Theme.NETWORK, Theme.ENDLESS),
    *(Theme.ANYTHING, Theme.PATHS, Theme.COORDINATOR, Theme.ANYTHING),
)


class Outcome(NamedTuple):
    seed: int
    violation: str | None
    tally: Counter
    trace: list[str]

    @property
    def fingerprint(self):
        return hashlib.sha256("\n".join(self.trace).encode()).hexdigest()[:16]

    @property
    def complaint(self):
        return (
            f"seed {self.seed} failed: {self.violation}\n"
            f"replay it with: python -m tests.simulation --seed {self.seed}"
        )


def run(seed, bug=None):
    """`bug` plants a defect in the product, given a MonkeyPatch."""
    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        world = World(seed, Path(folder))
        theme = _THEMES[seed % len(_THEMES)]
        cluster = Cluster(world, many_paths=theme is Theme.PATHS)
        system.install(world, patch)
        capacity = bonds.install(world, patch)
        keyed_state.install(world, patch)
        if bug:
            bug(patch)
        checks = Checks(world, patch, cluster.max_window)
        bonds.BondChecks(world, patch, capacity)
        keyed_state.KeyedChecks(world, patch)
        world.start("desk", "user", lambda: _play(world, cluster, checks, theme))
        world.start("desk", "watchdog", lambda: _watch(world))
        gc.disable()  # finalisers would run at moments that the seed does not determine
        try:
            world.loop.run()
        finally:
            world.close()
            gc.enable()
    trace = [line.replace(folder, "") for line in world.trace]
    return Outcome(seed, world.violation, world.tally, trace)


async def _play(world, cluster, checks, theme):
    is_outage = theme in (Theme.NETWORK, Theme.COORDINATOR)
    restarts = 0 if is_outage else world.random.choice([2, 5, graphs.UNLIMITED])
    spec = graphs.random_job(world.random, cluster, restarts)
    if is_endless := theme is Theme.ENDLESS or (is_outage and world.random.random() < 0.3):
        spec = graphs.made_endless(spec)
    if is_endless and is_outage:
        spec = graphs.made_unsaveable(spec)
    if (
        is_keyed := theme is not Theme.PATHS
        and len(spec.tasks) <= 4
        and world.random.random() < 0.35
    ):
        spec = graphs.made_keyed(spec)
    for name, task in spec.tasks.items():
        world.note("task", graphs.describe(name, task))
    cluster.start()
    await world.next("worker joined", patience=None)
    user = User(cluster.client(), spec)
    await user.submit()
    outcome = asyncio.create_task(user.outcome())
    if is_endless:
        cancelling = asyncio.create_task(user.cancel(after=world.random.uniform(0, 15)))
        outcome.add_done_callback(lambda _: cancelling.cancel())
    faults = Faults(world, cluster, user)
    strikes = {
        Theme.PATHS: faults.strike_paths,
        Theme.NETWORK: faults.strike_network,
        Theme.COORDINATOR: faults.strike_coordinator,
    }
    await strikes.get(theme, faults.strike_keyed_state if is_keyed else faults.strike)()
    world.note("faults are over")
    await asyncio.wait([outcome], timeout=_TIME_TO_END)
    if not outcome.done():
        world.require(False, f"progress: the job is stuck: {await user.standing()}")
        return
    checks.at_end(spec, outcome.result())
    if theme in (Theme.PATHS, Theme.COORDINATOR):
        checks.only_rescues()
    deadline = world.loop.now + _TIME_TO_CLEAR
    while world.living("runner") and not world.over:
        world.require(world.loop.now < deadline, "progress: a runner outlives its job")
        await asyncio.sleep(0.5)
    world.note("passed", f"after {world.loop.steps} steps")
    world.end()


async def _watch(world):
    while world.loop.now < _TIME_LIMIT and world.loop.steps < _STEP_LIMIT:
        await asyncio.sleep(1.0)
    world.require(False, "progress: a request is never answered, or something spins")
