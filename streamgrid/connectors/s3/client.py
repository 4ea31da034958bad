"""Requests about one bucket through botocore: their retries, and what each refusal means."""

import asyncio
import os
import ssl
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import Loader
from botocore.parsers import ResponseParserError

from streamgrid.api import TaskError, TransientError
from streamgrid.connectors.backlog import Retrier
from streamgrid.connectors.s3.url_and_credentials import S3Location
from streamgrid.errors import cause_of

T = TypeVar("T")
S3Reply = dict[str, Any]

_TIMEOUT = 60
_THREADS = 8
_MODELS = Loader()
"""All clients share it, since reading S3's description is most of the work of making one."""
_NO_PROFILE = {
    "profile": (None, None, None, None),
    "config_file": (None, None, os.devnull, None),
    "credentials_file": (None, None, os.devnull, None),
    "region": (None, None, None, None),
    "ignore_configured_endpoint_urls": (None, None, True, None),
}
_BY_CODE = {
    "NoSuchBucket": "there is no such bucket",
    "NoSuchUpload": (
        "its unfinished upload is gone from the server, perhaps by a lifecycle rule; "
        "start the job afresh"
    ),
    "ConditionalRequestConflict": (
        "something else changed that key as the parts were joined, so they must all be sent again"
    ),
    "InvalidObjectState": "it is archived; restore it, and then resume the job",
    "RequestTimeTooSkewed": "the worker's clock is too far from the server's; set it",
}
_TRANSIENT_CODES = ("InternalError", "SlowDown", "RequestTimeout", "BadDigest")
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    ResponseParserError,
)


class RequestFailedError(Exception):
    """`status` is 0 if there was no answer that could be used."""

    def __init__(self, cause: str, status: int = 0, code: str = "", *, is_transient: bool) -> None:
        super().__init__(cause)
        self.status, self.code, self.is_transient = status, code, is_transient


class ResumableError(TaskError):
    """The parts are good, and may be the only copy: a job that resumes can go on with them."""


class S3Client:
    endpoint = "the server"
    """The server's URL, once a request has been made."""

    def __init__(self, location: S3Location, retrier: Retrier, verb: str) -> None:
        """`verb` is what the task does to its URL, as in "read"."""
        self._location = location
        self._retrier = retrier
        self._trouble = f"cannot {verb} {location.url}"
        self._threads = ThreadPoolExecutor(_THREADS, "s3")
        self._lock = threading.Lock()
        self._botocore: Any = None
        self._clients: dict[float, Any] = {}
        self._signs = not location.anonymous

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for client in list(self._clients.values()):
            client.close()

    async def request(self, operation: str, *fields: str, **parameters: Any) -> S3Reply:
        """The reply must have one of `fields`."""
        return await self.run(
            lambda client: expected(getattr(client, operation)(**parameters), *fields)
        )

    async def run(self, exchange: Callable[[Any], T]) -> T:
        return await self.retry(partial(self.run_once, exchange))

    async def run_once(self, exchange: Callable[[Any], T], timeout: float = _TIMEOUT) -> T:
        """Calls `exchange` with a client, in a thread. `timeout` is for each silence."""
        return await asyncio.wrap_future(self._threads.submit(self._attempt, exchange, timeout))

    async def retry(self, requests: Callable[[], Awaitable[T]]) -> T:
        """Waits out transient failures. botocore does not, since a thread cannot be cancelled."""

        async def attempt() -> T:
            try:
                return await requests()
            except RequestFailedError as error:
                if error.is_transient:
                    raise TransientError(f"{self._trouble}: {error}") from None
                raise

        return await self._retrier.retry(attempt)

    def _attempt(self, exchange: Callable[[Any], T], timeout: float) -> T:
        try:
            return exchange(self._client(timeout))
        except exceptions.ClientError as error:
            raise _refusal(error.response, error.operation_name, signed=self._signs) from None
        except _TRANSIENT_ERRORS as error:
            raise _unanswered(error, self.endpoint) from None
        except exceptions.BotoCoreError as error:
            raise RequestFailedError(str(error), is_transient=False) from None

    def _client(self, timeout: float) -> Any:
        with self._lock:
            if timeout not in self._clients:
                self._botocore = self._botocore or self._log_in()
                config = Config(
                    signature_version=None if self._signs else UNSIGNED,
                    defaults_mode="standard",  # "auto" would ask the metadata address
                    connect_timeout=_TIMEOUT,
                    read_timeout=timeout,
                    retries={"total_max_attempts": 1},
                    # Few servers but Amazon's take the newer checksums. Parts have their MD5.
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                )
                client = self._botocore.create_client(
                    "s3", endpoint_url=self._location.endpoint, config=config
                )
                client.meta.events.register("needs-retry.s3.HeadBucket", _ask_no_further)
                self._clients[timeout], self.endpoint = client, client.meta.endpoint_url
            return self._clients[timeout]

    def _log_in(self) -> Any:
        """Where the options say who asks, nothing on the worker changes the server or the keys."""
        location = self._location
        if location.keys or location.anonymous:
            session = botocore.session.Session(_NO_PROFILE)
        else:
            session = botocore.session.Session(profile=location.profile)
        session.register_component("data_loader", _MODELS)
        for name, value in {
            "region": location.region or session.get_config_variable("region") or "us-east-1",
            "ca_bundle": session.get_config_variable("ca_bundle") or _system_authorities(),
        }.items():
            session.set_config_variable(name, value)
        if location.keys:
            session.set_credentials(*location.keys)
        elif not location.anonymous and session.get_credentials() is None:
            if location.profile:
                raise RequestFailedError(
                    f'profile "{location.profile}" has no keys', is_transient=False
                )
            self._signs = False
        return session


def expected(reply: S3Reply, *fields: str) -> S3Reply:
    """botocore takes any XML for a reply with no fields. A real one has one of these."""
    if fields and all(reply.get(field) in (None, "") for field in fields):
        raise RequestFailedError(f"the server's answer has no {fields[0]}", is_transient=True)
    return reply


def _ask_no_further(response: tuple[object, S3Reply] | None, **_: object) -> None:
    """botocore asks for the bucket's region after a redirect, and so again if that gets one."""
    if response:
        raise exceptions.ClientError(response[1], "HeadBucket")


def _system_authorities() -> str | None:
    """botocore would trust only a list of its own, and pass over SSL_CERT_FILE."""
    return ssl.get_default_verify_paths().cafile


def _unanswered(error: BaseException, endpoint: str) -> RequestFailedError:
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, ssl.SSLCertVerificationError):
        return RequestFailedError(
            f"the certificate of {endpoint} is not trusted ({error.verify_message}); "
            "name its authority in SSL_CERT_FILE",
            is_transient=False,
        )
    return RequestFailedError(f"{endpoint}: {cause_of(error)[:300]}", is_transient=True)


def _refusal(reply: dict[str, Any], operation: str, *, signed: bool) -> RequestFailedError:
    status, error = reply["ResponseMetadata"]["HTTPStatusCode"], reply.get("Error", {})
    code, message = error.get("Code") or "", error.get("Message") or ""
    if code == str(status):  # botocore's stand-in, for an answer with no body
        code = message = ""
    is_transient = (
        code in _TRANSIENT_CODES or status in (408, 429) or (status >= 500 and status != 501)
    )
    if operation.startswith("AssumeRole"):  # its status says nothing of the object
        cause = f"its role was refused ({code or status}: {message[:300]})"
        return RequestFailedError(cause, is_transient=is_transient)
    cause = _explain(status, code, message, signed)
    return RequestFailedError(cause, status, code, is_transient=is_transient)


def _explain(status: int, code: str, message: str, signed: bool) -> str:
    """An answer to HEAD, which comes first, has no code. Then the likely causes are all named."""
    if code in _BY_CODE:
        return _BY_CODE[code]
    if status in (301, 302, 307, 308):
        return "the bucket is in another region, or at another address; check region and endpoint"
    answer = f"the server answered {status} {code}".strip() + (message and f": {message[:300]}")
    if status in (401, 403):
        advice = "give access_key and secret_key, since it found no credentials that it may use"
        if signed:
            advice = "check the keys, the region, the bucket's permissions and the worker's clock"
        return f"access is denied; {advice}" + (code and f" ({answer})")
    if status == 400 and not code:
        return f"{answer}; check the endpoint, the region, and that no session_token has expired"
    return answer
