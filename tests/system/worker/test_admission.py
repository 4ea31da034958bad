"""What decides where a task can run beyond labels: --allow and requires. Also include."""

import json
import signal

import pytest

from streamgrid import RequestError
from tests.testbed.cluster import RELAY, assert_intact, copy_through_relay, scrambled_stream
from tests.testbed.files import same_content

LOOKUP = """
from pathlib import Path
from streamgrid import task

@task
async def it(ctx):
    import rare
    return rare.WORD + (Path(__file__).parent / "tables" / "the table.txt").read_text()
"""


def install(folder, version):
    (info := folder / f"rare_thing-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: rare-thing\nVersion: {version}\n")
    (folder / "rare.py").write_text("WORD = 'found '")


async def start_with_own_packages(bed, name):
    (site := bed.folder / f"site-{name}").mkdir(exist_ok=True)
    await (await bed.spawn("worker", "--name", name, PYTHONPATH=str(site))).logged("joined")
    return site


@pytest.mark.slow
async def test_a_worker_gets_only_the_types_that_it_allows(make_bed, cli, source, out):
    bed = await make_bed("b")
    await bed.start_worker("a", "--allow=file.*")
    await bed.start_worker("r1", "--label=role=relay", "--allow=relay,compress")
    tasks = copy_through_relay(source, out / "copy")
    tasks["sum"] = {"uses": "checksum", "inputs": ["read"], "labels": RELAY}
    job = await bed.submit(tasks, scheduler="static")
    told = '"r1" does not allow checksum, but only relay, compress'
    assert told in (await bed.client.status(job)).waiting_for
    await bed.start_worker("r2", "--label=role=relay", "--allow=checksum")
    status = await bed.client.wait(job)
    assert (status.tasks["relay"].worker, status.tasks["sum"].worker) == ("r1", "r2")
    assert await same_content(source, out / "copy")

    typo = await cli("worker", "--name=r3", "--allow=realy", env=bed.env)
    assert (typo.code, 'did you mean "relay"' in typo.err) == (2, True)


async def test_a_task_cannot_be_moved_to_a_worker_that_refuses_it(make_bed):
    bed = await make_bed("a")
    await bed.start_worker("strict", "--allow=relay")
    noise = {"uses": "workloads:paced", "with": {"rate": 1000, "until": "never"}}
    job = await bed.submit({"it": noise})
    await bed.until(job, lambda status: status.tasks["it"].state == "running")
    with pytest.raises(RequestError, match='"strict" does not allow workloads:paced'):
        await bed.client.migrate(job, "it", "strict")


@pytest.mark.slow
async def test_a_job_goes_where_its_packages_are_and_takes_its_files(make_bed, cli, write):
    bed = await make_bed("a")
    install(await start_with_own_packages(bed, "old"), "1.0")
    site = await start_with_own_packages(bed, "new")
    write("lookup.py", LOOKUP)
    write("tables/the table.txt", "it")
    pipeline = {"requires": ["Rare.Thing>=2"], "include": ["tables"]}
    job = await bed.submit({"it": {"uses": "lookup:it"}}, **pipeline)
    assert '"a" lacks Rare.Thing>=2' in (await bed.client.status(job)).waiting_for

    checked = await cli("validate", "job.yaml", "--cluster", "--json", env=bed.env)
    assert checked.code == 1
    assert 'worker "old", which lacks Rare.Thing>=2 (it has 1.0)' in checked.err
    assert json.loads(checked.out)["tasks"]["it"]["unable"].keys() == {"a", "old", "new"}
    local = await cli("run", "job.yaml")
    assert (local.code, "lacks Rare.Thing>=2" in local.err) == (2, True)

    install(site, "2.1")
    it = (await bed.client.wait(job)).tasks["it"]
    assert (it.worker, it.result) == ("new", "found it")
    checked = await cli("validate", "job.yaml", "--cluster", "--json", env=bed.env)
    assert (checked.code, json.loads(checked.out)["tasks"]["it"]["able"]) == (0, ["new"])


@pytest.mark.slow
async def test_a_command_finds_included_files(make_bed, write, out):
    bed = await make_bed("a")
    write("greeting.txt", "hello")
    command = ["sh", "-c", 'cat "$STREAMGRID_FILES/greeting.txt"']
    tasks = {
        "say": {"uses": "exec", "with": {"command": command}, "worker": "a"},
        "keep": {
            "uses": "file.write",
            "with": {"path": out / "f"},
            "inputs": ["say"],
            "worker": "a",
        },
    }
    status = await bed.client.wait(await bed.submit(tasks, include=["*.txt"]))
    assert (status.error, (out / "f").read_text()) == (None, "hello")


@pytest.mark.slow
@pytest.mark.parametrize("lack", ["does not allow relay", "lacks rare-thing"])
async def test_a_pinned_task_waits_for_a_worker_that_comes_back_unfit(make_bed, lack):
    bed = await make_bed("a", "b")
    install(site := bed.folder / "site", "1.0")

    async def start(*flags, **env):
        worker = await bed.spawn("worker", "--name=r1", "--label=role=relay", *flags, **env)
        await worker.logged("joined")
        return worker

    worker = await start(PYTHONPATH=str(site))
    tasks = scrambled_stream(bed.folder / "stop")
    tasks["relay"] |= {"worker": "r1", "labels": {}, "requires": ["rare-thing"]}
    tasks["scramble"] |= {"worker": "b", "labels": {}}
    job = await bed.submit(tasks, scheduler="static")
    await bed.until(job, lambda status: status.checkpoint)
    await worker.stop(signal.SIGKILL)
    worker = await (start("--allow=checksum", PYTHONPATH=str(site)) if "allow" in lack else start())
    await bed.until(job, lambda status: f'"r1" {lack}' in (status.waiting_for or ""))
    await worker.stop()
    await start(PYTHONPATH=str(site))
    (bed.folder / "stop").touch()
    assert_intact(await bed.client.wait(job))
