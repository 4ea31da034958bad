"""What goes wrong. Each fault is a coroutine that returns once it has been put right."""

import asyncio
from contextlib import suppress

from streamgrid.errors import RequestError
from tests.simulation.cluster import HUB

_MOMENTS = [
    "database written",
    "instance prepared",
    "instance parked",
    "instance restored",
    "instance running",
    "instance committing",
    "instance finished",
]
"""Faults lie in wait for these, since a random time would seldom fall between two steps."""


class Faults:
    def __init__(self, world, cluster, user):
        self._world, self._random = world, world.random
        self._cluster = cluster
        self._user = user

    async def strike(self):
        """Each schedule has only some kinds, so that the harsh do not always mask the subtle."""
        kinds = [
            self.move,
            self.move,
            self.drain,
            self.slow_link,
            self.partition,
            self.isolate,
            self.reset_connection,
            self.sever_connection,
            self.stop_process,
            self.kill_coordinator,
        ]
        kinds = self._random.sample(kinds, self._random.randint(1, 5))
        async with asyncio.TaskGroup() as group:
            for _ in range(self._random.randint(2, 10)):
                group.create_task(self._strike(self._random.choice(kinds)))

    async def _strike(self, fault):
        await asyncio.sleep(self._random.expovariate(1 / 2.5))
        scene = None
        if self._random.random() < 0.6:
            scene = await self._world.next(self._random.choice(_MOMENTS), patience=3.0)
        if not self._user.done:
            await fault(scene)

    # By the user.

    async def move(self, _):
        tasks = self._user.spec.tasks
        if free := [name for name, task in tasks.items() if task.movable and not task.worker]:
            task, worker = self._random.choice(free), self._worker()
            self._note("move", f"{task} to {worker}")
            with suppress(RequestError):
                await self._user.client.migrate(self._user.job, task, worker)

    async def drain(self, _):
        async def ask(**options):
            with suppress(RequestError):
                await self._user.client.drain(worker, **options)

        self._note("drain", worker := self._worker())
        await ask()
        await asyncio.sleep(self._duration())
        await ask(undo=True)

    # In the network.

    async def slow_link(self, scene):
        hosts, seconds = self._two_hosts(scene), self._duration()
        link = self._world.network.link(*hosts)
        link.slow_until = max(link.slow_until, self._world.loop.now + seconds)
        link.slowdown = self._random.choice([10, 100])
        self._note("slow link", f"{' to '.join(hosts)} for {seconds:.2f} s")
        await asyncio.sleep(seconds)

    async def partition(self, scene):
        one, other = self._two_hosts(scene)
        routes = [(one, other), (other, one)][: self._random.choice([1, 2, 2])]
        await self._cut("control partition" if HUB in (one, other) else "data partition", routes)

    async def isolate(self, scene):
        host, _ = self._two_hosts(scene)
        others = [each for each in (HUB, *self._cluster.workers) if each != host]
        await self._cut("isolation", [r for each in others for r in ((host, each), (each, host))])

    async def reset_connection(self, _):
        """One end is told. The other finds out when it next sends."""
        if end := self._connection():
            self._note("reset", f"{end.address[0]} from {end.peer.address[0]}")
            end.reset()

    async def sever_connection(self, _):
        if end := self._connection():
            self._note("silent drop", f"{end.address[0]} to {end.peer.address[0]}")
            end.severed = end.peer.severed = True

    # To processes.

    async def stop_process(self, scene):
        name = self._random.choice(["runner", "worker", "coordinator"])
        if process := self._victim(name, scene):
            seconds = self._duration()
            self._note(f"stop {name}", f"on {process.host} for {seconds:.2f} s")
            process.stop()
            await asyncio.sleep(seconds)
            process.resume()

    async def kill_coordinator(self, scene):
        if process := self._victim("coordinator", scene):
            self._note("kill coordinator")
            process.kill()
            await asyncio.sleep(self._duration())
            self._cluster.start_coordinator()

    async def _cut(self, fault, routes):
        seconds = self._duration()
        self._note(fault, f"{', '.join(map(' to '.join, routes))} for {seconds:.2f} s")
        for route in routes:
            link = self._world.network.link(*route)
            link.cut_until = max(link.cut_until, self._world.loop.now + seconds)
        await asyncio.sleep(seconds)

    def _duration(self):
        """From a hiccup to longer than the timeouts."""
        return self._random.uniform(0, self._random.choice([0.2, 3.0, 3.0, 16.0]))

    def _worker(self):
        return self._random.choice(self._cluster.workers)

    def _two_hosts(self, scene):
        hosts = [HUB, *self._cluster.workers]
        one = scene.host if scene else self._random.choice(hosts)
        hosts.remove(one)
        return self._random.sample([one, self._random.choice(hosts)], 2)

    def _connection(self):
        if connections := self._world.network.connections():
            end = self._random.choice(connections)
            return self._random.choice([end, end.peer])
        return None

    def _victim(self, name, scene):
        living = self._world.living(name)
        nearby = [each for each in living if scene and each.host == scene.host]
        return self._random.choice(nearby or living) if living else None

    def _note(self, fault, detail=""):
        self._world.note(f"FAULT {fault}", detail)
