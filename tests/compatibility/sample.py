"""Makes a sample of every stored format: python -m tests.compatibility.sample NAME

Add one whenever a format changes. Never change or remove one that has been released.
"""

import asyncio
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from benchmarks.testbed import Bed
from streamgrid.deploy.logbook import Entry, Post
from streamgrid.ends.spool import Spool
from streamgrid.protocol.status import Progress
from streamgrid.transport import certificates
from streamgrid.transport.tls import Guest
from tests.compatibility import saves

SAMPLES = Path(__file__).with_name("samples")
JOB = Path(__file__).with_name("job")
SPOOLED = b"first line\nsecond line\n"
POST = Post("farm", "r1", "rented.example", "streamgrid", ("-F", "config"), "/srv")


async def make(sample, folder):
    async with Bed(folder, {"a": {}, "b": {}}) as bed:
        job = await bed.client.submit(JOB / "pipeline.yaml", variables={"HALT_AT": "600"})
        await bed.until(job, lambda status: status.tasks["source"].progress == Progress(600, 1000))
        await bed.client.stop(job)
    (sample / "coordinator").mkdir(parents=True)
    shutil.copytree(bed.state_dir / "coordinator", sample / "coordinator", dirs_exist_ok=True)
    shutil.copy(bed.state_dir / "workers" / "a" / "traffic.json", sample)
    (sample / "cluster.token").write_text(bed.token)
    (sample / "worker.token").write_text(certificates.worker_token(bed.token, Guest("sample", "b")))
    (sample / "spool").mkdir()
    Spool(sample / "spool", 2**20, lasting=True).append(SPOOLED)
    (sample / "saves").mkdir()
    for name, plan in saves.PLANS.items():
        (sample / "saves" / name).write_bytes(await saves.make_save(plan, folder / name))
    (sample / "started.json").write_bytes(
        msgspec.json.encode(Entry("/srv/farm.yaml", posts=[POST]))
    )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        asyncio.run(make(SAMPLES / sys.argv[1], Path(scratch)))
