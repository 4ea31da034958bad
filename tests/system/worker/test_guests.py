"""Worker tokens: what a guest can do, and what it cannot."""

import asyncio
import json
import signal
import subprocess
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from streamgrid import ConnectError, new_token
from streamgrid.concurrency import BackgroundTasks
from streamgrid.protocol.assignments import Assignment, InstanceReport, Phase, RunnerReport
from streamgrid.protocol.checkpoints import StateHandle
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import (
    Attach,
    AwaitState,
    BundleData,
    CallBack,
    FetchBundle,
    Join,
    LogLines,
    Probe,
    RecordsSampled,
    RollCall,
    SampleRecords,
)
from streamgrid.protocol.paths import WHOLE_WORKER, Path
from streamgrid.protocol.preamble import route_to
from streamgrid.protocol.status import LogLine
from streamgrid.runner.state.checkpoint_client import CheckpointClient
from streamgrid.transport.control_connection import dial_coordinator
from streamgrid.transport.multipath.bonds import Bonds
from streamgrid.transport.net import dial
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Guest, Role, Tls
from streamgrid.worker.probes import ProbeService
from tests.testbed.cluster import STREAMGRID, assert_intact, scrambled_stream

TICKS = {"rate": 20, "count": 10**6}


def token_file(bed, id, name="", **terms):
    return bed.write(f"{id}.token", certificates.worker_token(bed.token, Guest(id, name, **terms)))


def tls_of(file):
    return Tls(certificates.issue(file.read_text(), Role.WORKER))


async def refusal(bed, name, file, code=1):
    flags = f"--token-file={file}", f"--state-dir={bed.folder / 'refused'}"
    worker = await bed.spawn("worker", "--name", name, *flags)
    assert await worker.exited() == code
    return worker.events[-1]["text"]


@asynccontextmanager
async def joined(bed, name, jobs=()):
    """A guest whose messages the test writes."""
    tls = tls_of(token_file(bed, name, name))
    connection = await dial_coordinator(Address.parse(bed.address), tls)
    try:
        connection.send(Join(name, "first", {}, (), "", list(jobs)))
        with connection.heartbeats(0.1):
            yield connection
    finally:
        await connection.close()


@asynccontextmanager
async def bond_to(worker, address, job, tls, limiter):
    """A bond from a guest to the job's runner, whose messages the test writes."""

    def dial_path(path, request):
        return dial.dial(tls, "r1", worker, path, route_to(job, 0), limiter, request)

    async with BackgroundTasks(pytest.fail) as background:
        dialler = SimpleNamespace(paths=lambda: [Path(address)], dial=dial_path)
        bond = await Bonds(2**20, background).open(dialler)
        try:
            yield bond
        finally:
            bond.abort()


async def next_of(connection, kind):
    while not isinstance(message := await connection.receive(), kind):
        pass
    return message


@pytest.mark.slow
async def test_guests_carry_data_and_hand_tasks_to_each_other(make_bed, cli):
    bed = await make_bed("a", "b")
    for name in ("r1", "r2"):
        made = await cli("token", "--worker", "--name", name, "--label=role=relay", env=bed.env)
        await bed.start_worker(name, f"--token-file={bed.write(name, made.out)}")
    listed = json.loads((await cli("workers", "--json", env=bed.env)).out)
    assert listed[0]["guest"] is None
    assert listed[3]["guest"] in made.err
    job = await bed.submit(scrambled_stream(bed.folder / "stop"), scheduler="static")
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    for worker in ("r1", "r2", "r1"):
        await bed.client.migrate(job, "scramble", worker)
    (bed.folder / "stop").touch()
    assert_intact(status := await bed.client.wait(job))
    assert not status.restarts


@pytest.mark.slow
async def test_a_guest_cannot_command_or_coordinate(make_bed, cli):
    bed = await make_bed("a")
    flag = f"--token-file={token_file(bed, 'one')}"
    pipeline = bed.write("p.yaml", {"tasks": scrambled_stream(bed.folder / "stop")})
    for command in (("submit", pipeline), ("drain", "a"), ("jobs",)):
        outcome = await cli(*command, flag, env=bed.env)
        assert outcome.code == 1
        assert "worker token one can only run a worker" in outcome.err
    for command in (("coordinator", "--listen=127.0.0.1:0"), ("token", "--worker")):
        outcome = await cli(*command, flag, f"--coordinator={bed.address}")
        assert (outcome.code, outcome.out) == (2, "")
        assert "was given a worker token" in outcome.err
    assert await bed.client.jobs() == []


@pytest.mark.slow
async def test_a_guests_certificate_does_not_pass_for_the_coordinators(make_bed):
    bed = await make_bed("a")
    posing = tls_of(token_file(bed, "one")).accepting
    async with await asyncio.start_server(lambda *_: None, "127.0.0.1", ssl=posing) as server:
        with pytest.raises(ConnectError, match="wrong token"):
            await dial_coordinator(
                Address.of(server.sockets[0]), Tls(certificates.issue(bed.token, Role.WORKER))
            )


@pytest.mark.slow
async def test_a_name_stays_with_its_token(make_bed):
    bed = await make_bed("a")
    one, two = token_file(bed, "one"), token_file(bed, "two")
    await (await bed.start_worker("r1", f"--token-file={one}")).stop()
    assert "belongs to a worker with another token" in await refusal(bed, "a", one)
    await bed.workers["a"].stop()
    await bed.coordinator.stop()
    await bed.start_coordinator()
    for name in ("a", "r1"):
        assert "belongs to a worker with another token" in await refusal(bed, name, two)
    named = token_file(bed, "three", "r1")
    assert 'only for --name "r1"' in await refusal(bed, "r2", named)
    for flags in ([f"--token-file={one}"], [f"--token-file={named}"], []):
        await (await bed.start_worker("r1", *flags)).stop()


@pytest.mark.slow
async def test_a_jobs_name_gets_a_guest_nothing(make_bed):
    bed = await make_bed("a")
    await bed.submit(scrambled_stream(bed.folder / "stop"), name="nightly")
    async with joined(bed, "r1", ["nightly"]) as guest:
        assert await next_of(guest, Assignment) == Assignment("nightly", over=True)


@pytest.mark.slow
async def test_a_guest_cannot_answer_for_another_workers_tap(make_bed):
    bed = await make_bed("a")
    ticks = {"uses": "workloads:metronome", "with": TICKS, "worker": "a"}
    job = await bed.submit(
        {"ticks": ticks, "end": {"uses": "workloads:delays", "inputs": ["ticks"], "worker": "a"}}
    )
    await bed.until(job, lambda status: status.tasks["end"].bytes_in)
    async with joined(bed, "r1") as guest:
        own = await bed.submit({"it": {**ticks, "worker": "r1"}}, name="own")
        (order,) = (await next_of(guest, Assignment)).orders
        guest.send(RunnerReport(own, (InstanceReport("it", order.epoch, Phase.RUNNING),)))
        await bed.until(own, lambda status: status.tasks["it"].state == "running")
        tapping = asyncio.create_task(bed.client.tap(own, "it", count=1))
        number = (await next_of(guest, SampleRecords)).number
        guest.send(RecordsSampled(number, ['"own"']))
        assert await tapping == ["own"]
        tapping = asyncio.create_task(bed.client.tap(job, "ticks", count=5))
        while not tapping.done():
            guest.send(RecordsSampled(number + 1, ['"forged"']))
            await asyncio.wait([tapping], timeout=0.01)
        assert "forged" not in tapping.result()


@pytest.mark.slow
async def test_a_guest_cannot_keep_a_dead_workers_name_taken(make_bed):
    bed = await make_bed("a", heartbeat=0.2, worker_timeout=2)
    frozen = bed.workers["a"]
    async with joined(bed, "r1") as guest:
        frozen.process.send_signal(signal.SIGSTOP)
        starting = asyncio.create_task(
            bed.start_worker("a", f"--state-dir={bed.folder / 'second'}")
        )
        while not starting.done():
            guest.send(RollCall(0))
            await asyncio.wait([starting], timeout=0.01)
        await frozen.stop(signal.SIGKILL)
        await starting


async def test_a_worker_token_that_is_cut_short_is_named_as_one(cli, write):
    whole = certificates.worker_token(new_token(), Guest("one"))
    outcome = await cli("worker", "--name=r1", "--token-file", write("cut", whole[:-9]))
    assert outcome.code == 2
    assert "make one with `streamgrid token --worker`" in outcome.err


@pytest.mark.slow
async def test_a_revoked_token_is_refused(make_bed):
    bed = await make_bed("a", revoked=["one"])
    said = await refusal(bed, "r1", token_file(bed, "one"), code=2)
    assert "worker token one has been revoked" in said


@pytest.mark.slow
async def test_a_revoked_guest_is_cut_off_from_a_task_that_is_pinned_to_it(make_bed):
    bed = await make_bed("a", "b", revoked=(revoked := []))
    guest = await bed.start_worker("r1", f"--token-file={token_file(bed, 'one', 'r1')}")
    tasks = scrambled_stream(bed.folder / "stop")
    for name in ("relay", "scramble"):
        tasks[name] |= {"worker": "r1", "labels": {}}
    job = await bed.submit(tasks, scheduler="static")
    await bed.until(job, lambda status: status.checkpoint)
    await bed.coordinator.stop()
    revoked.append("one")
    await bed.start_coordinator()
    status = await bed.until(job, lambda status: "r1" in (status.waiting_for or ""))
    assert status.restarts
    assert "has had its token revoked" in status.recoveries[0].reason
    assert await guest.exited() == 2
    await bed.start_worker("r1", f"--token-file={token_file(bed, 'two', 'r1')}")
    (bed.folder / "stop").touch()
    assert_intact(await bed.client.wait(job))


@pytest.mark.slow
async def test_a_guest_gets_no_stream_and_no_state_that_is_not_its_own(make_bed):
    bed = await make_bed("a", "b")
    file = token_file(bed, "one")
    await bed.start_worker("r1", "--label=role=relay", f"--token-file={file}")
    tasks = scrambled_stream(bed.folder / "stop")
    tasks["scramble"] |= {"worker": "b", "labels": {}}
    tasks["hoard"] = {
        "uses": "workloads:hoard",
        "with": {"size": "100KB"},
        "inputs": ["source"],
        "worker": "b",
    }
    job = await bed.submit(tasks, scheduler="static")
    await bed.until(job, lambda status: status.checkpoint and status.checkpoint.state_bytes > 1e5)
    address = (await bed.client.workers())[1].address
    tls = tls_of(file)

    async def is_turned_away(purpose):
        async with bond_to("b", address, job, tls, RateLimiter()) as bond:
            bond.send_message(purpose)
            with pytest.raises(ConnectError, match="closed"):
                await bond.receive_message()

    async with asyncio.TaskGroup() as group:
        for epoch in range(1, 6):
            purposes = [Attach("scramble", "sink", claimed, epoch) for claimed in range(1, 7)]
            for purpose in (*purposes, AwaitState(epoch, 9), CallBack(epoch - 1, epoch)):
                group.create_task(is_turned_away(purpose))

    states = list(bed.state_dir.rglob("*.state"))
    assert states
    setup = SimpleNamespace(job=job, worker="r1", coordinator=bed.address)
    async with BackgroundTasks(pytest.fail) as background:
        client = CheckpointClient(setup, tls, RateLimiter(), Bonds(2**20, background), lambda: None)
        for state in states:
            with pytest.raises(ConnectError, match="closed"):
                await client._read("hoard", StateHandle(0, 0, file=state.name), pytest.fail)
    (bed.folder / "stop").touch()
    assert_intact(status := await bed.client.wait(job))
    assert not status.restarts


async def test_a_token_decides_what_its_guest_runs_whatever_that_says(make_bed, cli):
    bed = await make_bed("a")
    terms = "--name=r1", '--label=site=café, "1"', "--allow=file.*,checksum"
    made = await cli("token", "--worker", *terms, env=bed.env)
    claims = "--label=site=paris", "--label=gpu=yes", "--allow=*"
    await bed.start_worker("r1", *claims, f"--token-file={bed.write('r1', made.out)}")
    guest = (await bed.client.workers())[1]
    assert guest.labels == {"site": 'café, "1"', "gpu": "yes"}
    assert guest.allow == ("file.*", "checksum")

    async def submit(name, uses, **choice):
        read = {"uses": "file.read", "with": {"path": bed.write("in", "plain")}, "worker": "a"}
        return await bed.submit(
            {"read": read, "it": {"uses": uses, "inputs": ["read"], **choice}}, name
        )

    status = await bed.client.wait(await submit("ok", "checksum", labels={"site": 'café, "1"'}))
    assert (status.state, status.tasks["it"].worker) == ("succeeded", "r1")
    for name, uses, choice, reason in [
        ("stated", "checksum", {"labels": {"gpu": "yes"}}, "made without --label gpu=yes"),
        ("denied", "relay", {"worker": "r1"}, "has a token that does not allow relay"),
    ]:
        assert reason in (await bed.client.status(await submit(name, uses, **choice))).waiting_for


@pytest.mark.slow
async def test_a_guest_with_an_output_is_not_sent_the_rejects(make_bed, cli, tmp_path):
    bed = await make_bed("a")
    await bed.start_worker("r1", f"--token-file={token_file(bed, 'one', 'r1')}")
    source = {"path": str(bed.write("in", '{"n": 1}\nprivate\n')), "format": "jsonl"}
    (rented := tmp_path / "rented").mkdir()
    output = {"path": str(rented / "out"), "format": "jsonl"}
    read = {"uses": "file.read", "with": source, "on_error": "skip", "worker": "a"}
    write = {"uses": "file.write", "with": output, "inputs": ["read"], "worker": "r1"}
    way_out = "is a guest; give that task rejects: /PATH and a worker"

    file = bed.write("held.yaml", json.dumps({"tasks": {"read": read, "write": write}}))
    checked = await cli("validate", "--cluster", file, env=bed.env)
    assert checked.code == 1
    assert way_out in checked.out + checked.err
    job = await bed.submit({"read": read, "write": write}, "held")
    assert way_out in (await bed.client.status(job)).waiting_for

    read["rejects"] = str(tmp_path / "kept")
    await bed.client.wait(await bed.submit({"read": read, "write": write}, "kept"))
    assert [each.name for each in rented.iterdir()] == ["out"]
    assert "private" in (tmp_path / "kept").read_text()


@pytest.mark.slow
async def test_a_guest_with_one_input_is_not_sent_the_other_to_cut(make_bed):
    bed = await make_bed("a")
    await bed.start_worker("r1", f"--token-file={token_file(bed, 'one', 'r1')}")
    read = {"uses": "file.read", "with": {"path": bed.write("in", "line\n")}}
    command = {"command": ["cat"], "segment": "1MiB", "cut_at": "lines"}
    tasks = {
        "theirs": read | {"worker": "r1"},
        "ours": read | {"worker": "a"},
        "both": {"uses": "exec", "with": command, "inputs": ["theirs", "ours"], "parallelism": 2},
        "sum": {"uses": "checksum", "inputs": ["both"]},
    }
    status = await bed.client.wait(await bed.submit(tasks))
    assert status.tasks["sum"].result["length"] == 10
    assert [name for name, task in status.tasks.items() if task.worker == "r1"] == ["theirs"]


@pytest.mark.parametrize("flags", [[], ["--worker"]])
def test_a_file_that_a_token_is_printed_to_becomes_private(tmp_path, write, flags):
    command = *STREAMGRID, "token", *flags, "--token-file", write("own", new_token())
    with (path := tmp_path / "token").open("w") as file:
        path.chmod(0o644)
        subprocess.run(command, stdout=file, check=True)
    assert path.stat().st_mode & 0o777 == 0o600
    assert path.read_text().startswith("sg")


@pytest.mark.slow
async def test_an_unpinned_task_stays_off_a_guest_when_it_is_the_only_worker_left(make_bed):
    bed = await make_bed("a")
    await bed.start_worker("r1", f"--token-file={token_file(bed, 'one', 'r1')}")
    await bed.client.drain("a")
    job = await bed.submit({"it": {"uses": "workloads:metronome", "with": TICKS}})
    assert '"r1" is a guest' in (await bed.client.status(job)).waiting_for


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--worker", "--label=a=b"], "go with --worker --name"),
        (["--allow=relay"], "go with --worker --name"),
        (["--worker", "--name=r1", "--allow=rely"], 'did you mean "relay"'),
        (["--worker", "--name=r1", "--label=role"], "KEY=VALUE"),
        (["--worker", "--name=r1", "--label=a=" + "b" * 9000], "holds up to 8192"),
    ],
)
async def test_terms_that_a_token_cannot_have(cli, write, flags, problem):
    outcome = await cli("token", *flags, "--token-file", write("token", new_token()))
    assert (outcome.code, outcome.out) == (2, "")
    assert problem in outcome.err


@pytest.mark.slow
async def test_only_the_probes_that_the_coordinator_wants_of_a_guest_are_answered(make_bed):
    bed = await make_bed("a", revoked=["gone"], shut_in=["r1"])
    file = token_file(bed, "one")
    await bed.start_worker("r1", f"--token-file={file}")
    links = await bed.client.links(measure=True)
    assert [(bool(link.bandwidth), link.error) for link in links] == [(True, None)] * 2
    address = (await bed.client.workers())[0].address

    async def is_unanswered(file):
        heard, probe = [], Probe("a", "r1", (Path(address),))
        async with BackgroundTasks(pytest.fail) as background:
            tls, limiter = tls_of(file), RateLimiter()
            service = ProbeService("r1", tls, limiter, heard.append, background, lambda: None)
            await service.probe(probe)
        assert [(each.round_trip, each.bytes_used < 1000) for each in heard] == [(None, True)]

    await asyncio.gather(is_unanswered(file), is_unanswered(token_file(bed, "gone")))


@pytest.mark.slow
async def test_a_worker_takes_no_data_from_a_guest_that_it_has_no_stream_with(make_bed):
    bed = await make_bed("a")
    job = await bed.submit({"it": {"uses": "workloads:metronome", "with": TICKS}})
    await bed.until(job, lambda status: status.state == "running")
    address = (await bed.client.workers())[0].address
    tls, counted = tls_of(token_file(bed, "one")), RateLimiter()
    async with bond_to("a", address, job, tls, counted) as bond:
        bond.send_message(Attach("it", "other", 2, 1))
        with suppress(ConnectError):
            for number in range(64):
                bond.send(Frame(Kind.BYTES, number, bytes(2**20)))
                await bond.drain()
    assert counted.take_usage()[WHOLE_WORKER][0] < 32 * 2**20


@pytest.mark.slow
async def test_a_guest_has_a_jobs_files_and_log_only_while_it_holds_a_task(make_bed):
    bed = await make_bed("a")

    async def is_sent_files(guest, digest):
        guest.send(FetchBundle(digest))
        guest.send(RunnerReport("ended", (InstanceReport("it", 1, Phase.RUNNING),)))
        heard = []
        while (message := await guest.receive()) != Assignment("ended", over=True):
            heard.append(type(message))
        return BundleData in heard

    ticks = {"uses": "workloads:metronome", "with": TICKS}
    async with joined(bed, "r1") as guest:
        job = await bed.submit({"its": ticks | {"worker": "r1"}, "ours": ticks | {"worker": "a"}})
        assignment = await next_of(guest, Assignment)
        guest.send(LogLines(job, [LogLine(0, None, "while it holds one")]))
        assert await is_sent_files(guest, assignment.bundle)
        done = InstanceReport("its", assignment.orders[0].epoch, Phase.FINISHED, result=b"\xc0")
        guest.send(RunnerReport(job, (done,)))
        await bed.until(job, lambda status: status.tasks["its"].state == "finished")
        guest.send(LogLines(job, [LogLine(0, None, "last words")]))
        assert not await is_sent_files(guest, assignment.bundle)
    async with joined(bed, "r1", [job]) as guest:
        guest.send(LogLines(job, [LogLine(0, None, "afterwards")]))
        assert not await is_sent_files(guest, assignment.bundle)
    lines = [line.text async for line in bed.client.logs(job) if line.worker == "r1"]
    assert lines == ["while it holds one", "last words"]


@pytest.mark.slow
async def test_a_guest_that_relays_for_a_job_does_not_get_its_files(make_bed):
    bed = await make_bed("a", "b")
    await bed.start_worker("r1", "--label=role=relay", f"--token-file={token_file(bed, 'one')}")
    tasks = scrambled_stream(bed.folder / "stop")
    tasks["scramble"] |= {"worker": "b", "labels": {}}
    job = await bed.submit(tasks)
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    holders = {file.parts[-4] for file in bed.state_dir.glob("workers/*/code/*/workloads.py")}
    assert holders == {"a", "b"}
