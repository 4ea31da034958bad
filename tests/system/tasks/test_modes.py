"""A source's permissions reach every file that is made of it."""

import os

import pytest

from streamgrid import run_async
from tests.testbed.cluster import CRAWL


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}


async def test_copies_and_rejects_are_as_closed_as_what_went_into_them(write, out):
    write("secret", '{"n": 1}\nbad\n').chmod(0o600)
    write("public", '{"n": 2}\n')
    pipeline = """tasks:
      secret: {uses: file.read, with: {path: secret, format: jsonl}, on_error: skip, worker: a,
               rejects: out/rejects}
      public: {uses: file.read, with: {path: public, format: jsonl}, worker: a}
      both: {uses: filter, with: {where: n}, inputs: [secret, public], parallelism: 2}
      mixed: {uses: file.write, with: {path: out/mixed, format: csv}, inputs: [both], worker: b}
      open: {uses: file.write, with: {path: out/open, format: csv}, inputs: [public]}
      told: {uses: file.write, with: {path: out/told, format: csv, mode: 0o640}, inputs: [both]}
      command: {uses: exec, with: {command: [echo, hello]}}
      printed: {uses: file.write, with: {path: out/printed}, inputs: [command]}
    """
    await run_async(write("p.yaml", pipeline))
    private = dict.fromkeys(["rejects", "mixed", "printed"], 0o600)
    assert modes(out) == private | {"open": 0o644, "told": 0o640}


@pytest.mark.slow
async def test_what_a_pipe_writes(make_bed, write, out):
    bed = await make_bed("a", "b")
    for mode in (0o600, 0o644):
        (source := write("source", "data")).chmod(mode)
        with source.open("rb") as file:
            pipe = await bed.start_pipe("--output", out / f"{mode:o}", stdin=file)
        assert await pipe.exited() == 0, pipe.err
    for name, flags in {"printed": (), "told": ("--mode", "664")}.items():
        pipe = await bed.start_pipe("--source-command=echo data", "--output", out / name, *flags)
        assert await pipe.exited() == 0, pipe.err
    assert modes(out) == {"600": 0o600, "644": 0o644, "printed": 0o600, "told": 0o664}


@pytest.mark.slow
async def test_a_restart_remembers_that_a_source_was_private(make_bed, write, long_source, out):
    """The private file has been read to its end before the checkpoint."""
    bed = await make_bed("a", "b", rate=CRAWL)
    (secret := write("secret", "data")).chmod(0o600)
    reads = {
        name: {"uses": "file.read", "with": {"path": path}, "worker": "a"}
        for name, path in {"secret": secret, "public": long_source}.items()
    }
    sink = {"uses": "file.write", "with": {"path": out / "copy"}, "inputs": [*reads], "worker": "b"}
    job = await bed.submit(reads | {"write": sink}, recovery={"checkpoint_every": "100ms"})
    early = await bed.until(
        job, lambda status: status.checkpoint and status.tasks["write"].bytes_in
    )
    await bed.until(job, lambda status: status.checkpoint.number > early.checkpoint.number)
    assert set(modes(out).values()) == {0o600}
    bed.workers["b"].runners()[0].kill()
    bed.links.open_all()
    status = await bed.client.wait(job)
    assert (status.state, status.restarts, modes(out)) == ("succeeded", 1, {"copy": 0o600})


async def test_an_empty_file_can_be_done_without(write, out):
    write("empty", "")
    write("out/old", "stale")
    tasks = {"read": {"uses": "file.read", "with": {"path": "empty"}}}
    for name, kept in {"old": False, "new": False, "kept": True}.items():
        options = {"path": out / name, "if_exists": "replace", "keep_empty": kept}
        tasks[name] = {"uses": "file.write", "with": options, "inputs": ["read"]}
    status = await run_async(write("p.yaml", {"tasks": tasks}))
    assert (modes(out), status.tasks["old"].result) == ({"kept": 0o644}, None)
