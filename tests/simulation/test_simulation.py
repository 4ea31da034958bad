"""A few hundred schedules, and proof that the simulation can both fail and repeat itself."""

import os
import subprocess
import sys

import pytest

from tests.simulation import schedule
from tests.simulation.bugs import BUGS
from tests.testbed import ROOT

CHUNK = 10


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(CHUNK, 200, CHUNK))]
)
def test_the_guarantees_hold(first):
    for seed in range(first, first + CHUNK):
        outcome = schedule.run(seed)
        assert not outcome.violation, outcome.complaint


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.slow
def test_a_planted_bug_is_caught(bug):
    outcomes = (schedule.run(seed, BUGS[bug]) for seed in range(200))
    caught = next((outcome for outcome in outcomes if outcome.violation), None)
    assert caught, "no schedule noticed"
    assert f"--seed {caught.seed}" in caught.complaint
    assert not schedule.run(caught.seed).violation


@pytest.mark.parametrize("hash_seed", ["1", "2"])
@pytest.mark.slow
def test_a_seed_replays_exactly_in_another_process(hash_seed):
    seeds = range(10)
    script = f"from {schedule.__name__} import run; print(*(run(s).fingerprint for s in {seeds}))"
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
        text=True,
    )
    assert printed.split() == [schedule.run(seed).fingerprint for seed in reversed(seeds)][::-1]
