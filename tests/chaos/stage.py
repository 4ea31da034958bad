"""The job that chaos is aimed at, on its bed, and the handles by which it is steered.

read ─▶ stamp ─▶ relay ─┬▶ write
 a      r1, r2 or r3    └▶ witness      both on b

The first stream has two paths: the direct one, and one through the blind relay v.
"""

from contextlib import suppress
from pathlib import Path

from streamgrid import JobStatus
from streamgrid.concurrency import BackgroundTasks
from streamgrid.emulation.scenario import Conditions
from streamgrid.errors import RequestError
from streamgrid.logging_setup import log_crash
from tests.testbed.cluster import RELAY
from tests.testbed.uplinks import UplinkBed
from tests.testbed.workloads import Gate

RELAYS = ("r1", "r2", "r3")
BLIND_RELAY, _VIA = "v", {"role": "blind"}
SOURCE_SIZE = 32 * 10**6 + 1
FAST, SLOW = 40e6, 1.25e6
RECOVERY = {"checkpoint_every": "0.2s", "restarts": 50}


def make_bed(folder: Path) -> UplinkBed:
    workers = {"a": {}, "b": {}, BLIND_RELAY: _VIA} | dict.fromkeys(RELAYS, RELAY)
    return UplinkBed(folder, workers, Conditions(FAST), heartbeat="0.4s", worker_timeout="2s")


class Stage:
    """The source's links are slow until `hurry`, so that the job lasts for as long as is needed."""

    job: str

    def __init__(self, bed: UplinkBed, folder: Path, lag: int) -> None:
        self.bed, self.lag = bed, lag
        self.copy = folder / "copy"
        self.origin = self.target = None
        """The two ends of the move that is being aimed at, if one is."""
        self.background = BackgroundTasks(log_crash)
        self._folder = folder

    async def start(self, source: Path, scheduler: str) -> None:
        gates = {"gates": self._folder}
        tasks = {
            "read": {"uses": "file.read", "with": {"path": source}, "worker": "a"},
            "stamp": {
                "uses": "workloads:stamp",
                "with": gates | {"lag": self.lag},
                "inputs": [{"from": "read", "via": _VIA}],
                "labels": RELAY,
            },
            "relay": {"uses": "relay", "inputs": ["stamp"], "labels": RELAY},
        }
        sink = {"inputs": ["relay"], "worker": "b"}
        tasks["write"] = sink | {"uses": "file.write", "with": {"path": self.copy}}
        tasks["witness"] = sink | {"uses": "workloads:witness", "with": gates}
        for relay in (*RELAYS, BLIND_RELAY):
            self.bed.links.set("a", relay, SLOW)
        self.job = await self.bed.submit(tasks, scheduler=scheduler, recovery=RECOVERY)

    def hurry(self) -> None:
        self.bed.links.changed.clear()

    def gate(self, name: str) -> Gate:
        return Gate(self._folder, name)

    async def status(self) -> JobStatus:
        return await self.bed.client.status(self.job)

    async def until(self, condition) -> JobStatus:
        """Also returns if the job ends first."""
        return await self.bed.until(self.job, lambda s: s.state.ended or condition(s))

    async def move(self, task: str, worker: str | None = None) -> None:
        """Moves a task, by default to an idle worker. Amid faults, the move may well fail."""
        with suppress(RequestError):
            await self.bed.client.migrate(self.job, task, worker or _idle(await self.status()))

    async def choose_move(self) -> None:
        status = await self.status()
        self.origin, self.target = status.tasks["stamp"].worker, _idle(status)

    def begin_move(self) -> None:
        self.background.spawn(self.move("stamp", self.target))


def is_relaying(status: JobStatus) -> bool:
    paths = (path for channel in status.channels for path in channel.paths)
    return any(path.relay and path.state == "active" and path.flow for path in paths)


def _idle(status: JobStatus) -> str:
    busy = {task.worker for task in status.tasks.values()}
    return next(name for name in RELAYS if name not in busy)
