"""Makes a sample of every stored format: python -m tests.compatibility.sample NAME

Add one whenever a format changes. Never change or remove one that has been released.
0.1-aggregates is job/aggregates.yaml, as the code of release 0.1 stopped it.
"""

import asyncio
import gzip
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from streamgrid.deploy.started_daemons import SshDaemon, StartedCluster
from streamgrid.protocol.grants import Grant
from streamgrid.protocol.status import Progress
from streamgrid.runner.state.large_state import EncodedState
from streamgrid.spooling.spool import Spool
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Guest
from tests.compatibility import cuts, saves, syncs
from tests.testbed.cluster import RELAY, Bed

SAMPLES = Path(__file__).with_name("samples")
JOB = Path(__file__).with_name("job")
SPOOLED = b"first line\nsecond line\n"
LARGE = {"run": [7] * 400_000, "bytes": bytes(2**21), "text": "é" * 2**21, "small": {1}}
"""A state that is stored in pieces of every kind."""
CLIENT = Guest("c0123456789ab", grants=(Grant("a", "/srv/in"), Grant("b", "/srv/out", False)))
DAEMON = SshDaemon("farm", "r1", "rented.example", "streamgrid", ("-F", "config"), "/srv")


async def halted(bed, name, pipeline="pipeline.yaml"):
    job = await bed.client.submit(JOB / pipeline, variables={"NAME": name})
    await bed.until(job, lambda status: status.tasks["source"].progress == Progress(600, 1000))
    return job


async def unsettle(bed, job):
    """Gives the job a move, a restart and then a checkpoint."""
    there = (await bed.client.status(job)).tasks["pack"].worker
    await bed.client.migrate(job, "pack", "a" if there == "b" else "b")
    for runner in bed.workers["b"].runners():
        runner.kill()
    await bed.until(job, lambda status: status.recoveries)
    await bed.until(job, lambda status: status.tasks["source"].progress == Progress(600, 1000))
    await until_saved(bed, job)


async def until_saved(bed, job):
    since = (await bed.client.status(job)).elapsed
    await bed.until(job, lambda status: status.checkpoint and status.checkpoint.at > since)


async def make_keyed(sample, folder):
    """Its job has a chain of keyed state, and a backlog in a worker's spools."""
    async with Bed(folder, {"a": {}, "b": {}}) as bed:
        job = await bed.client.submit(JOB / "keyed.yaml")
        await bed.until(job, lambda status: status.tasks["remember"].progress)
        await bed.client.stop(job)
        await bed.coordinator.stop()
    shutil.copytree(bed.state_dir / "coordinator", sample / "coordinator")
    shutil.make_archive(sample / "spools", "xztar", bed.state_dir / "workers/a/spools")
    (sample / "cluster.token").write_text(bed.token)


async def make_aggregates(sample, folder):
    async with Bed(folder, {"a": {}}) as bed:
        await bed.client.stop(await halted(bed, "aggregates", "aggregates.yaml"))
        await bed.coordinator.stop()
    shutil.copytree(bed.state_dir / "coordinator", sample / "coordinator")
    (sample / "cluster.token").write_text(bed.token)


async def make(sample, folder):
    for name, make_part in {"keyed": make_keyed, "aggregates": make_aggregates}.items():
        (folder / name).mkdir()
        await make_part(sample / name, folder / name)
    syncs.make(sample / "sync", folder)
    async with Bed(folder, {"a": {}, "b": {}, "r1": RELAY}) as bed:
        await bed.client.stop(await halted(bed, "stopped"))
        await unsettle(bed, await halted(bed, "active"))
        await until_saved(bed, await halted(bed, "relayed", "via.yaml"))
        await bed.coordinator.stop()
    shutil.copytree(bed.state_dir / "coordinator", sample / "coordinator")
    shutil.copy(bed.state_dir / "workers" / "a" / "traffic.json", sample)
    (sample / "cluster.token").write_text(bed.token)
    (sample / "worker.token").write_text(certificates.worker_token(bed.token, Guest("sample", "b")))
    (sample / "client.token").write_text(certificates.client_token(bed.token, CLIENT))
    (sample / "spool").mkdir()
    Spool(sample / "spool", 2**20, checked=True).append(SPOOLED)
    (sample / "large.state.gz").write_bytes(gzip.compress(b"".join(EncodedState(LARGE).chunks())))
    (sample / "saves").mkdir()
    for name, plan in saves.PLANS.items():
        (sample / "saves" / name).write_bytes(await saves.make_save(plan, folder / name))
    (sample / "video.save").write_bytes(cuts.make_save(folder))
    (sample / "started.json").write_bytes(
        msgspec.json.encode(StartedCluster("/srv/farm.yaml", daemons=[DAEMON]))
    )


if __name__ == "__main__":
    os.environ["SAMPLE_HALTS_AT"] = "600"
    with TemporaryDirectory() as scratch:
        asyncio.run(make(SAMPLES / sys.argv[1], Path(scratch)))
