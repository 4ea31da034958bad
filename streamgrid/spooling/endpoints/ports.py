"""Opens the ports on which endpoints listen."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from streamgrid.errors import TaskError, cause_of


def place_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen_on(host: str, port: int) -> socket.socket:
    with _opening(host, port, "") as family:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def receive_on(host: str, port: int) -> socket.socket:
    """As with TCP, an IPv6 address takes only IPv6."""
    with _opening(host, port, " for UDP") as family, ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(family, socket.SOCK_DGRAM))
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind((host, port))
        on_failure.pop_all()
        return sock


@contextmanager
def _opening(host: str, port: int, purpose: str) -> Iterator[socket.AddressFamily]:
    try:
        yield min(each[0] for each in socket.getaddrinfo(host, port))
    except (OSError, UnicodeError) as error:
        place = place_of(host, port) + purpose
        raise TaskError(f"cannot listen on {place}: {cause_of(error)}") from None
