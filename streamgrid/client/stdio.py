"""Attaches this process's standard input and output to the job that it starts."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from streamgrid.errors import ConfigError
from streamgrid.protocol.job_spec import STDIO, JobSpec
from streamgrid.protocol.worker_names import is_temporary
from streamgrid.spooling.endpoints import Endpoint, Stdio
from streamgrid.spooling.server import SpoolServer

_TIME_FOR_A_SIGNAL = 0.03


@contextmanager
def attached(
    spec: JobSpec, output: Callable[[str], None], source: Endpoint | None = None
) -> Iterator[JobSpec]:
    """Yields the job to submit. A `source` takes the place of standard input."""
    with ExitStack() as stack:
        tasks = dict(spec.tasks)
        for name, task in spec.tasks.items():
            if task.uses in STDIO:
                endpoint = source if source and not task.inputs else _standard_stream(task.uses)
                server = stack.enter_context(
                    SpoolServer(_always(endpoint), output, _interruption_check())
                )
                if is_temporary(task.worker or ""):
                    server.unlink()
                tasks[name] = replace(task, spool_server=server.address)
        yield replace(spec, tasks=tasks)


def _standard_stream(stream: str) -> Stdio:
    if getattr(sys, stream) is None:
        raise ConfigError(f"the job uses {stream}, which is closed")
    return Stdio()


def _always(endpoint: Endpoint) -> Callable[[object], Endpoint]:
    return lambda _: endpoint


def _interruption_check() -> Callable[[], bool]:
    """A function by which another thread learns that the present asyncio task still runs.

    Ctrl-C also ends the program that feeds us, and that must not pass for the end of its data.
    """
    loop, owner = asyncio.get_running_loop(), asyncio.current_task()
    assert owner

    async def look() -> bool:
        await asyncio.sleep(_TIME_FOR_A_SIGNAL)
        return not (owner.cancelling() or owner.done())

    def ask() -> bool:
        with suppress(RuntimeError, CancelledError):  # the loop has closed
            return not loop.is_closed() and asyncio.run_coroutine_threadsafe(look(), loop).result()
        return False

    return ask
