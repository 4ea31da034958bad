"""Messages and any number of TCP streams, over the two pipes of one ssh connection.

So sshd need not allow forwarding. Each stream has its own credit, and one that is not being read
holds up no other. Either end takes the connection for dead once nothing has come for a while.
"""

import asyncio
import itertools
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from enum import IntEnum
from typing import NoReturn

import msgspec

from streamgrid.concurrency import BackgroundTasks, Signal, first_of
from streamgrid.errors import ConnectError, ProtocolError
from streamgrid.logging_setup import log_crash
from streamgrid.temporary.ssh.messages import Message, Service
from streamgrid.temporary.ssh.pipes import Pipes
from streamgrid.transport.net.addresses import Address, connect, listen

SILENCE = 20
"""In heartbeats, which do not count while this process is suspended."""
_HEARTBEAT = 1.0
_HEADER = struct.Struct("!BII")
"""A frame's kind, its stream, and its length or else the credit that it gives."""
_MAX_PAYLOAD = 256 * 2**10
_PIECE, _WINDOW = 64 * 2**10, 4 * 2**20
_MAX_STREAMS = 128
_MAX_BACKLOG = 32 * 2**20


class _Kind(IntEnum):
    HEARTBEAT = 0
    MESSAGE = 1
    OPEN = 2
    DATA = 3
    CREDIT = 4
    CLOSE = 5


class _Stream:
    def __init__(self) -> None:
        self.changed = Signal()
        self.inbox = bytearray()
        self.credit = _WINDOW
        self.is_closed = False


class Tunnel:
    def __init__(
        self, pipes: Pipes, services: Callable[[], Mapping[Service, Address]], *, is_near: bool
    ) -> None:
        """`services` says where the streams that the other end opens may lead."""
        self._pipes = pipes
        self._services = services
        self._numbers = itertools.count(is_near, 2)
        self._streams: dict[int, _Stream] = {}
        self._background = BackgroundTasks(log_crash)
        self._has_ended = False

    async def run(self, on_message: Callable[[Message], None]) -> NoReturn:
        """Raises ConnectError once the connection is dead, or ProtocolError."""
        duties = self._read(on_message), self._pipes.keep_writing(), self._beat()
        tasks = [asyncio.create_task(duty) for duty in duties]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            self._has_ended = True
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, self._background.close(), return_exceptions=True)

    def send(self, message: Message) -> None:
        self._send(_Kind.MESSAGE, payload=msgspec.msgpack.encode(message))

    def carry(self, service: Service, sock: socket.socket) -> None:
        """Takes ownership of `sock`, and joins it to a service at the other end."""
        if self._has_ended or len(self._streams) >= _MAX_STREAMS:
            sock.close()
            return
        number = next(self._numbers) % 2**32
        self._send(_Kind.OPEN, number, service.encode())
        self._open(number, lambda stream: self._pump(number, stream, sock)).add_done_callback(
            lambda _: sock.close()
        )

    def _send(self, kind: _Kind, number: int = 0, payload: bytes = b"", credit: int = 0) -> None:
        self._pipes.write(_HEADER.pack(kind, number, credit or len(payload)) + payload)

    async def _beat(self) -> NoReturn:
        silent, received = 0, 0
        while silent < SILENCE:
            self._send(_Kind.HEARTBEAT)
            await asyncio.sleep(_HEARTBEAT)
            silent = 0 if self._pipes.bytes_received > received else silent + 1
            received = self._pipes.bytes_received
        raise ConnectError(f"nothing has come for {SILENCE * _HEARTBEAT:g} s")

    async def _read(self, on_message: Callable[[Message], None]) -> NoReturn:
        while True:
            kind, number, size = _HEADER.unpack(await self._pipes.read(_HEADER.size))
            if kind > max(_Kind) or (size > _MAX_PAYLOAD and kind != _Kind.CREDIT):
                raise ProtocolError("something else writes to the ssh connection")
            if self._pipes.backlog > _MAX_BACKLOG:
                raise ProtocolError("the other end sends, but does not read")
            payload = await self._pipes.read(0 if kind == _Kind.CREDIT else size)
            if kind == _Kind.MESSAGE:
                on_message(_decode(payload))
            elif kind == _Kind.OPEN:
                self._accept(number, payload.decode(errors="replace"))
            elif kind != _Kind.HEARTBEAT and (stream := self._streams.get(number)):
                stream.inbox += payload
                stream.credit += size if kind == _Kind.CREDIT else 0
                stream.is_closed |= kind == _Kind.CLOSE
                if len(stream.inbox) > _WINDOW:
                    raise ProtocolError("a stream has overrun its credit")
                stream.changed.notify()

    def _accept(self, number: int, service: str) -> None:
        address = next((at for each, at in self._services().items() if each == service), None)
        if not address or number in self._streams or len(self._streams) >= _MAX_STREAMS:
            self._send(_Kind.CLOSE, number)
            return

        async def serve(stream: _Stream) -> None:
            with suppress(OSError), await connect(address) as sock:
                await self._pump(number, stream, sock)

        self._open(number, serve)

    def _open(self, number: int, serve: Callable[[_Stream], Awaitable[None]]) -> asyncio.Task[None]:
        stream = self._streams[number] = _Stream()

        async def live() -> None:
            try:
                await serve(stream)
            finally:
                self._streams.pop(number, None)
                self._send(_Kind.CLOSE, number)

        return self._background.spawn(live())

    async def _pump(self, number: int, stream: _Stream, sock: socket.socket) -> None:
        """The end of either direction ends both, as it does under TLS."""
        loop = asyncio.get_running_loop()

        async def send() -> None:
            while True:
                await stream.changed.until(lambda: stream.credit)
                await self._pipes.drain()
                if not (data := await loop.sock_recv(sock, min(stream.credit, _PIECE))):
                    return
                stream.credit -= len(data)
                self._send(_Kind.DATA, number, data)

        async def deliver() -> None:
            while stream.inbox or not stream.is_closed:
                await stream.changed.until(lambda: stream.inbox or stream.is_closed)
                data, stream.inbox = stream.inbox, bytearray()
                if data:
                    await loop.sock_sendall(sock, data)
                    self._send(_Kind.CREDIT, number, credit=len(data))

        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await first_of(send(), deliver())


def open_door(take: Callable[[socket.socket], None], background: BackgroundTasks) -> Address:
    """Opens a port to this machine alone, and gives `take` each connection to it."""
    port = listen(Address("127.0.0.1", 0))

    async def serve() -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(port)
            except OSError:  # such as running out of descriptors, which may pass
                await asyncio.sleep(0.1)
            else:
                take(sock)

    background.spawn(serve()).add_done_callback(lambda _: port.close())
    return Address.of(port)


def _decode(payload: bytearray) -> Message:
    try:
        message: Message = msgspec.msgpack.decode(payload, type=Message)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"cannot decode a message: {error}") from None
    return message
