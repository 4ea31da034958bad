"""A librdkafka client: its settings, the thread for its blocking calls, and its errors in words."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from typing import Any, Self, TypeVar

from confluent_kafka import KafkaError, KafkaException

from streamgrid.api import TaskError, TransientError
from streamgrid.connectors.backlog import Retrier
from streamgrid.connectors.brokers.auth import BrokerAccess, RefusedError, split_address

T = TypeVar("T")

_TIMEOUTS = (1, 2, 4, 8)
"""The first timeouts are short, since the cause of a silence is heard only between requests."""
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_DETAILS = re.compile(r" \(after \d+ms in state .*")
"""These differ at each try, and would make one outage look like many."""
_ADVICE = {
    KafkaError._AUTHENTICATION: "check username, password and mechanism",
    KafkaError.SASL_AUTHENTICATION_FAILED: "check username, password and mechanism",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "check this user's rights",
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: "check this user's rights",
}
_NO_SUCH_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.TOPIC_EXCEPTION)


class NoTopicError(RefusedError):
    """The topic does not exist, or this user may not use it."""


class _SpentError(Exception):
    """Carries a client's failure past `retry`, since only a new client can get over it."""


class KafkaClient(ABC):
    """Its calls run one at a time, so it is closed only after the last, even a cancelled one."""

    def __init__(
        self,
        kind: Callable[..., Any],
        retrier: Retrier,
        access: BrokerAccess,
        mechanism: str,
        settings: dict[str, Any],
    ) -> None:
        self.broker = f"the broker at {access.broker}"
        self._access, self._mechanism = access, mechanism
        self._retrier = retrier
        self._closed = False
        self._latest_error: str | None = None
        self._failure: TaskError | None = None
        access.check()
        self._guard_password([split_address(each)[0] for each in access.broker.split(",")])
        try:
            self._client = kind(_settings(access, mechanism) | settings, error_cb=self._on_error)
        except KafkaException as error:
            raise RefusedError(f"its options cannot be used: {error.args[0].str()}") from None
        self._thread = ThreadPoolExecutor(1, "kafka")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._thread.submit(self._close)
        self._thread.shutdown(wait=False)

    async def partitions(self, topic: str) -> list[int]:
        if not _TOPIC.fullmatch(topic):
            raise NoTopicError(f"{topic!r:.80} is not a topic; use letters, digits, ., _ and -")

        def look_up(timeout: float) -> list[int]:
            cluster = self._client.list_topics(topic, timeout)
            self._guard_password(each.host for each in cluster.brokers.values())
            found = cluster.topics[topic]
            if found.error is None:
                return sorted(found.partitions)
            if found.error.code() in _NO_SUCH_TOPIC:
                raise NoTopicError(f'{self.broker} has no topic "{topic}"; create it first')
            if found.error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise NoTopicError(f'{self.broker} denies "{topic}"; check this user\'s rights')
            raise KafkaException(found.error)

        return await self._ask(look_up)

    @abstractmethod
    def _serve(self) -> None:
        """Has librdkafka run the callbacks that are due."""

    @abstractmethod
    def _close(self) -> None: ...

    def _guard_password(self, hosts: Iterable[str]) -> None:
        if self._mechanism == "plain":  # SCRAM sends only a proof
            for host in hosts:
                self._access.guard_password(host)

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            result = await asyncio.wrap_future(self._thread.submit(function, *arguments))
        except KafkaException as error:
            raise self._failure or self._explain(error.args[0]) from None
        if self._failure:
            raise self._failure
        return result

    async def _ask(self, request: Callable[[float], T]) -> T:
        """Tries a request that takes a timeout, until it is answered."""
        timeouts = chain(_TIMEOUTS, repeat(_TIMEOUTS[-1]))

        async def attempt() -> T:
            try:
                answer = await asyncio.wrap_future(self._thread.submit(request, next(timeouts)))
            except KafkaException as error:
                if error.args[0].code() in _ADVICE:
                    raise self._explain(error.args[0]) from None
                cause = error.args[0].str()
            else:
                self._latest_error = None
                return answer
            await self._call(self._serve)
            raise TransientError(f"cannot reach {self.broker}: {self._latest_error or cause}")

        return await self._retry(attempt)

    async def _retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        async def unless_spent() -> T:
            try:
                return await attempt()
            except TransientError:
                if self._failure:
                    raise _SpentError from self._failure
                raise

        try:
            return await self._retrier.retry(unless_spent)
        except _SpentError:
            assert self._failure
            raise self._failure from None

    def _explain(self, error: KafkaError) -> TaskError:
        if advice := _ADVICE.get(error.code()):
            return RefusedError(f"{self.broker} refused it ({error.str()}); {advice}")
        detail = f" ({self._latest_error})" if self._latest_error else ""
        return TransientError(f"trouble with {self.broker}: {error.str()}{detail}")

    def _on_error(self, error: KafkaError) -> None:
        """librdkafka retries by itself after most errors."""
        text = error.str()
        if error.code() == KafkaError._SSL and "certificate verify failed" in text:
            self._failure = RefusedError(
                f"{self.broker} is not trusted ({text}); check ca_file and broker"
            )
        elif error.fatal() or error.code() in _ADVICE:
            self._failure = self._explain(error)
        elif error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._latest_error = _DETAILS.sub("", text)


def _settings(access: BrokerAccess, mechanism: str) -> dict[str, Any]:
    protocol = "ssl" if access.encrypted else "plaintext"
    settings = {
        "bootstrap.servers": access.broker,
        "client.id": "streamgrid",
        "security.protocol": protocol if access.username is None else f"sasl_{protocol}",
        "sasl.mechanism": None if access.username is None else mechanism.upper(),
        "sasl.username": access.username,
        "sasl.password": access.password,
        "ssl.ca.location": access.ca_file,
        "ssl.certificate.location": access.cert_file,
        "ssl.key.location": access.key_file or access.cert_file,
        "ssl.endpoint.identification.algorithm": "https",
        "allow.auto.create.topics": False,
        "enable.metrics.push": False,
        "socket.keepalive.enable": True,
        "reconnect.backoff.max.ms": 2000,
        "log_level": 0,
    }
    return {name: value for name, value in settings.items() if value is not None}
