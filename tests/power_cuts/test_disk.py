"""The simulated disk loses all that it may, and nothing that was synced."""

import os
from random import Random

import pytest

from streamgrid.files.durability import sync_folder
from tests.power_cuts.history import power_cuts, tree


@pytest.fixture
def root(disk):
    with disk.holding([], record=True):
        (disk.root / "folder").mkdir()
        (disk.root / "a").write_bytes(b"old")
        disk.settle()
        yield disk.root


def outcomes(disk):
    cuts = (cut for seed in range(20) for cut in power_cuts(disk.history, Random(seed)))
    return {
        tuple((each.path, each.data) for each in tree(cut) if each.path != "folder") for cut in cuts
    }


def test_writes_are_dropped_torn_and_reordered_until_they_are_synced(disk, root):
    with (root / "a").open("ab") as file:
        os.write(file.fileno(), b"12")
        os.write(file.fileno(), b"34")
        sync_folder(root)
        left = {data for ((_, data),) in outcomes(disk)}
        assert left >= {b"old", b"old1", b"old12", b"old\x00\x0034", b"old1234"}
        os.fsync(file.fileno())
    assert outcomes(disk) == {(("a", b"old1234"),)}


def test_syncing_a_file_does_not_keep_its_name(disk, root):
    with (root / "b").open("wb") as file:
        os.fsync(file.fileno())
    assert outcomes(disk) == {(("a", b"old"),), (("a", b"old"), ("b", b""))}


def test_a_rename_is_atomic_and_needs_both_folders_synced(disk, root):
    (root / "a").rename(root / "folder" / "b")
    sync_folder(root / "folder")
    assert outcomes(disk) == {(("a", b"old"),), (("folder/b", b"old"),)}
    sync_folder(root)
    assert outcomes(disk) == {(("folder/b", b"old"),)}


def test_an_unlink_may_overtake_a_link(disk, root):
    os.link(root / "a", root / "b")
    (root / "a").unlink()
    assert () in outcomes(disk)
