"""Workers' ports and relay services on loopback, with the real forwarder, but with no runners."""

import asyncio
import os
import random
import signal
import socket
import struct
import time
from contextlib import AsyncExitStack, suppress

import psutil
import pytest
from msgspec.structs import replace

from streamgrid.concurrency import BackgroundTasks
from streamgrid.errors import UnreachableError
from streamgrid.protocol import relaying
from streamgrid.protocol.assignments import Assignment
from streamgrid.protocol.paths import WHOLE_WORKER, Path, Ticket, Uplink
from streamgrid.protocol.preamble import (
    ANSWER_SIZE,
    DAEMON,
    RELAY,
    Preamble,
    PreambleAnswer,
    route_to,
    tag,
)
from streamgrid.transport.net import rate_limit
from streamgrid.transport.net.addresses import Address, connect, listen, receive_exactly
from streamgrid.transport.relay import forwarder
from streamgrid.transport.relay.dialling import dial_through
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.inbound_port import WorkerServer
from streamgrid.worker.pidfiles import Pidfiles
from streamgrid.worker.relay import service, waiting
from streamgrid.worker.relay.duties import RelayDuties
from streamgrid.worker.relay.forwarder_process import ForwarderProcess
from tests.testbed.cluster import PATIENCE, within

A_TO_B = Preamble(tag("a"), tag("b"), route_to("job", 0))
DATA = random.Random(0).randbytes(3 * 10**6)


class Site:
    """A daemon's port and relay duties. What a runner would be given is put in `arrived`."""

    def __init__(self, folder, background, **settings):
        config = WorkerConfig(**settings)
        folder.mkdir()
        rate_limit.reset(folder / "pace", config.max_rate)
        self.counted = [0, 0]
        self.arrived = asyncio.Queue()
        self.pidfiles = folder / "pids"
        self.server = WorkerServer(config, self._handler_for, background)
        process = ForwarderProcess(config, folder / "pace", Pidfiles(self.pidfiles), self._count)
        self.duties = RelayDuties(config, process, self.server.admit, background)
        self.addresses = self.server.advertise("127.0.0.1")[0]

    def hold(self, *tickets):
        self.duties.assign(Assignment("job", tickets=tickets))

    def _count(self, usage):
        self.counted = [*map(sum, zip(self.counted, usage[WHOLE_WORKER], strict=True))]

    def _handler_for(self, route):
        if route == RELAY:
            return self.duties.adopt
        return None if route == route_to("job", 1) else lambda *got: self.arrived.put_nowait(got)


class Trio:
    """Relay "r", worker "b", and the test as worker "a"."""

    def __init__(self, relay, b, stack):
        self.relay, self.b, self._stack = relay, b, stack
        self.ticket = Ticket("job", "r", relay.addresses, {"a": (), "b": b.addresses}, b"secret")
        relay.hold(self.ticket)
        b.hold(self.ticket)

    async def pair(self, path=None, ticket=None):
        near = await dial_through(ticket or self.ticket, path or Path(), A_TO_B)
        self._stack.enter_context(near)
        assert await receive_exactly(near, ANSWER_SIZE) == PreambleAnswer.PROCEED.pack()
        far, preamble = await self.b.arrived.get()
        far.setblocking(False)
        assert preamble == A_TO_B.pack()
        return near, self._stack.enter_context(far)

    async def refuses(self, cause, path=None, preamble=A_TO_B, **changes):
        with pytest.raises(UnreachableError, match=cause):
            await dial_through(replace(self.ticket, **changes), path or Path(), preamble)
        assert self.b.arrived.empty()


@pytest.fixture
async def make_trio(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_TICKET_TIMEOUT", 0.05)
    crashes = []
    async with AsyncExitStack() as stack:

        async def make_trio(b_listens=True, **settings):
            background = BackgroundTasks(crashes.append)
            relay = Site(tmp_path / "r", background, name="r", **settings)
            b = Site(tmp_path / "b", background, name="b", no_listen=not b_listens)
            stack.callback(relay.server.close)
            stack.callback(b.server.close)
            await stack.enter_async_context(background)
            return Trio(relay, b, stack)

        yield make_trio
    assert not crashes


async def assert_carries(source, sink, data=b"hello"):
    sending = asyncio.get_running_loop().sock_sendall(source, data)
    assert (await asyncio.gather(sending, receive_exactly(sink, len(data))))[1] == data


async def assert_cut(*socks):
    for sock in socks:
        async with asyncio.timeout(PATIENCE):
            with pytest.raises(ConnectionResetError):
                await receive_exactly(sock, 1)


@pytest.mark.parametrize("b_listens", [True, False])
async def test_bytes_pass_both_ways_and_are_counted(make_trio, b_listens):
    trio = await make_trio(b_listens)
    pairs = await asyncio.gather(*(trio.pair() for _ in range(1 if b_listens else 5)))
    near, far = await trio.pair()
    await asyncio.gather(assert_carries(near, far, DATA), assert_carries(far, near, DATA[::-1]))
    assert await within(PATIENCE, lambda: trio.relay.counted == [2 * len(DATA)] * 2)

    trio.relay.hold()
    await assert_cut(near, far, *pairs[0])
    await trio.refuses('relay "r" has no such ticket')


async def test_a_ticket_leads_only_to_its_job_on_its_other_end(make_trio):
    trio = await make_trio()
    await trio.refuses("no such ticket", secret=b"guess")
    for change in (
        {"route": route_to("another job", 0)},
        {"route": DAEMON},
        {"route": RELAY},
        {"target": tag("r")},
        {"origin": tag("b")},
        {"origin": tag("c")},
    ):
        await trio.refuses("no such ticket", preamble=A_TO_B._replace(**change))
    await trio.refuses("not have that address", Path(trio.relay.addresses[0]))
    await trio.refuses('relay "r" at all: it has --no-listen', addresses=())
    await trio.refuses('relay "r" at 127.*another worker answers', addresses=trio.b.addresses)

    absent = A_TO_B._replace(route=route_to("job", 1))
    with await dial_through(trio.ticket, Path(), absent) as sock:
        assert await receive_exactly(sock, ANSWER_SIZE) == PreambleAnswer.NO_SUCH_JOB.pack()
        await assert_cut(sock)
    assert not list(trio.relay.pidfiles.iterdir())


async def test_a_claim_answers_only_its_own_challenge(make_trio):
    trio, claim = await make_trio(), None
    for is_granted in True, False:
        with await connect(Address.parse(trio.relay.addresses[0])) as sock:
            sock.send(Preamble(tag("b"), tag("r"), RELAY).pack())
            challenge = (await receive_exactly(sock, ANSWER_SIZE + 16))[ANSWER_SIZE:]
            claim = claim or relaying.Claim(A_TO_B, True, relaying.ANY).signed(b"secret", challenge)
            sock.send(claim)
            verdict = await receive_exactly(sock, relaying.VERDICT_SIZE)
            assert (verdict == relaying.GRANTED) == is_granted


async def test_nothing_is_forwarded_to_what_is_not_a_worker(make_trio):
    trio = await make_trio()
    with listen(Address("127.0.0.1", 0)) as port:
        trio.relay.hold(replace(trio.ticket, ends={"a": (), "b": (str(Address.of(port)),)}))
        refused = asyncio.create_task(trio.refuses('"b" at 127.*is not a streamgrid worker'))
        with (await asyncio.get_running_loop().sock_accept(port))[0] as sock:
            sock.send(b"HTTP/1.1 400 Bad Request\r\n")
            await refused
    await trio.refuses('relay "r" cannot reach worker "b" at 127.*connection refused')
    trio.relay.duties.set_uplinks([])
    await trio.refuses("by any uplink")


async def test_a_dialler_may_be_quicker_than_the_ticket(make_trio, monkeypatch):
    trio = await make_trio()
    monkeypatch.setattr(service, "_TICKET_TIMEOUT", PATIENCE)
    trio.relay.hold()
    dialling = asyncio.create_task(trio.pair())
    assert not (await asyncio.wait([dialling], timeout=0.1))[0]
    trio.relay.hold(trio.ticket)
    near, far = await dialling

    trio.relay.hold(replace(trio.ticket, addresses=("moved:1",)))
    await assert_carries(near, far)


async def test_connections_are_bounded_for_each_ticket_and_in_all(make_trio, monkeypatch):
    monkeypatch.setattr(service, "MAX_CONNECTIONS", 4)
    trio = await make_trio()
    others = [replace(trio.ticket, secret=bytes([number])) for number in range(4)]
    trio.relay.hold(trio.ticket, *others)
    near, far = await trio.pair()
    await trio.refuses("1 connections for this ticket")
    for ticket in others[:3]:
        await trio.pair(ticket=ticket)
    await trio.refuses("has 4 connections, which is its limit", secret=others[3].secret)

    near.close()
    await assert_cut(far)
    await assert_carries(*await trio.pair(ticket=others[3]))


async def test_a_worker_relays_only_if_its_allowlist_says_so(make_trio):
    trio = await make_trio(allow=("file.*",))
    await trio.refuses('relay "r" does not have relay in its --allow')


async def test_the_rate_is_kept_and_a_spent_budget_ends_all(make_trio):
    trio = await make_trio(max_rate=10**6, allow=("relay",))
    pairs = [await trio.pair(), await trio.pair()]
    await assert_carries(*pairs[0])
    began = time.monotonic()
    await asyncio.gather(*(assert_carries(*pair, DATA[:200_000]) for pair in pairs))
    assert time.monotonic() - began > 0.3

    trio.relay.duties.set_spent(True)
    await assert_cut(*pairs[0])
    await trio.refuses('relay "r" has used its monthly budget')
    trio.relay.duties.set_spent(False)
    await assert_carries(*await trio.pair())


async def test_a_forwarder_that_dies_is_replaced(make_trio):
    trio = await make_trio()
    await assert_carries(*(pair := await trio.pair()))
    [pidfile] = trio.relay.pidfiles.iterdir()
    psutil.Process(int(pidfile.name.partition("-")[0])).send_signal(signal.SIGKILL)
    await assert_cut(*pair)
    assert await within(PATIENCE, lambda: not pidfile.exists())
    await assert_carries(*await trio.pair())


async def test_a_worker_waits_by_each_uplink_and_outlasts_pings(make_trio, monkeypatch):
    monkeypatch.setattr(relaying, "PING_EVERY", 0.002)
    pinged, answer = [], waiting.receive_exactly

    async def noting(sock, size):
        pinged.append(data := await answer(sock, size))
        return data

    monkeypatch.setattr(waiting, "receive_exactly", noting)
    trio = await make_trio(b_listens=False)
    fibre, lte = Uplink("fibre"), Uplink("lte")  # a connection within a host is bound to neither
    trio.b.duties.set_uplinks([fibre, lte])
    assert await within(PATIENCE, lambda: pinged.count(relaying.PING) > 20)
    for uplink in fibre, lte, lte, lte:
        await assert_carries(*await trio.pair(Path(far_uplink=uplink)))

    monkeypatch.setattr(service, "_STEP_TIMEOUT", 0.2)
    trio.b.duties.set_uplinks([fibre])
    await trio.refuses('no connection from worker "b" by that uplink', Path(far_uplink=lte))


async def test_each_side_is_charged_to_its_own_uplink(tmp_path, monkeypatch):
    (near, one), (far, other), (leash, end) = (socket.socketpair() for _ in range(3))
    monkeypatch.setattr(rate_limit, "device_of", {one: "fibre", other: "lte"}.get)
    for device in (WHOLE_WORKER, "fibre", "lte"):
        rate_limit.reset(tmp_path / "pace", None, device)
    limiter, reports = rate_limit.RateLimiter(tmp_path / "pace"), []
    core = forwarder.Forwarder(limiter, reports.append)
    with near, far, leash:
        for sock in (near, one, far, other):
            sock.setblocking(False)
        core.add(one, other, end)
        await assert_carries(near, far, b"12345")
        core.tick(time.monotonic())
        assert reports == [{WHOLE_WORKER: (5, 5), "fibre": (0, 5), "lte": (5, 0)}]

        limiter.set_spent("lte", True)
        near.send(b"more")
        await assert_cut(near, far)


@pytest.fixture(params=["splice", "copy"])
async def joined(request, monkeypatch):
    """A forwarder in this process, and the outer ends of a pair that it has."""
    if request.param == "copy":
        monkeypatch.delattr(os, "splice", raising=False)
    core = forwarder.Forwarder(rate_limit.RateLimiter(), lambda _: None)
    with listen(Address("127.0.0.1", 0)) as port:
        outer = [await connect(Address.of(port)) for _ in range(2)]
        inner = [(await asyncio.get_running_loop().sock_accept(port))[0] for _ in range(2)]
    leash, far = socket.socketpair()
    core.add(*inner, far)
    with outer[0], outer[1], leash:
        yield core, *outer
        for pair in list(core.pairs):
            pair.close()


async def test_an_orderly_end_loses_no_byte(joined):
    _, near, far = joined

    async def send_and_close():
        with near:
            await asyncio.get_running_loop().sock_sendall(near, DATA)

    assert (await asyncio.gather(send_and_close(), receive_exactly(far, len(DATA))))[1] == DATA
    assert await asyncio.get_running_loop().sock_recv(far, 1) == b""


async def test_a_reset_is_passed_on_though_the_far_end_is_not_reading(joined):
    core, near, far = joined
    for _ in range(50):
        with suppress(BlockingIOError):
            near.send(DATA)
        await asyncio.sleep(0)
    near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    near.close()

    def is_reset():
        core.tick(time.monotonic())
        return far.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)

    assert await within(PATIENCE, is_reset)


async def test_a_pair_is_dropped_once_it_has_been_silent_for_long(joined):
    core, near, far = joined
    later = time.monotonic() + 2 * forwarder.SILENT_FOR
    await assert_carries(near, far)
    core.tick(later)
    core.tick(later + forwarder.SILENT_FOR - 1)
    assert core.pairs
    core.tick(later + forwarder.SILENT_FOR + 1)
    await assert_cut(near, far)
