"""`why` on real daemons, with each kind of limit made on purpose."""

import asyncio
import json
import re

import pytest

from streamgrid.emulation.scenario import Conditions
from tests.testbed.cluster import MBIT_100, PATIENCE, RELAY, Bed
from tests.testbed.kernel import KernelBed, why_unavailable
from tests.testbed.stream import NOISE, PLAIN, TIMED, Stream

QUIET = {"uses": "workloads:paced", "with": {"rate": "20KB/s"}}
CRUNCH = {"uses": "workloads:crunch", "with": {"rate": "1MB/s"}}
SLOW_SINK = TIMED | {"with": {"rate": "1MB/s"}}
KERNEL = pytest.param(KernelBed, marks=pytest.mark.slow, id="kernel")


@pytest.fixture(params=[pytest.param(Bed, id="emulator"), KERNEL])
async def stream(request, tmp_path):
    if request.param is KernelBed and (reason := why_unavailable()):
        pytest.skip(reason)
    workers = {"a": {}, "b": {}, "r1": RELAY}
    async with request.param(tmp_path, workers, Conditions(MBIT_100 / 2)) as bed:
        yield Stream(bed, tmp_path / "stop", {})


async def settled(stream, **expected):
    """Windows take a moment to fill. Then the answer must hold, and not just come up by chance."""
    seen = []
    async with asyncio.timeout(PATIENCE):
        while len(seen) < 6:
            explanation = await stream.bed.client.why(stream.job)
            limit = explanation.limit
            fits = limit and all(getattr(limit, key) == expected[key] for key in expected)
            seen = [*seen, explanation] if fits else []
            await asyncio.sleep(0.3)
    return seen[-1].limit, "\n".join(seen[-1].lines)


async def until_told(bed, words):
    async with asyncio.timeout(PATIENCE):
        while words not in (text := "\n".join((await bed.client.why("job")).lines)):
            await asyncio.sleep(0.1)
    return text


async def test_a_quiet_source(stream):
    await stream.start(QUIET)
    limit, text = await settled(stream, kind="source", task="source", worker="a")
    assert limit.flow < 25_000
    assert "no move would help" in text


@pytest.mark.slow
async def test_each_link_in_turn_and_then_no_path(stream, cli):
    links = stream.bed.links
    links.set("a", "r1", 500_000)
    await stream.start()
    limit, text = await settled(stream, kind="link", source="a", target="r1", connected=True)
    assert 0 < limit.flow < 1_000_000
    assert "another worker on a better path, labelled role=relay" in text
    assert "scheduler adaptive" in text
    printed = json.loads((await cli("why", "job", "--json", env=stream.bed.env)).out)["limit"]
    assert (printed["kind"], printed["from"], printed["to"]) == ("link", "a", "r1")

    links.set("a", "r1", MBIT_100)
    links.set("r1", "b", 500_000)
    await settled(stream, kind="link", source="r1", target="b", connected=True)
    links.set("r1", "b", 0)
    _, text = await settled(stream, kind="link", source="r1", target="b", flow=0)
    assert "firewalls" in text


@pytest.mark.slow
async def test_a_path_that_never_worked(stream):
    stream.bed.links.set("r1", "b", 0)
    await stream.start(QUIET, relay=PLAIN | {"worker": "r1"})
    _, text = await settled(stream, kind="link", source="r1", target="b", connected=False)
    assert "limit: no path from r1 to b" in text


@pytest.mark.slow
async def test_a_task_that_computes(stream):
    await stream.start(NOISE, crunch=CRUNCH)
    _, text = await settled(stream, kind="cpu", task="crunch", worker="r1")
    assert 'more `parallelism` for "crunch"' in text


@pytest.mark.slow
async def test_paths_are_shown_while_a_job_runs_and_add_up_to_all_of_it_afterwards(make_bed, cli):
    bed = await make_bed(rate=2e6)
    source = NOISE | {"with": {"until": bed.folder / "stop"}, "worker": "a"}
    sink = {"uses": "checksum", "inputs": [{"from": "source", "via": RELAY}], "worker": "b"}
    job = await bed.submit({"source": source, "sink": sink})
    assert "  via r1: " in await until_told(bed, "paths: 3 of 3 in use")
    assert [each.relaying for each in await bed.client.workers()] == [(), (), ("job",), ("job",)]
    (bed.folder / "stop").touch()
    await bed.client.wait(job)
    status = json.loads((await cli("status", job, "--json", env=bed.env)).out)
    [channel] = status["channels"]
    assert [path["relay"] for path in channel["paths"]] == [None, "r1", "r2"]
    sent = sum(path["bytes_sent"] - path["bytes_resent"] for path in channel["paths"])
    assert 0 <= sent - status["tasks"]["sink"]["bytes_in"] < 50_000


@pytest.mark.slow
async def test_a_slow_sink(stream):
    await stream.start(sink=SLOW_SINK)
    limit, _ = await settled(stream, kind="sink", task="sink", worker="b")
    assert 0 < limit.flow < 2e6


@pytest.mark.slow
async def test_a_job_that_is_pending_or_over(make_bed, cli):
    bed = await make_bed("a")
    await bed.submit({"it": QUIET | {"with": {"rate": 100, "until": "x"}, "worker": "nowhere"}})
    told = await cli("why", "job", env=bed.env)
    assert told.code == 0
    assert 'waiting for worker "nowhere" to join' in told.out
    await bed.client.cancel("job")
    explanation = await bed.client.why("job")
    assert (explanation.state, explanation.limit, len(explanation.lines)) == ("cancelled", None, 1)
    assert (await cli("why", "jbo", env=bed.env))[::2] == (
        1,
        'there is no job "jbo"; did you mean "job"?\n',
    )


@pytest.mark.slow
async def test_another_job_with_the_same_task_names_is_seen_on_the_link(make_bed):
    bed = await make_bed("a", "b", rate=1e6)
    source = NOISE | {"with": {"until": "never"}, "worker": "a"}
    tasks = {"source": source, "sink": TIMED | {"inputs": ["source"], "worker": "b"}}
    for name in ("job", "twin"):
        await bed.submit(tasks, name)
    await until_told(bed, "of other streams")


@pytest.mark.parametrize(
    ("work", "advice"),
    [
        ({"uses": "compress", "with": {"level": 19}}, "would help: a faster core"),
        ({"uses": "exec", "with": {"command": ["sleep", "600"]}}, "`segment` and `parallelism`"),
    ],
    ids=["compress", "exec"],
)
@pytest.mark.slow
async def test_parallelism_is_not_advised_where_it_would_be_refused(make_bed, work, advice):
    bed = await make_bed("a")
    source = {"uses": "workloads:prose", "with": {"until": "never"}}
    work = work | {"inputs": ["source"], "worker": "a"}
    await bed.submit({"source": source, "work": work, "sink": TIMED | {"inputs": ["work"]}})
    text = await until_told(bed, advice)
    assert '"work"' in text
    assert "more `parallelism`" not in text


@pytest.mark.slow
async def test_no_cpu_figure_is_given_for_a_command_at_an_end(make_bed):
    bed = await make_bed("a")
    source = {"uses": "exec", "with": {"command": ["sh", "-c", "while :; do :; done"]}}
    await bed.submit({"source": source, "sink": TIMED | {"inputs": ["source"]}})
    text = await until_told(bed, 'limit: source "source"')
    assert "cores" not in text
    assert "would help: a faster command" in text


def is_standing_still(limit):
    """Whether the last of the data has left the figures."""
    return limit and limit.connected and limit.flow == 0


@pytest.mark.slow
@pytest.mark.parametrize("spent", ["a", "b"], ids=["sender", "receiver"])
async def test_a_spent_budget_is_named_for_as_long_as_it_pauses_a_stream(make_bed, spent):
    bed = await make_bed("a", "b", rate=2e6)
    await bed.workers[spent].stop()
    await bed.start_worker(spent, "--monthly-budget=1MB")
    source = NOISE | {"with": {"until": "never"}, "worker": "a"}
    await bed.submit({"source": source, "sink": TIMED | {"inputs": ["source"], "worker": "b"}})
    await bed.until("job", lambda status: "next month" in (status.waiting_for or ""))
    async with asyncio.timeout(PATIENCE):
        while not is_standing_still((explanation := await bed.client.why("job")).limit):
            await asyncio.sleep(0.1)
    limit, text = explanation.limit, "\n".join(explanation.lines)
    assert (limit.source, limit.target) == ("a", "b")
    assert f'from "source" to "sink" is paused, since {spent} has used its monthly budget' in text
    assert f"would help: a larger --monthly-budget on {spent}" in text


@pytest.mark.slow
async def test_a_hung_command_is_timed_wherever_it_stands(make_bed):
    def command(*words, **keys):
        return {"uses": "exec", "with": {"command": words}, **keys}

    bed = await make_bed("a")
    read = {"uses": "file.read", "with": {"path": bed.write("line", "x\n")}, "worker": "a"}
    job = await bed.submit(
        {
            "source": command("sh", "-c", "echo x; sleep 600"),
            "idle": command("cat", inputs=["source"]),
            "read": read,
            "filter": command("sleep", "600", inputs=["read"]),
            "sink": command("sleep", "600", inputs=["source"]),
            "starved": command("cat", inputs=["filter"]),
            "sum": {"uses": "checksum", "inputs": ["starved"]},
        }
    )

    def silent(status):
        return {name for name, task in status.tasks.items() if "silent for" in (task.note or "")}

    status = await bed.until(job, lambda status: len(silent(status)) >= 3)
    assert silent(status) == {"source", "filter", "sink"}
    text = "\n".join((await bed.client.why(job)).lines)
    for name in silent(status):
        assert re.search(rf'the command of task "{name}" on a has been silent for \d+ s', text)
    assert "would help: finding what the command of" in text
