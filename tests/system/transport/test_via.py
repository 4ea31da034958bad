"""Streams with `via`, workers that do not listen, and workers' traffic."""

import json
import os
import signal
import socket

import psutil
import pytest

from streamgrid import RequestError
from streamgrid.transport.net.addresses import Address
from tests.testbed.cluster import BRISK_RATE, RELAY, assert_intact, relays_used, scrambled_stream
from tests.testbed.files import sha256

RATE = 8e6


def stream(stop, via=RELAY):
    edge = {"from": "source", "via": via} if via is not None else "source"
    options = {"until": stop, "rate": BRISK_RATE}
    return {
        "source": {"uses": "workloads:noise", "with": options, "worker": "a"},
        "sink": {"uses": "checksum", "inputs": [edge], "worker": "b"},
    }


def copy(source, target, producer="a", consumer="b"):
    return {
        "read": {"uses": "file.read", "with": {"path": source}, "worker": producer},
        "write": {
            "uses": "file.write",
            "with": {"path": target},
            "inputs": ["read"],
            "worker": consumer,
        },
    }


def paths(status):
    return [path for each in status.channels if each.consumer == "sink" for path in each.paths]


def has_relays(*relays):
    def condition(status):
        working = {path.relay for path in paths(status) if path.state in ("active", "standby")}
        return working - {None} == {*relays}

    return condition


async def until_it_flows(bed, job):
    """Waits for more than could have been on its way."""
    before = (await bed.client.status(job)).tasks["sink"].bytes_in
    return await bed.until(job, lambda status: status.tasks["sink"].bytes_in > before + RATE)


async def finish(bed, job, stop):
    stop.touch()
    status = await bed.client.wait(job)
    assert status.state == "succeeded", status.error
    assert status.tasks["source"].result == status.tasks["sink"].result
    return status


async def traffic(bed, name):
    return next(worker.traffic for worker in await bed.client.workers() if worker.name == name)


async def until_traffic(bed, name, condition):
    while not ((found := await traffic(bed, name)) and condition(found)):
        pass
    return found


@pytest.mark.slow
async def test_relays_join_die_and_drain_at_no_cost_to_the_stream(make_bed, tmp_path):
    bed, stop = await make_bed(rate=RATE), tmp_path / "stop"
    await bed.workers["r2"].stop()
    job = await bed.submit(stream(stop))
    await bed.until(job, has_relays("r1"))
    bed.links.set("a", "b", 0)
    await bed.start_worker("r2")
    await bed.until(job, has_relays("r1", "r2"))
    assert "runner started" not in [each["event"] for each in bed.workers["r1"].events]
    await bed.workers["r1"].stop(signal.SIGKILL)
    await until_it_flows(bed, job)
    await bed.start_worker("r1")
    await bed.client.drain("r2")
    await bed.until(job, has_relays("r1"))
    await until_it_flows(bed, job)
    status = await finish(bed, job, stop)
    assert (status.restarts, status.migrations, relays_used(status)) == (0, [], {"r1", "r2"})


@pytest.mark.slow
async def test_a_streams_relays_follow_its_end_when_that_moves(make_bed, tmp_path):
    bed, stop = await make_bed(shut_in=["b", "r1", "r2"]), tmp_path / "stop"
    await bed.start_worker("r3")
    tasks = scrambled_stream(stop)
    tasks["scramble"]["labels"] = {}
    tasks["sink"]["inputs"] = [{"from": "scramble", "via": {}}]
    job = await bed.submit(tasks, scheduler="static")
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    for worker, relays in (("a", ["r3"]), ("r1", ["a", "r3"]), ("r3", ["a"])):
        await bed.client.migrate(job, "scramble", worker)
        await bed.until(job, has_relays(*relays))
    with pytest.raises(RequestError, match="no task to move"):
        await bed.client.migrate(job, "sink.via", "a")
    stop.touch()
    assert_intact(status := await bed.client.wait(job))
    assert (status.restarts, status.aborted_migrations) == (0, [])


@pytest.mark.slow
async def test_an_only_relay_outlasts_a_drain_and_the_coordinator(make_bed, tmp_path):
    bed, stop = await make_bed("a", "b", "r1", shut_in=["a", "b"]), tmp_path / "stop"
    job = await bed.submit(stream(stop))
    await bed.until(job, has_relays("r1"))
    with pytest.raises(RequestError, match='its stream from "a" to "b" has no other path'):
        await bed.client.drain("r1")
    await bed.coordinator.stop(signal.SIGKILL)
    await bed.start_coordinator()
    await until_it_flows(bed, job)
    await bed.workers["r1"].stop(signal.SIGKILL)
    await bed.until(job, lambda status: 'worker "r1" is down' in (status.waiting_for or ""))
    await bed.start_worker("r1")
    assert (await finish(bed, job, stop)).restarts == 0


@pytest.mark.slow
async def test_via_may_be_added_or_removed_at_a_resume(make_bed, tmp_path):
    bed, stop, job = await make_bed("a", "b", "r1"), tmp_path / "stop", None
    for via in (None, RELAY, None):
        job = await bed.client.submit(
            bed.write("job.yaml", {"tasks": stream(stop, via)}),
            resume=job and (await bed.client.stop(job)).id,
        )
        assert not (await bed.until(job, lambda status: status.state == "running")).warnings
    await finish(bed, job, stop)


@pytest.mark.slow
async def test_relays_change_nothing_of_parallel_windows(make_bed, write, out):
    bed = await make_bed("a", "b", "r1", shut_in=["a", "b"])
    lines = "".join(f'{{"t": {1_700_000_000 + n}, "k": {n % 7}}}\n' for n in range(6000))
    options = {
        "by": ["k"],
        "values": {"n": "count()"},
        "window": {"size": "1000s", "time_field": "t"},
    }
    tasks = copy(write("events", lines), out / "counts", consumer="a")
    tasks["read"]["with"]["format"] = tasks["write"]["with"]["format"] = "jsonl"
    tasks["write"]["inputs"] = ["count"]
    tasks["count"] = {
        "uses": "aggregate",
        "with": options,
        "inputs": [{"from": "read", "via": RELAY}],
        "parallelism": 2,
        "worker": "b",
    }
    status = await bed.client.wait(await bed.submit(tasks))
    assert (status.error, status.warnings) == (None, [])
    assert relays_used(status) == {"r1"}
    counts = [int(line.rpartition(":")[2][:-1]) for line in (out / "counts").read_text().split()]
    assert (len(counts), sum(counts)) == (6 * 7, 6000)


@pytest.mark.slow
async def test_a_worker_that_does_not_listen_sends_receives_and_hands_over(make_bed, tmp_path):
    bed, stop = await make_bed(shut_in=["a", "r2"]), tmp_path / "stop"
    tasks = scrambled_stream(stop)
    tasks["relay"] = {"uses": "relay", "inputs": ["source"], "worker": "b"}
    job = await bed.submit(tasks, scheduler="static")
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    for worker in ("r2", "r1", "r2"):
        await bed.client.migrate(job, "scramble", worker)
    for name in ("a", "r2"):
        sockets = (
            each for process in bed.workers[name].family() for each in process.net_connections()
        )
        assert all(each.status != psutil.CONN_LISTEN for each in sockets)
    stop.touch()
    status = await bed.client.wait(job)
    assert_intact(status)
    assert (status.restarts, status.aborted_migrations) == (0, [])
    links = {(link.source, link.target): link for link in await bed.client.links(measure=True)}
    assert links["a", "r1"].bandwidth and links["r1", "a"].bandwidth  # noqa: PT018
    assert links["a", "r2"].error == "neither worker listens"


async def test_two_that_do_not_listen_talk_through_a_third(make_bed, source, out):
    bed = await make_bed("a", shut_in=["a", "b"])
    job = await bed.submit(copy(source, out / "copy"))
    await bed.start_worker("b")
    waiting_for = (await bed.client.status(job)).waiting_for
    assert 'a path between workers "a" and "b", which run with --no-listen' in waiting_for
    await bed.start_worker("r1")
    assert relays_used(await bed.client.wait(job)) == {"r1"}
    assert sha256(out / "copy") == sha256(source)


@pytest.mark.slow
async def test_run_emulates_relays_behind_one_uplink(cli, write, source, out):
    tasks = copy(source, out / "copy")
    tasks["write"]["inputs"] = [{"from": "read", "via": {"role": "relay"}}]
    network = {
        "links": [{"between": ["a", "b"], "down": True}],
        "uplinks": [{"worker": "a", "rate": source.stat().st_size / 2}],
    }
    files = write("p.yaml", {"tasks": tasks}), "--network", write("net.yaml", network)
    status = json.loads((await cli("run", *files, "--json")).out)
    assert (status["state"], status["elapsed"] > 1.9) == ("succeeded", True)
    assert sha256(out / "copy") == sha256(source)


@pytest.mark.slow
async def test_a_wrong_address_is_reported_and_waited_for(make_bed, write, source, out, cli):
    bed = await make_bed("a", shut_in=["a"])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"localhost:{deaf.getsockname()[1]}"
        await bed.start_worker("b", "--advertise", address)
        pipeline = {"tasks": copy(source, out / "copy"), "recovery": {"deadline": "1s"}}
        shown = await cli("submit", "--wait", write("copy.yaml", pipeline), env=bed.env)
    [waiting] = (line for line in shown.err.splitlines() if line.startswith("waiting for a conn"))
    assert f'worker "a" cannot reach worker "b" at {address}: ' in waiting
    assert "connection refused at 127.0.0.1" in waiting
    assert waiting.endswith(", check its --advertise and any firewall")
    assert f"it waited 1 s for {waiting.removeprefix('waiting for ')}" in shown.err
    assert (shown.code, (await bed.client.status("copy")).restarts) == (1, 0)


@pytest.mark.parametrize("wrong", ["a", "b"])
@pytest.mark.slow
async def test_a_wrong_address_is_reported_though_the_stream_works(make_bed, tmp_path, cli, wrong):
    bed = await make_bed(*{"a", "b"} - {wrong})
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        await bed.start_worker(wrong, f"--advertise={Address.of(deaf)}")
        job = await bed.submit(stream(tmp_path / "stop", via=None))
        [warning] = (await bed.until(job, lambda status: status.warnings)).warnings
        assert f'cannot reach worker "{wrong}" at {Address.of(deaf)}: connection refused' in warning
        (tmp_path / "stop").touch()
        assert (await bed.client.wait(job)).warnings == [warning]
    assert (await cli("workers", env=bed.env)).err == f"warning: {warning}\n"


@pytest.mark.slow
async def test_a_task_moves_between_two_workers_that_do_not_listen(make_bed, tmp_path):
    bed, stop = await make_bed(shut_in=["r1", "r2"]), tmp_path / "stop"
    tasks = scrambled_stream(stop)
    tasks["relay"] = {"uses": "relay", "inputs": ["source"], "worker": "b"}
    job = await bed.submit(tasks, scheduler="static")
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    for worker in ("r2", "r1", "r2"):
        await bed.client.migrate(job, "scramble", worker)
    stop.touch()
    assert_intact(status := await bed.client.wait(job))
    assert (status.restarts, status.aborted_migrations) == (0, [])


@pytest.mark.slow
async def test_a_receiver_is_reached_at_whichever_of_its_addresses_answers(make_bed, source, out):
    bed = await make_bed("a", shut_in=["a"])
    with socket.socket() as deaf, socket.create_server(("127.0.0.1", 0)) as free:
        deaf.bind(("127.0.0.1", 0))
        dead, live = addresses = tuple(str(Address.of(each)) for each in (deaf, free))
        free.close()
        await bed.start_worker(
            "b", f"--listen={live}", f"--advertise={dead}", f"--advertise={live}"
        )
        status = await bed.client.wait(await bed.submit(copy(source, out / "copy")))
    assert sha256(out / "copy") == sha256(source)
    assert [path.address for path in status.channels[0].paths if path.bytes_sent] == [live]
    assert (await bed.client.workers())[1].addresses == addresses


@pytest.mark.slow
async def test_ipv6_and_host_names(make_bed, source, out):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    bed = await make_bed("r1", listen="[::1]:0")
    await bed.start_worker("a")
    await bed.start_worker("b", "--listen", "localhost:0")
    assert (await bed.client.workers())[0].address.startswith("[::1]:")
    for ends in ("ab", "ba"):
        await bed.client.wait(await bed.submit(copy(source, out / ends, *ends)))
        assert sha256(out / ends) == sha256(source)


@pytest.mark.parametrize("capped", ["a", "b"])
@pytest.mark.slow
async def test_a_rate_cap_holds_for_all_of_a_workers_jobs(make_bed, write, out, capped):
    bed = await make_bed(*{"a", "b"} - {capped})
    await bed.start_worker(capped, "--max-rate", "4MB/s")
    source = write("source", bytes(4 * 10**6))
    jobs = [await bed.submit(copy(source, out / name), name) for name in ("one", "two")]
    ended = [await bed.client.wait(job) for job in jobs]
    assert max(each.submitted_at + each.elapsed for each in ended) - ended[0].submitted_at > 1.9
    assert sha256(out / "one") == sha256(out / "two") == sha256(source)
    assert (await until_traffic(bed, "a", lambda found: found.sent >= 8e6)).sent < 8.1e6
    assert (await until_traffic(bed, "b", lambda found: found.received >= 8e6)).received < 8.1e6


@pytest.mark.slow
async def test_a_spent_budget_ends_relaying_and_outlasts_the_daemon(make_bed, tmp_path, cli):
    bed, stop = await make_bed(rate=RATE, shut_in=["a", "b"]), tmp_path / "stop"
    for name in ("r1", "r2"):
        await bed.workers[name].stop()
    await bed.start_worker("r1", "--monthly-budget", "10MB")
    job = await bed.submit(stream(stop, via=None))
    status = await bed.until(job, lambda status: "budget" in (status.waiting_for or ""))
    assert status.waiting_for == 'next month, since worker "r1" has used its monthly budget'
    assert "monthly budget" in "\n".join((await bed.client.why(job)).lines)
    await bed.start_worker("r2")
    await bed.until(job, has_relays("r2"))
    assert (await finish(bed, job, stop)).restarts == 0

    await bed.workers["r1"].stop(signal.SIGTERM)
    await bed.start_worker("r1", "--monthly-budget", "1GB")
    counted = await until_traffic(bed, "r1", lambda found: found.monthly_budget == 10**9)
    assert 10e6 <= counted.sent + counted.received < 25e6
    assert "MB of 1.0 GB" in (await cli("workers", env=bed.env)).out


@pytest.mark.slow
async def test_a_copy_that_is_all_on_its_way_ends_though_it_spends_the_budget(make_bed, tmp_path):
    bed, source, target = await make_bed("a", "b", rate=1e5), tmp_path / "in", tmp_path / "out"
    source.write_bytes(os.urandom(200_000))  # one block, which the window takes at once
    await bed.workers["a"].stop()
    await bed.start_worker("a", "--monthly-budget", "100KB")
    job = await bed.submit(copy(source, target))
    await bed.until(job, lambda status: status.state == "succeeded")
    assert sha256(target) == sha256(source)
    await until_traffic(bed, "a", lambda found: found.is_spent)


@pytest.mark.slow
async def test_a_task_that_returns_while_it_is_paused_finishes(make_bed, tmp_path):
    bed, gate = await make_bed("a", "b", rate=1e5), tmp_path / "gate"
    await bed.workers["a"].stop()
    await bed.start_worker("a", "--monthly-budget", "100KB")
    tasks = stream(None, via=None)
    tasks["source"] |= {"uses": "usertasks:slow_to_return", "with": {"size": 200_000, "gate": gate}}
    job = await bed.submit(tasks)
    await bed.until(job, lambda status: "paused" in (status.tasks["source"].note or ""))
    gate.touch()
    status = await bed.until(job, lambda status: status.state == "succeeded")
    assert status.tasks["sink"].bytes_in == 200_000


@pytest.mark.slow
async def test_a_job_that_needs_no_link_does_not_wait_for_the_budget(make_bed, tmp_path):
    bed, stop = await make_bed("a", "b", rate=RATE), tmp_path / "stop"
    await bed.workers["b"].stop()
    await bed.start_worker("b", "--monthly-budget", "1MB")
    tasks = stream(stop, via=None)
    local = await bed.submit({name: task | {"worker": "b"} for name, task in tasks.items()})
    await bed.until(local, lambda status: status.state == "running")
    remote = await bed.submit(tasks, "remote")
    await bed.until(remote, lambda status: "budget" in (status.waiting_for or ""))
    assert (await bed.client.status(local)).waiting_for is None
    await finish(bed, local, stop)
