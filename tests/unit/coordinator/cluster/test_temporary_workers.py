import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.cluster.temporary_workers import TemporaryWorkers
from streamgrid.coordinator.job.job_record import WorkerRecord

NAME = "laptop~0123456789ab"


@pytest.mark.parametrize(
    ("hangs_up", "away_for", "fails"), [(True, 60, False), (True, 600, True), (False, 9000, False)]
)
async def test_a_worker_is_gone_only_if_it_hung_up_long_ago(hangs_up, away_for, fails):
    worker, driver, forget, now = WorkerRecord(NAME, "1", {}), Mock(), AsyncMock(), 0
    driver.job.record.spec.tasks = {"read": SimpleNamespace(worker=NAME)}
    temporary = TemporaryWorkers(Cluster([worker]), {"job": driver}, forget, lambda: now)
    if hangs_up:
        temporary.on_departure(NAME)
    worker.lost, worker.timed_out, now = "has not been heard from", True, away_for
    temporary.on_departure(NAME)

    watching = asyncio.create_task(temporary.watch())
    await asyncio.sleep(0)
    watching.cancel()

    assert driver.job.fail.called is fails
    assert not forget.called
