"""Requests to the coordinator, each on a connection that is its own until the answer comes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from streamgrid.concurrency import Backoff
from streamgrid.errors import ConnectError, RejectedError, RequestError
from streamgrid.protocol import messages
from streamgrid.protocol.client_messages import Submit
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.messages import Message, Refused
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.coordinator_race import dial_by_any_route
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.security.tls import Role, Tls

R = TypeVar("R", bound=Message)

_ANSWER_TIMEOUT = 15.0
_MAX_IDLE = 4
_KEEP_DETOUR = 60.0
"""For how long a connection by another device is reused, since that line may cost money."""


class CoordinatorSession:
    def __init__(self, address: Address, token: str, reconnect_for: float) -> None:
        from streamgrid.transport.security import certificates  # an ssh login need not wait for it

        self.on_loss: Callable[[str], None] = lambda message: None
        """Is told once of each outage that a request waits out."""
        self.is_expected = False
        """Whether a request waits for the coordinator, as it does once that has answered."""
        self.address, self.token = address, token
        self._tls = Tls(certificates.issue(token, Role.CLIENT))
        self._reconnect_for = reconnect_for
        self._idle: list[tuple[ControlConnection, float]] = []
        """Each with the time until which it may be kept."""
        self._is_lost = False
        self._ledgers: list[dict[str, JobSpec]] = []

    @contextmanager
    def noting_submissions(self) -> Iterator[dict[str, JobSpec]]:
        """Yields the jobs that are submitted within the block, by id, each before it is sent."""
        self._ledgers.append(ledger := dict[str, JobSpec]())
        try:
            yield ledger
        finally:
            self._ledgers = [each for each in self._ledgers if each is not ledger]

    async def ask(self, request: Message, expected: type[R]) -> R:
        """Retries while a coordinator that is expected is given time to come back."""
        if isinstance(request, Submit):
            for ledger in self._ledgers:
                ledger[request.id] = request.spec
        backoff, give_up_at = Backoff(0.02, 1.0), None
        while True:
            try:
                reply = await self._exchange(request)
                break
            except ConnectError as error:
                is_retry = give_up_at is not None  # one broken connection is not yet an outage
                give_up_at = give_up_at or time.monotonic() + self._reconnect_for
                hopeless = isinstance(error, RejectedError) or not self.is_expected
                if hopeless or time.monotonic() > give_up_at:
                    raise
                if is_retry and not self._is_lost:
                    self._is_lost = True
                    self.on_loss(f"{error}; trying again")
                await backoff.pause()
        self._is_lost = False
        if isinstance(reply, Refused):
            raise RequestError(reply.reason)
        if not isinstance(reply, expected):
            raise messages.unexpected(reply)
        return reply

    async def close(self) -> None:
        while self._idle:
            connection, _ = self._idle.pop()
            connection.abort()

    async def _exchange(self, request: Message) -> Message:
        connection, keep_until = self._idle.pop() if self._idle else await self._dial()
        try:
            connection.send(request)
            reply = await connection.answer(_ANSWER_TIMEOUT)
        except BaseException as error:
            connection.abort()
            if isinstance(error, ConnectError):
                await self.close()  # on a dead line, each idle connection would take as long
                raise ConnectError(f"lost the coordinator at {self.address}: {error}") from None
            raise
        if len(self._idle) < _MAX_IDLE and time.monotonic() < keep_until:
            self._idle.append((connection, keep_until))
        else:
            connection.abort()
        return reply

    async def _dial(self) -> tuple[ControlConnection, float]:
        connection = await dial_by_any_route(self.address, self._tls)
        self.is_expected = True
        return connection, time.monotonic() + _KEEP_DETOUR if connection.device else math.inf
