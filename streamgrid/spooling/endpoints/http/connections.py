"""Accepts a bounded number of HTTP connections, and cuts those that bring no request."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

MAX_CONNECTIONS = 256
PATIENCE = 30.0
"""The seconds for a handshake, for the head of the next request, and for each part of a body."""
_READ_BUFFER = 2**16
_RETRY_EVERY = 0.25

_log = logging.getLogger(__name__)
_log.addFilter(  # a client that does not speak HTTP has been told so, and is no fault of ours
    lambda entry: not (entry.exc_info and isinstance(entry.exc_info[1], HttpProcessingError))
)


class _Connection(web.RequestHandler):
    def __init__(self, server: web.Server) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(
            server,
            loop=loop,
            logger=_log,
            access_log=None,  # type: ignore[arg-type]  # which is the documented way to have none
            auto_decompress=False,
            read_bufsize=_READ_BUFFER,
        )
        self.lost = asyncio.Event()
        self.deadline = asyncio.timeout(PATIENCE)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.lost.set()

    def allow(self, seconds: float | None) -> None:
        with suppress(RuntimeError):  # the connection is over
            self.deadline.reschedule(seconds and asyncio.get_running_loop().time() + seconds)


class Connections:
    def __init__(
        self,
        answer: Callable[[web.BaseRequest], Awaitable[web.Response]],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._answer, self._tls = answer, tls
        self._server = web.Server(self._handle)
        self._places = asyncio.Semaphore(MAX_CONNECTIONS)
        self._open: set[asyncio.Task[None]] = set()

    async def accept(self, listener: socket.socket) -> None:
        """Runs until it is cancelled. Clients for whom there is no place wait in the kernel."""
        listener.setblocking(False)
        while True:
            await self._places.acquire()
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                self._places.release()
                await asyncio.sleep(_RETRY_EVERY)
            else:
                self._open.add(task := asyncio.create_task(self._keep(sock)))
                task.add_done_callback(self._open.discard)

    async def close(self, patience: float) -> None:
        """Lets the requests that are under way have their answers, for so many seconds."""
        self._server.pre_shutdown()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._server.shutdown(patience), patience)
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)

    async def _keep(self, sock: socket.socket) -> None:
        loop, connection, transport = asyncio.get_running_loop(), _Connection(self._server), None
        try:
            with suppress(OSError):  # which includes a timeout, and a handshake that fails
                async with connection.deadline:
                    transport, _ = await loop.connect_accepted_socket(
                        lambda: connection, sock, ssl=self._tls
                    )
                    await connection.lost.wait()
        finally:
            if transport:
                transport.abort()
            self._places.release()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        connection = request.protocol
        assert isinstance(connection, _Connection)
        connection.allow(None)
        try:
            response = await self._answer(request)
        finally:
            connection.allow(PATIENCE)
        if len(self._open) >= MAX_CONNECTIONS:  # so that those who wait get their turn
            response.force_close()
        return response
