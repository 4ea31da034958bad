"""One URL that takes records, and what its answers mean.

Messages name only the scheme, the host and the port, since any other part may be a token.
"""

import re
import ssl
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from typing import Self

import aiohttp
from yarl import URL

from streamgrid.api import TransientError
from streamgrid.connectors.brokers.auth import check_tls_files, is_loopback
from streamgrid.connectors.http.options import BodyFormat
from streamgrid.connectors.http.sink import Refusal
from streamgrid.errors import FixableError, cause_of
from streamgrid.units import format_duration

_CONTENT_TYPES = {"jsonl": "application/x-ndjson", "json": "application/json"}
_TO_RETRY = (408, 425, 429, *range(500, 600))
_TOO_LARGE = 413
_OF_THE_RECORDS = (400, 409, _TOO_LARGE, 422)
_ADVICE = {
    **dict.fromkeys((401, 403, 407), "check the credentials in its headers"),
    **dict.fromkeys((404, 405, 410), "check the path of its url"),
    **dict.fromkeys(range(300, 400), "no redirect is followed, so give the final address as url"),
    415: "check its format, and the Content-Type in its headers",
}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OWN_HEADERS = ("content-length", "transfer-encoding", "content-encoding")
_CREDENTIAL = re.compile("auth|token|key|secret|cookie|password|signature", re.IGNORECASE)
_CONNECT_TIMEOUT = 10.0
_MAX_ANSWER, _SHOWN_OF_ANSWER = 2**16, 200


class Endpoint:
    _session: aiohttp.ClientSession

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        format: BodyFormat,
        timeout: float,
        tls: ssl.SSLContext,
    ) -> None:
        try:
            self._url = URL(url)
            self._name = str(self._url.origin())
        except ValueError:
            raise FixableError("url: it cannot be read; write it as https://HOST/PATH") from None
        if not timeout:
            raise FixableError("timeout: it must be more than 0")
        _check_headers(headers)
        names = {name.lower() for name in headers}
        self._has_login = bool(self._url.user or self._url.password)
        if self._has_login and "authorization" in names:
            raise FixableError("it has both a login in its url and an Authorization; remove one")
        usual = {} if "content-type" in names else {"Content-Type": _CONTENT_TYPES[format]}
        self._headers = usual | dict(headers)
        self._format, self._timeout, self._tls = format, timeout, tls
        self._not_before, self._excuse = 0.0, ""

    def check_privacy(self, tls: bool | None) -> None:
        if self._url.scheme == "https":
            if tls is False:
                raise FixableError(
                    "tls: false does not go with https; for a private CA, give ca_file"
                )
        elif tls:
            raise FixableError("it has options for TLS, so its url must begin with https://")
        elif tls is None and not is_loopback(self._url.host or ""):
            names = (*self._headers, *self._url.query)
            if self._has_login or any(map(_CREDENTIAL.search, names)):
                raise FixableError(
                    f"a request to {self._name} shows its credentials to the network; "
                    "use https, or set tls: false if the network is to be trusted"
                )

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(self._timeout, sock_connect=_CONNECT_TIMEOUT),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def post(self, records: Sequence[bytes]) -> Refusal | None:
        """One try. Until a Retry-After has passed, it fails again without asking the server."""
        if time.monotonic() < self._not_before:
            raise TransientError(self._excuse)
        is_array = self._format == "json"
        body = b"[%b]" % b",".join(records) if is_array else b"\n".join([*records, b""])
        try:
            async with self._session.post(
                self._url,
                data=aiohttp.BytesPayload(body),
                headers=self._headers,
                allow_redirects=False,
            ) as response:
                text = await _beginning_of(response)
        except aiohttp.ClientConnectorCertificateError as error:
            cause = getattr(error.certificate_error, "verify_message", "it is not valid")
            raise FixableError(
                f"cannot trust the certificate of {self._name}: {cause}; check url and ca_file"
            ) from None
        except aiohttp.InvalidURL:
            raise FixableError("url: it cannot be read; write it as https://HOST/PATH") from None
        except (aiohttp.ClientError, OSError) as error:
            raise TransientError(f"cannot reach {self._name}: {_cause_of(error)}") from None
        return self._judge(response.status, response.headers, text)

    def _judge(self, status: int, headers: Mapping[str, str], text: str) -> Refusal | None:
        if 200 <= status < 300:
            return None
        answer = f"{self._name} answered {status} {responses.get(status, '')}".strip()
        if text := self._without_credentials(text):
            answer += f" ({text[:_SHOWN_OF_ANSWER]})"
        if status in _OF_THE_RECORDS:
            return Refusal(answer, is_too_large=status == _TOO_LARGE)
        if status not in _TO_RETRY:
            raise FixableError(f"{answer}; {_ADVICE[status]}" if status in _ADVICE else answer)
        if pause := retry_after(headers, time.time()):
            answer += f", and asked for a pause of {format_duration(pause)}"
            self._not_before, self._excuse = time.monotonic() + pause, answer
        raise TransientError(answer)

    def _without_credentials(self, text: str) -> str:
        """A server may quote the request."""
        own = [value for name, value in self._headers.items() if _CREDENTIAL.search(name)]
        own += [value for name, value in self._url.query.items() if _CREDENTIAL.search(name)]
        for value in filter(str.strip, [*own, self._url.password or ""]):
            text = text.replace(value.split()[-1], "<secret>")
        return text


def tls_context(ca_file: str | None, cert_file: str | None, key_file: str | None) -> ssl.SSLContext:
    check_tls_files(ca_file, cert_file, key_file, FixableError)
    option = "ca_file"
    try:
        context = ssl.create_default_context(cafile=ca_file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which a CA made by `openssl req` fails
        if cert_file:
            option = "cert_file"
            context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        raise FixableError(f"{option}: it must be PEM, with no passphrase ({error})") from None
    return context


def retry_after(headers: Mapping[str, str], now: float) -> float:
    """The seconds to wait. A date is compared with the server's own clock, if it gives that."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", value):
        return float(value)
    until = _moment(value)
    return max(until - (_moment(headers.get("Date", "")) or now), 0.0) if until else 0.0


def _moment(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(text):
            return mktime_tz((*parts[:9], parts[9] or 0))
    return None


def _check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise FixableError(
                "headers: a name has a space or a sign that none may; write NAME: VALUE"
            )
        if name.lower() in _OWN_HEADERS:
            raise FixableError(f"headers: {name} is the task's own to set; remove it")
        if not value.isprintable():
            raise FixableError(f"headers: the value of {name} has a line break or the like")


async def _beginning_of(response: aiohttp.ClientResponse) -> str:
    """The status is the answer, so it does not matter if the rest is cut off."""
    data = b""
    with suppress(aiohttp.ClientError, OSError):
        while len(data) < _MAX_ANSWER and (more := await response.content.read(_MAX_ANSWER)):
            data += more
    return "".join(filter(str.isprintable, " ".join(data.decode(errors="replace").split())))


def _cause_of(error: Exception) -> str:
    """aiohttp's own messages may quote the URL."""
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, aiohttp.ClientConnectorError):
        return cause_of(error.os_error)
    if isinstance(error, aiohttp.ClientResponseError):
        return "its answer is not HTTP"
    return "the connection broke"
