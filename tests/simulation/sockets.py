"""The `socket` module over the simulated network, and a TLS that encrypts nothing."""

import errno
import itertools
import socket
import ssl
import struct
from contextvars import copy_context

from tests.simulation.loop import here
from tests.simulation.network import Port


class Sockets:
    """Stands in for the module."""

    def __init__(self, network):
        self.network = network
        self._port_numbers = itertools.count(40_000)

    def __getattr__(self, constant):
        if not constant.isupper():
            raise NotImplementedError(f"socket.{constant} is not simulated")
        return getattr(socket, constant)

    def socket(self, *_, fileno=None):
        return fileno or Socket(self.network)

    def getaddrinfo(self, host, port):
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))]

    def socketpair(self):
        return [Socket(self.network, end) for end in self.network.pair(here().host, here().host)]

    def create_server(self, address, **_):
        bound = here().host, address.port or next(self._port_numbers)
        if self.network.is_withdrawn(address.host):
            raise OSError(errno.EADDRNOTAVAIL, "")
        return Socket(self.network, Port(self.network, bound, ip=address.host))

    def send_fds(self, unix_socket, buffers, descriptors):
        unix_socket.send(*buffers)
        unix_socket.resource.peer.passed.extend(each.dup(owner=None) for each in descriptors)

    def recv_fds(self, unix_socket, size, count):
        data, passed = unix_socket.recv(size), unix_socket.resource.passed
        descriptors = [passed.popleft().detach() for _ in range(count if data else 0)]
        return data, descriptors, 0, None


class Socket:
    """A descriptor, which its process's death closes. It serves as its own `fileno()`."""

    def __init__(self, network, resource=None, owner=...):
        self.resource = self.device = None
        self._network = network
        self._watchers = {}
        self._due = set()
        self.owner = here() if owner is ... else owner
        if self.owner:
            self.owner.at_exit.append(self.close)
        if resource:
            self.attach(resource)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def __ge__(self, number):
        """As a descriptor's number, it is negative once closed."""
        return (0 if self.resource else -1) >= number

    def attach(self, resource):
        self.resource = resource
        resource.holders.append(self)

    def fileno(self):
        return self

    def dup(self, owner=...):
        return Socket(self._network, self.resource, owner)

    def detach(self):
        with self:
            return self.dup()

    def close(self):
        self._watchers.clear()
        if resource := self.resource:
            self.resource = None
            resource.holders.remove(self)
            if not resource.holders:
                resource.close()

    def getsockname(self):
        return self.resource.ip, self.resource.address[1]

    def bind(self, address):
        if self._network.is_withdrawn(address[0]):
            raise OSError(errno.EADDRNOTAVAIL, "")

    def getpeername(self):
        return self.resource.peer.address

    def setsockopt(self, level, option, value):
        match level, option:
            case socket.SOL_SOCKET, socket.SO_LINGER:
                self.resource.resets_on_close = any(value)
            case socket.SOL_SOCKET, socket.SO_BINDTODEVICE:
                self.device = value.decode()

    def getsockopt(self, level, option, *_):
        end = self.resource
        match level, option:
            case socket.SOL_SOCKET, socket.SO_ERROR:
                return end.error or 0
            case socket.SOL_SOCKET, socket.SO_BINDTODEVICE if end:
                return (end.device or "").encode()
            case socket.IPPROTO_TCP, socket.TCP_INFO if not isinstance(self, SecuredSocket):
                return struct.pack("120x2Q", end.peer.arrived, end.arrived)
        raise OSError(errno.ENOPROTOOPT, "")

    def setblocking(self, _):
        pass

    def set_inheritable(self, _):
        pass

    def send(self, data):
        if not self.resource:
            raise OSError(errno.EBADF, "")
        return self.resource.send(data)

    def recv(self, size, flags=0):
        return self.resource.peek(size) if flags else self.resource.receive(size)

    # For the loop.

    def watch(self, condition, callback):
        """Calls back in each turn of the loop in which the resource's `condition` is true."""
        self._watchers[condition] = callback, copy_context()
        self.poll()

    def unwatch(self, condition):
        self._watchers.pop(condition, None)

    def poll(self):
        for condition, (_, context) in self._watchers.items():
            if condition not in self._due and getattr(self.resource, condition):
                self._due.add(condition)
                self._network.loop.call_soon(self._call_back, condition, context=context)

    def _call_back(self, condition):
        self._due.remove(condition)
        if condition in self._watchers and getattr(self.resource, condition):
            self._watchers[condition][0]()
            self.poll()


class SecuredSocket(Socket):
    """Each end names its host in the stream, since the other end of the socket may be a relay."""

    _NAME_SIZE = 8
    _has_greeted = False
    _far_name = b""

    def do_handshake(self):
        if not self._has_greeted:
            self.send(self.owner.host.ljust(self._NAME_SIZE).encode())
            self._has_greeted = True
        while missing := self._NAME_SIZE - len(self._far_name):
            if not (count := self.read(missing, buffer := bytearray(missing))):
                raise ssl.SSLEOFError
            self._far_name += buffer[:count]

    def getpeercert(self):
        return self._network.certificate_of(self._far_name.decode().rstrip())

    def pending(self):
        return 0

    def read(self, size, buffer):
        if not self.resource.readable:
            raise ssl.SSLWantReadError
        data = self.recv(size)
        buffer[: len(data)] = data
        return len(data)

    def send(self, data):
        if not self.resource.writable:
            raise ssl.SSLWantWriteError
        return super().send(data)


class Tls:
    def __init__(self, credentials):
        self.dialling = self.accepting = self

    def wrap_socket(self, sock, *_, **__):
        with sock:
            return SecuredSocket(sock._network, sock.resource)
