"""A spool's files, and what the spool server of a source says to its task."""

import errno
import gc
import os
import signal
from queue import Queue

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgrid.errors import TaskError
from streamgrid.files.format_versions import NewerFormatError
from streamgrid.spooling import spool_files
from streamgrid.spooling.endpoints import Endpoint
from streamgrid.spooling.endpoints.command import Command
from streamgrid.spooling.protocol import OpenRequest, SpoolOp
from streamgrid.spooling.spool import Spool
from streamgrid.spooling.stream import SpooledStream


def contents(spool, offset):
    data = b""
    while offset + len(data) < spool.end:
        data += spool.read(offset + len(data), 50_000)
    return data


@given(st.lists(st.tuples(st.sampled_from("+-<"), st.integers(1, 100_000)), max_size=30))
def test_a_spool_holds_what_is_neither_released_nor_truncated(steps):
    spool, stream, released = Spool(None, 2**20), b"", 0
    for number, (step, size) in enumerate(steps):
        if step == "+":
            spool.append(data := bytes([number]) * size)
            stream += data
        elif step == "-":
            spool.release(released := min(released + size, len(stream)))
        else:
            stream = stream[: max(released, len(stream) - size)]
            spool.truncate(len(stream))
        assert contents(spool, released) == stream[released:]
        assert released - spool.start < 2**16 + 100_000
    spool.reset(0)


def test_a_lasting_spool_is_taken_up_and_a_newer_one_refused(tmp_path):
    spool = Spool(tmp_path, 2**20)
    for letter in b"abc":
        spool.append(bytes([letter]) * 2**16)
    spool.release(2**16)
    (tmp_path / "0.spool1.bak").touch()
    again = Spool(tmp_path, 2**20)
    assert (again.start, contents(again, 2**16)) == (2**16, b"b" * 2**16 + b"c" * 2**16)
    (tmp_path / "0.spool3").touch()
    with pytest.raises(NewerFormatError, match="in format 3"):
        Spool(tmp_path, 2**20)


@pytest.mark.parametrize(("saved", "kept"), [(2, b"aaa"), (10, b"bbb"), (12, b"bbb")])
def test_of_a_spool_with_holes_the_stretch_with_the_saved_offset_is_kept(tmp_path, saved, kept):
    for start, data in {0: b"aaa", 10: b"bbb", 20: b"ccc"}.items():
        (tmp_path / f"{start:020}.spool1").write_bytes(data)
    spool = Spool(tmp_path, 2**20, saved)
    assert contents(spool, spool.start) == kept
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [kept]


@pytest.mark.parametrize("is_named", [True, False])
def test_a_spool_that_is_no_longer_used_closes_its_files(tmp_path, is_named):
    gc.collect()
    before = psutil.Process().num_fds()
    spool = Spool(tmp_path if is_named else None, 2**20)
    for _ in range(3):
        spool.append(bytes(2**16))
    spool.release(2**16)
    assert psutil.Process().num_fds() == before + 2
    del spool
    assert psutil.Process().num_fds() == before
    assert len(list(tmp_path.iterdir())) == 2 * is_named


def started(endpoint, folder=None):
    request = OpenRequest(
        key="", is_sink=False, capacity=2**20, resumed=False, warned=0, folder=folder
    )
    stream = SpooledStream(endpoint, request, print, lambda: True)
    stream.start(0)
    return stream


def data_and_failure(stream, offset=0):
    data = b""
    with stream.changed:
        stream.rewind(offset, 0)
        while (message := stream.changed.wait_for(stream.next_message))[0] is not SpoolOp.FAILED:
            data += message[2] * (message[0] is SpoolOp.DATA)
    return data, message[2].decode()


@pytest.mark.parametrize("child", ["", "sleep 60 & echo $! > child;"], ids=["alone", "child"])
def test_a_command_that_fails_has_what_it_printed_sent_first(tmp_path, child):
    script = f"{child} head -c 900000 /dev/zero; exit 3"
    stream = started(Command(["sh", "-c", script], cwd=str(tmp_path)))
    try:
        assert data_and_failure(stream) == (bytes(900_000), '"sh" exited with status 3')
        assert data_and_failure(stream, 899_999)[0] == b"\0"
        assert data_and_failure(stream, 900_001)[0] == b""
    finally:
        if child:
            os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


def test_a_spool_is_sent_though_its_endpoint_cannot_start_again(tmp_path):
    class Taken(Endpoint):
        resumable = True

        def start(self, host, *, is_sink):
            raise TaskError("its port is taken")

    Spool(tmp_path, 2**20).append(b"a line\n")
    assert data_and_failure(started(Taken(), str(tmp_path))) == (b"a line\n", "its port is taken")


def test_what_a_lost_command_had_printed_is_sent_from_its_spool(tmp_path):
    Spool(tmp_path, 2**20).append(b"printed")
    data, failure = data_and_failure(started(Command(["true"]), str(tmp_path)))
    assert (data, "its command was lost" in failure) == (b"printed", True)


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("spool2", lambda data: data[:6]),
        ("spool2", lambda data: data[:4] + bytes(4) + data[8:]),
        ("sums", lambda sums: sums[:20]),
        ("sums", lambda sums: sums[:12] + bytes(12) + sums[24:]),
        ("sums", lambda sums: sums[:12] + b"\xff" * 24),
    ],
)
def test_nothing_from_a_damaged_append_on_is_sent(tmp_path, suffix, damage):
    spool = Spool(tmp_path, 2**20, checked=True)
    for line in b"one\n", b"two\n", b"three\n":
        spool.append(line)
    [file] = tmp_path.glob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert data_and_failure(started(Command(["true"]), str(tmp_path)))[0] == b"one\n"
    Spool(tmp_path, 2**20, checked=True).append(b"new\n")
    assert contents(Spool(tmp_path, 2**20), 0) == b"one\nnew\n"


class Lines(Endpoint):
    resumable = True

    def __init__(self):
        self.queue = Queue()
        self.read = self.queue.get


@pytest.mark.parametrize("fails", [False, True])
def test_lines_and_the_end_wait_for_a_sync_which_covers_all_that_came(tmp_path, monkeypatch, fails):
    begun, outcomes = Queue(), Queue()

    def slow_sync(file):
        begun.put(file.end)
        if error := outcomes.get():
            raise error

    def next_message():
        with stream.changed:
            op, _, payload = stream.changed.wait_for(stream.next_message)
        return op, payload

    monkeypatch.setattr(spool_files.CheckedFile, "sync", slow_sync)
    stream = started(endpoint := Lines(), str(tmp_path / "spool"))
    with stream.changed:
        stream.rewind(0, 0)
    assert next_message()[0] is SpoolOp.ACCESS
    endpoint.queue.put(b"one\n")
    assert begun.get() == 4
    for line in b"two\n", b"three\n", b"":
        endpoint.queue.put(line)
    with stream.changed:
        stream.changed.wait_for(lambda: stream._result is not None)
        stream.handle(SpoolOp.CLOSE, 0, b"", lambda: True)
        assert stream.next_message() is None
    outcomes.put(None)
    assert next_message() == (SpoolOp.DATA, b"one\n")
    outcomes.put(OSError(errno.EIO, "") if fails else None)
    if fails:
        assert next_message() == (SpoolOp.FAILED, b"cannot sync its spool: input/output error")
    else:
        assert next_message() == (SpoolOp.DATA, b"two\nthree\n")
        assert next_message()[0] is SpoolOp.DONE
    assert (begun.get(), begun.empty()) == (14, True)


def test_the_spool_of_a_command_is_not_synced(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", (synced := []).append)
    stream = started(Command(["sh", "-c", "echo out; exit 1"]), str(tmp_path / "spool"))
    assert (data_and_failure(stream)[0], synced) == (b"out\n", [])
