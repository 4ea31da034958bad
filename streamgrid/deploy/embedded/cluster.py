"""A whole cluster on this machine: the coordinator in this process, each worker in its own."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from streamgrid.child_process import GRACE
from streamgrid.client import AsyncClient
from streamgrid.concurrency import BackgroundTasks
from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.coordinator.daemon import Coordinator
from streamgrid.emulation.proxy import ProxyNetwork
from streamgrid.emulation.scenario import Scenario
from streamgrid.errors import StreamgridError
from streamgrid.logging_setup import log_crash, redirected, show_trouble
from streamgrid.pipeline.plan.workers_for_run import Labels
from streamgrid.state_dir import hold_state_dir
from streamgrid.transport.security.tokens import new_token

Output = Callable[[str], None]

_JOIN_TIMEOUT = 60.0


@asynccontextmanager
async def local_cluster(
    workers: Mapping[str, Labels],
    folder: Path,
    scenario: Scenario | None,
    output: Output,
    state_dir: Path | None = None,
) -> AsyncIterator[AsyncClient]:
    """Yields once every worker has joined, which is also when the scenario begins.

    Workers run in `folder`. What tasks and schedulers print goes to `output`, as do errors.
    A job that an earlier cluster left active in `state_dir` is stopped before any of it can run,
    unless it is endless and could not be resumed. Then it drains.
    """
    token = new_token()
    async with AsyncExitStack() as stack:
        stack.enter_context(redirected(partial(show_trouble, "coordinator", output)))
        state = Path(state_dir or stack.enter_context(TemporaryDirectory(prefix="streamgrid-")))
        config = CoordinatorConfig(listen="127.0.0.1:0")
        coordinator = await stack.enter_async_context(Coordinator.serving(config, state, token))
        client = await stack.enter_async_context(AsyncClient(str(coordinator.address), token=token))
        await coordinator.set_jobs_aside()
        options = ["--coordinator", str(coordinator.address)]
        if scenario:
            locate = coordinator.membership.listening_on.__getitem__
            network = ProxyNetwork(scenario.conditions, workers, locate, scenario.uplink)
            stack.push_async_callback(network.close)
            options += ["--advertise", str(network.address)]

        processes: dict[str, asyncio.subprocess.Process] = {}
        readers = await stack.enter_async_context(BackgroundTasks(log_crash))
        stack.push_async_callback(_stop, processes)
        for name, labels in workers.items():
            own_state = state.absolute() / "workers" / name
            await _await_unlocked(own_state)
            own = ["--name", name, "--state-dir", str(own_state)]
            own += [f"--label={key}={value}" for key, value in labels.items()]
            processes[name] = await _start_worker([*options, *own], token, folder)
            readers.spawn(_relay_log(name, processes[name], output))

        await _await_joins(coordinator, processes)
        if scenario:
            network.begin()
        yield client


async def _await_unlocked(directory: Path) -> None:
    """The workers of a run that was killed take a moment to end, and to free their folders."""
    give_up_at = time.monotonic() + 2 * GRACE
    while directory.exists():
        try:
            with hold_state_dir(directory):
                return
        except StreamgridError:
            if time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(0.05)


async def _start_worker(options: list[str], token: str, folder: Path) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "streamgrid", "worker", "--stop-at-end-of-stdin", *options),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd=folder,
        env={**os.environ, "STREAMGRID_TOKEN": token},
        start_new_session=True,  # Ctrl-C is for us, and we stop them in order
        limit=2**20,
    )


async def _await_joins(
    coordinator: Coordinator, processes: Mapping[str, asyncio.subprocess.Process]
) -> None:
    give_up_at = time.monotonic() + _JOIN_TIMEOUT
    while missing := processes.keys() - coordinator.membership.listening_on.keys():
        for name in missing:
            if processes[name].returncode is not None or time.monotonic() > give_up_at:
                raise StreamgridError(f'worker "{name}" of the embedded cluster did not start')
        await asyncio.sleep(0.01)


async def _stop(processes: Mapping[str, asyncio.subprocess.Process]) -> None:
    for process in processes.values():
        assert process.stdin
        process.stdin.close()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * GRACE):
                await asyncio.gather(*(process.wait() for process in processes.values()))
    finally:
        for process in processes.values():
            if process.returncode is None:
                process.kill()


async def _relay_log(name: str, process: asyncio.subprocess.Process, output: Output) -> None:
    assert process.stderr
    async for line in process.stderr:
        try:
            show_trouble(name, output, json.loads(line))
        except (ValueError, TypeError):
            output(f"[{name}] {line.decode(errors='replace').rstrip()}")
