"""Client tokens, on real daemons."""

import asyncio
import os

import pytest

from streamgrid import AsyncClient, RequestError
from streamgrid.client.async_client import ask
from streamgrid.protocol import client_messages as m
from tests.testbed.cluster import PATIENCE, Bed


async def client_env(bed, cli, *grants):
    """Returns the id of a new client token, and an environment that has only that token."""
    made = await cli("token", "--client", *(f"--grant={each}" for each in grants), env=bed.env)
    return made.err.split()[-1], bed.env | {"STREAMGRID_TOKEN": made.out.strip()}


def has_path_via_relay(status):
    return any(path.relay and path.state.works for each in status.channels for path in each.paths)


def sending(command, path, worker="b"):
    return "pipe", "--name=job", f"--source-command={command}", f"--to={worker}", f"--output={path}"


@pytest.mark.slow
async def test_it_writes_within_its_grant_and_nowhere_else(make_bed, cli, out, tmp_path):
    bed = await make_bed("b")
    _, env = await client_env(bed, cli, f"b:{out}", f"b:{tmp_path}:ro")
    (out / "way-out").symlink_to(tmp_path)

    outcome = await cli(*sending("echo data", out / "file"), env=env)
    assert (outcome.code, (out / "file").read_text()) == (0, "data\n"), outcome.err

    for arguments, refusal in [
        (sending("true", tmp_path / "x"), f"may not change b:{tmp_path}/x"),
        (sending("true", out / "way-out/x"), f"the folders that the token may write: {out}"),
        (sending("true", out / "x", "r1"), 'grants nothing on worker "r1"'),
        (("pipe", "--source-command=true", "--to=b", "--", "touch", out / "x"), "may only run"),
        (("worker", "--name=new"), "cannot run a worker"),
    ]:
        outcome = await cli(*arguments, env=env)
        assert outcome.code, arguments
        assert refusal in outcome.err
    assert sorted(os.listdir(out)) == ["file", "way-out"]
    assert not (tmp_path / "x").exists()


@pytest.mark.slow
async def test_it_sees_only_its_own_and_ends_when_it_is_revoked(make_bed, cli, out):
    bed = await make_bed("b", "r1")
    token, env = await client_env(bed, cli, f"b:{out}")
    others = await bed.submit({"wait": {"uses": "exec", "with": {"command": ["sleep", "60"]}}})
    endless = *sending("yes", out / "file"), "--via=role=relay", "--max-rate=4MB/s"
    pipe = asyncio.create_task(cli(*endless, env=env))
    async with AsyncClient(bed.address, token=env["STREAMGRID_TOKEN"]) as client:
        async with asyncio.timeout(PATIENCE):
            while not (jobs := await client.jobs()):
                assert not pipe.done(), pipe.result()
                await asyncio.sleep(0.05)
        assert [job.name for job in jobs] == [f"{token}.job"]
        status = await bed.until(jobs[0].id, has_path_via_relay)
        assert (await client.status("job")).id == status.id
        assert [(each.name, each.tasks) for each in await client.workers()] == [("b", [])]
        with pytest.raises(RequestError, match=f'has no job "{others}"$'):
            await client.cancel(others)
        for request in (m.ListLinks(), m.DrainWorker("b"), m.Revoke(token), m.Explain("job")):
            with pytest.raises(RequestError, match="may not ask that"):
                await ask(client, request, m.JobReply)

        assert "revoked client token" in (await cli("revoke", token, env=bed.env)).err
        assert (await bed.client.wait(status.id)).state == "cancelled"
        with pytest.raises(RequestError, match="has been revoked"):
            await client.jobs()
    outcome = await pipe
    assert outcome.code
    assert "warning" not in outcome.err
    assert os.listdir(out) == []
    assert not (await bed.client.status(others)).state.ended
    await bed.client.cancel(others)


@pytest.mark.slow
async def test_it_syncs_both_ways_on_a_worker_with_a_root(tmp_path, cli, out):
    mine, shared, here = out / "mine", out / "shared", tmp_path / "here"
    for folder in (shared, here):
        folder.mkdir()
        (folder / "program").write_text(folder.name)
    (here / "program").chmod(0o4755)
    (here / "way-out").symlink_to(shared)
    async with Bed(tmp_path, {"b": {}}, flags={"b": [f"--root={out}"]}) as bed:
        _, env = await client_env(bed, cli, f"b:{mine}", f"b:{shared}:ro")
        fetching = f"b:{shared}", tmp_path / "fetched"
        moving = tmp_path / "fetched", f"b:{mine}/1", f"b:{mine}/2", "--remove-source"
        for arguments in ((here, f"b:{mine}/new"), fetching, moving):
            outcome = await cli("sync", *arguments, env=env)
            assert outcome.code == 0, outcome.err
        assert (mine / "new/program").stat().st_mode & 0o7777 == 0o755
        assert [(mine / each / "program").read_text() for each in "12"] == ["shared"] * 2
        assert os.listdir(tmp_path / "fetched") == []

        outcome = await cli("sync", here, f"b:{mine}/new/way-out", env=env)
        assert f"leads outside the folders that the token may write: {mine}" in outcome.err
        outcome = await cli("sync", f"b:{shared}", here, "--remove-source", env=env)
        assert f"may not change b:{shared}" in outcome.err
    assert [each.read_text() for each in shared.iterdir()] == ["shared"]
