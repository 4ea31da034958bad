"""The far end of a command's ssh connection: a worker that lives as long as the connection."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil

from streamgrid.child_process import GRACE
from streamgrid.concurrency import BackgroundTasks
from streamgrid.errors import ConnectError, ProtocolError, StreamgridError
from streamgrid.logging_setup import log_crash, redirected, show_trouble
from streamgrid.temporary.knock import knock
from streamgrid.temporary.ssh import messages as m
from streamgrid.temporary.ssh.pipes import Pipes
from streamgrid.temporary.ssh.tunnel import Tunnel, open_door
from streamgrid.transport.net.addresses import Address
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.temporary import RoutedWorker

_LONGEST_LINE = 10_000


async def serve(incoming: int, outgoing: int) -> None:
    """Returns once the connection is dead, and the worker's runners have gone."""
    services: dict[m.Service, Address] = {}
    tunnel = Tunnel(Pipes(incoming, outgoing), lambda: services, is_near=False)
    inbox = asyncio.Queue[m.Message]()

    def output(line: str) -> None:
        tunnel.send(m.Said(line[:_LONGEST_LINE]))

    try:
        with redirected(partial(show_trouble, "worker", output)):
            async with asyncio.TaskGroup() as group:
                group.create_task(tunnel.run(inbox.put_nowait))
                group.create_task(_work(tunnel, inbox, services, output))
    except* ConnectError:
        pass
    except* StreamgridError as errors:
        raise errors.exceptions[0] from None


async def _work(
    tunnel: Tunnel,
    inbox: asyncio.Queue[m.Message],
    services: dict[m.Service, Address],
    output: Callable[[str], None],
) -> None:
    if not isinstance(start := await inbox.get(), m.Start):
        raise ProtocolError("the command did not say what to start")
    if start.predecessor:
        await asyncio.to_thread(_end, start.predecessor)

    async def answer(request: m.Knock) -> None:
        address = await knock(request.worker, request.addresses, request.patience)
        tunnel.send(m.Knocked(request.number, address))

    async with BackgroundTasks(log_crash) as background:
        coordinator = open_door(partial(tunnel.carry, m.Service.COORDINATOR), background)
        source = open_door(partial(tunnel.carry, m.Service.SOURCE), background)
        config = WorkerConfig(name=start.name, coordinator=str(coordinator), allow=start.allow)
        worker = RoutedWorker(config, start.token)
        async with worker.running(output):
            port = worker.listen(start.ports)
            services[m.Service.WORKER] = Address("127.0.0.1", port)
            tunnel.send(_describe(port, source))
            while True:
                match await inbox.get():
                    case m.Knock() as request:
                        background.spawn(answer(request))
                    case m.Route(peer, addresses):
                        worker.route(peer, addresses)


def _describe(port: int, door_to_source: Address) -> m.Started:
    client, _, server, *_ = *os.environ.get("SSH_CONNECTION", "").split(), "", "", ""
    process = m.ProcessId(os.getpid(), psutil.Process().create_time())
    home = os.fsencode(os.path.expanduser("~"))
    return m.Started(process, port, str(door_to_source), home, client, server)


def _end(predecessor: m.ProcessId) -> None:
    """A task must not restart while its old process may yet write. This call blocks."""
    with suppress(psutil.Error):
        process = psutil.Process(predecessor.pid)
        if process.create_time() != predecessor.started_at:
            return
        family = [process, *process.children(recursive=True)]
        for each in family:
            with suppress(psutil.Error):
                each.kill()
        psutil.wait_procs(family, timeout=GRACE)
