"""The count of a worker's traffic."""

import time
from types import SimpleNamespace

import pytest

from streamgrid.files.format_versions import NewerFormatError
from streamgrid.protocol.paths import WHOLE_WORKER
from streamgrid.worker import monthly_traffic
from streamgrid.worker.config import UplinkConfig, WorkerConfig
from streamgrid.worker.monthly_traffic import TrafficCount

BATCH = 262_144


def test_traffic_counts_by_the_month(tmp_path, monkeypatch):
    lte = UplinkConfig(device="lte", monthly_budget=50)

    def on(day):
        monkeypatch.setattr(time, "time", lambda: day * 86_400.0)
        return TrafficCount(
            tmp_path / "traffic.json", WorkerConfig(monthly_budget=100, uplinks=(lte,))
        )

    count = on(40)
    count.add({WHOLE_WORKER: (60, 40), "lte": (30, 0)})
    count.add({"lte": (0, 20)})
    count.save()
    assert [on(day).traffic.is_spent for day in (10, 58, 59)] == [True, True, False]
    assert [on(day).of("lte").is_spent for day in (10, 58, 59)] == [True, True, False]
    (tmp_path / "traffic.json").write_text('{"version": 3, "sent": {"bytes": 60}}')
    with pytest.raises(NewerFormatError):
        on(40)


def test_a_clock_that_was_years_ahead_does_not_spend_the_budget_for_good(tmp_path, monkeypatch):
    day, error = 0, 4000
    clock = SimpleNamespace(monotonic=lambda: day * 86_400, time=lambda: (day + error) * 86_400)
    monkeypatch.setattr(monthly_traffic, "time", clock)
    count = TrafficCount(tmp_path / "traffic.json", WorkerConfig(monthly_budget=100))
    count.add({WHOLE_WORKER: (100, 0)})
    error, seen = 0, {}
    for day in (0.5, 2, 31):
        seen[day] = count.traffic.month, count.traffic.is_spent
    assert seen == {0.5: ("1980-12", True), 2: ("1970-01", True), 31: ("1970-02", False)}


def test_what_a_worker_sends_in_batches_is_shown_as_steady(tmp_path, monkeypatch):
    now, shown = 0, []
    monkeypatch.setattr(
        monthly_traffic, "time", SimpleNamespace(monotonic=lambda: now, time=time.time)
    )
    count = TrafficCount(tmp_path / "traffic.json", WorkerConfig())
    for now in range(1, 60):
        count.add({WHOLE_WORKER: (int(now * 5e5 // BATCH * BATCH - count.traffic.sent), 0)})
        count.update_rates()
        shown.append(count.traffic.sending)
    assert 4e5 < min(shown[3:]) <= max(shown) < 6e5
