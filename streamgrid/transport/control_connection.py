"""Control connections: length-prefixed messages on asyncio streams."""

import asyncio
import socket
import ssl
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Self

from streamgrid.errors import (
    ConnectError,
    ProtocolError,
    RejectedError,
    StreamgridError,
    UnreachableError,
    cause_of,
)
from streamgrid.protocol import VERSION, messages
from streamgrid.protocol.messages import MAX_MESSAGE, Accepted, Heartbeat, Hello, Message, Refused
from streamgrid.transport.net.addresses import Address, connect
from streamgrid.transport.net.devices import ADDRESS_LOST, device_of, is_withdrawn
from streamgrid.transport.security.tls import HANDSHAKE_TIMEOUT, Guest, Role, Tls, guest_in

_PREFIX_SIZE = 4
_DEFLATED, _MAX_DEFLATED = 2**31, 256 * 2**10
"""This bit of a prefix marks a message as the next part of the connection's one zlib stream."""
_CLOSE_TIMEOUT = 1.0
_CHECK_ADDRESS_EVERY = 0.25
_TCP_INFO = struct.Struct("120x2Q")
"""Picks `tcpi_bytes_acked` and `tcpi_bytes_received` out of Linux's `tcp_info`."""


class ControlConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.bytes_received = 0
        self.guest: Guest | None = guest_in(writer.get_extra_info("peercert"))
        self.device: str | None = None
        """The device that the connection was dialled by, if it is bound to one."""
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, sock: socket.socket) -> Self:
        """Wraps a child process's end of the socket pair to its daemon."""
        return cls(*await asyncio.open_unix_connection(sock=sock))

    @property
    def local_host(self) -> str:
        return str(self._writer.get_extra_info("sockname")[0])

    @property
    def remote_host(self) -> str:
        return str(self._writer.get_extra_info("peername")[0])

    def kernel_counts(self) -> tuple[int, int]:
        """Returns the bytes that the peer's host has acknowledged, and those that it has sent."""
        if self._writer.is_closing():
            raise ConnectError("the connection was closed")
        sock = self._writer.get_extra_info("socket")
        return _TCP_INFO.unpack(
            sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        )

    @property
    def congested(self) -> bool:
        return not self._writer.is_closing() and self._writer.transport.get_write_buffer_size() > 0

    def send(self, message: Message) -> None:
        """Never waits. On a broken connection this does nothing, and `receive` says so."""
        self.send_bytes(messages.encode(message))

    def send_bytes(self, body: bytes) -> None:
        if len(body) > MAX_MESSAGE:
            raise ProtocolError(
                f"a message of {len(body)} bytes is over the limit of {MAX_MESSAGE}"
            )
        self._write(len(body), body)

    def send_routine(self, message: Message) -> None:
        """Sends a message that is much like earlier ones, in a fraction of its size."""
        body = messages.encode(message)
        if len(body) > _MAX_DEFLATED:
            self.send_bytes(body)
        else:
            deflated = self._deflater.compress(body) + self._deflater.flush(zlib.Z_SYNC_FLUSH)
            self._write(len(deflated) | _DEFLATED, deflated)

    @contextmanager
    def heartbeats(self, every: float) -> Iterator[None]:
        """Shows the peer that we are alive, for the length of the block."""

        async def beat() -> None:
            while True:
                await asyncio.sleep(every)
                if not self.congested:
                    self.send(Heartbeat())

        beating = asyncio.create_task(beat())
        try:
            yield
        finally:
            beating.cancel()

    @contextmanager
    def watching_address(self) -> Iterator[None]:
        """Fails the connection if this host loses its address, of which TCP would say nothing."""

        async def watch(host: str) -> None:
            while not is_withdrawn(host):
                await asyncio.sleep(_CHECK_ADDRESS_EVERY)
            self._reader.set_exception(OSError(ADDRESS_LOST))
            self.abort()

        watching = asyncio.create_task(watch(self.local_host))
        try:
            yield
        finally:
            watching.cancel()

    async def receive(self, patience: float | None = None) -> Message:
        """Returns the next message, however slowly it comes, unless `patience` s pass in silence.

        Cancelling this can cut a message in two, after which the connection is of no use.
        """
        return messages.decode(await self.receive_bytes(patience))

    async def answer(self, patience: float) -> Message:
        """Returns the next message that is not a heartbeat."""
        while isinstance(message := await self.receive(patience), Heartbeat):
            pass
        return message

    async def receive_bytes(self, patience: float | None = None) -> bytes | bytearray:
        prefix = int.from_bytes(await self._read(_PREFIX_SIZE, patience))
        if (size := prefix & ~_DEFLATED) > MAX_MESSAGE:
            raise ProtocolError(f"a message of {size} bytes is over the limit of {MAX_MESSAGE}")
        body = await self._read(size, patience)
        return self._inflate(body) if prefix & _DEFLATED else body

    async def close(self) -> None:
        """Sends what is still buffered, unless the peer has stopped reading."""
        try:
            self._writer.close()
            with suppress(OSError):
                async with asyncio.timeout(_CLOSE_TIMEOUT):
                    await self._writer.wait_closed()
        finally:
            self.abort()

    def abort(self) -> None:
        self._writer.transport.abort()

    @cached_property
    def _deflater(self) -> "zlib._Compress":
        return zlib.compressobj()

    @cached_property
    def _inflater(self) -> "zlib._Decompress":
        return zlib.decompressobj()

    def _inflate(self, deflated: bytearray) -> bytes:
        try:
            body = self._inflater.decompress(deflated, _MAX_DEFLATED + 1)
        except zlib.error as error:
            raise ProtocolError(f"cannot decode a message: {error}") from None
        if len(body) > _MAX_DEFLATED or self._inflater.eof:
            raise ProtocolError("a compressed message is too long, or ends its stream")
        return body

    def _write(self, prefix: int, body: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(prefix.to_bytes(_PREFIX_SIZE) + body)

    async def _read(self, size: int, patience: float | None) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                async with asyncio.timeout(patience):
                    more = await self._reader.read(size - len(data))
            except OSError as error:
                raise ConnectError(cause_of(error)) from None
            if not more:
                raise ConnectError("the connection was closed")
            data += more
            self.bytes_received += len(more)
        return data


async def dial_coordinator(
    address: Address, tls: Tls, device: str | None = None
) -> ControlConnection:
    """Returns once the hello is answered: TLS 1.3 completes even if our certificate is refused."""
    try:
        sock = await connect(address, HANDSHAKE_TIMEOUT, device)
        device = device and device_of(sock)
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            streams = await asyncio.open_connection(
                sock=sock, ssl=tls.dialling, server_hostname=Role.COORDINATOR.hostname
            )
    except ssl.SSLCertVerificationError:
        raise RejectedError(
            f"wrong token: the coordinator at {address} has a different one; "
            "pass its token with --token-file or STREAMGRID_TOKEN"
        ) from None
    except (ssl.SSLError, ConnectionResetError):
        raise ConnectError(f"what answers at {address} is not a streamgrid coordinator") from None
    except OSError as error:
        raise UnreachableError(
            f"cannot reach the coordinator at {address}: {cause_of(error)}"
        ) from None
    connection = ControlConnection(*streams)
    connection.device = device
    try:
        connection.send(Hello(VERSION))
        answer = await connection.receive(HANDSHAKE_TIMEOUT)
    except BaseException as error:
        connection.abort()
        if isinstance(error, StreamgridError):
            raise ConnectError(f"the coordinator at {address} did not answer: {error}") from None
        raise
    if isinstance(answer, Refused):
        connection.abort()
        raise RejectedError(f"the coordinator at {address} refused: {answer.reason}")
    return connection


async def answer_hello(connection: ControlConnection) -> None:
    hello = await connection.receive(HANDSHAKE_TIMEOUT)
    if not isinstance(hello, Hello):
        raise messages.unexpected(hello)
    if hello.protocol != VERSION:
        raise ProtocolError(
            f"it speaks protocol {VERSION}, and its peer {hello.protocol}; upgrade the older"
        )
    connection.send(Accepted())
