"""How much a sink may hold, and in what order it gives that up."""

from types import SimpleNamespace

from streamgrid import TransientError
from streamgrid.connectors.backlog import Backlog
from streamgrid.connectors.brokers.outbox import Outbox
from streamgrid.runner.state.large_state import EncodedState


async def after_an_outage(capacity):
    async def twice(attempt):
        try:
            await attempt()
        except TransientError:
            await attempt()

    async def request():
        if failures:
            raise failures.pop()

    backlog, failures = Backlog(SimpleNamespace(retry=twice), capacity), [TransientError()]
    assert not backlog.has_room(0)
    await backlog.retry(request)
    return backlog


async def test_only_an_outage_makes_room():
    backlog = await after_an_outage(100)
    assert (backlog.has_room(99), backlog.has_room(100)) == (True, False)


async def test_a_sink_that_catches_up_takes_half_as_much_as_it_delivers():
    backlog, held, taken = await after_an_outage(1000), 200, 0
    while held:
        held -= 10
        backlog.note_delivery(10, held=held)
        while backlog.has_room(held):
            held, taken = held + 10, taken + 10
    assert 180 <= taken <= 200


def test_messages_keep_their_order_through_the_spool_and_a_save():
    messages = [("t", None, b"%d" % n) for n in range(5)] + [("u", b"key", None)]
    outbox = Outbox(state := {"unsent": messages[:1]})
    for index, message in enumerate(messages[1:]):
        outbox.add(message)
        if index % 2:
            outbox.spool()
    restored, sent, freed = Outbox(EncodedState(state).decoded()), [], 0
    while not restored.is_empty:
        freed += restored.advance()
        sent += restored.unsent
        restored.unsent.clear()
    assert (sent, freed, restored.spooled_size) == (messages, outbox.spooled_size, 0)
