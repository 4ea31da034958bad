"""What a later version stored is refused, and left as it is."""

import zlib

import pytest

from streamgrid import ConfigError, StreamgridError, new_token, run_async
from streamgrid.deploy.embedded.run import RunOptions, running
from streamgrid.transport.security.tokens import content_of
from tests.compatibility.saves import contents

REFUSAL = "is in format 99, and this streamgrid reads up to"
IDLE = """
import asyncio, streamgrid

@streamgrid.task
async def idle(ctx):
    await ctx.wait(asyncio.Event().wait())
"""


async def test_a_checkpoint_of_a_stopped_job(write, tmp_path):
    pipeline = write("job.yaml", {"tasks": {"idle": {"uses": "idle:idle"}}})
    write("idle.py", IDLE)
    state = tmp_path / "kept"
    async with running(pipeline, RunOptions(state_dir=state), print) as (client, job):
        await anext(status async for status in client.watch(job) if status.state == "running")
    [checkpoints] = state.rglob("checkpoints")
    for file in checkpoints.rglob("*.checkpoint"):
        rest = (99).to_bytes(2) + file.read_bytes()[10:]
        file.write_bytes(b"SGCK" + zlib.crc32(rest).to_bytes(4) + rest)
    before = contents(checkpoints)

    with pytest.raises(StreamgridError, match=REFUSAL):
        await run_async(pipeline, state_dir=state)

    assert contents(checkpoints) == before != {}


async def test_a_spool(cli, write, tmp_path):
    write("worker/lock", "")
    spool = write("worker/spools/job.task/00000000000000000000.spool99", "the only copy")
    token = write("token", new_token())

    outcome = await cli(
        "worker",
        "--name=a",
        "--state-dir=worker",
        f"--token-file={token}",
        "--coordinator=127.0.0.1:0",
    )

    assert (outcome.code, REFUSAL in outcome.err) == (1, True), outcome.err
    assert spool.read_text() == "the only copy"


@pytest.mark.parametrize("prefix", ["sg99_", "sgw99_", "sgc99_"])
def test_a_token(prefix):
    with pytest.raises(ConfigError, match=REFUSAL):
        content_of(f"{prefix}anything")
