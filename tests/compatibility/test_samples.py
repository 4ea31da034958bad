"""What an earlier version stored opens whole in this one."""

import gzip
import json
import shutil
import tarfile
import zlib
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest
from msgspec.structs import replace

from streamgrid import AsyncClient, RequestError
from streamgrid.client.validation import load
from streamgrid.coordinator.storage.checkpoint_store import CheckpointStore
from streamgrid.coordinator.storage.job_store import JobStore
from streamgrid.deploy import started_daemons
from streamgrid.protocol import value_codec
from streamgrid.protocol.checkpoints import StateHandle
from streamgrid.runner.state.large_state import EncodedState, StateAssembler
from streamgrid.spooling.spool import Spool
from streamgrid.state_dir import default_state_dir
from streamgrid.tasks.folder.events import Receipt
from streamgrid.tasks.folder.source.removal import Ledger, Remover
from streamgrid.worker import monthly_traffic
from streamgrid.worker.config import WorkerConfig
from tests.compatibility import cuts, saves, syncs
from tests.compatibility.job.keyed_tasks import BLOCKS, block
from tests.compatibility.sample import DAEMON, JOB, LARGE, SAMPLES, SPOOLED
from tests.testbed.cluster import Bed
from tests.testbed.conversation import converse

WITH_RELAY_TASKS = pytest.mark.parametrize("old", ["0.1-via", "database-2-via"])
WITH_SYNCS = pytest.mark.parametrize(
    "sync", sorted(SAMPLES.glob("*/sync")), ids=lambda at: at.parent.name
)


@pytest.fixture(params=sorted(each.parent.name for each in SAMPLES.glob("*/spool")))
def sample(request, tmp_path):
    return shutil.copytree(SAMPLES / request.param, tmp_path / "sample")


@pytest.fixture
def bed(sample, tmp_path):
    return bed_from(sample, tmp_path, {"a": {}})


async def test_a_client_token_keeps_its_grants(tmp_path):
    async with bed_from(SAMPLES / "0.2", tmp_path, {}) as bed:
        token_file = SAMPLES / "0.2/client.token"
        async with AsyncClient(bed.address, token_file=token_file) as client:
            assert [each.name for each in await client.workers()] == ["a", "b"]
            with pytest.raises(RequestError, match=r"its grants are a:/srv/in, b:/srv/out:ro$"):
                await client.submit(JOB / "pipeline.yaml", variables={"NAME": "refused"})


def bed_from(sample, folder, workers):
    bed = Bed(folder, workers)
    bed.token = (sample / "cluster.token").read_text()
    shutil.copytree(sample / "coordinator", bed.state_dir / "coordinator")
    return bed


async def test_an_active_job_and_a_stopped_one_go_on_under_the_same_tokens(sample, bed):
    async with bed:
        await bed.start_worker("b", f"--token-file={sample / 'worker.token'}")
        assert await bed.client.decisions("stopped")
        assert "source starts on a" in [line.text async for line in bed.client.logs("stopped")]
        active = await bed.client.wait("active")
        job = await bed.client.submit(
            JOB / "pipeline.yaml", variables={"NAME": "stopped"}, resume="stopped"
        )
        await bed.client.wait(job)
        ended = [await bed.client.wait(each.id) for each in await bed.client.jobs()]

    whole = [each for each in ended if each.state != "stopped"]
    assert len(whole) == len(ended) - 1 >= 2
    for status in whole:
        assert_whole(status)
    assert "pack" in [move.task for move in active.migrations]
    assert len(active.recoveries) > 1


@WITH_RELAY_TASKS
@pytest.mark.slow
async def test_jobs_that_had_relay_tasks_go_on_without_them(tmp_path, old):
    workers = {"a": {}, "b": {}, "r1": {"role": "relay"}}
    async with bed_from(SAMPLES / old, tmp_path, workers) as bed:
        cancelled = await bed.client.status("cancelled")
        active = await bed.client.wait("active")
        job = await bed.client.submit(
            JOB / "via.yaml", variables={"NAME": "stopped"}, resume="stopped"
        )
        resumed = await bed.client.wait(job)

    assert_whole(active)
    assert_whole(resumed)
    assert (cancelled.state, resumed.warnings) == ("cancelled", [])
    assert cancelled.tasks.keys() == active.tasks.keys() == resumed.tasks.keys()
    assert [move.task for move in active.migrations] == ["sum.via"]


@WITH_RELAY_TASKS
async def test_a_job_that_had_relay_tasks_is_wired_as_its_pipeline_is_now(tmp_path, old):
    def streams(task):
        wiring = task.wiring
        return task.inputs, wiring.routes, wiring.shares, wiring.lineages, wiring.ticks

    store = JobStore(Path(shutil.copy(SAMPLES / old / "coordinator/coordinator.db", tmp_path)), 9)
    await store.open()
    stored = (await store.find_job("active")).spec.tasks
    addresses = {worker.name: len(worker.addresses) for worker in await store.workers()}
    await store.close()

    fresh = load(JOB / "via.yaml", local=False, variables={"NAME": "active"}).spec.tasks
    for name, task in fresh.items():
        assert streams(stored[name]) == streams(task)
        assert task.via.items() <= stored[name].via.items()
    assert addresses == {"a": 0, "b": 0, "r1": 1, "r2": 1}


@pytest.mark.parametrize(
    ("old", "many", "one"),
    [
        ("0.1-aggregates", 2, 1),
        ("0.1-aggregates", 3, 2),
        ("0.1-aggregates", 1, 1),
        ("0.2/aggregates", 2, 1),
        ("0.2/aggregates", 3, 2),
    ],
)
@pytest.mark.slow
async def test_every_kind_of_aggregate_goes_on_with_any_parallelism(tmp_path, old, many, one):
    async with bed_from(SAMPLES / old, tmp_path, {"a": {}}) as bed:
        assert "combined.partial.1" in (await bed.client.status("aggregates")).tasks
        variables = {"MANY": str(many), "ONE": str(one)}
        job = await bed.client.submit(
            JOB / "aggregates.yaml", variables=variables, resume="aggregates"
        )
        status = await bed.client.wait(job)

    assert (status.state, status.warnings) == ("succeeded", []), status.error
    assert status.tasks["source"].result == (600, True)
    overall = table_of([range(1000)])
    assert {name: task.result for name, task in status.tasks.items() if "of_" in name} == {
        "of_combined": [(host, count, 2 * total) for host, count, total, _ in overall],
        "of_overall": overall,
        "of_alone": overall,
        "of_sessions": overall,
        "of_brief": table_of([[n] for n in range(1000)]),
        "of_sliding": table_of(
            [range(max(start, 0), min(start + 400, 1000)) for start in range(-200, 1000, 200)]
        ),
    }


@pytest.mark.parametrize("keyed", sorted(SAMPLES.glob("*/keyed")), ids=lambda at: at.parent.name)
@pytest.mark.slow
async def test_keyed_state_and_a_backlog_go_on(tmp_path, keyed):
    bed = bed_from(keyed, tmp_path, {"a": {}, "b": {}})
    with tarfile.open(keyed / "spools.tar.xz") as archive:
        archive.extractall(spools := bed.state_dir / "workers/a/spools", filter="data")
    checkpoint, states = await with_spools_in(spools, bed.state_dir / "coordinator/checkpoints")
    assert len(checkpoint.snapshots["remember"].keyed.files) > 1
    assert 0 < states["feed.backlog"]["head"] < states["feed.backlog"]["end"]

    async with bed:
        status = await bed.client.wait(await bed.client.submit(JOB / "keyed.yaml", resume="keyed"))

    assert status.state == "succeeded", status.error
    totals = {host: total for host, _, total, _ in table_of([range(1000)])}
    assert status.tasks["remember"].result == (totals, 799, b"changed")
    assert status.tasks["record"].result == zlib.crc32(b"".join(map(block, range(BLOCKS))))


async def with_spools_in(spools, checkpoints):
    """Rewrites the paths in the latest checkpoint. Returns it, and the states that had one."""
    latest = max(checkpoints.glob("*/*.checkpoint"), key=lambda path: int(path.stem))
    store, states = CheckpointStore(checkpoints), {}
    (checkpoint,) = await store.load(latest.parent.name, [int(latest.stem)])
    for name in ("feed.live", "feed.backlog"):
        (assembler := StateAssembler()).feed(checkpoint.snapshots[name].state.data)
        state = states[name] = assembler.finish()
        state["spool"] = str(spools / Path(state["spool"]).name)
        data = b"".join(EncodedState(state).chunks())
        handle = StateHandle(len(data), zlib.crc32(data), data)
        checkpoint.snapshots[name] = replace(checkpoint.snapshots[name], state=handle)
    await store.keep(latest.parent.name, checkpoint)
    return checkpoint, states


def table_of(windows):
    groups = [(f"h{h}", [n for n in each if n % 7 == h]) for each in windows for h in range(7)]
    return sorted((host, len(ns), sum(ns), max(ns)) for host, ns in groups if ns)


def assert_whole(status):
    assert status.state == "succeeded", status.error
    tasks = status.tasks
    assert tasks["source"].result == (600, True)
    windows = [range(start, min(start + 400, 1000)) for start in (0, 400, 800)]
    assert tasks["collect"].result == table_of(windows)
    text = "time,host,bytes\r\n" + "".join(f"{n},h{n % 7},{n}\r\n" for n in range(1000))
    assert tasks["sum"].result == {"crc32": zlib.crc32(text.encode()), "length": len(text)}
    hosts = [(f"h{h}", range(h, 1000, 7)) for h in range(7)]
    assert tasks["recollect"].result == [(h, len(ns), 2 * sum(ns)) for h, ns in hosts]


def test_a_large_state(sample):
    assembler = StateAssembler()
    assembler.feed(gzip.decompress((sample / "large.state.gz").read_bytes()))
    assert assembler.finish() == LARGE


@pytest.mark.parametrize(
    "file", sorted(SAMPLES.glob("*/saves/*")), ids=lambda file: f"{file.parts[-3]}-{file.name}"
)
async def test_a_saved_task_ends_as_if_it_had_never_stopped(file, tmp_path):
    plan, whole, resumed = saves.PLANS[file.name], tmp_path / "whole", tmp_path / "resumed"
    plan.set_up(whole)
    expected = await saves.run_to_end(plan, whole)

    emitted, rest = await saves.resume(plan, resumed, file.read_bytes())

    assert rest == expected[emitted:]
    assert saves.meanings(resumed) == saves.meanings(whole)


def test_video_is_cut_as_if_the_cutter_had_never_stopped(sample):
    stored = value_codec.decode((sample / "video.save").read_bytes())
    rest = cuts.run_to_end(stored["state"], stored["video"][stored["taken"] :])
    assert rest == cuts.run_to_end({}, stored["video"])[stored["emitted"] :] != []


@WITH_SYNCS
def test_the_files_in_a_journal_get_their_receipts(sync, tmp_path):
    source, copy = syncs.fill(tmp_path / "source"), syncs.fill(tmp_path / "copy")
    syncs.restore_journal(sync, source, copy)
    done = converse(source, copy, has_receipts=True)
    assert done.receipts == [
        Receipt(name, len(data), sha256(data).digest()) for name, data in syncs.FILES.items()
    ]
    assert (done.tally.sent_bytes, list(copy.glob(".*"))) == (0, [])


@WITH_SYNCS
def test_a_ledger_still_says_what_a_destination_has(sync, tmp_path):
    ledger = Ledger(Path(shutil.copy(sync / "removals.ledger1", tmp_path)), "run", 2)
    with closing(Remover(None, b"$SOURCE", ledger)) as remover:
        remover.begin("$DESTINATION")
        for name, data in syncs.FILES.items():
            assert remover.earlier_state(name, "$IDENTITY") == (len(data), 0)


def test_a_spool(sample):
    assert Spool(sample / "spool", 2**20).read(0, 100) == SPOOLED


def test_a_count_of_traffic(sample):
    stored = json.loads((sample / "traffic.json").read_text())
    assert (
        monthly_traffic.TrafficCount(sample / "traffic.json", WorkerConfig())._total.sent
        == stored["sent"]
        > 0
    )


def test_a_list_of_started_daemons(sample):
    default_state_dir("started").mkdir(parents=True)
    shutil.copy(sample / "started.json", default_state_dir("started"))
    assert [entry.daemons for entry in started_daemons.entries()] == [[DAEMON]]
