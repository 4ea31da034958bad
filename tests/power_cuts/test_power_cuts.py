"""Every promise outlasts a power cut, and every sync is needed for one of them."""

import os

import pytest

from streamgrid.coordinator.storage.job_store import JobStore
from tests.power_cuts import checkpoints, folders, sinks, sources, state_files
from tests.power_cuts.search import Search
from tests.power_cuts.sync_sites import sync_sites

SCENARIOS = state_files.SCENARIOS | sinks.SCENARIOS | sources.SCENARIOS | checkpoints.SCENARIOS
SCENARIOS |= folders.SCENARIOS
SEED = int(os.environ.get("STREAMGRID_TEST_SEED", "0"))


def breaks_a_promise(search, disk):
    try:
        search.run(disk)
    except Exception:
        return True
    return False


@pytest.mark.slow
def test_every_promise_is_kept_and_needs_every_sync(disk):
    """This is one test, so that the states which are known to be safe are not tried again."""
    syncing_lines = {}
    for scenario in SCENARIOS.values():
        disk.syncing_lines = syncing_lines[search := Search(scenario, SEED)] = set()
        search.run(disk)
    disk.syncing_lines, unneeded = set(), []
    for site in sync_sites():
        disk.ignored = site.lines
        searches = (each for each, lines in syncing_lines.items() if lines & site.lines)
        if not any(breaks_a_promise(each, disk) for each in searches):
            unneeded.append(str(site))
    assert not unneeded, "remove these syncs, or add scenarios that fail without them"


def test_the_job_store_needs_each_commit_synced(disk, monkeypatch):
    monkeypatch.setattr(JobStore, "SYNCHRONOUS", "NORMAL")
    with pytest.raises(AssertionError, match="were not synced"):
        Search(checkpoints.checkpoints, SEED).run(disk)
