"""What a spool server reads from or writes to. Every call may block, and may raise TaskError."""

import os
import select
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from streamgrid.errors import TaskError, cause_of
from streamgrid.files.permissions import OPEN, Access, access_of
from streamgrid.spooling.protocol import BLOCK

LIVE_BUFFER = 16 * 2**10


def spawn(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


class SpoolFullError(Exception):
    """The data was not taken, but may be later. The message says what is full."""


class SpoolClosedError(Exception):
    """The job is ending or has failed, so its spool can vouch for no more data."""


class EndpointHost(Protocol):
    """What an endpoint may tell its spool server, from any thread."""

    def warn(self, message: str) -> None: ...
    def fail(self, message: str) -> None: ...
    def output(self, line: str) -> None: ...
    def note_silence(self, seconds: float) -> None: ...
    def note_outage(self, cause: str | None) -> None: ...
    def offer(self, data: bytes) -> Future[None]: ...


class Endpoint:
    name = ""
    """How messages refer to the endpoint, as in "its command"."""
    resumable = False
    """The endpoint gives whole lines, so another can take over from it. Its spool is synced."""
    acknowledges = False
    """The endpoint tells its senders what is safe. It is resumable, and has `serve` for `read`."""
    access: Access = OPEN
    """Who may read a source's data. This is valid once the endpoint has started."""
    is_live = False
    """Set before the start for a sink that should buffer no more than LIVE_BUFFER."""

    def start(self, host: EndpointHost, *, is_sink: bool) -> None:
        pass

    def read(self) -> bytes:
        """Returns no bytes at the end of the stream."""
        raise NotImplementedError

    def serve(self) -> None:
        """Offers what comes to the host, until `stop_reading` or `abort` is called."""
        raise NotImplementedError

    def write(self, data: bytes) -> None:
        raise NotImplementedError

    def finish(self) -> bytes:
        """This follows the last read or write. Returns the task's result."""
        return b""

    def stop_reading(self) -> None:
        """Another thread calls this when the job is ending, and takes no more from this source."""

    def close(self) -> None:
        """Is called last by the thread that read or wrote, however the stream has ended."""

    def abort(self) -> None:
        """Another thread calls this. The peer must not take this for the end of the data."""


class Stdio(Endpoint):
    """This process's standard streams. Another process may have made them non-blocking."""

    def start(self, host: EndpointHost, *, is_sink: bool) -> None:
        if not is_sink:
            self.access = access_of(0)

    def read(self) -> bytes:
        while True:
            try:
                return os.read(0, BLOCK)
            except BlockingIOError:
                select.select([0], [], [])
            except OSError as error:
                raise TaskError(f"cannot read standard input: {cause_of(error)}") from None

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(1, rest) :]
            except BlockingIOError:
                select.select([], [1], [])
            except OSError as error:
                raise TaskError(f"cannot write standard output: {cause_of(error)}") from None
