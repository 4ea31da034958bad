"""`stop`, `submit --resume` and `run --state-dir`."""

import asyncio
import filecmp
import json
import os
import signal
import subprocess
import zlib
from contextlib import suppress

import pytest

from streamgrid import RequestError, StreamgridError, run_async
from streamgrid.deploy.embedded.run import RunOptions, running
from streamgrid.deploy.embedded.state_dir import UNREPORTED
from tests.testbed.cluster import CRAWL, STREAMGRID, copy_through_relay


async def test_a_stopped_job_resumes_into_an_edited_pipeline(make_bed, cli, long_source, out):
    bed = await make_bed("a", "r1", "b", rate=1e9)
    bed.links.set("a", "r1", CRAWL)
    tasks = copy_through_relay(long_source, out / "copy")
    audit = {"uses": "checksum", "inputs": ["read"], "worker": "a"}
    job = await bed.submit(tasks | {"audit": audit, "spare": audit})
    await bed.until(job, lambda status: status.tasks["write"].bytes_in)
    with pytest.raises(RequestError, match="still running; stop it first"):
        await bed.client.submit(bed.folder / "job.yaml", resume=job)

    outcome = await cli("stop", "job", "--json", env=bed.env)
    stopped = json.loads(outcome.out)
    assert (outcome.code, stopped["state"], stopped["resumable"]) == (0, "stopped", True)
    assert stopped["tasks"]["read"]["bytes_out"] == stopped["tasks"]["write"]["bytes_in"]
    await bed.coordinator.stop(signal.SIGKILL)
    await bed.start_coordinator()

    del tasks["relay"]
    tasks["write"]["inputs"] = ["read"]
    edited = bed.write("job.yaml", {"tasks": tasks | {"audit": audit}})
    with pytest.raises(RequestError, match=r'"spare" has saved state.*--drop-state spare'):
        await bed.client.submit(edited, resume="job")
    flags = "--resume", "job", "--drop-state", "spare", "--wait", "--json"
    status = json.loads((await cli("submit", edited, *flags, env=bed.env)).out)
    data = long_source.read_bytes()
    assert (status["state"], status["resumed_from"]) == ("succeeded", job)
    assert status["tasks"]["audit"]["result"] == {"crc32": zlib.crc32(data), "length": len(data)}
    assert [(path.name, path.read_bytes() == data) for path in out.iterdir()] == [("copy", True)]
    with pytest.raises(RequestError, match=f"job {status['id']} has taken over its state"):
        await bed.client.submit(edited, resume=job)


@pytest.mark.slow
async def test_a_job_that_cannot_be_saved_goes_on_unless_told_to_stop_now(make_bed, tmp_path):
    bed = await make_bed("a")
    options = {"gate": tmp_path / "gate", "poison": True}
    job = await bed.submit({"t": {"uses": "usertasks:idle", "with": options}})
    await bed.until(job, lambda status: status.state == "running")
    with pytest.raises(RequestError, match=r"goes on.*ctx.state\['hash'\] is of type HASH"):
        await bed.client.stop(job)
    assert "HASH" in (await bed.client.status(job)).checkpoint_problem
    assert (await bed.client.stop(job, now=True)).state == "stopped"


@pytest.mark.slow
async def test_run_resumes_after_ctrl_c_and_after_a_kill(cli, write, long_source, out, eventually):
    pipeline = {"recovery": {"checkpoint_every": "100ms"}}
    write("copy.yaml", pipeline | {"tasks": copy_through_relay(long_source, out / "copy")})
    write("slow.yaml", {"links": [{"rate": CRAWL}]})
    command = "run", "copy.yaml", "--state-dir", "state", "--json"

    def written():
        return sum(path.stat().st_size for path in out.iterdir())

    for how, code in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        goal = written() + 10**6
        run = await asyncio.create_subprocess_exec(
            *STREAMGRID, *command, "--network", "slow.yaml", cwd=out.parent, stderr=subprocess.PIPE
        )
        await eventually(lambda goal=goal: written() > goal)
        run.send_signal(how)
        await run.communicate()
        assert run.returncode == code

    [draft] = out.iterdir()
    inode = draft.stat().st_ino
    outcome = await cli(*command)
    assert (outcome.code, "resuming job" in outcome.err) == (0, True), outcome.err
    assert filecmp.cmp(long_source, out / "copy", shallow=False)
    assert (os.listdir(out), (out / "copy").stat().st_ino) == (["copy"], inode)


@pytest.mark.slow
async def test_a_run_that_succeeded_unseen_is_not_done_again(write, out):
    tasks = {
        "read": {"uses": "file.read", "with": {"path": write("line", "once")}},
        "write": {
            "uses": "file.write",
            "with": {"path": out / "log", "if_exists": "append"},
            "inputs": ["read"],
        },
    }
    pipeline, state = write("append.yaml", {"tasks": tasks}), out.parent / "state"
    with suppress(InterruptedError):
        async with running(pipeline, RunOptions(state_dir=state), print) as (client, job):
            await client.wait(job)
            raise InterruptedError
    assert (await run_async(pipeline, state_dir=state)).id == job
    assert (out / "log").read_text() == "once"
    assert not (state / UNREPORTED).exists()


async def test_a_users_own_checkpoints_folder_is_left_alone(write, source, tmp_path):
    model = write("checkpoints/epoch-1/model.pt", "weights")
    pipeline = write("p.yaml", {"tasks": {"read": {"uses": "file.read", "with": {"path": source}}}})
    with pytest.raises(StreamgridError, match="checkpoints is not streamgrid's"):
        await run_async(pipeline, state_dir=tmp_path)
    assert model.exists()
