"""The daemon's handle on the process that forwards, which runs only while it has work."""

import asyncio
import math
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import msgspec

from streamgrid.child_process import running
from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.errors import ConnectError, cause_of
from streamgrid.logging_setup import log, log_crash
from streamgrid.protocol.paths import Usage
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.net.fd_passing import SocketSender
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.pidfiles import Pidfiles, ended_or_frozen

_IDLE_FOR = 5.0
_RESTART_AFTER = 0.2
_REPORT_SHARE = 0.001
"""The share of a budget that the process may forward untold, however fast its links are."""


class ForwarderProcess:
    def __init__(
        self,
        config: WorkerConfig,
        rate_limit_file: Path,
        pidfiles: Pidfiles,
        count: Callable[[Usage], None],
    ) -> None:
        """`count` is told of the bytes as they are forwarded."""
        budgets = [config.monthly_budget, *(uplink.monthly_budget for uplink in config.uplinks)]
        smallest = min(budget or math.inf for budget in budgets)
        self._setup = msgspec.msgpack.encode((str(rate_limit_file), smallest * _REPORT_SHARE))
        self._pidfiles = pidfiles
        self._count = count
        self._changed = Signal()
        self._pairs = 0
        self._sockets: SocketSender | None = None

    async def forward(self, one: socket.socket, other: socket.socket) -> None:
        """Joins two sockets until either ends, or this is cancelled. It closes both."""
        leash, far = socket.socketpair()
        self._pairs += 1
        self._changed.notify()
        try:
            with one, other, leash, far:
                await self._changed.until(lambda: self._sockets)
                assert self._sockets
                group = [socket.socket(fileno=sock.detach()) for sock in (one, other, far)]
                self._sockets.send_group(group)
                leash.setblocking(False)
                await asyncio.get_running_loop().sock_recv(leash, 1)
        finally:
            self._pairs -= 1
            self._changed.notify()

    async def run(self) -> None:
        while True:
            await self._changed.until(lambda: self._pairs)
            try:
                death = await self._run_process()
            except OSError as error:
                death = f"could not start: {cause_of(error)}"
            if death:
                log.error("forwarder died", cause=death)
                await asyncio.sleep(_RESTART_AFTER)

    async def _run_process(self) -> str | None:
        """Returns how it died, or None if it ran out of work."""
        async with BackgroundTasks(log_crash) as background, AsyncExitStack() as stack:
            near, far = map(stack.enter_context, socket.socketpair())
            child, streams = await stack.enter_async_context(
                running(
                    "streamgrid.transport.relay.forwarder",
                    lambda line: log.warning("forwarder output", text=line),
                    far,
                    pidfile=self._pidfiles.recording,
                )
            )
            log.info("forwarder started", pid=child.pid)
            connection = ControlConnection(*streams)
            connection.send_bytes(self._setup)
            background.spawn(self._take_counts(connection))
            ending = asyncio.create_task(ended_or_frozen(child))
            stack.callback(ending.cancel)
            ending.add_done_callback(lambda _: self._changed.notify())
            self._sockets = SocketSender(near)
            try:
                self._changed.notify()
                while not ending.done():
                    await self._changed.until(lambda: ending.done() or not self._pairs)
                    if not await self._changed.within(
                        _IDLE_FOR, lambda: ending.done() or self._pairs
                    ):
                        return None
                return ending.result()
            finally:
                self._sockets.close()
                self._sockets = None

    async def _take_counts(self, connection: ControlConnection) -> None:
        with suppress(ConnectError):
            while True:
                self._count(msgspec.msgpack.decode(await connection.receive_bytes(), type=Usage))
