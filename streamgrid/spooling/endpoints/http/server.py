"""Answers HTTP requests, and with success only once the spool has synced all of their records."""

import asyncio
import hmac
import math
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from http import HTTPStatus

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from streamgrid.errors import TaskError, cause_of
from streamgrid.spooling.endpoints import Endpoint, EndpointHost, SpoolClosedError, SpoolFullError
from streamgrid.spooling.endpoints.http import bodies, otlp
from streamgrid.spooling.endpoints.http.bodies import MAX_BODY, RefusalError
from streamgrid.spooling.endpoints.http.connections import PATIENCE, Connections
from streamgrid.spooling.endpoints.ports import listen_on

MAX_HELD = 64 * 2**20
"""The most that the bodies of all requests take together, until they are in the spool."""
_TIME_FOR_BODY = 600.0
_TIME_TO_ANSWER = 1.0
"""At the end, the requests that are in the spool get this long to be told so."""
_WARN_EVERY = 60.0
_LOGS, _OTHER_SIGNALS = "/v1/logs", ("/v1/traces", "/v1/metrics", "/v1development/profiles")
_PROTOBUF = "application/x-protobuf"
_SEND_JSON = (
    "send JSON: set OTEL_EXPORTER_OTLP_PROTOCOL=http/json, or encoding: json in a Collector's "
    "exporter"
)
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.METHOD_NOT_ALLOWED: {"Allow": "POST, PUT"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "5"},
}


class HttpRequests(Endpoint):
    """An event loop reads the bodies, and one further thread decodes and spools them in turn."""

    name = "its port"
    resumable = acknowledges = True

    def __init__(
        self,
        host: str,
        port: int,
        token: str | None = None,
        cert_file: str | None = None,
        key_file: str | None = None,
    ) -> None:
        self._address, self._cert_file, self._key_file = (host, port), cert_file, key_file
        self._token = None if token is None else _digest(token)
        self._held = 0
        self._warned_at: dict[HTTPStatus, float] = {}
        self._stopped = Future[None]()
        self._serving = threading.Lock()

    def start(self, host: EndpointHost, *, is_sink: bool) -> None:
        self._host = host
        self._tls = _tls_context(self._cert_file, self._key_file) if self._cert_file else None
        self._listener = listen_on(*self._address)

    def serve(self) -> None:
        with self._serving, ThreadPoolExecutor(1) as self._decoder:
            asyncio.run(self._serve())

    def stop_reading(self) -> None:
        with suppress(InvalidStateError):
            self._stopped.set_result(None)

    def abort(self) -> None:
        self.stop_reading()
        if self._serving.acquire(timeout=1.5 * _TIME_TO_ANSWER):
            self._serving.release()

    def close(self) -> None:
        self._listener.close()

    async def _serve(self) -> None:
        connections = Connections(self._answer, self._tls)
        accepting = asyncio.create_task(connections.accept(self._listener))
        await asyncio.wrap_future(self._stopped)
        accepting.cancel()
        await asyncio.wait([accepting])
        self._listener.close()
        await connections.close(_TIME_TO_ANSWER)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        is_otlp = request.path.rstrip("/") == _LOGS
        try:
            self._check_sender(request)
            _check_head(request)
            count = await self._take(request, otlp.log_records if is_otlp else bodies.json_records)
        except SpoolFullError as full:
            refusal = RefusalError(HTTPStatus.TOO_MANY_REQUESTS, f"{full}; send it again later")
        except SpoolClosedError:
            message = "the job is ending or has failed; send it again later"
            refusal = RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, message)
        except RefusalError as error:
            refusal = RefusalError(error.status, str(error))  # whose traceback holds no body
        else:
            return web.json_response({} if is_otlp else {"records": count})
        self._warn_of(refusal, request.remote)
        return _response_to(request, refusal)

    def _check_sender(self, request: web.BaseRequest) -> None:
        """Any web page can have a browser post to loopback, but not without naming its origin."""
        if self._token is not None:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if not (
                hmac.compare_digest(_digest(given), self._token) and scheme.lower() == "bearer"
            ):
                message = "the token is missing or wrong; send Authorization: Bearer TOKEN"
                raise RefusalError(HTTPStatus.UNAUTHORIZED, message)
        elif "Origin" in request.headers:
            raise RefusalError(HTTPStatus.FORBIDDEN, "web pages may not send records")

    async def _take(self, request: web.BaseRequest, decode: Callable[[bytes], bytes]) -> int:
        """Returns the number of records, once they are on the disk."""
        body, loop = bytearray(), asyncio.get_running_loop()
        try:
            await self._read(request, body)
            count, synced = await loop.run_in_executor(self._decoder, self._spool, body, decode)
        finally:
            self._held -= len(body)
            body.clear()
        if synced:
            await asyncio.wrap_future(synced)
        return count

    async def _read(self, request: web.BaseRequest, body: bytearray) -> None:
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async with asyncio.timeout(_TIME_FOR_BODY):
                while part := await asyncio.wait_for(request.content.readany(), PATIENCE):
                    if len(body) + len(part) > MAX_BODY:
                        raise bodies.too_large("the body", MAX_BODY)
                    if self._held + len(part) > MAX_HELD:
                        raise SpoolFullError("the memory for requests is full")
                    body += part
                    self._held += len(part)
        except TimeoutError:
            raise RefusalError(HTTPStatus.REQUEST_TIMEOUT, "the body came too slowly") from None
        except (OSError, HttpProcessingError, web.RequestPayloadError):
            raise bodies.bad("the body was cut short") from None

    def _spool(
        self, body: bytearray, decode: Callable[[bytes], bytes]
    ) -> tuple[int, Future[None] | None]:
        lines = decode(bodies.unpacked(bytes(body)))
        return lines.count(b"\n"), self._host.offer(lines) if lines else None

    def _warn_of(self, refusal: RefusalError, sender: str | None) -> None:
        """Many senders drop what is refused, and tell nobody."""
        status, now = refusal.status, time.monotonic()
        is_due = now - self._warned_at.get(status, -math.inf) >= _WARN_EVERY
        if is_due and status is not HTTPStatus.SERVICE_UNAVAILABLE:
            self._warned_at[status] = now
            self._host.warn(f"it refused a request from {sender} with {status.value}: {refusal}")


def _check_head(request: web.BaseRequest) -> None:
    if request.method not in ("POST", "PUT"):
        raise RefusalError(HTTPStatus.METHOD_NOT_ALLOWED, "send records with POST")
    if request.path.rstrip("/") in _OTHER_SIGNALS:
        raise RefusalError(HTTPStatus.NOT_FOUND, f"of OTLP, only logs are taken, at {_LOGS}")
    if "protobuf" in request.content_type:
        raise RefusalError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, _SEND_JSON)
    encoding = request.headers.get("Content-Encoding", "").lower()
    if encoding not in ("", "identity", "gzip", "x-gzip"):
        raise RefusalError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "compress with gzip, or not at all")
    if (request.content_length or 0) > MAX_BODY:
        raise bodies.too_large("the body", MAX_BODY)


def _response_to(request: web.BaseRequest, refusal: RefusalError) -> web.Response:
    """The body is OTLP's Status message, in the encoding of the request."""
    status, headers, message = refusal.status, _HEADERS.get(refusal.status), str(refusal)
    if request.content_type == _PROTOBUF:
        text = message.encode()[:127]  # so that its length takes one byte
        body = b"\x12%c%b" % (len(text), text)
        response = web.Response(status=status, headers=headers, body=body, content_type=_PROTOBUF)
    else:
        response = web.json_response({"message": message}, status=status, headers=headers)
    response.force_close()
    return response


def _digest(token: str) -> bytes:
    """Digests are all of one length, so comparing them does not even tell the token's."""
    return sha256(token.strip().encode(errors="surrogateescape")).digest()


def _tls_context(cert_file: str, key_file: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert_file, key_file, password="")
    except ssl.SSLError:
        raise TaskError(
            "cert_file and key_file must be a certificate and its key, in PEM and with no password"
        ) from None
    except OSError as error:
        raise TaskError(f"cannot read cert_file or key_file: {cause_of(error)}") from None
    return context
