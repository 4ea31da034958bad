"""Sockets that leave by one network device, and what the kernel's routing makes of them."""

import errno
import socket
import struct
import sys
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from streamgrid.errors import cause_of

ADDRESS_LOST = "this host's address has changed"
_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST = 24, 26, 1
_RTA_DST, _RTA_SRC, _RTA_OIF, _RTA_PRIORITY = 1, 2, 4, 6
_RTNH_F_LINKDOWN = 16
_RTM_F_FIB_MATCH = 0x2000
"""Asks for an entry of a table. Without one, IPv4 would take the host to be on the link."""
_HEADER, _ROUTE, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("BBB5xI"), struct.Struct("HH")
_STRICT = 1
_NAME_SIZE = 16


class _Route(NamedTuple):
    device: int
    """The device's index, or 0 if the route has several."""
    metric: int
    has_carrier: bool


def why_unbindable() -> str | None:
    """Says why this process cannot choose a socket's device, if it cannot."""
    if sys.platform != "linux":
        return "only Linux can bind a socket to a device"
    try:
        with socket.socket() as sock:
            bind(sock, "lo")
    except OSError as error:
        return (
            f"this system does not let a socket be bound to a device ({cause_of(error)}); "
            "that takes Linux 5.7, or the capability CAP_NET_RAW"
        )
    return None


def bind(sock: socket.socket, device: str) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())


def device_of(sock: socket.socket) -> str | None:
    """Returns the device that a connection is bound to, unless it stays within this host."""
    with suppress(OSError, AttributeError):  # only Linux has the option
        name = sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _NAME_SIZE)
        if name and not is_this_host(sock.getpeername()[0]):
            return name.rstrip(b"\0").decode()
    return None


def listen_beside(port: socket.socket, device: str) -> socket.socket:
    """Returns a listener that takes over from `port` the connections that arrive by `device`.

    `port` was bound without SO_REUSEPORT, so it has made sure that nobody else listens there.
    """
    with ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(port.family))
        for each in (port, sock):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        if port.family == socket.AF_INET6:
            option = socket.IPPROTO_IPV6, socket.IPV6_V6ONLY
            sock.setsockopt(*option, port.getsockopt(*option))
        bind(sock, device)
        sock.bind(port.getsockname())
        sock.listen(socket.SOMAXCONN)
        sock.setblocking(False)
        on_failure.pop_all()
    return sock


def is_this_host(host: str) -> bool:
    """Whether `host` is "localhost", or an IP address that packets reach without leaving."""
    with suppress(ValueError, OSError):
        if (address := ip_address(host)).is_loopback:
            return True
        with socket.socket(_family(host), socket.SOCK_DGRAM) as sock:
            sock.connect((host, 1))  # which only chooses a route
            return ip_address(sock.getsockname()[0]) == address
    return host == "localhost"


def is_withdrawn(host: str) -> bool:
    """Whether an IP address that this host had is no longer its own."""
    try:
        with socket.socket(_family(host), socket.SOCK_DGRAM) as sock:
            sock.bind((host, 0))
    except OSError as error:
        return error.errno == errno.EADDRNOTAVAIL
    return False


def obstacle(device: str, source: str, host: str) -> str | None:
    """Says what on this host keeps address `source` on `device` from reaching `host`."""
    try:
        index = socket.if_nametoindex(device)
    except OSError:
        return f"there is no device {device}"
    with suppress(OSError, ValueError):
        if _route(host, {_RTA_OIF: struct.pack("I", index)}) is None:
            return f"{device} has no route to {host}"
        if ":" not in host and _filters_strictly(device):
            way_back = _route(host, {_RTA_SRC: ip_address(source).packed})
            if not way_back or way_back.device not in (index, 0):
                return (
                    f"strict rp_filter drops the replies that come by {device}; "
                    f"run `sysctl -w net/ipv4/conf/{device}/rp_filter=2`"
                )
    return None


def others_to(host: str) -> list[str]:
    """Returns the running devices with a route to IP address `host`, but for the system's choice.

    They are in the order of their routes' metrics.
    """
    if is_this_host(host) or why_unbindable():
        return []
    usual, metrics = _route(host, {}), {}
    for index, name in socket.if_nameindex():
        route = _route(host, {_RTA_OIF: struct.pack("I", index)})
        is_usual = usual and usual.device == index
        if route and route.has_carrier and route.device in (index, 0) and not is_usual:
            metrics[name] = route.metric
    return sorted(metrics, key=metrics.__getitem__)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _filters_strictly(device: str) -> bool:
    settings = (Path("/proc/sys/net/ipv4/conf", each, "rp_filter") for each in ("all", device))
    return max(int(each.read_text()) for each in settings) == _STRICT


def _route(host: str, given: dict[int, bytes]) -> _Route | None:
    """Does `ip route get fibmatch`."""
    target = ip_address(host).packed
    lengths = 8 * len(target), 8 * len(given.get(_RTA_SRC, b""))
    request = _ROUTE.pack(_family(host), *lengths, _RTM_F_FIB_MATCH)
    for kind, value in {_RTA_DST: target, **given}.items():
        request += _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value
    header = _HEADER.pack(_HEADER.size + len(request), _RTM_GETROUTE, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(header + request)
        reply = kernel.recv(2**16, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _RTM_NEWROUTE:
        return None
    *_, flags = _ROUTE.unpack_from(reply, _HEADER.size)
    offset, numbers = _HEADER.size + _ROUTE.size, {_RTA_OIF: 0, _RTA_PRIORITY: 0}
    while offset < len(reply):
        size, kind = _ATTRIBUTE.unpack_from(reply, offset)
        if kind in numbers:
            [numbers[kind]] = struct.unpack_from("I", reply, offset + _ATTRIBUTE.size)
        offset += (size + 3) & ~3
    return _Route(numbers[_RTA_OIF], numbers[_RTA_PRIORITY], not flags & _RTNH_F_LINKDOWN)
