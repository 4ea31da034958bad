import secrets
import signal
import time

import pytest

from streamgrid import AsyncClient, RequestError
from streamgrid.client import validation
from streamgrid.client.attendance import attending
from streamgrid.coordinator.job.machine import CLEANUP_TIMEOUT
from streamgrid.protocol.client_messages import Submit


def nightly(bed, worker="a"):
    """A job that runs until it is cancelled."""
    wait = {"uses": "usertasks:collect", "with": {"gate": bed.folder / "never"}, "worker": worker}
    loaded = validation.load(bed.write("nightly.yaml", {"tasks": {"wait": wait}}), local=False)
    return Submit(secrets.token_hex(6), loaded.spec, loaded.bundle.data)


async def running(bed, job):
    await bed.until(job, lambda status: status.state == "running")


@pytest.mark.slow
async def test_a_job_keeps_its_name_for_as_long_as_its_command_lives(make_bed):
    bed = await make_bed("a")
    command = AsyncClient(bed.address, token=bed.token)
    async with command, attending(command, nightly(bed)) as first:
        with pytest.raises(RequestError, match='a job named "nightly" is already'):
            async with attending(bed.client, nightly(bed)):
                pass
        await running(bed, first)
    async with attending(bed.client, nightly(bed)) as second:
        assert (await bed.client.status(first)).state == "cancelled"
        await running(bed, second)


@pytest.mark.slow
async def test_a_job_gives_way_after_a_power_cut_though_its_worker_seems_to_be_there(make_bed):
    bed = await make_bed("a", "b", worker_timeout="10min")
    async with attending(bed.client, nightly(bed)) as first:
        await running(bed, first)
        await bed.coordinator.stop(signal.SIGKILL)
    await bed.start_coordinator()
    await bed.workers["a"].logged("joined", times=2)
    bed.workers["a"].process.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    async with attending(bed.client, nightly(bed, "b")) as second:
        assert time.monotonic() - began < CLEANUP_TIMEOUT
        await running(bed, second)
    bed.workers["a"].process.send_signal(signal.SIGCONT)
    assert (await bed.client.wait(first)).state == "cancelled"
