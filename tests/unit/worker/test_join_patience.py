from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from streamgrid.errors import ConnectError
from streamgrid.transport.net.addresses import Address
from streamgrid.worker.uplinks.control import CoordinatorDialler


@pytest.mark.parametrize(("uplinks", "waits"), [(1, [10] * 7), (2, [1, 2, 4, 8, 10, 10, 1])])
async def test_a_join_that_is_not_answered_leaves_time_to_turn_to_another_uplink(uplinks, waits):
    usable = SimpleNamespace(usable=[object()] * uplinks)
    dialler = CoordinatorDialler(Address("127.0.0.1", 1), None, usable, None)
    answer = AsyncMock(side_effect=[*[ConnectError("timed out")] * 5, "joined", "joined"])
    connection = SimpleNamespace(device="fibre", answer=answer)
    for _ in range(5):
        with pytest.raises(ConnectError):
            await dialler.answer(connection)
    assert [await dialler.answer(connection) for _ in range(2)] == ["joined"] * 2
    assert [call.args[0] for call in answer.await_args_list] == waits
