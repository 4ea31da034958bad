"""`revoke` and `forget`, on a cluster that keeps running."""

import json
import re
import signal

import pytest

from streamgrid import RequestError
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Guest
from tests.testbed.cluster import (
    CRAWL,
    RELAY,
    assert_intact,
    copy_through_relay,
    relays_used,
    scrambled_stream,
)


async def start_guest(bed, name, guest):
    file = bed.write(f"{guest.id}.token", certificates.worker_token(bed.token, guest))
    return await bed.start_worker(name, f"--token-file={file}", "--label=role=relay")


async def restart_coordinator(bed):
    await bed.coordinator.stop(signal.SIGKILL)
    await bed.start_coordinator()


@pytest.mark.slow
async def test_the_tasks_of_a_revoked_guest_restart_elsewhere_and_it_stays_out(make_bed, cli):
    bed, token = await make_bed("a", "b"), Guest.new("r1", {"role": "relay"})
    guest = await start_guest(bed, "r1", token)
    job = await bed.submit(scrambled_stream(bed.folder / "stop"), scheduler="static")
    await bed.until(job, lambda status: status.checkpoint)
    await bed.start_worker("r2", "--label=role=relay")

    outcome = await cli("revoke", "r1", "--json", env=bed.env)
    assert json.loads(outcome.out) == {"token": token.id, "workers": ["r1"]}
    status = await bed.until(job, lambda status: status.tasks["scramble"].worker == "r2")
    assert "has had its token revoked" in status.recoveries[0].reason
    refusal = f"worker token {token.id} has been revoked"
    assert await guest.exited() == 2, "systemd does not restart it after this status"
    assert guest.events[-1]["text"].startswith(refusal)

    await restart_coordinator(bed)
    await bed.spawn("worker", "--name=r1", f"--token-file={bed.folder / token.id}.token")
    await bed.coordinator.logged("refused a peer", cause=refusal)
    assert re.search(r"r1 +revoked", (await cli("workers", env=bed.env)).out)
    assert (await bed.client.forget("r1")).token is None
    (bed.folder / "stop").touch()
    assert_intact(await bed.client.wait(job))


@pytest.mark.slow
async def test_a_revoked_relay_loses_its_ticket_and_costs_no_restart(make_bed):
    bed = await make_bed("a", "b", shut_in=["a", "b"], flags={"a": ["--max-rate=5MB/s"]})
    token = Guest.new()
    await start_guest(bed, "r1", token)
    stop = bed.folder / "stop"
    noise = {"uses": "workloads:noise", "with": {"until": stop}, "worker": "a"}
    sink = {"uses": "checksum", "inputs": [{"from": "noise", "via": RELAY}], "worker": "b"}
    job = await bed.submit({"noise": noise, "sink": sink})
    await bed.until(job, relays_used)

    assert (await bed.client.revoke(token.id)).workers == ["r1"]
    await bed.client.forget("r1")
    await bed.until(job, lambda status: not any(each.connected for each in status.channels))
    await bed.start_worker("r2", "--label=role=relay")
    await bed.until(job, lambda status: "r2" in relays_used(status))
    stop.touch()
    status = await bed.client.wait(job)
    assert (status.state, status.restarts, relays_used(status)) == ("succeeded", 0, {"r1", "r2"})
    assert status.tasks["sink"].result == status.tasks["noise"].result


async def test_only_a_worker_token_can_be_revoked_and_its_id_comes_before_a_name(make_bed):
    bed, unused, other = await make_bed("a"), Guest.new(), Guest.new()
    await start_guest(bed, unused.id, other)
    assert (await bed.client.revoke(unused.id)).workers == []
    assert [each.state for each in await bed.client.workers()] == ["up", "up"]
    with pytest.raises(RequestError, match="cluster's token, which cannot be revoked"):
        await bed.client.revoke("a")
    with pytest.raises(RequestError, match=f'no worker token or guest .*did you mean "{other.id}"'):
        await bed.client.revoke(other.id[:-1])


@pytest.mark.slow
async def test_a_worker_is_forgotten_only_once_no_job_needs_it(make_bed, cli, long_source, out):
    async def refuses(reason):
        with pytest.raises(RequestError, match=reason):
            await bed.client.forget("b")

    async def listed(*flags):
        outcome = await cli("jobs", *flags, env=bed.env)
        return outcome.out + outcome.err

    bed = await make_bed("a", "r1", "b", rate=CRAWL)
    job = await bed.submit(copy_through_relay(long_source, out / "copy"), scheduler="static")
    await bed.until(job, lambda status: status.checkpoint and status.tasks["write"].bytes_in)
    await refuses("is still connected")
    await bed.workers["b"].stop(signal.SIGKILL)
    await bed.until(job, lambda status: status.waiting_for)
    await refuses(rf"job job \({job}\) has tasks there: write")

    stopped = await bed.client.stop(job, now=True)
    (unfinished,) = map(str, out.iterdir())
    assert (stopped.resumable, stopped.kept_files) == (True, {"b": [unfinished]})
    assert "older jobs keep checkpoints or files" in await listed("--limit=0")
    assert "checkpoint and 1 file on b" in await listed("--limit=0", "--kept")
    await refuses(f"keeps unfinished files there: {re.escape(unfinished)}")

    await bed.client.cancel(job)
    assert [each.kept_files for each in await bed.client.jobs(kept=True)] == [{"b": [unfinished]}]
    assert "b" in {link.target for link in await bed.client.links()}
    outcome = await cli("forget", "b", env=bed.env)
    assert (outcome.code, f"may be left on it: {unfinished}" in outcome.err) == (0, True)
    for _ in range(2):
        assert [each.name for each in await bed.client.workers()] == ["a", "r1"]
        assert "b" not in {link.target for link in await bed.client.links()}
        assert await bed.client.jobs(kept=True) == []
        assert (await bed.client.status(job)).tasks["write"].worker == "b"
        await restart_coordinator(bed)
    await refuses('there is no worker "b"')
    await start_guest(bed, "b", Guest.new())
