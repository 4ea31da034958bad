"""Starting, stopping, reconnecting, and who is let in."""

import asyncio
import shlex
import signal
import ssl

import psutil
import pytest

from streamgrid import AsyncClient, ConnectError, RequestError, new_token
from streamgrid.protocol.client_messages import ListWorkers
from streamgrid.protocol.messages import Hello, JoinBond
from streamgrid.protocol.paths import Path
from streamgrid.protocol.preamble import DAEMON
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.net import dial
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Role, Tls
from tests.testbed.cluster import assert_intact, scrambled_stream


async def connect(bed, context):
    streams = await asyncio.open_connection(
        *Address.parse(bed.address), ssl=context, server_hostname=Role.COORDINATOR.hostname
    )
    return ControlConnection(*streams)


@pytest.mark.slow
async def test_a_worker_may_start_before_the_coordinator(make_bed):
    bed = await make_bed("a")
    assert await bed.coordinator.stop() == 0
    early = await bed.spawn("worker", "--name", "early")
    await early.logged("not connected to the coordinator; retrying")
    await bed.start_coordinator()
    await early.logged("joined")
    await bed.workers["a"].logged("joined", times=2)
    assert [(w.name, w.state) for w in await bed.client.workers()] == [("a", "up"), ("early", "up")]


async def test_a_job_outlives_its_coordinator(bed, tmp_path):
    job = await bed.submit(scrambled_stream(tmp_path / "stop"), scheduler="static")
    before = await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    waiting = asyncio.create_task(bed.client.wait(job))
    await bed.coordinator.stop(signal.SIGKILL)
    await bed.start_coordinator()
    for worker in bed.workers.values():
        await worker.logged("joined", times=2)
    there = {"r1": "r2", "r2": "r1"}[before.tasks["scramble"].worker]
    assert (await bed.client.migrate(job, "scramble", there)).target == there
    (tmp_path / "stop").touch()
    assert_intact(await waiting)


@pytest.mark.slow
async def test_a_task_that_holds_the_gil_is_busy_not_dead(make_bed):
    bed = await make_bed("a", heartbeat="250ms", worker_timeout="2s")
    job = await bed.submit({"t": {"uses": "usertasks:holds_the_gil", "with": {"seconds": 6}}})
    await bed.until(job, lambda status: (status.tasks["t"].note or "").startswith("busy"))
    assert (await bed.client.wait(job)).state == "succeeded"


@pytest.mark.slow
async def test_runners_and_their_children_die_with_the_daemon(make_bed, tmp_path, eventually):
    bed, pid_file = await make_bed("a"), tmp_path / "pids"
    await bed.submit(
        {"t": {"uses": "usertasks:holds_the_gil", "with": {"seconds": 100, "pid_file": pid_file}}}
    )
    pids = await eventually(lambda: pid_file.exists() and pid_file.read_text().split())
    processes = [psutil.Process(int(pid)) for pid in pids]
    await bed.workers["a"].stop(signal.SIGKILL)

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert await eventually(lambda: all(map(is_gone, processes)))


@pytest.mark.slow
async def test_mistakes_in_starting_a_daemon_name_their_cause(make_bed, cli, write):
    bed = await make_bed("a")
    wrong, made_up = write("wrong", new_token()), write("made-up", "correct horse")
    [worker] = await bed.client.workers()
    for arguments, code, cause in [
        (
            ["coordinator", "--state-dir", "other"],
            1,
            f"cannot listen on {bed.address}: the port is in use",
        ),
        (["coordinator", "--listen", "127.0.0.1:0"], 1, "in use by another daemon"),
        (["worker", "--name", "x", "--listen", worker.address], 1, "the port is in use"),
        (["worker", "--name", "a", "--state-dir", "other"], 1, '"a" has already joined'),
        (["worker", "--name", "x", "--token-file", wrong], 1, "wrong token"),
        (["workers", "--token-file", wrong], 1, "wrong token"),
        (["workers", "--token-file", made_up], 2, "make one with `streamgrid token`"),
        (["workers", "--coordinator", worker.address], 1, "not a streamgrid coordinator"),
        (["worker"], 2, "needs a --name"),
        (["worker", "--name", "x", "--label", "gpu"], 2, "KEY=VALUE"),
        (["worker", "--name", "x", "--listen", "7000"], 2, "write host:port"),
        (
            ["worker", "--config", write("w.yaml", "name: x\nlables: {}")],
            2,
            'w.yaml:2: the file has unknown key "lables"; did',
        ),
        (["coordinator", "--config", write("c.yaml", "heartbeat: 9s")], 2, "four heartbeats"),
    ]:
        outcome = await cli(*arguments, env=bed.env)
        assert (outcome.code, cause in outcome.err, "Traceback" in outcome.err) == (
            code,
            True,
            False,
        ), outcome


async def test_a_coordinator_without_a_token_makes_one_and_says_how_to_join(make_bed, tmp_path):
    bed = await make_bed("a")
    flags = "--listen", "127.0.0.1:0", "--state-dir", str(tmp_path / "own")
    coordinator = await bed.spawn("coordinator", *flags, STREAMGRID_TOKEN="")
    hint = await coordinator.logged(
        "to join, copy the token file to the machine and run the command"
    )
    await (await bed.spawn(*shlex.split(hint["command"])[1:])).logged("joined")
    token = tmp_path / "own" / "token"
    assert token.stat().st_mode & 0o777 == 0o600
    assert token.read_text().strip() not in str(coordinator.events)


@pytest.mark.slow
async def test_a_worker_without_flags_waits_for_the_token_to_be_made(make_bed):
    bed = await make_bed("a")
    worker = await bed.spawn(
        "worker", "--name", "x", STREAMGRID_TOKEN="", STREAMGRID_COORDINATOR=""
    )
    await worker.logged("no token given; waiting for a coordinator here to make one")
    assert await worker.stop() == 0


async def test_a_malformed_request_is_refused_at_once_with_its_cause(make_bed):
    bed = await make_bed("a")
    with pytest.raises(RequestError, match=r"Expected `int`, got `str` - at `\$.limit`"):
        await bed.client.jobs("all")


@pytest.mark.slow
async def test_a_config_file_sets_up_a_worker_and_flags_override_it(make_bed, write):
    bed = await make_bed("a")
    write("etc/secret", bed.token + "\n")
    config = write("etc/w.yaml", "name: filed\ntoken_file: secret\nlabels: {zone: 1, role: x}")
    worker = await bed.spawn(
        "worker", "--config", str(config), "--label", "role=y", STREAMGRID_TOKEN=""
    )
    await worker.logged("joined")
    assert (await bed.client.workers())[1].labels == {"zone": "1", "role": "y"}


async def test_a_peer_without_the_token_is_told_nothing(make_bed):
    bed = await make_bed("a")
    stranger = Tls(certificates.issue(new_token(), Role.WORKER))
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    [worker] = await bed.client.workers()
    for context in (stranger.dialling, anonymous):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = await connect(bed, context)
        connection.send(Hello(1))
        connection.send(ListWorkers())
        with pytest.raises(ConnectError):
            await connection.receive()
        connection.abort()
        stranger.dialling = context
        path = Path(worker.address)
        with pytest.raises(ConnectError, match="did not accept"):
            await dial.dial(
                stranger, "x", "a", path, DAEMON, RateLimiter(), JoinBond("x", "", path)
            )


async def test_a_coordinator_that_is_not_there(unused_tcp_port):
    async with AsyncClient(f"127.0.0.1:{unused_tcp_port}", token=new_token()) as client:
        with pytest.raises(ConnectError, match=f"{unused_tcp_port}: connection refused"):
            await client.workers()
