"""Lists a daemon's child processes on disk, so that the next daemon can end any that outlive it.

No epoch can fence a file descriptor. A task must not restart while its old process may yet write.
"""

import asyncio
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from streamgrid.child_process import Child
from streamgrid.logging_setup import log

FROZEN_AFTER = 5
"""Seconds for which a child may be stopped by a signal. A busy child has no limit."""
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Pidfiles:
    """Keeps a file for each child, named by process id and start time: ids are reused.

    On Linux that time shifts when the clock is set, so the file also holds the time since boot.
    """

    def __init__(self, directory: Path | None) -> None:
        """With no `directory`, as for a worker that has no successor, nothing is listed."""
        if directory:
            directory.mkdir(exist_ok=True)
        self._directory = directory

    @contextmanager
    def recording(self, pid: int) -> Iterator[None]:
        if not self._directory:
            yield
            return
        entry = self._directory / (_identity(pid) or str(pid))
        with suppress(OSError):  # a full disk need not stop the job
            entry.write_text(_start_since_boot(pid))
        try:
            yield
        finally:
            with suppress(OSError):
                entry.unlink()

    async def end_survivors(self) -> None:
        for entry in list(self._directory.iterdir() if self._directory else ()):
            pid = entry.name.partition("-")[0]
            if pid.isdigit() and _is_running(int(pid), entry):
                log.warning("ending a runner that an earlier daemon left", pid=int(pid))
                with suppress(ProcessLookupError):
                    os.killpg(int(pid), signal.SIGKILL)
                while _is_running(int(pid), entry):
                    await asyncio.sleep(0.01)
            entry.unlink()


async def ended_or_frozen(child: Child) -> str:
    ending, stopped_for = asyncio.create_task(child.ended()), 0
    try:
        while stopped_for < FROZEN_AFTER:
            await asyncio.wait([ending], timeout=1)
            if ending.done():
                return ending.result()
            stopped_for = stopped_for + 1 if _is_stopped(child.pid) else 0
    finally:
        ending.cancel()
    return f"was stopped by a signal for {FROZEN_AFTER} s"


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.Error, OSError):  # as when we have no descriptor to look with
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def _is_running(pid: int, entry: Path) -> bool:
    if (identity := _identity(pid)) is None:
        return False
    recorded = entry.read_text(errors="replace")
    return recorded == _start_since_boot(pid) if recorded else identity == entry.name


def _start_since_boot(pid: int) -> str:
    """Empty where the system does not name its boots."""
    with suppress(psutil.Error, OSError):
        boot, booted_at = _BOOT_ID.read_text().strip(), psutil.boot_time()
        return f"{boot} {psutil.Process(pid).create_time() - booted_at:.2f}"
    return ""


def _identity(pid: int) -> str | None:
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return f"{pid}-{process.create_time():.2f}"
    return None
