"""Keys keep their order, however a transfer is interrupted."""

import zlib
from itertools import islice
from unittest.mock import patch

import pytest

from streamgrid.errors import ConnectError
from streamgrid.protocol.checkpoints import KeyedHandle, StateHandle
from streamgrid.runner.state.checkpoint_client import CheckpointClient
from streamgrid.runner.state.keyed import changes
from streamgrid.runner.state.keyed.blocks import pack_list
from streamgrid.runner.state.keyed.chain import Chain, ChainPosition, load
from streamgrid.runner.state.keyed.store import KeyedStore
from tests.unit.runner.state.keyed.test_store import Saver, restored, state_of, stream_of


@pytest.fixture
def saver():
    """Since it was saved, a key has been removed and put back, and two have been added."""
    saver = Saver()
    saver.state["a"] = 1
    saver.save()
    del saver.state["a"]
    saver.state.update(a=2, b=3, c=4)
    return saver


@pytest.mark.parametrize("sent", range(5))
def test_a_pass_that_is_cut_short(saver, sent):
    with patch.object(changes, "_AT_ONCE", 1):
        capture = saver.tracker.capture(pinned=False)
        saver.stream += b"".join(block for block, _ in islice(capture.blocks(), sent))
    saver.tracker.take_back(capture)
    saver.save()
    assert [*saver.saved.items()] == [("a", 2), ("b", 3), ("c", 4)]


async def test_a_fetch_that_breaks_and_begins_again(saver):
    base, log, tries = saver.stream, stream_of(saver.capture()), []

    async def read(_, task, handle, feed):
        tries.append(handle)
        if len(tries) == 2:
            feed(handle.data[:-1])
            raise ConnectError("the link is down")
        feed(handle.data)

    saver.state["d"] = 5
    log += stream_of(saver.capture())
    saver.state["e"] = 6
    log += stream_of(saver.capture())
    files = tuple(StateHandle(len(each), zlib.crc32(each), each) for each in (base, log))
    with patch.object(CheckpointClient, "_read", read):
        client = CheckpointClient(None, None, None, None, None)
        entries = await load(store := KeyedStore(), client, "count", KeyedHandle(files))
    assert ([*state_of(store)], entries, len(tries)) == ([*"abcde"], 7, 3)


def test_a_move_while_changes_are_being_stored():
    def chain_of(store):
        return Chain(store, None, "job", "count", 1, None)

    old, state = chain_of(store := KeyedStore()), state_of(store)
    base = stream_of(changes.Capture.of_all(store))
    nothing = pack_list([]), pack_list([])
    old.take_over(ChainPosition([StateHandle(len(base), 0)], 0, {"state": nothing}))
    state.update(a=1, b=2)
    old.capture(1)
    state["a"] = state.pop("a")

    new = chain_of(restored(stream_of(changes.Capture.of_all(store))))
    new.take_over(old.position())
    assert [*state_of(restored(base + stream_of(new.capture(2))))] == ["b", "a"]
