"""The rate that a probe reports."""

import pytest

from streamgrid.worker.probes import is_steady, settled_rate


def test_a_probe_discounts_its_opening_burst_and_a_backlog_that_it_was_late_to_read():
    burst = [(0.0, 0), (0.001, 16_000), (0.002, 500_000)]
    steady = [(0.002 + n / 100, 500_000 + n * 120_000) for n in range(1, 13)]
    assert settled_rate(burst + steady, 0.001) == pytest.approx(12e6)
    held_up = [*burst, *steady[:3], *((0.1, total) for _, total in steady[3:9]), *steady[10:]]
    assert settled_rate(held_up, 0.001) == pytest.approx(12e6)
    assert settled_rate([(0.0, 50), (3.0, 50)], 0) == 0


def test_a_probe_that_ends_in_slow_start_counts_its_last_round_trip():
    readings = [(0.0, 0), *((n / 100, round(16e3 * 2 ** (n / 10))) for n in range(10, 71))]
    assert settled_rate(readings, 0.1) == pytest.approx(1.024e6 / 0.1, rel=0.05)


@pytest.mark.parametrize(
    ("total_by", "steady"),
    [
        (lambda time: 2e6 * time, True),
        (lambda time: 2e4 * 2 ** (time / 0.05), False),  # slow start
        (lambda time: 1e6 * time + 5e6 * min(time, 0.2), False),  # a shaper's long burst
        (lambda time: 1e5 * time, False),  # too few bytes to tell
    ],
)
def test_a_probe_ends_early_only_if_its_rate_is_steady(total_by, steady):
    readings = [(n / 100, round(total_by(n / 100))) for n in range(31)]
    assert is_steady(readings, 0.04) is steady
    assert not is_steady(readings[:20], 0.04)
