"""A sample of `make chaos`."""

import pytest

from tests.chaos.series import AIMED, OVERLAPPING, SYNC, run_all
from tests.testbed.kernel import why_no_delay_line


@pytest.mark.slow
async def test_faults_in_a_move_a_checkpoint_and_a_relay_leave_the_output_whole(tmp_path):
    outcomes = await run_all(AIMED, tmp_path, seeds=[3, 7, 110], beds=1)
    assert [(each.landed, each.problems) for each in outcomes] == [(True, [])] * 3


@pytest.mark.slow
async def test_faults_that_overlap_on_lossy_links_leave_the_output_whole(tmp_path):
    if reason := why_no_delay_line():
        pytest.skip(reason)
    [outcome] = await run_all(OVERLAPPING, tmp_path, seeds=[1], beds=1)
    assert (outcome.landed, outcome.problems) == (True, [])


@pytest.mark.slow
async def test_a_sync_that_removes_its_source_loses_and_tears_no_file(tmp_path):
    if reason := why_no_delay_line():
        pytest.skip(reason)
    [outcome] = await run_all(SYNC, tmp_path, seeds=[50], beds=1)
    assert outcome.problems == []
