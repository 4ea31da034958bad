"""Where a worker listens, as the address from which it reaches the coordinator changes."""

import asyncio
import sys

import pytest

from streamgrid.concurrency import BackgroundTasks
from streamgrid.transport.net.addresses import Address, connect
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.inbound_port import WorkerServer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")


@pytest.fixture
async def server():
    async with BackgroundTasks(pytest.fail) as background:
        yield (server := WorkerServer(WorkerConfig(), lambda _: None, background))
    server.close()


async def answers(address):
    try:
        (await connect(Address.parse(address))).close()
    except ConnectionError:
        return False
    return True


async def test_the_default_port_follows_the_address_and_that_of_its_runners_stays(server):
    [old], _ = server.advertise("127.0.0.2")
    own = server.own_address()
    assert server.advertise("127.0.0.2") == ((old,), old)
    [new], bound = server.advertise("127.0.0.3")
    assert (Address.parse(new).host, bound, server.own_address()) == ("127.0.0.3", new, own)
    assert await answers(new)
    assert await answers(own)
    async with asyncio.timeout(5):
        while await answers(old):
            await asyncio.sleep(0)


async def test_a_port_that_was_asked_for_stays(server):
    address = str(server.open(Address("127.0.0.2", 0)))
    assert server.advertise("127.0.0.3") == ((address,), address)
