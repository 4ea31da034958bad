"""A runner's process. The worker daemon starts it with the descriptors of two sockets."""

import gc
import os
import socket
import sys

import uvloop

from streamgrid.child_process import FILES, RESTRICTED, guarded
from streamgrid.protocol import messages
from streamgrid.protocol.messages import RunnerSetup
from streamgrid.runner.reconciler import Runner
from streamgrid.runner.threads import TrackingExecutor
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.net.fd_passing import receive_sockets

_YOUNG_OBJECTS = 20_000
"""More than a batch has records, so that most are gone before the collector looks."""


async def serve(control: socket.socket, unix_socket: socket.socket) -> None:
    daemon = await ControlConnection.over(control)
    setup = await daemon.receive()
    if not isinstance(setup, RunnerSetup):
        raise messages.unexpected(setup)
    if setup.code:
        sys.path.insert(0, setup.code)
        os.environ[FILES] = setup.code
    if setup.restricted:
        os.environ[RESTRICTED] = "1"
    runner = Runner(setup, daemon)
    receive_sockets(unix_socket, runner.adopt)
    await runner.run()


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    with guarded() as sockets:
        # Not uvloop.run(), which would go on to wait for whatever a task left behind.
        loop = uvloop.new_event_loop()
        loop.set_default_executor(TrackingExecutor())
        loop.run_until_complete(serve(*sockets))
