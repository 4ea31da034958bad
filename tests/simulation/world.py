"""What all parts of one schedule share: its dice, its loop, its hosts and its story."""

import asyncio
import traceback
from collections import Counter, defaultdict
from contextvars import ContextVar
from random import Random

from streamgrid import logging_setup
from tests.simulation.disks import Disk
from tests.simulation.ioloop import IoLoop
from tests.simulation.loop import Process, here

_world = ContextVar("world")


def this_world():
    return _world.get()


class World:
    def __init__(self, seed, folder):
        self.random = Random(seed)
        self.folder = folder
        self.loop = IoLoop(self.random, self._on_error)
        self.loop.kernel.run(_world.set, self)
        self.network = self.loop.network
        self.disks = defaultdict(lambda: Disk(self))
        self.clock_errors = Counter()
        """The seconds by which each host's time of day is wrong."""
        self.processes = []
        self.acknowledged = {}
        self.damaged = set()
        """The names of the coordinator's files that a fault has spoiled."""
        self.mishaps = []
        """Exceptions for tasks to raise."""
        self.trace = []
        self.tally = Counter()
        self.violation = None
        self.over = False
        self._awaited = defaultdict(list)

    def start(self, host, name, main):
        """A process that runs `main()`, and exits when that returns."""
        process = Process(self.loop, host, name)
        self.processes.append(process)

        async def live():
            try:
                with logging_setup.redirected(self._on_log):
                    await main()
            except Exception as error:
                self._on_error(f"{name} crashed", error)
            process.kill()

        process.spawn(live())
        return process

    def living(self, name):
        return [each for each in self.processes if each.alive and each.name == name]

    def note(self, event, detail=""):
        """Counts an event, adds it to the trace, and wakes whoever lies in wait for it."""
        if self.over:
            return
        process = here()
        who = f"{process.host}/{process.name}" if process else "*"
        self.trace.append(f"{self.loop.now:9.4f}  {who:<16} {event}  {detail}".rstrip())
        self.count(event)

    def count(self, event):
        """Like `note`, for what is too frequent for the trace."""
        self.tally[event] += 1
        self.wake(event)

    def wake(self, event):
        for waiter in self._awaited.pop(event, ()):
            if not waiter.done():
                waiter.set_result(here())

    async def next(self, event, patience):
        """Returns right after `event`, with the process where it happened; or else with None."""
        self._awaited[event].append(waiter := self.loop.create_future())
        await asyncio.wait([waiter], timeout=patience)
        return waiter.result() if waiter.done() else None

    def require(self, condition, violation):
        if not condition and not self.over:
            self.note("VIOLATION", violation)
            self.violation = violation
            self.end()

    def end(self):
        self.over = True
        self.loop.abandon_transports()
        self.loop.stop()

    def close(self):
        self.over = True
        self.loop.close()
        for disk in self.disks.values():
            disk.discard()

    def _on_error(self, what, error):
        if not self.over:
            self.require(False, "".join([f"{what}\n", *traceback.format_exception(error)]))

    def _on_log(self, entry):
        fields = (f"{key}={value}" for key, value in entry.items() if key not in ("event", "level"))
        self.note(entry["event"], " ".join(fields))
        self.require(entry["event"] != "internal error", entry.get("exception"))
