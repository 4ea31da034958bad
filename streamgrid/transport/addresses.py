"""`host:port` addresses, and the plain sockets that listen on and connect to them."""

import asyncio
import errno
import socket
from typing import Annotated, NamedTuple, Self

from streamgrid.errors import ConfigError, StreamgridError, cause_of
from streamgrid.units import Parsed

DEFAULT_COORDINATOR = "127.0.0.1:7410"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        well_formed = host and (bracketed or ":" not in host) and host.isprintable()
        if not (well_formed and port.isdecimal() and int(port) < 2**16):
            raise ConfigError(f'"{text}" is not an address; write host:port or [IPv6 address]:port')
        return cls(host.strip("[]"), int(port))

    @classmethod
    def of(cls, sock: socket.socket) -> Self:
        return cls(*sock.getsockname()[:2])

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _check_address(text: object) -> str:
    try:
        return str(Address.parse(str(text)))
    except ConfigError as error:
        raise ValueError(error) from None


AddressText = Annotated[str, Parsed("address", _check_address)]


def listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        sock = socket.create_server(
            address, family=family, backlog=512, dualstack_ipv6=address.host == "::"
        )
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else cause_of(error)
        raise StreamgridError(
            f"cannot listen on {address}: {cause}; choose another address with --listen"
        ) from None
    sock.setblocking(False)
    return sock


async def connect(address: Address) -> socket.socket:
    """Tries each address that the host has, and raises the last failure."""
    loop = asyncio.get_running_loop()
    failure = OSError("the host has no address")
    for family, kind, protocol, _, target in await loop.getaddrinfo(
        address.host, address.port, type=socket.SOCK_STREAM
    ):
        sock = socket.socket(family, kind, protocol)
        try:
            sock.setblocking(False)
            await loop.sock_connect(sock, target)
        except BaseException as error:
            sock.close()
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            return sock
    raise failure


async def receive_exactly(sock: socket.socket, size: int) -> bytes:
    """Reads no byte past `size`, since what follows belongs to TLS."""
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += more
    return data
