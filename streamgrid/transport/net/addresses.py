"""`host:port` addresses, and the plain sockets that listen on and connect to them."""

import asyncio
import errno
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import zip_longest
from typing import Annotated, Any, NamedTuple, Self

from streamgrid.errors import ConfigError, StreamgridError, cause_of
from streamgrid.transport.net import devices
from streamgrid.units import Parsed

DEFAULT_COORDINATOR = "127.0.0.1:7410"
_MAX_ADDRESSES, _NEXT_ADDRESS_AFTER = 4, 1.5
_RECALL_AFTER = 0.3
_Found = Sequence[tuple[Any, ...]]
_resolved: dict["Address", _Found] = {}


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


def given_coordinator(address: str | None) -> str | None:
    """Returns the coordinator that the user has named, if any."""
    return address or os.environ.get("STREAMGRID_COORDINATOR") or None


def _check_address(text: object) -> str:
    try:
        return str(Address.parse(str(text)))
    except ConfigError as error:
        raise ValueError(error) from None


def _as_list(given: object) -> object:
    if given is None:
        return []
    return given if isinstance(given, list | tuple) else [given]


AddressText = Annotated[str, Parsed("address", _check_address)]
AddressTexts = Annotated[
    tuple[AddressText, ...],
    Parsed("addresses", _as_list, ("string", "array")),
]
"""One address, or a list of them."""


def _family_of(host: str) -> socket.AddressFamily:
    """Prefers IPv4 for a name that has both kinds of address."""
    families = {each[0] for each in socket.getaddrinfo(host, None)}
    return socket.AF_INET if socket.AF_INET in families else socket.AF_INET6


def listen(address: Address, flag: str = "--listen") -> socket.socket:
    try:
        sock = socket.create_server(
            address,
            family=_family_of(address.host),
            backlog=512,
            dualstack_ipv6=address.host == "::",
        )
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else cause_of(error)
        raise StreamgridError(
            f"cannot listen on {address}: {cause}; choose another address with {flag}"
        ) from None
    sock.setblocking(False)
    return sock


async def connect(
    address: Address, patience: float = 10.0, device: str | None = None
) -> socket.socket:
    """Tries the host's addresses in turn, IPv6 and IPv4 alike. The error names each.

    The connection leaves by `device`, unless it stays within this host.
    """
    async with asyncio.timeout(patience):
        found = await (_resolve_or_recall(address) if device else _resolve(address))
    families = [
        [each for each in found if each[0] == kind]
        for kind in dict.fromkeys(each[0] for each in found)
    ]
    turns = [each for row in zip_longest(*families) for each in row if each][:_MAX_ADDRESSES]
    failures = []
    for turn in turns:
        family, *_, target = turn
        try:
            limit = patience if turn is turns[-1] else _NEXT_ADDRESS_AFTER
            leaves = device and not devices.is_this_host(target[0])
            return await _connect_to(family, target, limit, device if leaves else None)
        except OSError as error:
            if target[0] == address.host:
                raise
            failures.append(f"{cause_of(error)} at {target[0]}")
    raise OSError(", ".join(failures))


async def is_within_host(address: Address) -> bool:
    with suppress(OSError):
        return all(devices.is_this_host(each[-1][0]) for each in await _resolve_or_recall(address))
    return False


async def other_devices_to(address: Address) -> list[str]:
    """Returns the devices that could stand in for the system's route, the preferred one first."""
    with suppress(OSError):
        hosts = [each[-1][0] for each in await _resolve_or_recall(address)]
        return list(dict.fromkeys(name for host in hosts for name in devices.others_to(host)))
    return []


async def _resolve(address: Address) -> _Found:
    found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
    _resolved[address] = found
    return found


async def _resolve_or_recall(address: Address) -> _Found:
    """Name servers are asked by the system's route, which may be the uplink that has failed."""
    try:
        async with asyncio.timeout(_RECALL_AFTER if address in _resolved else None):
            await _resolve(address)
    except OSError:
        if address not in _resolved:
            raise
    return _resolved[address]


async def _connect_to(
    family: socket.AddressFamily, target: tuple[Any, ...], patience: float, device: str | None
) -> socket.socket:
    with ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(family, socket.SOCK_STREAM))
        try:
            sock.setblocking(False)
            if device:
                devices.bind(sock, device)
            async with asyncio.timeout(patience):
                await asyncio.get_running_loop().sock_connect(sock, target)
        except OSError as error:
            if device:
                obstacle = devices.obstacle(device, Address.of(sock).host, target[0])
                raise OSError(obstacle or f"{cause_of(error)} by {device}") from None
            raise
        on_failure.pop_all()
    return sock


async def receive_exactly(sock: socket.socket, size: int) -> bytes:
    """Reads no byte past `size`, since what follows belongs to TLS."""
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += more
    return data
