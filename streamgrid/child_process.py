"""Child processes that run users' code, and that cannot outlive their daemon.

A child leads a process group, which the daemon kills when it is done with it. Should the daemon
die first, the child's standard input closes, and a shell in the group that was waiting for just
that kills them all. That works on any Unix, and even if the child is stuck holding the GIL.
"""

import asyncio
import errno
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from typing import Self

FILES = "STREAMGRID_FILES"
"""The variable that tells a task, and its commands, where the job's included files are."""
RESTRICTED = "_STREAMGRID_RESTRICTED"
"""This is set if the worker has --allow. A task then lends no job the machine's credentials."""
GRACE = 5
"""Seconds that a child has to clean up before it is killed."""
_LAST_OUTPUT_TIMEOUT = 1.0
_MAX_LINE = 16 * 2**10
_MALLOC = {"mmap_threshold": 16 * 2**20, "trim_threshold": 64 * 2**20, "hugetlb": 1, "arena_max": 1}
"""Stops glibc from giving each frame's memory back to the kernel, only to fault in the next's.

With one arena that memory is kept once, and not again for every thread that has read a block.
"""
_TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())


class Child:
    """It is started without the event loop's help, since uvloop leaks descriptors if that fails."""

    def __init__(
        self, process: "subprocess.Popen[bytes]", lifeline: socket.socket, output: socket.socket
    ) -> None:
        self.pid = process.pid
        self._process = process
        self._lifeline = lifeline
        self._output = output
        self._has_ended = asyncio.Event()
        loop = asyncio.get_running_loop()

        def reap() -> None:
            process.wait()
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._has_ended.set)

        try:
            threading.Thread(target=reap, daemon=True).start()
        except RuntimeError:
            process.kill()
            process.wait()
            raise OSError(errno.EAGAIN, "cannot start a thread") from None

    @classmethod
    async def start(cls, module: str, sockets: Sequence[socket.socket]) -> Self:
        """Runs `python -m module`. The child gets `sockets`, and they are closed here."""
        with ExitStack() as theirs, ExitStack() as ours:
            descriptors = [theirs.enter_context(sock).fileno() for sock in sockets]

            def connect() -> tuple[socket.socket, int]:
                near, far = socket.socketpair()
                return ours.enter_context(near), theirs.enter_context(far).fileno()

            (lifeline, stdin), (output, stdout) = connect(), connect()
            process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", module, *map(str, descriptors)],
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                start_new_session=True,
                env={"GLIBC_TUNABLES": _TUNABLES, **plain_environment()},
            )
            child = cls(process, lifeline, output)
            ours.pop_all()
        return child

    async def read_output(self, on_line: Callable[[str], None]) -> None:
        """Call it once. It closes our end of the child's output, even if it is cancelled."""
        loop, rest = asyncio.get_running_loop(), b""
        with self._output as output:
            output.setblocking(False)
            while chunk := await loop.sock_recv(output, _MAX_LINE):
                *lines, rest = (rest + chunk).split(b"\n")
                if len(rest) >= _MAX_LINE:
                    lines, rest = [*lines, rest], b""
                for line in lines:
                    on_line(line.decode(errors="replace"))
                await asyncio.sleep(0)  # a flood of output must not cost the daemon its heartbeat
        if rest:
            on_line(rest.decode(errors="replace"))

    async def ended(self) -> str:
        """Waits for the child to exit, and says how it did."""
        await self._has_ended.wait()
        return how_it_ended(self._process.returncode)

    async def kill(self) -> None:
        """Ends the child and all that it started. Call it once, however the child ended."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._lifeline.close()  # first, since finding the strays takes a descriptor
        _kill_strays(self.pid)
        await self._has_ended.wait()


@asynccontextmanager
async def running(
    module: str,
    on_output: Callable[[str], None],
    *sockets: socket.socket,
    pidfile: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> AsyncIterator[tuple[Child, tuple[asyncio.StreamReader, asyncio.StreamWriter]]]:
    """Runs `python -m module` for the length of the block, and yields a connection to it.

    The child gets the other end of that connection, and then `sockets`. The context that `pidfile`
    makes from its process id lasts until the child is dead.
    """
    async with AsyncExitStack() as stack:
        near, far = map(stack.enter_context, socket.socketpair())
        reader, writer = await asyncio.open_unix_connection(sock=near.dup())
        stack.callback(writer.transport.abort)
        near.close()
        child = await Child.start(module, [far, *sockets])
        output = asyncio.create_task(child.read_output(on_output))
        stack.callback(output.cancel)
        stack.push_async_callback(asyncio.wait, [output], timeout=_LAST_OUTPUT_TIMEOUT)
        until_dead = stack.enter_context(ExitStack())
        stack.push_async_callback(child.kill)
        until_dead.enter_context(pidfile(child.pid))
        yield child, (reader, writer)


def how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def plain_environment() -> dict[str, str]:
    """Returns this process's environment, less the token and what is meant only for a child."""
    environment = dict(os.environ)
    environment.pop("STREAMGRID_TOKEN", None)
    if environment.get("GLIBC_TUNABLES") == _TUNABLES:
        del environment["GLIBC_TUNABLES"]
    return environment


@contextmanager
def guarded() -> Iterator[list[socket.socket]]:
    """Encloses the whole life of a child. Yields the sockets that it was started with.

    Leaving the block ends the process at once, with any thread or process that it left behind.
    """
    if os.getpgrp() != os.getpid():
        sys.exit("only a streamgrid daemon may start this")
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]
    for sock in sockets:
        sock.set_inheritable(False)
    watch = ["sh", "-c", f"read _; sleep {GRACE}; kill -s KILL 0"]
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    shell = os.posix_spawn("/bin/sh", watch, {"PATH": os.defpath}, file_actions=quiet)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    try:
        yield sockets
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):  # reaped here, because in a container nobody else may
            os.kill(shell, signal.SIGKILL)
            os.waitpid(shell, 0)
        _kill_strays(os.getpid())
        os.killpg(0, signal.SIGKILL)


def _kill_strays(leader: int) -> None:
    """Kills the processes of a session that have left its group, as `timeout` does. Linux only."""
    with suppress(OSError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if os.getsid(pid) == leader != os.getpgid(pid):
                    os.kill(pid, signal.SIGKILL)
