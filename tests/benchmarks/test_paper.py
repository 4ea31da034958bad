"""The report of the paper's experiment, made from invented runs."""

from itertools import product

import pytest

from benchmarks.paper import plot
from benchmarks.paper.__main__ import report
from benchmarks.paper.results import (
    UNTHROTTLED,
    VIA,
    Move,
    Results,
    Run,
    Sample,
    Setup,
    Throttle,
    Trial,
)
from benchmarks.paper.table import FULL_SEEDS, FULL_SIZES


def made_up(size, scheduler, seed, elapsed, **fields):
    samples = [Sample(elapsed * step / 4, size * step // 4, 0.5) for step in range(5)]
    usual = {"first_relay": "r1", "probe_bytes": size // 100}
    trial = Trial(size, scheduler, seed)
    return Run(trial=trial, elapsed=elapsed, samples=samples, idle_rate=300.0, **usual | fields)


def experiment(adaptive):
    runs = [made_up(size, UNTHROTTLED, 1, 100.0) for size in FULL_SIZES]
    for size, seed in product(FULL_SIZES, FULL_SEEDS):
        runs += [
            made_up(size, "static", seed, 100.0 + 10 * seed),
            made_up(size, "paper", seed, 120.0, moves=[Move(30.0, "r1", "r2", "slow", 5.0)]),
            made_up(size, "adaptive", seed, adaptive),
        ]
    return Results(Setup("kernel", 1.0, 2), runs)


def test_the_report_is_made_from_the_raw_file_alone(tmp_path):
    experiment(adaptive=102.0).save(tmp_path / "runs.json")
    results = Results.load(tmp_path / "runs.json")
    assert not report(results, tmp_path).missed
    table = (tmp_path / "table.md").read_text()
    assert "| 588 MB | static | 10 | 155.0 | 200.0 | 110.0 | 30.3 | 3794 | +55.0% | 0.0 |" in table
    assert "| 2.6 GB | yes | 2106.9 |" in table
    assert ">r2<" in (tmp_path / "flow.svg").read_text()
    assert [run.trial.seed for run in plot.runs_to_plot(results)] == [6, 6, 6]


@pytest.mark.slow
def test_a_slow_scheduler_or_a_bad_copy_misses_its_target(tmp_path):
    assert report(experiment(adaptive=104.0), tmp_path).missed == len(FULL_SIZES)
    results = experiment(adaptive=102.0)
    results.runs.append(made_up(FULL_SIZES[0], "paper", 11, 1.0, error="the copy differs"))
    assert report(results, tmp_path).missed == 1
    assert "seed 11: the copy differs" in (tmp_path / "table.md").read_text()


def test_via_is_judged_against_the_one_relay_oracle_even_when_it_runs_alone(tmp_path):
    for elapsed, missed in (60.0, 0), (62.0, 1):
        run = made_up(FULL_SIZES[-1], VIA, 1, elapsed, first_relay=None)
        assert report(Results(Setup("kernel", 1.0, 2), [run]), tmp_path).missed == missed


def test_only_throttles_on_the_relay_in_use_are_shaded():
    throttles = [
        Throttle("site-a", "r1", 10, 50),
        Throttle("site-b", "r2", 0, 15),
        Throttle("site-a", "r2", 60, 80),
        Throttle("site-b", "r2", 70, 130),
    ]
    run = made_up(1, "paper", 1, 100, throttles=throttles, moves=[Move(20, "r1", "r2", "", 1)])
    assert run.throttled() == [(10, 20), (60, 100)]
