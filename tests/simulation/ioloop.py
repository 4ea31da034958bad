"""The half of an event loop that deals with sockets and threads."""

import asyncio
import errno
import weakref

from tests.simulation.loop import Loop, here
from tests.simulation.network import Network
from tests.simulation.sockets import Socket


class IoLoop(Loop):
    def __init__(self, random, on_error):
        super().__init__(on_error)
        self.network = Network(self, random)
        self._random = random
        self._disk_time = random.choice([0.001, 0.01, 0.1])
        self._transports = weakref.WeakSet()

    def abandon_transports(self):
        """Closes what the simulated processes had open, as their exit would."""
        for transport in self._transports:
            transport.abandon()

    def add_reader(self, sock, callback):
        sock.watch("readable", callback)

    def remove_reader(self, sock):
        sock.unwatch("readable")

    def add_writer(self, sock, callback):
        sock.watch("writable", callback)

    def remove_writer(self, sock):
        sock.unwatch("writable")

    async def getaddrinfo(self, host, port, **_):
        return [(0, 0, 0, "", (host, port))]

    async def sock_connect(self, sock, address):
        sock.attach(self.network.dial(here().host, sock.device, address))
        await self._until(sock, "answered")
        if sock.resource.error:
            raise OSError(errno.ECONNREFUSED, "")

    async def sock_accept(self, port):
        await self._until(port, "readable")
        return Socket(self.network, port.resource.backlog.popleft()), None

    async def sock_recv(self, sock, size):
        await self._until(sock, "readable")
        return sock.recv(size)

    async def sock_sendall(self, sock, data):
        while data:
            await self._until(sock, "writable")
            data = data[sock.send(data) :]

    async def create_connection(self, make_protocol, *_, sock, ssl=None, **__):
        protocol = make_protocol()
        self._transports.add(transport := Transport(self, sock, protocol, ssl))
        return transport, protocol

    create_unix_connection = create_connection

    async def connect_accepted_socket(self, make_protocol, sock, *, ssl, **_):
        return await self.create_connection(make_protocol, sock=sock, ssl=ssl)

    def run_in_executor(self, _, function, *arguments):
        return Thread(self).submit(lambda: function(*arguments))

    def disk_time(self):
        return self._random.expovariate(2 / self._disk_time)

    async def _until(self, sock, condition):
        if not getattr(sock.resource, condition):
            met = asyncio.Event()
            sock.watch(condition, met.set)
            try:
                await met.wait()
            finally:
                sock.unwatch(condition)


class Thread:
    """Runs functions in order. A process can die before one runs, or before it hears the result."""

    def __init__(self, loop):
        self._loop = loop
        self._free_at = 0.0

    def submit(self, function):
        loop, future = self._loop, self._loop.create_future()
        runs_at = max(self._free_at, loop.now) + loop.disk_time()
        self._free_at = ends_at = runs_at + loop.disk_time()

        def run():
            try:
                outcome = future.set_result, function()
            except Exception as error:
                outcome = future.set_exception, error
            loop.call_at(ends_at, finish, *outcome)

        def finish(settle, value):
            if not future.cancelled():
                settle(value)

        loop.call_at(runs_at, run)
        return future

    def shutdown(self, *_, **__):
        pass


class Transport(asyncio.Transport):
    def __init__(self, loop, sock, protocol, tls):
        certificate = tls and sock._network.certificate_of(sock.getpeername()[0])
        names = {"sockname": sock.getsockname(), "peername": sock.getpeername()}
        super().__init__(names | {"socket": sock, "sslcontext": tls, "peercert": certificate})
        self._loop, self._sock, self._protocol = loop, sock, protocol
        self._unsent = bytearray()
        self._closing = self._lost = False
        protocol.connection_made(self)
        self.resume_reading()

    def is_closing(self):
        return self._closing

    def get_write_buffer_size(self):
        return len(self._unsent)

    def pause_reading(self):
        self._loop.remove_reader(self._sock)

    def resume_reading(self):
        if not self._closing:
            self._loop.add_reader(self._sock, self._read)

    def write(self, data):
        if not self._lost:
            self._unsent += data
            self._write()

    def close(self):
        self._closing = True
        self.pause_reading()
        if not self._unsent:
            self.abort()

    def abort(self, error=None):
        if not self._lost:
            self._closing = self._lost = True
            self._unsent.clear()
            self._sock.close()
            self._loop.call_soon(self._protocol.connection_lost, error)

    def abandon(self):
        """Counts as closed from now on, without telling the peer."""
        self._closing = True

    def _read(self):
        try:
            data = self._sock.recv(2**16)
        except OSError as error:
            self.abort(error)
            return
        if data:
            self._protocol.data_received(data)
        elif self._protocol.eof_received():
            self.pause_reading()
        else:
            self.close()

    def _write(self):
        try:
            del self._unsent[: self._sock.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError as error:
            self.abort(error)
        if self._unsent:
            self._loop.add_writer(self._sock, self._write)
        elif self._closing:
            self.abort()
        else:
            self._loop.remove_writer(self._sock)
