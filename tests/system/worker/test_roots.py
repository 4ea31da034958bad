"""`worker --root`, on real daemons."""

import os

import pytest

from streamgrid import RequestError
from tests.testbed.cluster import Bed


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "private").write_text("private\n")
    return tmp_path / "root"


def copy(source, target, **reading):
    return {
        "read": {"uses": "file.read", "with": {"path": source, **reading}, "worker": "a"},
        "write": {
            "uses": "file.write",
            "with": {"path": target},
            "inputs": ["read"],
            "worker": "a",
        },
    }


@pytest.mark.slow
async def test_a_worker_keeps_to_its_root_and_runs_no_code(tmp_path, root):
    (root / "in").write_text("data")
    (root / "way-out").symlink_to(tmp_path)
    (config := tmp_path / "a.yaml").write_text("roots: [root]")
    async with Bed(tmp_path, {"a": {}, "b": {}}, flags={"a": [f"--config={config}"]}) as bed:
        await bed.workers["a"].logged("tasks keep to the roots, and none may run code")
        status = await bed.client.wait(await bed.submit(copy(root / "in", root / "copy")))
        assert (status.error, (root / "copy").read_text()) == (None, "data")

        with pytest.raises(RequestError, match=f'"write" has .* --root folders: {root}$'):
            await bed.submit(copy(root / "in", root / "../copy"))
        status = await bed.client.wait(await bed.submit(copy(root / "way-out/private", root / "x")))
        assert f"way-out/private leads outside the worker's --root folders: {root}" in status.error
        assert sorted(os.listdir(root)) == ["copy", "in", "way-out"]

        pipe = await bed.start_pipe("--source-command=echo piped", "--output", tmp_path / "piped")
        assert await pipe.exited() == 0, pipe.err
        assert (tmp_path / "piped").read_text() == "piped\n"

        run = {"uses": "exec", "with": {"command": ["true"]}, "worker": "a"}
        job = await bed.submit({"run": run})
        await bed.until(job, lambda status: "does not allow exec" in (status.waiting_for or ""))


async def test_a_root_that_is_not_a_folder_stops_the_worker(cli, no_cluster):
    outcome = await cli("worker", "--name=a", "--root=missing", env=no_cluster)
    assert (outcome.code, outcome.err.strip()) == (2, "--root missing is not a folder; create it")
