"""What goes wrong. Each fault is a coroutine that returns once it has been put right."""

import asyncio
from contextlib import suppress

from streamgrid.errors import RequestError, TransientError
from streamgrid.protocol.checkpoints import origin_of
from tests.simulation.addresses import AddressFaults
from tests.simulation.cluster import HUB
from tests.simulation.user import insist

_MOMENTS = [
    "wrote coordinator.db",
    "wrote a file",
    "job restarted",
    "instance saved",
    "published",
    "instance prepared",
    "instance parked",
    "instance restored",
    "instance running",
    "instance committing",
    "instance finished",
]
"""Faults lie in wait for these, since a random time would seldom fall between two steps."""
_KEYED_MOMENTS = ["chain appended to", "chain given a log", "chain compacting", "copy pass"]
_PATH_MOMENTS = ["bond connected", "piece sent", "piece sent", "piece relayed", "piece relayed"]


class Faults:
    def __init__(self, world, cluster, user):
        self._world, self._random = world, world.random
        self._cluster = cluster
        self._user = user
        self._spared_device = None
        self._addresses = AddressFaults(world, cluster)

    async def strike(self):
        """Each schedule has only some kinds, so that the harsh do not always mask the subtle."""
        kinds = [
            self.move,
            self.move,
            self.hampered_move,
            self.drain,
            self.stop_job,
            self.slow_link,
            self.partition,
            self.isolate,
            self.reset_connection,
            self.sever_connection,
            self.stop_process,
            self.kill_runner,
            self.kill_worker,
            self.terminate_worker,
            self.lose_power,
            self.kill_coordinator,
            self.raise_in_task,
            self.fill_disk,
            self.damage_checkpoint,
            self.break_path,
            self.harm_relay,
            self.harm_uplink,
            self.cut_off_coordinator,
            self.flap,
            self.jump_clock,
            self.fill_workers_disk,
            self._addresses.change_address,
            self._addresses.move_behind_nat,
        ]
        await self._strike_with(self._random.sample(kinds, self._random.randint(1, 6)), _MOMENTS)

    async def strike_keyed_state(self):
        kinds = [self.move, self.move, self.thwarted_move, self.hampered_move, self.damage_chain]
        kinds += [self.kill_runner, self.kill_runner, self.kill_coordinator, self.stop_job]
        kinds += [self.fill_disk, self.break_path, self.cut_off_coordinator, self.slow_link]
        await self._strike_with(self._random.sample(kinds, 4), _KEYED_MOMENTS, most=6)

    async def strike_paths(self):
        """None of these loses a task, or keeps one from the coordinator."""
        self._spared_device = self._random.choice(["fibre", "lte"])
        kinds = [self.break_path, self.break_path, self.harm_relay, self.harm_uplink]
        await self._strike_with(kinds, _PATH_MOMENTS)

    async def strike_network(self):
        """None of these ends a process that has a task, or loses any of its state."""
        kinds = [self.partition, self.isolate, self.flap, self.cut_off_coordinator, self.move]
        kinds += [self.hampered_move, self.sever_connection, self.jump_clock]
        kinds += [self._addresses.change_address, self._addresses.move_behind_nat]
        if all(task.checkpoint for task in self._user.spec.tasks.values()):
            kinds.append(self.fill_workers_disk)
        await self._strike_with(self._random.sample(kinds, 3), _MOMENTS, most=5)

    async def strike_coordinator(self):
        """None of these keeps any worker from another."""
        kinds = [self.cut_off_coordinator, self.cut_off_coordinator, self.jump_clock]
        await self._strike_with(kinds, _MOMENTS, most=3)

    async def _strike_with(self, kinds, moments, most=10):
        async with asyncio.TaskGroup() as group:
            for _ in range(self._random.randint(2, most)):
                group.create_task(self._strike(self._random.choice(kinds), moments))

    async def _strike(self, fault, moments):
        await asyncio.sleep(self._random.expovariate(1 / 2.5))
        scene = None
        if self._random.random() < 0.6:
            scene = await self._world.next(self._random.choice(moments), patience=3.0)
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

    async def hampered_move(self, _):
        """Just as the task parks, the links from its worker go silent."""

        async def hamper():
            if scene := await self._world.next("instance parked", patience=3.0):
                others = (each for each in self._cluster.members if each != scene.host)
                await self._cut("data partition", [(scene.host, each) for each in others])

        await asyncio.gather(hamper(), self.move(None))

    async def thwarted_move(self, _):
        """The newest runner, which is often the successor's, dies. Another move follows at once."""

        async def thwart():
            moment = self._random.choice(["copy begun", "copy pass", "instance parked"])
            if scene := await self._world.next(moment, patience=3.0):
                self._note("move thwarted", f"from {scene.host}")
                if others := [each for each in self._world.living("runner") if each is not scene]:
                    await self.kill_runner(others[-1])

        await asyncio.gather(thwart(), self.move(None), self.move(None))

    async def drain(self, _):
        client, worker = self._user.client, self._random.choice(self._cluster.members)
        self._note("drain", worker)
        with suppress(RequestError):
            await client.drain(worker)
        await asyncio.sleep(self._duration())
        await insist(lambda: client.drain(worker, undo=True), "no space", "is down", "no worker")

    async def stop_job(self, _):
        """The user resumes it."""
        at_once = self._random.random() < 0.3
        self._note("stop job", "at once" if at_once else "")
        with suppress(RequestError):
            await self._user.client.stop(self._user.job, now=at_once)

    # In the network.

    async def slow_link(self, scene):
        hosts = self._two_hosts(scene)
        await self._slow("slow link", " to ".join(hosts), self._world.network.link(*hosts))

    async def partition(self, scene):
        one, other = self._two_hosts(scene)
        routes = [(one, other), (other, one)][: self._random.choice([1, 2, 2])]
        await self._cut("control partition" if HUB in (one, other) else "data partition", routes)

    async def isolate(self, scene):
        await self._isolate(self._two_hosts(scene)[0])

    async def cut_off_coordinator(self, _):
        routes = [r for each in self._cluster.members for r in ((HUB, each), (each, HUB))]
        await self._cut("coordinator cut off", routes, self._random.uniform(3, 20))

    async def flap(self, scene):
        """A worker drops off the network again and again. With its task, the fault may move on."""
        for _ in range(self._random.randint(2, 5)):
            if self._user.done:
                return
            host = scene.host if scene and scene.host != HUB else self._worker()
            self._note("flap", host)
            await self._isolate(host, self._random.uniform(1, 8))
            scene = await self._world.next("instance running", self._random.uniform(0.1, 2))

    async def reset_connection(self, _):
        """One end is told. The other finds out when it next sends."""
        if end := self._connection():
            self._note("reset", f"{end.address[0]} from {end.peer.address[0]}")
            end.reset()

    async def sever_connection(self, _):
        if end := self._connection():
            self._note("silent drop", f"{end.address[0]} to {end.peer.address[0]}")
            end.severed, end.peer.severed = True, self._random.random() < 0.5

    # To paths.

    async def break_path(self, _):
        """It hits a connection of a runner, and by choice one that has data on its way."""
        ends = [
            end
            for near in self._world.network.connections()
            for end in (near, near.peer)
            if end.address[0] != end.peer.address[0]
            and any(holder.owner and holder.owner.name == "runner" for holder in end.holders)
        ]
        if not ends:
            return
        end = self._random.choice([each for each in ends if each.is_sending] or ends)
        hosts = end.address[0], end.peer.address[0]
        match self._random.choice(["reset", "sever", "cut", "slow"]):
            case "reset":
                self._note("path reset", " to ".join(hosts))
                self._random.choice([end, end.peer]).reset()
            case "sever":
                self._note("path severed", " to ".join(hosts))
                end.severed, end.peer.severed = True, self._random.random() < 0.5
            case "cut" if HUB not in hosts:
                await self._cut("path silenced", [hosts, hosts[::-1]])
            case "slow" if HUB not in hosts:
                await self._slow("path slowed", " to ".join(hosts), end.links[0])

    async def harm_relay(self, _):
        if not self._cluster.relays:
            return
        host = self._random.choice(self._cluster.relays)
        harm = self._random.choice(["kill", "stop", "power cut", "terminate", "isolate"])
        processes = [each for each in self._world.processes if each.alive and each.host == host]
        if processes:
            process = self._random.choice(processes)
            daemon = next((each for each in processes if each.name == "worker"), None)
            self._note(f"relay {harm}", f"{process.name} on {host}")
            match harm:
                case "kill" if process is daemon:
                    await self._replace_worker(daemon)
                case "kill":
                    process.kill()
                case "stop":
                    await self._stop(process, self._duration())
                case "power cut" if daemon:
                    await self._cut_power(daemon)
                case "terminate" if daemon:
                    await self._terminate(daemon)
                case "isolate":
                    await self._isolate(host)

    async def harm_uplink(self, _):
        uplinks = self._world.network.uplinks
        if not (places := [each for each in uplinks if each[1] != self._spared_device]):
            return
        place = self._random.choice(places)
        link, harm = uplinks[place], self._random.choice(["slowed", "silenced", "unplugged"])
        if harm == "slowed":
            await self._slow("uplink slowed", ".".join(place), link)
            return
        seconds = self._duration()
        self._note(f"uplink {harm}", f"{'.'.join(place)} for {seconds:.2f} s")
        link.cut_until = max(link.cut_until, self._world.loop.now + seconds)
        if harm == "unplugged":
            link.unplugged_until = link.cut_until
        await asyncio.sleep(seconds)

    # To processes.

    async def stop_process(self, scene):
        name = self._random.choice(["runner", "worker", "coordinator"])
        if process := self._victim(name, scene):
            seconds = self._duration()
            self._note(f"stop {name}", f"on {process.host} for {seconds:.2f} s")
            await self._stop(process, seconds)

    async def kill_runner(self, scene):
        if process := self._victim("runner", scene):
            self._note("kill runner", f"on {process.host}")
            process.kill()

    async def kill_worker(self, scene):
        """Its runners are left behind."""
        if process := self._victim("worker", scene):
            self._note("kill worker", process.host)
            await self._replace_worker(process)

    async def terminate_worker(self, scene):
        if process := self._victim("worker", scene):
            self._note("terminate worker", process.host)
            await self._terminate(process)

    async def lose_power(self, scene):
        if process := self._victim("worker", scene):
            self._note("power cut", process.host)
            await self._cut_power(process)

    async def raise_in_task(self, _):
        error = self._random.choice([RuntimeError, TransientError])
        self._note("task exception", error.__name__)
        self._world.mishaps.append(error("a mishap, as expected"))

    async def kill_coordinator(self, scene):
        if process := self._victim("coordinator", scene):
            self._note("kill coordinator")
            process.kill()
            await asyncio.sleep(self._duration())
            self._cluster.start_coordinator()

    async def jump_clock(self, scene):
        """The coordinator goes by the time of day at which it started, so it starts again."""
        host = self._random.choice([HUB, HUB, self._worker()])
        self._world.clock_errors[host] += (jump := self._random.choice([-3600, -3600, 7200]))
        self._note("clock jump", f"{jump} s on {host}")
        if host == HUB:
            await self.kill_coordinator(scene)

    # To disks.

    async def fill_disk(self, _):
        await self._fill("full disk", HUB)

    async def fill_workers_disk(self, _):
        """The worker can start no runner, and is about to be asked to."""
        await asyncio.gather(self._fill("worker's disk full", self._worker()), self.move(None))

    async def damage_checkpoint(self, scene):
        """The newest, or the newest large state; and then sees to it that the file is wanted."""
        files = (self._world.folder / HUB).rglob(self._random.choice(["*.checkpoint", "*.state"]))
        if path := max(files, key=_numbers_in, default=None):
            self._damage(path)
            await self.kill_runner(scene)
            await self.kill_coordinator(scene)

    async def damage_chain(self, _):
        """Any base or log. Its task may append to it first, or be restored from it."""
        scene = await self._world.next("chain appended to", patience=5.0)
        if files := sorted(p for p in (self._world.folder / HUB).rglob("*") if origin_of(p.name)):
            self._world.count("chain damaged")
            self._damage(path := self._random.choice(files))
            if self._random.random() < 0.3:
                path.unlink()
            await asyncio.sleep(self._duration())
            await self.kill_runner(scene)

    def _damage(self, path):
        self._note("damaged checkpoint", path.name)
        self._world.damaged.add(path.name)
        data = bytearray(path.read_bytes())
        if data and self._random.random() < 0.5:
            data[self._random.randrange(len(data))] ^= 1
        else:
            del data[len(data) // 2 :]
        path.write_bytes(data)

    async def _fill(self, fault, host):
        disk, seconds = self._world.disks[host], self._duration()
        self._note(fault, f"on {host} for {seconds:.2f} s")
        disk.full_until = max(disk.full_until, self._world.loop.now + seconds)
        await asyncio.sleep(seconds)

    async def _stop(self, process, seconds):
        process.stop()
        await asyncio.sleep(seconds)
        process.resume()

    async def _terminate(self, daemon):
        self._cluster.terminate_worker(daemon.host)
        daemon.at_exit.append((gone := asyncio.Event()).set)
        await gone.wait()
        await self._replace_worker(daemon)

    async def _cut_power(self, daemon):
        """Nobody is told, and what was not synced is gone."""
        for end in self._world.network.ends_on(daemon.host):
            end.vanish()
        for process in self._world.processes:
            if process.host == daemon.host:
                process.kill()
        self._world.disks[daemon.host].lose_power()
        await self._replace_worker(daemon)

    async def _replace_worker(self, process):
        process.kill()
        await asyncio.sleep(self._duration())
        if not any(each.host == process.host for each in self._world.living("worker")):
            self._cluster.start_worker(process.host)

    async def _isolate(self, host, seconds=None):
        others = [each for each in (HUB, *self._cluster.members) if each != host]
        routes = [route for each in others for route in ((host, each), (each, host))]
        await self._cut("isolation", routes, seconds)

    async def _slow(self, fault, place, link):
        seconds = self._duration()
        link.slow_until = max(link.slow_until, self._world.loop.now + seconds)
        link.slowdown = self._random.choice([10, 100])
        self._note(fault, f"{place} for {seconds:.2f} s")
        await asyncio.sleep(seconds)

    async def _cut(self, fault, routes, seconds=None):
        seconds = seconds or self._duration()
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
        hosts = [HUB, *self._cluster.members]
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


def _numbers_in(path):
    return [int(number) for number in path.stem.split("-")]
