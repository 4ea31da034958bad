"""A worker that runs out of descriptors."""

import resource

import psutil
import pytest

from tests.testbed.cluster import PATIENCE, within


@pytest.mark.slow
async def test_jobs_wait_for_descriptors_and_none_is_leaked(make_bed, out):
    bed = await make_bed("a")
    daemon = psutil.Process(bed.workers["a"].process.pid)
    idle = daemon.num_fds()
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (idle + 18, idle + 18))

    def echo(name):
        say = {"uses": "exec", "with": {"command": ["echo", name]}, "worker": "a"}
        write = {"uses": "file.write", "with": {"path": out / name}, "worker": "a"}
        return {"say": say, "write": write | {"inputs": ["say"]}}

    jobs = {name: await bed.submit(echo(name), name, recovery={"restarts": 0}) for name in "uvwx"}
    ended = [await bed.client.wait(job) for job in jobs.values()]
    assert [each.error for each in ended] == [None] * len(jobs)
    assert any("too many open files" in each.reason for job in ended for each in job.recoveries)
    assert {path.name: path.read_text().strip() for path in out.iterdir()} == {n: n for n in jobs}
    assert await within(PATIENCE, lambda: daemon.num_fds() <= idle)
