"""How a client finds a way to the coordinator, and what it says when there is none."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from streamgrid.client import connection
from streamgrid.client.connection import CoordinatorSession
from streamgrid.errors import ConnectError, RejectedError, UnreachableError
from streamgrid.protocol.client_messages import ListWorkers, WorkersReply
from streamgrid.transport import coordinator_race
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.security.tokens import new_token

ADDRESS = Address("coordinator", 1)
SYSTEM, SILENT = None, object()


class Host:
    """A line that is not in `faults` works."""

    def __init__(self):
        self.faults, self.dialled = {}, []

    async def dial(self, address, tls, device=SYSTEM):
        self.dialled.append(device)
        if (fault := self.faults.get(device)) is SILENT:
            await asyncio.Event().wait()
        if fault:
            raise fault

        async def answer(patience):
            if device in self.faults:
                raise ConnectError("timed out")
            return WorkersReply([])

        return Mock(device=device, answer=answer)


@pytest.fixture
def host(monkeypatch):
    host = Host()
    monkeypatch.setattr(coordinator_race, "dial_coordinator", host.dial)
    monkeypatch.setattr(
        coordinator_race, "other_devices_to", AsyncMock(return_value=["dish", "lte"])
    )
    for wait in ("_HEAD_START", "_SYSTEM_HEAD_START", "_LAST_CHANCE"):
        monkeypatch.setattr(coordinator_race, wait, getattr(coordinator_race, wait) / 5)
    return host


@pytest.mark.parametrize(
    ("faults", "dialled"),
    [
        ({}, [SYSTEM]),
        ({SYSTEM: SILENT}, [SYSTEM, "dish"]),
        ({SYSTEM: RejectedError("a login page"), "dish": SILENT}, [SYSTEM, "dish", "lte"]),
    ],
)
async def test_a_device_is_tried_only_if_those_before_it_fail(host, faults, dialled):
    host.faults = faults
    assert (await coordinator_race.dial_by_any_route(ADDRESS, None)).device == dialled[-1]
    assert host.dialled == dialled


@pytest.mark.parametrize("fault", [SILENT, UnreachableError("timed out")])
async def test_if_all_fail_the_error_is_that_of_the_systems_route(host, fault):
    host.faults = {SYSTEM: RejectedError("wrong token"), "dish": fault, "lte": fault}
    with pytest.raises(RejectedError, match=r"^wrong token$"):
        await coordinator_race.dial_by_any_route(ADDRESS, None)


async def test_a_client_goes_back_to_the_systems_route(host, monkeypatch):
    monkeypatch.setattr(connection, "time", clock := Mock(monotonic=lambda: 0))
    session = CoordinatorSession(ADDRESS, new_token(), 60)
    host.faults = {SYSTEM: UnreachableError("no route to host")}
    for now in (0, 30, 61, 62, 1000, 1001):
        clock.monotonic = Mock(return_value=now)
        await session.ask(ListWorkers(), WorkersReply)
        host.faults = {}
    assert host.dialled == [SYSTEM, "dish", SYSTEM]


async def test_each_outage_is_reported_once_and_a_change_of_line_is_not(host):
    session = CoordinatorSession(ADDRESS, new_token(), 60)
    session.on_loss = (said := []).append
    dead = UnreachableError("no route to host")
    for host.faults in ({}, {SYSTEM: dead}):
        await session.ask(ListWorkers(), WorkersReply)
    assert not said

    for outages in (1, 2):
        host.faults, host.dialled = dict.fromkeys([SYSTEM, "dish", "lte"], dead), []
        asking = asyncio.create_task(session.ask(ListWorkers(), WorkersReply))
        while host.dialled.count(SYSTEM) < 3 and not asking.done():
            await asyncio.sleep(0.01)
        host.faults = {}
        await asking
        assert said == ["no route to host; trying again"] * outages
