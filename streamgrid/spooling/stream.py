"""The stream between an endpoint and the present instance of its task, by way of a spool.

    source:   endpoint ──▶ spool ──▶ task      kept until it is committed
    sink:     task ──▶ spool ──▶ endpoint      delivered once it is committed

A sink whose input is *repeatable* delivers at once instead. After a restart it passes over what it
already has, and compares that with as much as is still in its spool.

One thread reads or writes the endpoint. The public methods of `SpooledStream` are for the threads
that serve the task.

A source that can be resumed outlives a power cut, so its task is sent only what has been synced.
A further thread does that, and each sync covers all that came during the one before.

An endpoint may *acknowledge* data to its senders, who then forget it. That is safe because it takes
nothing before a checkpoint names the spool, and nothing once the task has asked for the end. So all
that is synced reaches this task, or that of the job which resumes it.
"""

import fcntl
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

import msgspec

from streamgrid.errors import TaskError, cause_of
from streamgrid.files.durability import make_lasting_folder
from streamgrid.files.full_disk import needs_room
from streamgrid.spooling.arrival_times import ArrivalTimes
from streamgrid.spooling.endpoints import Endpoint, SpoolClosedError, SpoolFullError, spawn
from streamgrid.spooling.protocol import BLOCK, OpenRequest, SpoolMessage, SpoolOp
from streamgrid.spooling.spool import Spool

_DISK_RETRY = 0.25
_KEPT_WARNINGS = 100
_MARGIN = 16
"""A sink keeps this fraction of a spool after delivery, which the endpoint may not have read."""
_SYNC_EVERY = 0.01
"""Syncs begin at least these seconds apart, so that a trickle of lines does not wear the disk."""
_MAX_UNSYNCED = 16 * 2**20
"""A disk that falls this far behind holds up the endpoint."""
_SAME_AGE = 0.05
"""One message holds no data that arrived further apart than this."""
_DIFFERS = (
    "after a restart its input differs from what it had already delivered, by byte {}; "
    "the source's data has changed or was lost"
)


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
        self._received = 0
        """The offset of the next byte that a sink's task will send."""
        self._arrivals = ArrivalTimes()
        self._synced: int | None = None
        """The offset up to which the spool is on the disk, if it is one that is synced."""
        self._can_sync = True
        self._offers = deque[tuple[int, Future[None]]]()
        """Where each offer that is yet to be synced ends, and what waits for that."""
        self._is_in_checkpoint = request.resumed
        self._folder_lock = ExitStack()
        self._last_sent: dict[SpoolOp, int] = {}
        self._closed = self._is_disk_full = self._may_send = False
        self._warnings = deque[str](maxlen=_KEPT_WARNINGS)
        self._warned = self._warnings_sent = request.warned
        self._silence = self._silence_sent = 0
        self._outage = self._outage_sent = ""
        self._result: bytes | None = None
        self._failure: str | None = None

    def start(self, offset: int) -> None:
        if self._attempt(lambda: self._open_spool(offset)) and not self._closed:
            take = self._serve if self._endpoint.acknowledges else self._collect
            spawn(self._run, self._deliver if self._request.is_sink else take)
            if self._synced is not None:
                spawn(self._keep_syncing, self._synced)

    def abort(self) -> None:
        self._may_send = False
        self.fail("it was ended")
        self._endpoint.abort()
        self._folder_lock.close()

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

    def offer(self, data: bytes) -> Future[None]:
        """Takes all of `data` or none, even across a crash. The future is done once it is synced.

        Raises SpoolFullError or SpoolClosedError. The future has the latter if the sync fails.
        """
        with self.changed:
            self.changed.wait_for(lambda: self._unsynced < _MAX_UNSYNCED or self._failure)
            if self._closed or self._failure:
                raise SpoolClosedError
            if self._is_full:
                raise SpoolFullError("the spool is full")
            try:
                if not self._try_to_append(data):
                    raise SpoolFullError("the disk under the spool is full")
            except OSError as error:
                self.fail(f"cannot use its spool: {cause_of(error)}")
                raise SpoolClosedError from None
            synced = Future[None]()
            synced.set_running_or_notify_cancel()  # so that it cannot be cancelled
            self._offers.append((self._spool.end, synced))
            self._arrivals.add(self._spool.end, time.monotonic())
            self.changed.notify_all()
            return synced

    # For the task.

    def rewind(self, offset: int, warned: int) -> None:
        """Starts serving a new instance of the task, which has dealt with all before `offset`."""
        self._sent, self._warnings_sent, self._last_sent = offset, warned, {}
        self._received, self._silence_sent, self._outage_sent = offset, 0, ""
        earliest = 0 if self._request.repeatable else max(self._committed, self._spool.start)
        is_in_spool = earliest <= offset <= self._spool.end
        self._may_send = is_in_spool and not self._request.is_sink
        if not is_in_spool:
            self.fail(f"it cannot go back to byte {offset}, since its spool has moved on")
        if self._request.is_sink and not (self._failure or self._request.repeatable):
            self._attempt(lambda: self._spool.truncate(offset))

    def handle(
        self, op: SpoolOp, offset: int, payload: bytes, is_present: Callable[[], bool]
    ) -> None:
        if self._failure:
            return
        if op is SpoolOp.DATA:
            self._attempt(lambda: self._receive(payload, is_present))
        elif op is SpoolOp.CLOSE and not self._request.is_sink:
            if not self._closed:
                self._endpoint.stop_reading()
            self._closed = True
        elif offset > self._spool.end:
            self.fail(f"its spool lacks the bytes before {offset}")
        elif op is SpoolOp.CLOSE and offset < self._spool.end:
            self.fail(_DIFFERS.format(offset))
        else:
            self._committed, self._is_in_checkpoint = max(self._committed, offset), True
            self._closed |= op is SpoolOp.CLOSE
            if not self._request.is_sink:
                self._arrivals.release(offset)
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
        if self._may_send and (ready := self._spool.end - self._unsynced - self._sent) > 0:
            try:
                arrived = self._arrivals.of(self._sent) or 0.0
                alike = self._arrivals.end_by(arrived + _SAME_AGE) - self._sent
                data = self._spool.read(self._sent, min(ready, alike, BLOCK))
            except (OSError, TaskError) as error:
                self._may_send = False
                self.fail(f"cannot read its spool: {cause_of(error)}")
            else:
                self._sent += len(data)
                return SpoolOp.DATA, round(arrived * 1e6), data
        if self._may_send and self._unsynced and self._can_sync:
            return None  # the end of the stream comes after that data
        if self._failure:
            return self._if_changed(SpoolOp.FAILED, 0, self._failure.encode(errors="replace"))
        if self._request.is_sink:
            spooled = self._if_changed(SpoolOp.SPOOLED, self._received)
            if progress := spooled or self._if_changed(SpoolOp.DELIVERED, self._delivered):
                return progress
        elif self._closed:
            return self._if_changed(SpoolOp.DONE, 0)
        return None if self._result is None else self._if_changed(SpoolOp.DONE, 0, self._result)

    @property
    def _unsynced(self) -> int:
        return 0 if self._synced is None else self._spool.end - self._synced

    @property
    def _is_full(self) -> bool:
        return self._spool.end - self._committed >= self._request.capacity

    @property
    def _deliverable(self) -> int:
        return self._spool.end if self._request.repeatable else self._committed

    def _receive(self, data: bytes, is_present: Callable[[], bool]) -> None:
        spool, start = self._spool, self._received
        known = min(len(data), spool.end - start)
        at = max(start, spool.start)
        while at < start + known:
            kept = spool.read(at, start + known - at)
            if not data.startswith(kept, at - start):
                raise TaskError(_DIFFERS.format(at + len(kept)))
            at += len(kept)
        if known < len(data):
            self._append(data[known:], is_present)
        if is_present():
            self._received = min(start + len(data), spool.end)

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
            if endpoint.resumable:
                self._lock(folder)
        spool = self._spool = Spool(folder, request.capacity, offset, checked=not request.is_sink)
        self._committed = offset
        if is_takeover and endpoint.resumable:
            self._recover(spool, offset)
        self._arrivals.add(spool.end, time.monotonic())
        if is_takeover and not endpoint.resumable:
            raise TaskError(
                f"{endpoint.name} was lost when the worker or the job stopped, and cannot be taken "
                "up in mid-stream; start the job afresh"
            )
        if folder and endpoint.resumable:
            # A server that was killed has left data that only looks as if it were on the disk.
            self._synced, self._can_sync = spool.start, False
            make_lasting_folder(folder)
            self._synced, self._can_sync = spool.sync(spool.start), True
        endpoint.is_live = request.live
        self._closed = request.is_ending and endpoint.resumable
        if not self._closed:
            endpoint.start(self, is_sink=request.is_sink)

    def _lock(self, folder: Path) -> None:
        """Waits for the server of a job that was stopped while its worker was cut off."""
        descriptor = os.open(folder, os.O_RDONLY)
        self._folder_lock.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)

    def _recover(self, spool: Spool, offset: int) -> None:
        """Takes over the spool of a server that died, without the line that it left unfinished."""
        if not self._endpoint.acknowledges:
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

    def _serve(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self._is_in_checkpoint or self._closed or self._failure)
            if self._closed or self._failure:
                return
        self._endpoint.serve()

    def _collect(self) -> None:
        def has_room() -> bool:
            return not self._is_full and self._unsynced < _MAX_UNSYNCED

        while data := self._endpoint.read():
            arrived = time.monotonic()
            with self.changed:
                self._append(data, lambda: not self._closed)
                self._arrivals.add(self._spool.end, arrived)
                self.changed.notify_all()
                self.changed.wait_for(lambda: has_room() or self._failure)
                if self._failure or self._closed:
                    return
        if self._is_true_end():  # otherwise the job is about to be cancelled, and ends that way
            self._finish()

    def _keep_syncing(self, synced: int) -> None:
        """A sync that has failed is not tried again, since the kernel may have dropped the data."""
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self._unsynced or self._closed or self._failure)
                if not self._unsynced:
                    return
            next_at = time.monotonic() + _SYNC_EVERY
            try:
                synced = self._spool.sync(synced)
            except OSError as error:
                with self.changed:
                    self._can_sync = False
                    self.fail(f"cannot sync its spool: {cause_of(error)}")
                    while self._offers:
                        self._offers.popleft()[1].set_exception(SpoolClosedError())
                return
            with self.changed:
                self._synced = synced
                while self._offers and self._offers[0][0] <= synced:
                    self._offers.popleft()[1].set_result(None)
                self.changed.notify_all()
            time.sleep(max(0.0, next_at - time.monotonic()))

    def _deliver(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(
                    lambda: self._delivered < self._deliverable or self._closed or self._failure
                )
                if self._failure:
                    return
                if not (due := self._deliverable - self._delivered):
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
        while is_wanted() and not self._failure and not self._try_to_append(data):
            self.changed.wait(_DISK_RETRY)

    def _try_to_append(self, data: bytes) -> bool:
        """Returns False if the disk is full."""
        try:
            self._spool.append(data)
        except OSError as error:
            if not needs_room(error):
                raise
            if not self._is_disk_full:
                self.warn("the disk under its spool has been full, which holds the job up")
            self._is_disk_full = True
            return False
        return True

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
