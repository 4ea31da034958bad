"""Listens on the worker's port once more for each uplink, so that replies leave the way they came.

Binding a socket after it is accepted would be too late: the answer to its first packet has by then
left by the default route, which may be dead, or may drop another provider's address.
"""

import asyncio
from collections.abc import Mapping

from streamgrid.concurrency import BackgroundTasks
from streamgrid.errors import cause_of
from streamgrid.logging_setup import log
from streamgrid.worker.inbound_port import WorkerServer


class UplinkPorts:
    def __init__(self, server: WorkerServer, background: BackgroundTasks) -> None:
        self._server = server
        self._background = background
        self._serving: dict[tuple[str, int], asyncio.Task[None]] = {}

    def follow(self, present: Mapping[str, int]) -> None:
        """Takes the kernel's index of each device, since a socket is bound to the index."""
        for gone in self._serving.keys() - present.items():
            self._serving.pop(gone).cancel()
        for new in present.items() - self._serving.keys():
            self._serving[new] = self._background.spawn(self._serve(new[0]))

    async def _serve(self, device: str) -> None:
        try:
            await self._server.serve_by(device)
        except OSError as error:
            log.warning("cannot listen on an uplink", device=device, cause=cause_of(error))
