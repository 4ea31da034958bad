"""A spool: the stream between an endpoint and the present instance of its task, kept on disk.

    source:   endpoint ──▶ spool ──▶ task      kept until it is committed
    sink:     task ──▶ spool ──▶ endpoint      delivered once it is committed

One thread reads or writes the endpoint. The public methods of `SpooledStream` are for the threads
that serve the task.
"""

import errno
import math
import os
import re
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from streamgrid.errors import TaskError, cause_of
from streamgrid.files.durability import sync_file, sync_folder
from streamgrid.files.format_versions import NewerFormatError
from streamgrid.spooling.endpoints import Endpoint, spawn
from streamgrid.spooling.protocol import BLOCK, OpenRequest, SpoolMessage, SpoolOp

_DISK_RETRY = 0.25
_KEPT_WARNINGS = 100
_MARGIN = 16
"""A sink keeps this fraction of a spool after delivery, which the endpoint may not have read."""

DEFAULT_CAPACITY, LEAST_CAPACITY = 256 * 2**20, 2**20
_VERSION = 1
_SUFFIX = f".spool{_VERSION}"
_NAME = re.compile(r"[0-9]+\.spool(?P<version>[0-9]+)")
_LEAST_FILE = 2**16
_FILES = 16


class _SpoolFile(NamedTuple):
    start: int
    descriptor: int


class Spool:
    """A stretch of a byte stream on disk, which grows at its end and is freed from its start.

    A spool in a folder is a stored format: raw bytes, in files named `OFFSET.spool1`.
    A spool without a folder has nameless files, which go when it does.
    """

    def __init__(self, folder: Path | None, capacity: int, saved: float = math.inf) -> None:
        """A power cut can leave holes. Only the stretch that leads to offset `saved` is kept."""
        self.end = 0
        self._folder = folder
        self._file_size = max(_LEAST_FILE, capacity // _FILES)
        self._files: list[_SpoolFile] = []
        # Several threads use a spool, and it is closed only once all have let go of it.
        weakref.finalize(self, _close_all, self._files).atexit = False
        for path in files_in(self._folder) if self._folder else ():
            if (start := int(path.stem)) != self.end:
                if self._files and start > saved:
                    path.unlink()
                    continue
                self.reset(start)
            self._files.append(_SpoolFile(self.end, os.open(path, os.O_RDWR)))
            self.end += path.stat().st_size

    @property
    def start(self) -> int:
        return self._files[0].start if self._files else self.end

    def append(self, data: bytes) -> None:
        """Appends all of `data`, or none of it if this raises."""
        if not self._files or self.end - self._files[-1].start >= self._file_size:
            self._files.append(_SpoolFile(self.end, self._create()))
        (start, descriptor), written = self._files[-1], 0
        while written < len(data):
            written += os.pwrite(descriptor, memoryview(data)[written:], self.end - start + written)
        self.end += written

    def read(self, offset: int, size: int) -> bytes:
        """Returns at least one byte, and at most `size`."""
        index = bisect_right(self._files, offset, key=lambda each: each.start)
        start, descriptor = self._files[index - 1]
        limit = self._files[index].start if index < len(self._files) else self.end
        if not (data := os.pread(descriptor, min(size, limit - offset), offset - start)):
            raise TaskError("something else has cut its spool short")
        return data

    def release(self, offset: int) -> None:
        """Frees most of what lies before `offset`."""
        while len(self._files) > 1 and self._files[1].start <= offset:
            self._remove(self._files.pop(0))

    def truncate(self, offset: int) -> None:
        while self._files and self._files[-1].start >= offset:
            self._remove(self._files.pop())
        if self._files:
            os.ftruncate(self._files[-1].descriptor, offset - self._files[-1].start)
        self.end = offset

    def reset(self, offset: int) -> None:
        """Empties the spool, which then goes on at `offset`."""
        self.truncate(self.start)
        self.end = offset

    def _create(self) -> int:
        if self._folder:
            return os.open(self._folder / _name(self.end), os.O_RDWR | os.O_CREAT, 0o600)
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())

    def _remove(self, file: _SpoolFile) -> None:
        os.close(file.descriptor)
        if self._folder:
            (self._folder / _name(file.start)).unlink(missing_ok=True)


def _close_all(files: list[_SpoolFile]) -> None:
    for file in files:
        os.close(file.descriptor)


def files_in(folder: Path) -> list[Path]:
    """The files of a spool, in order. Raises NewerFormatError."""
    files = []
    for file in sorted(folder.glob("*.spool*")):
        if named := _NAME.fullmatch(file.name):
            if file.suffix != _SUFFIX:
                raise NewerFormatError(file, named["version"], _VERSION)
            files.append(file)
    return files


def sync(folder: Path) -> None:
    """Makes a spool survive a power cut. Another process may be using it."""
    for path in files_in(folder):
        with suppress(FileNotFoundError), path.open("rb") as file:  # unless it has been released
            sync_file(file.fileno())
    for each in (folder, *folder.parents[:2]):  # the folder of all spools may be new too
        sync_folder(each)


def _name(offset: int) -> str:
    return f"{offset:020}{_SUFFIX}"


class SpooledStream:
    """A source that fails first sends what it has spooled, which may be the only copy."""

    def __init__(
        self,
        endpoint: Endpoint,
        request: OpenRequest,
        output: Callable[[str], None],
        is_true_end: Callable[[], bool],
    ) -> None:
        self.changed = threading.Condition()
        """The lock on all other fields. The callers of the task's methods hold it."""
        self.output = output
        self._endpoint = endpoint
        self._request = request
        self._is_true_end = is_true_end
        self._spool = Spool(None, request.capacity)  # empty, until `start` has opened the real one
        self._committed = self._delivered = self._sent = 0
        self._last_sent: dict[SpoolOp, int] = {}
        self._closed = self._is_disk_full = self._may_send = False
        self._warnings = deque[str](maxlen=_KEPT_WARNINGS)
        self._warned = self._warnings_sent = request.warned
        self._silence = self._silence_sent = 0
        self._outage = self._outage_sent = ""
        self._result: bytes | None = None
        self._failure: str | None = None

    def start(self, offset: int) -> None:
        if self._attempt(lambda: self._open_spool(offset)):
            spawn(self._run, self._deliver if self._request.is_sink else self._collect)

    def abort(self) -> None:
        self._may_send = False
        self.fail("it was ended")
        self._endpoint.abort()

    # For the endpoint.

    def warn(self, message: str) -> None:
        with self.changed:
            self._warnings.append(message)
            self._warned += 1
            self.changed.notify_all()

    def fail(self, message: str) -> None:
        with self.changed:
            self._failure = self._failure or message
            self.changed.notify_all()

    def note_silence(self, seconds: float) -> None:
        with self.changed:
            self._silence = round(seconds)
            self.changed.notify_all()

    def note_outage(self, cause: str | None) -> None:
        with self.changed:
            self._outage = cause or ""
            self.changed.notify_all()

    # For the task.

    def rewind(self, offset: int, warned: int) -> None:
        """Starts serving a new instance of the task, which has dealt with all before `offset`."""
        self._sent, self._warnings_sent, self._last_sent = offset, warned, {}
        self._silence_sent, self._outage_sent = 0, ""
        is_in_spool = max(self._committed, self._spool.start) <= offset <= self._spool.end
        self._may_send = is_in_spool and not self._request.is_sink
        if not is_in_spool:
            self.fail(f"it cannot go back to byte {offset}, since its spool has moved on")
        if self._request.is_sink and not self._failure:
            self._attempt(lambda: self._spool.truncate(offset))

    def handle(
        self, op: SpoolOp, offset: int, payload: bytes, is_present: Callable[[], bool]
    ) -> None:
        if self._failure:
            return
        if op is SpoolOp.DATA:
            self._attempt(lambda: self._append(payload, is_present))
        elif op is SpoolOp.CLOSE and not self._request.is_sink:
            if not self._closed:
                self._endpoint.stop_reading()
            self._closed = True
        elif offset > self._spool.end:
            self.fail(f"its spool lacks the bytes before {offset}")
        else:
            self._committed = max(self._committed, offset)
            self._closed |= op is SpoolOp.CLOSE
            if not self._request.is_sink:
                self._attempt(lambda: self._spool.release(offset))
        self.changed.notify_all()

    def next_message(self) -> SpoolMessage | None:
        if (unsent := min(self._warned - self._warnings_sent, len(self._warnings))) > 0:
            self._warnings_sent = self._warned - unsent + 1
            warning = self._warnings[-unsent].encode(errors="replace")
            return SpoolOp.WARNING, self._warnings_sent, warning
        if self._silence != self._silence_sent:
            self._silence_sent = self._silence
            return SpoolOp.SILENCE, self._silence, b""
        if self._outage != self._outage_sent:
            self._outage_sent = self._outage
            return SpoolOp.OUTAGE, 0, self._outage.encode(errors="replace")
        if self._may_send and SpoolOp.ACCESS not in self._last_sent:
            access = msgspec.msgpack.encode(self._endpoint.access)
            return self._if_changed(SpoolOp.ACCESS, 0, access)
        if self._may_send and self._sent < self._spool.end:
            try:
                data = self._spool.read(self._sent, BLOCK)
            except (OSError, TaskError) as error:
                self._may_send = False
                self.fail(f"cannot read its spool: {cause_of(error)}")
            else:
                self._sent += len(data)
                return SpoolOp.DATA, 0, data
        if self._failure:
            return self._if_changed(SpoolOp.FAILED, 0, self._failure.encode(errors="replace"))
        if self._request.is_sink:
            spooled = self._if_changed(SpoolOp.SPOOLED, self._spool.end)
            if progress := spooled or self._if_changed(SpoolOp.DELIVERED, self._delivered):
                return progress
        elif self._closed:
            return self._if_changed(SpoolOp.DONE, 0)
        return None if self._result is None else self._if_changed(SpoolOp.DONE, 0, self._result)

    def _if_changed(self, op: SpoolOp, offset: int, payload: bytes = b"") -> SpoolMessage | None:
        """The message, unless it would repeat the last one with this operation."""
        known, self._last_sent[op] = self._last_sent.get(op), offset
        return None if known == offset else (op, offset, payload)

    def _open_spool(self, offset: int) -> None:
        """An existing folder shows that an earlier spool server has had this endpoint."""
        request, endpoint = self._request, self._endpoint
        folder = Path(request.folder) if request.folder else None
        is_takeover = request.resumed or bool(folder and folder.exists())
        if folder:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        spool = self._spool = Spool(folder, request.capacity, offset)
        self._committed = offset
        if is_takeover and not endpoint.resumable:
            raise TaskError(
                f"{endpoint.name} was lost when the worker or the job stopped, and cannot be taken "
                "up in mid-stream; start the job afresh"
            )
        if is_takeover:
            self._recover(spool, offset)
        endpoint.start(self, is_sink=request.is_sink)

    def _recover(self, spool: Spool, offset: int) -> None:
        """Takes over the spool of a server that died, without the line that it left unfinished."""
        self.warn("it was away for a while, and lacks whatever was on its way then")
        if not spool.start <= offset <= spool.end:
            self.warn("its spool was lost, and with it what had come since the checkpoint")
            spool.reset(offset)
        while spool.end > offset and spool.read(spool.end - 1, 1) != b"\n":
            spool.truncate(spool.end - 1)

    def _run(self, work: Callable[[], None]) -> None:
        self._attempt(work)
        with self.changed:
            self._endpoint.close()

    def _collect(self) -> None:
        spool, capacity = self._spool, self._request.capacity
        while data := self._endpoint.read():
            with self.changed:
                self._append(data, lambda: not self._closed)
                self.changed.notify_all()
                self.changed.wait_for(
                    lambda: spool.end - self._committed < capacity or self._failure
                )
                if self._failure or self._closed:
                    return
        if self._is_true_end():  # otherwise the job is about to be cancelled, and ends that way
            self._finish()

    def _deliver(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(
                    lambda: self._delivered < self._committed or self._closed or self._failure
                )
                if self._failure:
                    return
                if not (due := self._committed - self._delivered):
                    break
                data = self._spool.read(self._delivered, min(due, BLOCK))
            self._endpoint.write(data)
            with self.changed:
                self._delivered += len(data)
                self._spool.release(self._delivered - self._request.capacity // _MARGIN)
                self.changed.notify_all()
        self._finish()

    def _finish(self) -> None:
        result = self._endpoint.finish()
        with self.changed:
            self._result = result
            self.changed.notify_all()

    def _append(self, data: bytes, is_wanted: Callable[[], bool]) -> None:
        """Waits while the disk is full, which pushes back as a full spool does."""
        while is_wanted() and not self._failure:
            try:
                self._spool.append(data)
                return
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if not self._is_disk_full:
                    self.warn("the disk under its spool has been full, which holds the job up")
                self._is_disk_full = True
                self.changed.wait(_DISK_RETRY)

    def _attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except TaskError as error:
            self.fail(str(error))
        except OSError as error:
            self.fail(f"cannot use its spool: {cause_of(error)}")
        except Exception as error:
            self.fail(f"its spool server met an internal error: {error!r}")
            raise
        return not self._failure
