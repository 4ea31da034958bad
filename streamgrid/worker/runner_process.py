"""A runner's process, which serves no job until it is sent its set-up."""

import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Self

from streamgrid.child_process import Child, running
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.net.fd_passing import SocketSender
from streamgrid.worker.pidfiles import Pidfiles


class RunnerProcess:
    child: Child
    connection: ControlConnection
    sockets: SocketSender

    def __init__(self, on_output: Callable[[str], None]) -> None:
        self.on_output = on_output
        self._resources = AsyncExitStack()

    @classmethod
    async def start(cls, pidfiles: Pidfiles, on_output: Callable[[str], None]) -> Self:
        self = cls(on_output)
        async with AsyncExitStack() as stack:
            near, far = map(stack.enter_context, socket.socketpair())
            self.sockets = SocketSender(near)
            stack.callback(self.sockets.close)
            self.child, streams = await stack.enter_async_context(
                running("streamgrid.runner", self._hear, far, pidfile=pidfiles.recording)
            )
            self.connection = ControlConnection(*streams)
            self._resources = stack.pop_all()
        return self

    async def aclose(self) -> None:
        """Kills the process. This may be called again."""
        await self._resources.aclose()

    def _hear(self, line: str) -> None:
        self.on_output(line)
