"""Serves an endpoint to each instance of its task in turn. It uses threads, to fit any program."""

import hmac
import os
import secrets
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedReader
from typing import Self

import msgspec

from streamgrid.errors import StreamgridError, cause_of
from streamgrid.spooling.endpoints import Endpoint, spawn
from streamgrid.spooling.protocol import HEADER, OpenRequest, SpoolMessage, SpoolOp, pack
from streamgrid.spooling.stream import SpooledStream

_MAX_PAYLOAD = 16 * 2**20
_TIME_TO_OPEN = 10.0


class SpoolServer:
    """The worker may be another user, so the socket is open to all, and asks for a key."""

    def __init__(
        self,
        endpoint_for: Callable[[OpenRequest], Endpoint],
        output: Callable[[str], None],
        is_true_end: Callable[[], bool] = lambda: True,
    ) -> None:
        self._is_true_end = is_true_end
        self._endpoint_for = endpoint_for
        self._output = output
        self._key = secrets.token_hex(16)
        self._stream: SpooledStream | None = None
        self._client: socket.socket | None = None
        self._handle: int | None = None
        self._admitting = threading.Lock()
        self._folder = tempfile.mkdtemp(prefix="streamgrid-")
        self._listener = socket.socket(socket.AF_UNIX)
        path = os.path.join(self._folder, "end")
        self.address = f"{self._key}@{path}"
        try:
            self._listener.bind(path)
            os.chmod(path, 0o666)
            os.chmod(self._folder, 0o711)
        except OSError as error:
            shutil.rmtree(self._folder)
            raise StreamgridError(
                f"cannot make a socket at {path}: {cause_of(error)}; set TMPDIR to another folder"
            ) from None
        self._listener.listen()

    def __enter__(self) -> Self:
        spawn(self._accept)
        return self

    def unlink(self) -> None:
        """On Linux, leaves no file even after a kill. Only this user can then connect."""
        if hasattr(os, "O_PATH") and os.path.isdir(descriptors := f"/proc/{os.getpid()}/fd"):
            self._handle = os.open(self._listener.getsockname(), os.O_PATH)
            self.address = f"{self._key}@{descriptors}/{self._handle}"
            shutil.rmtree(self._folder)

    def __exit__(self, *_: object) -> None:
        if self._handle is not None:
            os.close(self._handle)
        shutil.rmtree(self._folder, ignore_errors=True)
        _hang_up(self._listener)
        self._listener.close()
        if self._client:
            _hang_up(self._client)
        with self._admitting:
            if self._stream:
                self._stream.abort()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                spawn(self._serve, self._listener.accept()[0])

    def _serve(self, sock: socket.socket) -> None:
        with sock, sock.makefile("rb") as reader, suppress(OSError, ValueError):
            sock.settimeout(_TIME_TO_OPEN)
            messages = _read_messages(reader)
            _, offset, payload = next(messages, (SpoolOp.OPEN, 0, b""))
            request = msgspec.msgpack.decode(payload, type=OpenRequest)
            if not hmac.compare_digest(request.key.encode(), self._key.encode()):
                return
            sock.settimeout(None)
            stream = self._admit(sock, request, offset)
            spawn(self._send_messages, sock, stream)
            for message in messages:
                with stream.changed:
                    if self._client is sock:
                        stream.handle(*message, lambda: self._client is sock)

    def _admit(self, sock: socket.socket, request: OpenRequest, offset: int) -> SpooledStream:
        with self._admitting:
            if self._stream is None:
                self._stream = SpooledStream(
                    self._endpoint_for(request), request, self._output, self._is_true_end
                )
                self._stream.start(offset)
            with self._stream.changed:
                if self._client:
                    _hang_up(self._client)
                self._client = sock
                self._stream.rewind(offset, request.warned)
                self._stream.changed.notify_all()
            return self._stream

    def _send_messages(self, sock: socket.socket, stream: SpooledStream) -> None:
        while True:
            with stream.changed:
                while self._client is sock and not (message := stream.next_message()):
                    stream.changed.wait()
                if self._client is not sock:
                    return
            assert message
            try:
                sock.sendall(b"".join(pack(*message)))
            except OSError:
                return


def _read_messages(reader: BufferedReader) -> Iterator[SpoolMessage]:
    while len(header := reader.read(HEADER.size)) == HEADER.size:
        op, offset, length = HEADER.unpack(header)
        if length > _MAX_PAYLOAD or len(payload := reader.read(length)) < length:
            return
        yield SpoolOp(op), offset, payload


def _hang_up(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
