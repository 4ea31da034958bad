"""A cluster of separate daemons on loopback, with links that can be changed while it runs.

Leaving a bed fails if a daemon logged a crash. It also repeats, in this process, each of Python's
warnings that a daemon or a runner printed, which fails a test.
"""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import psutil

from streamgrid import AsyncClient, JobStatus, new_token
from streamgrid.concurrency import Signal
from streamgrid.emulation.proxy import ProxyNetwork, Script, UplinkScript
from streamgrid.emulation.scenario import KERNEL_ONLY, Conditions, Scenario

STREAMGRID = (sys.executable, "-P", "-m", "streamgrid")
RELAY = {"role": "relay"}
PATIENCE = 45.0
MBIT_100 = 100e6 / 8
BRISK_RATE = 32e6
"""A source at this rate fills an emulated link, but does not take every core on loopback."""
CRAWL = 1e6
"""The rate that keeps a job running until a test has acted on it."""
_PYTHON_WARNING = re.compile(r"\S:\d+: \w*Warning: ")


class Daemon:
    """A coordinator or a worker, and its log."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process
        self.events: list[dict[str, Any]] = []
        self._changed = Signal()
        self._reader = asyncio.create_task(self._read_log())
        self._reader.add_done_callback(lambda _: self._changed.notify())

    async def logged(self, event: str, times: int = 1, **fields: Any) -> dict[str, Any]:
        def matches() -> list[dict[str, Any]]:
            return [e for e in self.events if (fields | {"event": event}).items() <= e.items()]

        await self._changed.within(PATIENCE, lambda: len(matches()) >= times or self._reader.done())
        assert len(matches()) >= times, f"no {event!r} among {self.events}"
        return matches()[times - 1]

    def runners(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children()

    def family(self) -> list[psutil.Process]:
        """The daemon's process, then every process below it."""
        daemon = psutil.Process(self.process.pid)
        return [daemon, *daemon.children(recursive=True)]

    def crashes(self) -> list[dict[str, Any]]:
        return [e for e in self.events if "exception" in e or "Traceback" in e.get("text", "")]

    def python_warnings(self) -> list[str]:
        """A daemon's warnings are plain text in its log, and a runner's are task output."""
        lines = (event.get("text") or event.get("line", "") for event in self.events)
        return [line.strip() for line in lines if _PYTHON_WARNING.search(line)]

    def pin(self, cores: Collection[int]) -> None:
        """Confines the daemon to `cores`, with its runners and those that it will start."""
        for process in self.family():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, cores)

    async def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        with suppress(ProcessLookupError):
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)
        return await self.exited()

    async def exited(self) -> int:
        await self._reader
        return await self.process.wait()

    async def _read_log(self) -> None:
        async for line in self.process.stderr:
            try:
                self.events.append(json.loads(line))
            except ValueError:
                self.events.append({"event": "text", "text": line.decode()})
            self._changed.notify()


class Links(ProxyNetwork):
    """Every link follows `script`, but for those in `changed`."""

    def __init__(
        self,
        workers: list[str],
        locate: Callable[[str], str],
        script: Script,
        *uplinks: UplinkScript,
    ):
        self.changed: dict[tuple[str, str], Conditions] = {}
        self._connections: dict[asyncio.Task[None], tuple[str, ...]] = {}
        self._silences: list[set[tuple[str, str]]] = []

        def conditions(link: tuple[str, str], at: float) -> Conditions:
            if any(link in silence for silence in self._silences):
                return Conditions(0)
            return self.changed.get(link) or script(link, at)

        super().__init__(conditions, workers, locate, *uplinks)

    def set(self, one: str, other: str, rate: float, delay: float = 0.0) -> None:
        self.changed[one, other] = self.changed[other, one] = Conditions(rate, delay)

    def set_rate(self, one: str, other: str, rate: float) -> None:
        for link in (one, other), (other, one):
            self.changed[link] = self._script(link, self._now())._replace(rate=rate)

    def open_all(self) -> None:
        """Lifts the rate of every link, so that a job which was held back can finish."""
        self.changed.update(dict.fromkeys(permutations(self._names.values(), 2), Conditions(1e9)))

    @contextmanager
    def silenced(self, one: str, others: Iterable[str]) -> Iterator[None]:
        """This overrides `changed`. A link is silent for as long as any such block covers it."""
        silence = {link for other in others for link in ((one, other), (other, one))}
        self._silences.append(silence)
        try:
            yield
        finally:
            self._silences.remove(silence)

    def cut_connections(self, worker: str | None = None) -> None:
        """Breaks the connections of `worker`, or else all connections."""
        for connection, ends in self._connections.items():
            if worker is None or worker in ends:
                connection.cancel()

    async def _join(self, near) -> None:
        self._connections[task := asyncio.current_task()] = ()
        task.add_done_callback(self._connections.pop)
        await super()._join(near)

    def _shaper(self, link):
        self._connections[asyncio.current_task()] = link  # `_join` has just learnt it
        return super()._shaper(link)


class Bed:
    """A coordinator with `settings`, and `workers` with their labels.

    With `links`, workers talk through the emulator, which runs in this process. A scenario's clock
    stands at 0 until the first `submit`. With `gently`, workers start one at a time, which leaves
    a core to the beds that are already running. The workers in `shut_in` do not listen.
    `flags` holds what else each worker is started with.
    """

    poll_every = 0.02

    def __init__(
        self,
        folder: Path,
        workers: Mapping[str, Mapping[str, str]],
        links: Conditions | Scenario | None = None,
        *,
        gently: bool = False,
        shut_in: Collection[str] = (),
        flags: Mapping[str, Sequence[str]] | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(links, Scenario):
            links.check_names(workers)
        self.folder = folder
        self.token = new_token()
        self.address = "127.0.0.1:0"
        self.workers: dict[str, Daemon] = {}
        self.daemons: list[Daemon] = []
        self._labels = workers
        self.links = None
        self._script = links and _script_of(links)
        self._scenario = links if isinstance(links, Scenario) else None
        self._flags = flags or {}
        self._gently = gently
        self.shut_in = shut_in
        self._begun = False
        self._settings = settings
        self._ports: dict[str, str] = {}
        self._scratch = TemporaryDirectory(prefix="sg-")  # short enough for a socket's path
        self._pipes: list[asyncio.subprocess.Process] = []

    @property
    def env(self) -> dict[str, str]:
        own = {"STREAMGRID_TOKEN": self.token, "STREAMGRID_COORDINATOR": self.address}
        return {**os.environ, **own, "XDG_STATE_HOME": str(self.folder / "state")}

    @property
    def state_dir(self) -> Path:
        """Holds coordinator/ and workers/NAME/."""
        return self.folder / "state" / "streamgrid"

    @property
    def scratch(self) -> Path:
        """The TMPDIR of each pipe."""
        return Path(self._scratch.name)

    async def __aenter__(self) -> Self:
        shutil.copy(Path(__file__).with_name("workloads.py"), self.folder)
        try:
            await self._lay_links()
            await self.start_coordinator()
            self.client = AsyncClient(self.address, token=self.token)
            if self._gently:
                for name in self._labels:
                    await self.start_worker(name)
            else:
                await asyncio.gather(*map(self.start_worker, self._labels))
        except BaseException:
            await self._stop_all()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.client.close()
        await self._stop_all()
        crashes = [e for daemon in self.daemons for e in daemon.crashes()]
        assert not crashes, crashes
        if lines := [line for daemon in self.daemons for line in daemon.python_warnings()]:
            warnings.warn(f"in a daemon or a runner: {lines}", stacklevel=2)

    async def spawn(self, *arguments: str, under: Sequence[str] = (), **env: str) -> Daemon:
        env = self.env | {"PYTHONWARNINGS": "default"} | env
        process = await asyncio.create_subprocess_exec(
            *under, *STREAMGRID, *arguments, stderr=subprocess.PIPE, env=env, limit=2**20
        )
        self.daemons.append(Daemon(process))
        return self.daemons[-1]

    async def start_coordinator(self) -> None:
        config = self.write("coordinator.yaml", self._settings)
        flags = [f"--config={config}"] if self._settings else []  # a file makes it slower to start
        self.coordinator = await self.spawn("coordinator", *flags, under=self._launcher(None))
        self.address = (await self.coordinator.logged("listening"))["address"]

    async def start_worker(self, name: str, *flags: str) -> Daemon:
        labels = [f"--label={key}={value}" for key, value in self._labels.get(name, {}).items()]
        listens = name not in self.shut_in
        via = ["--advertise", str(self.links.address)] if isinstance(self.links, Links) else []
        via = via if listens else ["--no-listen"]
        flags = (*self._flags.get(name, ()), *flags)
        worker = await self.spawn(
            "worker", "--name", name, *labels, *via, *flags, under=self._launcher(name)
        )
        self.workers[name] = worker
        if listens:
            self._ports[name] = (await worker.logged("listening"))["address"]
        await worker.logged("joined")
        return worker

    async def start_pipe(
        self, *arguments: object, stdin: Any = subprocess.DEVNULL, source: str | None = "a"
    ) -> "Pipe":
        """Starts `streamgrid pipe` on the host of worker "a" to worker "b", as the job "pipe"."""
        ends = ["--to=b", f"--from={source}"] if source else ["--to=b"]
        command = *STREAMGRID, "pipe", "--name=pipe", *ends, *map(str, arguments)
        self._pipes.append(
            await asyncio.create_subprocess_exec(
                *self._launcher("a"),
                *command,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self.env | {"TMPDIR": self._scratch.name},
            )
        )
        return Pipe(self._pipes[-1], self)

    def write(self, name: str, content: Any) -> Path:
        path = self.folder / name
        path.write_text(content if isinstance(content, str) else json.dumps(content, default=str))
        return path

    async def submit(self, tasks: dict[str, Any], name: str = "job", **pipeline: Any) -> str:
        job = await self.client.submit(self.write(f"{name}.yaml", {"tasks": tasks, **pipeline}))
        if self.links and not self._begun:
            self._begun = True
            self.links.begin()
        return job

    async def until(self, job: str, condition: Callable[[JobStatus], object]) -> JobStatus:
        async with asyncio.timeout(PATIENCE):
            async for status in self.client.watch(job, self.poll_every):
                if condition(status):
                    return status
        raise AssertionError(f"the job ended first: {status}")

    async def _lay_links(self) -> None:
        if self._scenario:
            self._scenario.refuse("Bed", *KERNEL_ONLY)
        if self._script:
            usual = self._script(("a", "b"), 0)
            if usual.loss or usual.queue:
                raise ValueError("only the kernel bed can play loss and queues")
            uplinks = [self._scenario.uplink] if self._scenario else []
            self.links = Links(list(self._labels), self._ports.__getitem__, self._script, *uplinks)

    def _launcher(self, worker: str | None) -> Sequence[str]:
        """What goes before the command of a worker, or of the coordinator."""
        return ()

    async def _stop_all(self) -> None:
        for pipe in self._pipes:
            if pipe.returncode is None:
                pipe.terminate()
                await pipe.wait()
            pipe._transport.close()  # an orphaned command may still hold its pipes open
        self._scratch.cleanup()
        await asyncio.gather(*(daemon.stop() for daemon in self.daemons))
        if self.links:
            await self.links.close()


class Pipe:
    """A running `streamgrid pipe`."""

    def __init__(self, process: asyncio.subprocess.Process, bed: Bed) -> None:
        self.process = process
        self.out = self.err = ""
        self._bed = bed

    async def until(self, condition: Callable[[JobStatus], object]) -> JobStatus:
        while not any(job.name == "pipe" for job in await self._bed.client.jobs(limit=0)):
            assert self.process.returncode is None, await self.process.stderr.read()
            await asyncio.sleep(0.02)
        return await self._bed.until("pipe", condition)

    async def exited(self) -> int:
        out, err = await asyncio.gather(self.process.stdout.read(), self.process.stderr.read())
        self.out, self.err = out.decode(), err.decode()
        return await self.process.wait()


async def within(seconds: float, condition: Callable[[], object]) -> bool:
    """Whether something that gives no signal of its own, such as a file, came about in time."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return bool(met)


def copy_through_relay(source: Path, copy: Path) -> dict[str, Any]:
    """The paper's program, from worker "a" to worker "b"."""
    return {
        "read": {"uses": "file.read", "with": {"path": source}, "worker": "a"},
        "relay": {"uses": "relay", "inputs": ["read"], "labels": RELAY},
        "write": {"uses": "file.write", "with": {"path": copy}, "inputs": ["relay"], "worker": "b"},
    }


def copy_via_relays(source: Path, copy: Path) -> dict[str, Any]:
    """The same copy with no task in the middle, over the direct link and any relays."""
    read, _, write = copy_through_relay(source, copy).values()
    return {"read": read, "write": write | {"inputs": [{"from": "read", "via": RELAY}]}}


def scrambled_stream(stop: Path, rate: float | None = BRISK_RATE) -> dict[str, Any]:
    """Flows from "a" to "b" until `stop` exists. `assert_intact` then checks every hop."""
    options = {"until": stop, "rate": rate}
    return {
        "source": {"uses": "workloads:noise", "with": options, "worker": "a"},
        "relay": {"uses": "relay", "inputs": ["source"], "labels": RELAY},
        "scramble": {"uses": "workloads:scramble", "inputs": ["relay"], "labels": RELAY},
        "sink": {"uses": "checksum", "inputs": ["scramble"], "worker": "b"},
    }


def relays_used(status, consumer=None):
    """The relays that have carried any of a job's streams, or of those to one consumer."""
    channels = (each for each in status.channels if consumer in (None, each.consumer))
    return {
        path.relay for each in channels for path in each.paths if path.relay and path.bytes_sent
    }


def assert_intact(status: JobStatus) -> None:
    assert status.state == "succeeded", status.error
    sent, received = status.tasks["source"].result, status.tasks["sink"].result
    assert status.tasks["scramble"].result == {"taken": sent, "given": received}
    assert status.tasks["relay"].bytes_in == status.tasks["relay"].bytes_out == sent["length"]


def scenario_of(folder: Path, **keys: Any) -> Scenario:
    """Writes a scenario file that has these keys, and loads it."""
    (path := folder / "network.yaml").write_text(json.dumps(keys, default=str))
    return Scenario(path)


def _script_of(links: Conditions | Scenario) -> Script:
    return links.conditions if isinstance(links, Scenario) else lambda *_: links
