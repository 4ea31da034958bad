"""`folder.read` and `folder.write` in a pipeline of the user's."""

import json

import pytest

from tests.testbed.trees import contents, make, snapshot


def to_both(folder, copy, second, **options):
    write = {"uses": "folder.write", "inputs": ["read"], "worker": "b"}
    return {
        "read": {"uses": "folder.read", "with": {"path": folder, **options}, "worker": "a"},
        "one": write | {"with": {"path": copy}},
        "two": write | {"with": {"path": second}},
    }


@pytest.mark.slow
async def test_a_file_is_removed_only_if_both_destinations_have_it(
    make_bed, folder, copy, second, tmp_path
):
    bed, before, receipts = await make_bed("a", "b"), snapshot(folder), tmp_path / "receipts"
    tasks = to_both(folder, copy, second, remove_source=True, receipts=receipts)
    make(second, {"a": {"in the way": b""}})
    status = await bed.client.wait(await bed.submit(tasks))
    assert status.state == "failed"
    assert '"a" cannot be written' in status.error
    assert (snapshot(copy), contents(folder)) == (before, {"a": b"first", "in": {"empty": {}}})

    (second / "a/in the way").unlink()
    status = await bed.client.wait(await bed.submit(tasks))
    assert status.state == "succeeded", status.error
    assert sum(status.tasks[name].result["removed"] for name in ("read.0", "read.1")) == 1
    assert (contents(second), contents(folder)) == (contents(copy), {"in": {"empty": {}}})
    lines = map(json.loads, receipts.read_text().splitlines())
    assert {(each["name"], each["destination"]) for each in lines} == {
        (name, f"b:{place}") for name in ("a", "in/b", "\udcff") for place in (copy, second)
    }
