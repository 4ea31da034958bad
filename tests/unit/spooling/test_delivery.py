"""When a sink's spool server delivers, and when the data of a spool arrived."""

from queue import Queue

import pytest

from streamgrid.spooling.arrival_times import ArrivalTimes
from streamgrid.spooling.endpoints import Endpoint
from streamgrid.spooling.protocol import OpenRequest, SpoolOp
from streamgrid.spooling.stream import SpooledStream


class Sink:
    def __init__(self):
        self.written, endpoint = Queue(), Endpoint()
        endpoint.write = self.written.put
        request = OpenRequest(
            key="", is_sink=True, capacity=2**20, resumed=False, warned=0, repeatable=True
        )
        self.stream = SpooledStream(endpoint, request, print, lambda: True)
        self.stream.start(0)

    def restart(self, offset):
        with self.stream.changed:
            self.stream.rewind(offset, 0)

    def send(self, op, offset=0, payload=b""):
        with self.stream.changed:
            self.stream.handle(op, offset, payload, lambda: True)

    def failure(self):
        with self.stream.changed:
            op, _, payload = self.stream.next_message()
        return payload.decode() if op is SpoolOp.FAILED else None


@pytest.fixture
def sink():
    sink = Sink()
    sink.restart(0)
    sink.send(SpoolOp.DATA, payload=b"one two ")
    assert sink.written.get(timeout=30) == b"one two "
    yield sink
    sink.stream.abort()


def test_repeatable_input_is_delivered_before_any_commit_and_once(sink):
    sink.restart(4)
    sink.send(SpoolOp.DATA, payload=b"t")
    sink.send(SpoolOp.DATA, payload=b"wo three")
    assert sink.written.get(timeout=30) == b"three"
    assert sink.failure() is None


@pytest.mark.parametrize("message", [(SpoolOp.DATA, 0, b"TWO three"), (SpoolOp.CLOSE, 4)])
def test_input_that_differs_after_a_restart_fails_and_is_not_delivered(sink, message):
    sink.restart(4)
    sink.send(*message)
    assert "differs from what it had already delivered" in sink.failure()
    assert sink.written.empty()


def test_arrival_times_of_a_long_backlog_are_thinned_evenly_and_the_latest_are_exact():
    arrivals, count = ArrivalTimes(), 100_000
    for number in range(count):
        arrivals.add(number + 1, number / 100)
    errors = [number / 100 - arrivals.of(number) for number in range(count)]
    assert 0 <= min(errors) <= max(errors) < count / 100 / 200
    assert not any(errors[-1000:])
    arrivals.release(count)
    assert arrivals.of(count - 1) is None
