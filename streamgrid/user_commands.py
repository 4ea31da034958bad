"""What is common to running a user's command: starting it, ending it, and saying why it failed."""

import fcntl
import os
import subprocess
import sys
import termios
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from streamgrid.child_process import how_it_ended, plain_environment
from streamgrid.errors import TaskError, cause_of

_TAIL_LINES, _LINE = 15, 1000
_LOGGED_A_SECOND = 200
_TIME_TO_TIDY = 1.0
_EARLY = "exited with status 0 before it had read all of its input"
READ_AFTER_EXIT = 1.0
"""The seconds to go on reading after a command exits, since its child may keep a pipe open."""


class Program(NamedTuple):
    command: Sequence[str]
    cwd: str | None
    env: Mapping[str, str]

    def start(self, **pipes: Any) -> subprocess.Popen[bytes]:
        command, cwd, env = self
        try:
            return subprocess.Popen(command, cwd=cwd, env={**plain_environment(), **env}, **pipes)
        except (OSError, ValueError) as error:
            name, cause = command[0], cause_of(error)
        if cwd and not os.path.isdir(cwd):
            raise TaskError(f'cannot run "{name}" in {cwd}: there is no such folder')
        if " " in name and len(command) == 1:
            cause += "; give the program and each argument apart, as no shell is involved"
        raise TaskError(f'cannot run "{name}": {cause}')


def open_pipe(size: int) -> tuple[int, int]:
    """Returns the read end and the write end. Linux gives the pipe a buffer of `size` bytes."""
    read_end, write_end = os.pipe()
    with suppress(OSError, AttributeError):
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, size)
    return read_end, write_end


def unread_in(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


class Stderr:
    """Cuts a command's stderr into lines, and keeps the last ones for an error message."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._tail = deque[str](maxlen=_TAIL_LINES)
        self._rest = b""
        self._second = self._logged = 0

    def feed(self, data: bytes) -> list[str]:
        """Returns the lines to log. Empty `data` is the end, and a carriage return ends a line."""
        *whole, self._rest = (self._rest + (data or b"\n")).replace(b"\r", b"\n").split(b"\n")
        self._rest = self._rest[:_LINE]
        lines = [line[:_LINE].decode(errors="replace") for line in whole if line.strip()]
        self._tail += lines
        if self._second != (second := int(time.monotonic())):
            self._second, self._logged = second, 0
        room, self._logged = _LOGGED_A_SECOND - self._logged, self._logged + len(lines)
        if 0 <= room < len(lines):
            return [*lines[:room], "(more lines of stderr in this second are not logged)"]
        return lines[: max(room, 0)]

    def explain(self, code: int) -> str:
        """Says why the command failed. With a `code` of 0, that is because it left input unread."""
        how = how_it_ended(code) if code else _EARLY
        tail = "".join(f"\n  {line}" for line in list(self._tail))
        return f"{self._title} {how}" + (f"; its stderr ends:{tail}" if tail else "")

    def check_all_taken(self, stdin: int) -> None:
        """Fails if the command has left input in its pipe. `stdin` is our copy of the read end."""
        if unread_in(stdin):
            raise TaskError(self.explain(0))


class Silence:
    """Times how long a command has neither read nor printed a byte, while it was free to."""

    LOOK_EVERY = 1.0
    WORTH_TELLING = 5.0

    def __init__(self) -> None:
        self.piped = 0
        """The bytes that we have put into the command's pipes or taken from them."""
        self._moved, self._since = 0, time.monotonic()

    def measure(self, *, unread: int, is_its_turn: bool) -> float:
        """The seconds of silence, or 0 if those are few. `unread` is what waits in its stdin.

        It is not the command's turn while it lacks input, or while its output is not being taken.
        """
        moved, now = self.piped - unread, time.monotonic()
        if moved != self._moved or not is_its_turn:
            self._moved, self._since = moved, now
        return now - self._since if now - self._since >= self.WORTH_TELLING else 0.0


def end_tree(pid: int) -> None:
    """Asks a process and its descendants to end, and kills them after a moment. This blocks."""
    import psutil

    def is_alive(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    with suppress(psutil.Error):
        tree = [root := psutil.Process(pid), *root.children(recursive=True)]
        for process in tree:
            with suppress(psutil.Error):
                process.terminate()
        give_up_at = time.monotonic() + _TIME_TO_TIDY
        while (tree := list(filter(is_alive, tree))) and time.monotonic() < give_up_at:
            time.sleep(0.01)  # `wait` would take their exit status away from their parent
        for process in tree:
            with suppress(psutil.Error):
                process.kill()
