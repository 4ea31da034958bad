"""Counts a process's traffic with other hosts, and holds workers, uplinks and jobs to a rate.

A worker's processes share a mapped file for the worker, one for each uplink, and one for each job
that has a limit. It has the rate, whether the budget is spent, and for each direction the time
until which the rate is spoken for. They take no lock, which a stopped process could hold for ever.
Two processes that collide let one portion through unpaid.
"""

import mmap
import socket
import struct
import time
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Self

from streamgrid.protocol.paths import WHOLE_WORKER, Usage
from streamgrid.protocol.rate_schedule import RateSchedule
from streamgrid.transport.net.devices import device_of

_SENDING, _RECEIVING, _RATE, _SPENT = range(4)
_FIELDS = struct.Struct("4d")
_PORTION_TIME = 0.02
_LEAST_PORTION, _MOST_PORTION = 2**11, 2**20
_BURST = 0.05
"""How much idle time may be made up for, since timers are coarse."""


def reset(file: Path, rate: float | None, device: str = WHOLE_WORKER) -> None:
    """The daemon does this for the worker and for each uplink, before any limiter is made."""
    _file_of(device, file).write_bytes(_FIELDS.pack(0, 0, rate or 0, False))
    if device == WHOLE_WORKER:
        for stale in file.parent.glob(_file_of_job("*", file).name):
            stale.unlink()


def add_job(file: Path, job: str) -> None:
    """The daemon does this before it starts each runner of a job that has a limit."""
    with _file_of_job(job, file).open("ab") as opened:
        opened.write(bytes(_FIELDS.size - opened.tell()))


def remove_job(file: Path, job: str) -> None:
    with suppress(OSError):  # what is left goes when the daemon next starts
        _file_of_job(job, file).unlink()


def _file_of_job(job: str, file: Path) -> Path:
    return file.with_name(f"{file.name}-{job}")


def _portion_for(rate: float) -> int | None:
    return int(min(max(rate * _PORTION_TIME, _LEAST_PORTION), _MOST_PORTION)) if rate else None


def _file_of(device: str, file: Path) -> Path:
    return file.with_name(f"{file.name}.{device}") if device else file


class _Account:
    """What one process has passed for the worker, or for one uplink."""

    def __init__(self, device: str, file: Path | None) -> None:
        self.device = device
        self.passed = [0, 0]
        memory: bytearray | mmap.mmap = bytearray(_FIELDS.size)
        if file:
            with _file_of(device, file).open("r+b") as opened:
                memory = mmap.mmap(opened.fileno(), _FIELDS.size)
        self.shared = memoryview(memory).cast("d")

    def charge(self, direction: int, size: int) -> float:
        self.passed[direction] += size
        if self.shared[_SPENT]:
            raise OSError(f"uplink {self.device} has used its monthly budget")
        if not ((rate := self.shared[_RATE]) and size):
            return 0.0
        now = time.monotonic()
        until = max(self.shared[direction], now - _BURST) + size / rate
        self.shared[direction] = until
        return max(0.0, until - now)


class JobLimit:
    """Holds what one job's runners send from this worker to the job's schedule.

    Bonds obey it, and not their connections. Or else it would delay receipts and pings, and look
    like a path that is full or dead.
    """

    def __init__(self, schedule: RateSchedule, file: Path | None, job: str) -> None:
        self._schedule = schedule
        self._account = _Account(WHOLE_WORKER, file and _file_of_job(job, file))

    def next_portion(self) -> int | None:
        """Returns the most bytes to send at once, if there is a limit at this time of day."""
        rate = self._account.shared[_RATE] = self._schedule.rate_at(time.time()) or 0.0
        return _portion_for(rate)

    def note_sent(self, size: int) -> float:
        """Returns the seconds to wait before sending more."""
        return self._account.charge(_SENDING, size)


class RateLimiter:
    """A process has one, and derives others that share its accounts. With no file, none limits."""

    def __init__(self, file: Path | None = None, job_limit: JobLimit | None = None) -> None:
        self.job_limit = job_limit
        self._file = file
        self._accounts: dict[str, _Account] = {}
        self._charge_to(self._account(WHOLE_WORKER))

    def of(self, sock: socket.socket) -> Self:
        """Returns a limiter that charges the socket's uplink too. Raises OSError if spent."""
        if not (self._file and (device := device_of(sock))):
            return self
        account = self._account(device)
        account.charge(_SENDING, 0)
        return copy(self)._charge_to(*self._charged, account)

    def for_coordinator(self) -> Self:
        """Returns a limiter for traffic that the uplinks' limits cover, but not the worker's."""
        return copy(self)._charge_to()

    def note_sent(self, size: int) -> float:
        """Returns the seconds to wait before sending more. Raises OSError on a spent uplink."""
        return self._charge(_SENDING, size)

    def note_received(self, size: int) -> float:
        return self._charge(_RECEIVING, size)

    def take_usage(self) -> Usage:
        """Returns what the process has passed since the last call."""
        usage = {}
        for device, account in self._accounts.items():
            if any(account.passed):
                (sent, received), account.passed = account.passed, [0, 0]
                usage[device] = sent, received
        return usage

    def set_spent(self, device: str, is_spent: bool) -> None:
        """Ends the uplink's connections, in all of the worker's processes, or allows them again."""
        self._account(device).shared[_SPENT] = is_spent

    def _account(self, device: str) -> _Account:
        if device not in self._accounts:
            self._accounts[device] = _Account(device, self._file)
        return self._accounts[device]

    def _charge_to(self, *accounts: _Account) -> Self:
        self._charged = accounts
        rate = min(filter(None, (each.shared[_RATE] for each in accounts)), default=0)
        self.portion = _portion_for(rate)
        """The most bytes to pass at once, if there is a rate."""
        return self

    def _charge(self, direction: int, size: int) -> float:
        return max((each.charge(direction, size) for each in self._charged), default=0.0)
