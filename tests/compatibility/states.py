"""What the connectors save, as of the release that brought each. None of these may change.

A state means nothing without its server, so each connector's own tests set one up to match.
"""

from collections import UserDict
from hashlib import md5
from unittest.mock import patch
from zlib import crc32

from streamgrid.protocol.status import Counters
from streamgrid.runner.context.task_context import RunningContext
from streamgrid.testing.case import Case
from tests.compatibility import saves

S3_MARK = {"x-amz-meta-streamgrid-upload": "0123456789abcdef0123456789abcdef"}
_PART = 5 * 2**20


class _Watched(UserDict):
    """A task's state, which crosses off each key that is read or written."""

    def __init__(self, state, unused):
        self.data, self._unused = state, unused

    def __contains__(self, key):
        self._unused.discard(key)
        return key in self.data

    def __getitem__(self, key):
        self._unused.discard(key)
        return self.data[key]

    def __setitem__(self, key, value):
        self._unused.discard(key)
        self.data[key] = value


async def go_on(task, state, options, inputs=None, *, endless=False):
    """What the task emits from `state` on: everything or, if it never ends, the first batch."""
    parks_at = (lambda save: save.counters.bytes_out) if endless else None
    origin, unused = saves.save_of(state, 0, Counters()), set(state)
    state_of = RunningContext.state.fget
    with patch.object(RunningContext, "state", property(lambda c: _Watched(state_of(c), unused))):
        _, output = await saves.run(Case(task, inputs, options), origin, parks_at)
    assert not unused, f"{task} no longer uses {sorted(unused)}"
    return output


def kafka_read(topic):
    """The task has read four of the seven messages that there were."""
    return {"offsets": {(topic, 0): 4}, "topics": [topic], "ends": {(topic, 0): 7}, "begun": True}


def broker_write(topic):
    """`kafka.write` and `mqtt.write` save alike."""
    return {"unsent": [(topic, b"k", b"1"), (topic, None, b"2")], "begun": True}


def mqtt_read():
    """The task has taken 1, 2 and 3 from in/a."""
    crcs = [crc32(b"in/a" + payload) for payload in (b"1", b"2", b"3")]
    return {
        "client_id": "reader",
        "topics": ["in/a"],
        "begun": True,
        "taken": 3,
        "last_id": 3,
        "last_crc": crcs[-1],
        "trail": bytearray(crc & 0xFF for crc in crcs),
        "ids": "counted",
    }


def s3_read(bucket, prefix):
    """The task has read the object a, and three bytes of b."""
    rest = {"c": b", whole", "b": b"in part"}
    ahead = [(f"{prefix}/{name}", len(data), _etag(data)) for name, data in rest.items()]
    return {"url": f"s3://{bucket}/{prefix}/", "ahead": ahead, "offset": 3, "done": 8}


def s3_write(bucket, key, upload):
    """The server has the first part of the upload, and not the second."""
    return {
        "url": f"s3://{bucket}/{key}",
        "job": "earlier",
        "upload": upload,
        "mark": S3_MARK["x-amz-meta-streamgrid-upload"],
        "length": 2 * _PART + 6,
        "parts": 2,
        "etags": {1: f'"{_etag(b"1" * _PART)}"'},
        "unsent": {2: [b"2" * _PART]},
        "tail": [b"tail, "],
    }


def http_write():
    """The task has split a refused batch in two, and has begun to gather the next."""
    unsent = [[b'{"n":0}'], [b'{"n":1}', b'{"n":2}']]
    return {"unsent": unsent, "gathered": [b'{"n":3}'], "taken": 1, "delivered": 1}


def tcp_lines(spool):
    return {"spool": str(spool), "offset": 8, "warned": 1}


def _etag(data):
    return md5(data).hexdigest()
