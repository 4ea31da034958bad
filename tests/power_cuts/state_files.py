"""Scenarios of the small files that daemons and commands keep."""

import os
from unittest.mock import patch

from streamgrid.dashboard.composer import draft
from streamgrid.deploy import started_daemons
from streamgrid.deploy.embedded import state_dir as run_state
from streamgrid.protocol.job_spec import JobSpec, SchedulerSpec, TaskSpec
from streamgrid.protocol.paths import WHOLE_WORKER
from streamgrid.state_dir import hold_state_dir
from streamgrid.tasks.file.follow import start_positions
from streamgrid.transport.security.tokens import TOKEN_FILE, own_token
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.monthly_traffic import TrafficCount


def state_home(disk):
    return patch.dict(os.environ, XDG_STATE_HOME=str(disk.root / "home"))


async def token(disk):
    """A token that workers may have been given never changes, and nobody else can read it."""
    folder = disk.root / "state" / "coordinator"
    for file in folder.glob(f"{TOKEN_FILE}*"):
        assert not file.stat().st_mode & 0o077
    with state_home(disk):
        made = own_token(folder)
    with hold_state_dir(folder):
        assert disk.promised in (None, made)
        disk.promise(made)


async def worker_state(disk):
    """A worker can always start again, and its count of traffic is no less than it has saved."""
    folder = disk.root / "state" / "worker"
    with hold_state_dir(folder, "code"):
        (folder / "code").mkdir(exist_ok=True)
        count = TrafficCount(folder / "traffic.json", WorkerConfig())
        assert count.traffic.sent >= (disk.promised or 0)
        while count.traffic.sent < 2000:
            count.add({WHOLE_WORKER: (1000, 0)})
            count.save()
            disk.promise(count.traffic.sent)


async def start_file(disk):
    """Once a follower has begun to read, every later one starts from the same positions."""
    path = disk.root / "spools" / "job.read" / start_positions.NAME
    if (positions := start_positions.read(path, "job/read")) is None:
        assert not disk.promised
        start_positions.write(path, positions := [{"offset": 7}])
    assert positions == [{"offset": 7}]
    disk.promise("begun")


async def started_cluster(disk):
    """`down` knows of every daemon that `up` may have started."""
    with state_home(disk):
        cluster = started_daemons.over_ssh(disk.root / "cluster.yaml")
        assert len(cluster.daemons) >= (disk.promised or 0)
        for name in "ab":
            cluster.add([started_daemons.SshDaemon("cluster", name, "host", "streamgrid", (), "/")])
            disk.promise(len(cluster.daemons))


async def endless_run(disk):
    """The next `run` finds the state of one whose job may hold the only copy of some data."""
    tasks = {"read": TaskSpec("mqtt.read", b"", replayable=False, resumable=True)}
    tasks["write"] = TaskSpec("file.write", b"", ("read",))
    spec = JobSpec("sensors", tasks, SchedulerSpec("paper", b""))
    with state_home(disk), run_state.scratch_dir(disk.root / "job.yaml", spec, print) as folder:
        if disk.promised:
            assert folder == disk.promised
            assert (folder / run_state.UNREPORTED).read_text() == "job"
        with hold_state_dir(folder / "coordinator"):
            run_state.mark_unreported(folder, "job")
            disk.promise(folder)


async def saved_pipeline(disk):
    """The composer leaves the old text or the new, with the mode that the file had."""
    path = disk.root / "pipeline.yaml"
    if not disk.history:
        path.write_text("old")
        path.chmod(0o640)
        disk.settle()
    assert path.read_text() in (disk.promised or "old", "new")
    assert path.stat().st_mode & 0o777 == 0o640
    draft._write_file(path, "new", None)
    disk.promise("new")


SCENARIOS = {
    "saved pipeline": saved_pipeline,
    "token": token,
    "worker's state": worker_state,
    "start file": start_file,
    "started cluster": started_cluster,
    "endless run": endless_run,
}
