"""What a bond reports of a way that both of its ends can dial."""

import pytest

from streamgrid.protocol.paths import Path, Uplink
from streamgrid.transport.multipath.bond import Bond
from streamgrid.transport.multipath.path import PathKey

DISH = Uplink("dish")


@pytest.mark.parametrize(("sent", "states"), [(0, []), (100, ["closed"])])
async def test_a_path_that_the_other_end_has_taken_over_is_not_down(sent, states):
    bond = Bond(2**20, lambda _: None)
    ours = bond.machine.path(PathKey(Path("b:1", uplink=DISH), dialled_here=True), 0)
    ours.bytes_sent = sent
    assert [path.state for path in bond.paths()] == ["down"]

    bond.machine.add(PathKey(Path("a:1"), dialled_here=False), DISH, 0, 0)
    assert [path.state for path in bond.paths() if path.address == "b:1"] == states
