"""Joins a standing cluster with a worker that lasts as long as the command."""

import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import msgspec

from streamgrid.child_process import plain_environment
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.worker_names import temporary_name
from streamgrid.temporary import farewell
from streamgrid.temporary.farewell import Farewell
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.security.certificates import client_in
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.temporary import VisitingWorker

_AWAIT_DEATH = """
trap '' HUP INT TERM
read -r farewell && ! read -r _ && printf %s "$farewell" | "$@"
"""
"""Its input ends with a second line if the command ends in good order, and without one if not."""


@asynccontextmanager
async def visiting(
    coordinator: Address,
    token: str,
    allow: Sequence[str],
    submitted: Mapping[str, JobSpec],
    output: Callable[[str], None],
) -> AsyncIterator[VisitingWorker]:
    """Yields a worker that is about to join. `submitted` has the command's jobs, by id."""
    owner = client.id if (client := client_in(token)) else ""
    name = temporary_name(socket.gethostname().partition(".")[0], owner + os.urandom(6).hex())
    config = WorkerConfig(name=name, coordinator=str(coordinator), allow=tuple(allow))
    worker = VisitingWorker(config, token, submitted)
    with _said_if_killed(Farewell(str(coordinator), token, worker.bare_join)):
        async with worker.running(output):
            yield worker


@contextmanager
def _said_if_killed(words: Farewell) -> Iterator[None]:
    """A shell waits beside the command, since that costs no time and next to no memory."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _AWAIT_DEATH, "sh", sys.executable, "-P", "-m", farewell.__name__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=plain_environment(),
        start_new_session=True,
    ) as shell:
        assert shell.stdin
        shell.stdin.write(msgspec.json.encode(words) + b"\n")
        try:
            yield
        finally:
            with suppress(BrokenPipeError):
                shell.stdin.write(b"\n")
