"""An instance that has finished or moved hangs up, perhaps before its peers have been told why."""

import asyncio
from contextlib import asynccontextmanager

from streamgrid import ConnectError, new_token
from streamgrid.api import StopReason
from streamgrid.protocol import value_codec
from streamgrid.protocol.assignments import Order, Peer
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.messages import RunnerSetup
from streamgrid.runner.instance import channels
from streamgrid.runner.instance.driver import Instance
from streamgrid.transport.net.connection import LocalConnection
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Role

CREDENTIALS = certificates.issue(new_token(), Role.WORKER)


async def report_once(instance, condition):
    while not condition(report := instance.report()):
        await asyncio.sleep(0)
    return report


@asynccontextmanager
async def abandoned_relay(last_frame):
    """Its producer sends one frame, and then is gone."""
    near, far = LocalConnection.pair()

    async def dial(peer):
        if near.lost:
            raise ConnectError("it is not running this job")
        return near

    spec = TaskSpec("relay", value_codec.encode({}), ("source",))
    order = Order("relay", 2, spec, {}, {"source": Peer("a", ("a:1",), 1)}, {"sink": Peer()})
    setup = RunnerSetup("job", "b", CREDENTIALS, None, 2**20, 30, "")
    instance = Instance(order, setup, dial, None, None, lambda: None)
    try:
        await far.receive_message()
        far.send(last_frame)
        await report_once(
            instance, lambda each: each.inputs_ended or each.counters.bytes_in or each.error
        )
        far.abort()
        yield instance
    finally:
        await instance.retire(StopReason.CANCELLED)


async def test_the_end_of_a_whole_stream_is_no_broken_connection(monkeypatch):
    monkeypatch.setattr(channels, "TICK", 0)
    async with abandoned_relay(Frame(Kind.END)) as instance:
        for _ in range(100):
            assert (await report_once(instance, lambda each: each.disconnected)).note is None
            await asyncio.sleep(0)


async def test_a_stream_that_is_cut_short_is_mentioned_once_that_lasts(monkeypatch):
    monkeypatch.setattr(channels, "TICK", 0.01)
    async with abandoned_relay(Frame(Kind.BYTES, payload=b"data")) as instance:
        assert (await report_once(instance, lambda each: each.disconnected)).note is None
        report = await report_once(instance, lambda each: each.note)
        assert report.note.startswith('no connection with "source"')


async def test_a_barrier_that_cannot_be_read_fails_the_task_rather_than_block_its_input():
    async with abandoned_relay(Frame(Kind.BARRIER, payload=b"\xc1")) as instance:
        assert 'with "source" is inconsistent: cannot decode a barrier' in instance.report().error
