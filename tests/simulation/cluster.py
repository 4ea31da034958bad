"""The real daemons, each on a host of its own."""

import asyncio

from streamgrid.client import AsyncClient
from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.coordinator.daemon import Coordinator
from streamgrid.worker.config import UplinkConfig, WorkerConfig
from streamgrid.worker.daemon import Worker
from tests.simulation.network import LABELS, RELAY_LABELS

HUB = "hub"
"""The coordinator's host."""
_ADDRESS = f"{HUB}:7410"
_TOKEN = "unused"


class Cluster:
    def __init__(self, world, *, many_paths):
        random = world.random
        relays = random.choice([1, 1, 2] if many_paths else [0, 0, 1])
        self.relays = [f"r{number}" for number in range(relays)]
        """These are given no task, though any worker that listens may relay."""
        self.workers = [f"w{number}" for number in range(random.randint(2, 4 - relays))]
        self.members = self.workers + self.relays
        self.max_window = random.choice([2**10, 2**11, 2**13])
        self.shut_in = self.workers[: random.randint(0, 2 if relays else 1)]
        guests = random.sample(self.workers + self.relays[1:], random.choice([0, 1, 2]))
        world.network.guests = {name: self._labels(name) for name in guests}
        self._uplinks = {}
        with_uplinks = random.choice([0, 1, 2] if many_paths else [0, 0, 0, 0, 1, 2])
        for name in random.sample(self.workers, with_uplinks):
            cost = random.choice([{}, {}, {"backup": True}, {"monthly_budget": 10**12}])
            self._uplinks[name] = UplinkConfig(device="fibre"), UplinkConfig(device="lte", **cost)
            for uplink in self._uplinks[name]:
                world.network.add_uplink(name, uplink.device)
        self._world = world
        self._stops = {}
        self._config = CoordinatorConfig(
            listen=_ADDRESS,
            worker_timeout=random.choice([4.0, 6.0]),
            safe_point_timeout=random.choice([0.5, 3.0]),
        )

    def start(self):
        self.start_coordinator()
        for name in self.members:
            self.start_worker(name)

    def start_coordinator(self):
        async def main():
            async with Coordinator.serving(self._config, self._world.folder / HUB, _TOKEN):
                await asyncio.Event().wait()

        self._world.start(HUB, "coordinator", main)

    def start_worker(self, name):
        config = WorkerConfig(
            name=name,
            coordinator=_ADDRESS,
            labels=self._labels(name),
            state_dir=self._world.folder / name,
            no_listen=name in self.shut_in,
            uplinks=self._uplinks.get(name, ()),
        )
        object.__setattr__(config, "max_window", self.max_window)  # less than a user may ask for
        stop = self._stops[name] = asyncio.Event()
        self._world.start(name, "worker", lambda: Worker(config, _TOKEN).run(stop))

    def terminate_worker(self, name):
        """As SIGTERM does."""
        self._stops[name].set()

    def client(self):
        return AsyncClient(_ADDRESS, token=_TOKEN, reconnect_for=1e6)

    def _labels(self, name):
        return RELAY_LABELS if name in self.relays else LABELS
