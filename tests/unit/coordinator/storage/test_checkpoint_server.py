"""Who may fetch a task's state, and how many times at once."""

import asyncio
from types import SimpleNamespace as Fake

import pytest

from streamgrid.concurrency import BackgroundTasks
from streamgrid.coordinator.storage.checkpoint_server import CheckpointServer
from streamgrid.coordinator.storage.checkpoint_store import CheckpointStore
from streamgrid.errors import ConnectError
from streamgrid.protocol.frames import Kind
from streamgrid.protocol.messages import FetchState
from streamgrid.transport.net.connection import LocalConnection

TASKS = "left", "right"


@pytest.fixture
def fetch(write, tmp_path):
    """Both tasks are on a guest with the token "one". Returns the server's end of a transfer."""
    for task in TASKS:
        write(f"job/{task}", task)
    tasks = dict.fromkeys(TASKS, Fake(placement=Fake(worker="r1")))
    job = Fake(
        record=Fake(id="job", checkpoint_folder="job", tasks=tasks),
        cluster=Fake(workers={"r1": Fake(guest="one")}),
        checkpoints=Fake(
            files_in_use=lambda: TASKS,
            snapshots={task: Fake(files={task}) for task in TASKS},
        ),
    )
    server = CheckpointServer(CheckpointStore(tmp_path), lambda: {"job": job}, (), None)

    async def fetch(task, guest):
        near, far = LocalConnection.pair()
        far.guest = guest
        near.send_message(FetchState("job", task, task, len(task)))
        await server._serve(far)
        assert (await near.receive(Kind.CHUNK)).payload == task.encode()
        return far

    return fetch


async def test_a_guest_has_one_fetch_of_each_state_at_a_time(fetch):
    ends = [await fetch(task, "one") for task in ("left", "right", "left")]
    assert [bool(each.lost) for each in ends] == [True, False, False]


async def test_revoking_a_token_ends_its_transfers_and_refuses_new_ones():
    async def join(guest):
        _, far = LocalConnection.pair()
        far.guest = guest
        background.spawn(server._join(far, None))
        await asyncio.sleep(0)
        return far

    async def accept(connection, _):
        return connection

    async with BackgroundTasks(pytest.fail) as background:
        server = CheckpointServer(None, dict, revoked := set(), background)
        server._bonds = Fake(accept=accept)
        ends = [await join(guest) for guest in ("one", "two", None)]
        revoked.add("one")
        server.cut_off("one")
        ends.append(await join("one"))
        assert [bool(each.lost) for each in ends] == [True, False, False, True]


async def test_two_trusted_runners_do_not_end_each_others_fetches(fetch):
    ends = [await fetch("left", None) for _ in range(2)]
    assert [bool(each.lost) for each in ends] == [False, False]


async def test_a_guest_that_does_not_hold_the_task_is_refused(fetch):
    with pytest.raises(ConnectError, match="not that of one of the guest's tasks"):
        await fetch("left", "two")
