"""A sample of `make chaos`."""

import pytest

from tests.chaos.series import run_all


@pytest.mark.slow
async def test_faults_in_a_move_a_checkpoint_and_a_relay_leave_the_output_whole(tmp_path):
    outcomes = await run_all(tmp_path, seeds=[3, 7, 110], beds=1)
    assert [(each.landed, each.problems) for each in outcomes] == [(True, [])] * 3
