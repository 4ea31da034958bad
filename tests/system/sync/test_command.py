"""`streamgrid sync`, and the same from Python."""

import asyncio
import json
from hashlib import sha256

import pytest

import streamgrid
from tests.testbed.trees import contents, make, snapshot


async def test_a_dry_run_foretells_a_sync_between_two_workers(
    make_bed, cli, folder, copy, tmp_path
):
    bed, receipts = await make_bed("a", "b"), tmp_path / "receipts"
    before = snapshot(make(copy, {"extra": b""}))
    command = "sync", f"a:{folder}", f"b:{copy}", "--delete", "--receipts", receipts
    foretold = await cli(*command, "--dry-run", env=bed.env)
    assert (foretold.code, snapshot(copy), receipts.exists()) == (0, before, False)
    assert {"send   in/b", "mkdir  in", "delete extra"} <= {*foretold.out.splitlines()}
    assert "would send 4 files (11 B), delete 1" in foretold.err

    done = await cli(*command, "--json", "--itemize", env=bed.env)
    assert (done.code, snapshot(copy)) == (0, snapshot(folder))
    [result] = json.loads(done.out)["destinations"]
    totals = {"ok": True, "files": 4, "sent": 4, "sent_bytes": 11, "deleted": 1, "problems": []}
    assert totals.items() <= result.items()
    assert len(result["changes"]) == len(foretold.out.splitlines())
    lines = map(json.loads, receipts.read_text().splitlines())
    assert {(x["name"], x["size"], x["sha256"], x["destination"]) for x in lines} == {
        (name, len(data), sha256(data).hexdigest(), f"b:{copy}")
        for name, data in {"a": b"first", "in/b": b"second", "\udcff": b""}.items()
    }


@pytest.mark.slow
async def test_a_local_folder_goes_to_a_worker_and_back(make_bed, cli, folder, copy, second):
    bed = await make_bed("b")
    assert await cli("sync", "-q", "./folder", f"b:{copy}", env=bed.env) == (0, "", "")
    assert (await cli("sync", f"b:{copy}", second, env=bed.env)).code == 0
    assert snapshot(second) == snapshot(folder)
    assert [worker.name for worker in await bed.client.workers()] == ["b"]


@pytest.mark.slow
async def test_a_problem_stops_nothing_else_and_is_the_exit_status(
    make_bed, cli, folder, copy, second
):
    bed = await make_bed("a", "b")
    make(copy, {"a": {"in the way": b""}})
    done = await cli("sync", f"a:{folder}", f"b:{copy}", f"b:{second}", "--json", env=bed.env)
    troubled, fine = json.loads(done.out)["destinations"]
    assert (done.code, troubled["ok"], troubled["error"], fine["ok"]) == (1, False, None, True)
    assert [each["path"] for each in troubled["problems"]] == ["a"]
    assert f'b:{copy}: "a" cannot be written' in done.err
    assert contents(copy) == contents(folder) | {"a": {"in the way": b""}}
    assert snapshot(second) == snapshot(folder)


async def test_wrong_usage_has_a_status_of_its_own(cli, no_cluster, folder, copy):
    done = await cli("sync", folder, copy, "--delete", "--remove-source", env=no_cluster)
    assert (done.code, copy.exists()) == (2, False)
    assert "--delete would undo" in done.err


async def test_python_moves_a_folder_to_two_others_with_no_cluster(folder, copy, second):
    before = snapshot(folder)
    result = await asyncio.to_thread(streamgrid.sync, folder, copy, second, remove_source=True)
    assert (result.ok, sum(each.removed for each in result.destinations)) == (True, 4)
    assert snapshot(copy) == snapshot(second) == before
    assert contents(folder) == {"in": {"empty": {}}}
    with pytest.raises(streamgrid.StreamgridError, match="sync_async"):
        streamgrid.sync(folder, copy)


@pytest.mark.slow
async def test_a_client_syncs_on_its_cluster_and_returns_what_went_wrong(make_bed, folder, copy):
    bed = await make_bed("a", "b")

    def sync(source, **options):
        with streamgrid.Client(bed.address, token=bed.token) as client:
            return client.sync(f"a:{source}", f"b:{copy}", **options)

    result = await asyncio.to_thread(sync, folder, exclude=["in/", "link", "\udcff"])
    assert (result.ok, contents(copy)) == (True, {"a": b"first"})
    [missing] = (await asyncio.to_thread(sync, folder / "typo", delete=True)).destinations
    assert missing.error == f"cannot read a:{folder}/typo: no such file or directory"
    assert (missing.ok, contents(copy)) == (False, {"a": b"first"})
