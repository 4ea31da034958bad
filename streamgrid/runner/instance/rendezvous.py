"""Connecting two instances, whichever of them is able to dial.

The one with the higher epoch leads: it dials, and says what the connection is for. The other calls
back if no connection comes, as when its worker is behind NAT. The leader uses a call as if it had
dialled it. Since only the leader chooses, it does no harm if both get through.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from streamgrid.concurrency import Signal
from streamgrid.errors import ConnectError, ProtocolError, UnreachableError
from streamgrid.protocol import messages
from streamgrid.protocol.assignments import Peer
from streamgrid.protocol.messages import Attach, AwaitState, CallBack, RunnerSetup
from streamgrid.transport.net.connection import Connection

Dial = Callable[[Peer], Awaitable[Connection]]
Request = TypeVar("Request", Attach, AwaitState)

HEAD_START = 0.5
"""The seconds for which a leader that can dial is left to do so."""
CALL_TIMEOUT = 5.0


class Rendezvous:
    """One instance's side of it."""

    def __init__(self, setup: RunnerSetup, epoch: int, dial: Dial, changed: Signal) -> None:
        self._setup = setup
        self._epoch = epoch
        self._dial = dial
        self._changed = changed
        self._spare: dict[int, Connection] = {}
        """The connections that have no purpose yet, by the epoch of the peer."""

    def close(self) -> None:
        for connection in self._spare.values():
            connection.abort()

    # As the leader.

    def keep(self, epoch: int, connection: Connection) -> None:
        """Holds a connection to the instance with `epoch`, for the next `connect`."""
        if earlier := self._spare.get(epoch):
            earlier.abort()
        self._spare[epoch] = connection
        self._changed.notify()

    def has_spare(self, peer: Peer) -> bool:
        connection = self._spare.get(peer.epoch)
        return connection is not None and not (connection.lost or connection.trouble)

    async def connect(self, peer: Peer, *, is_only_try: bool = False) -> Connection:
        """Raises ConnectError. An only try outlasts a failed dial, in case the peer calls back."""
        give_up_at = time.monotonic() + CALL_TIMEOUT
        failure = f'worker "{peer.worker}" did not get through to "{self._setup.worker}"'
        if self._can_dial(peer) and not self.has_spare(peer):
            try:
                await self._dial_unless_called(peer)
            except UnreachableError as error:
                if not is_only_try:
                    raise
                failure = str(error)
        if await self._changed.within(give_up_at - time.monotonic(), partial(self.has_spare, peer)):
            return self._spare.pop(peer.epoch)
        raise UnreachableError(failure)

    async def _dial_unless_called(self, peer: Peer) -> None:
        async def dial() -> None:
            self.keep(peer.epoch, await self._dial(peer))

        dialling = asyncio.create_task(dial())
        dialling.add_done_callback(lambda _: self._changed.notify())
        try:
            await self._changed.until(lambda: dialling.done() or self.has_spare(peer))
        finally:
            dialling.cancel()
        if not self.has_spare(peer):
            dialling.result()

    # As the other.

    def calls_back(self, peer: Peer) -> bool:
        return peer.worker != self._setup.worker and self._can_dial(peer)

    async def give_head_start(self, peer: Peer) -> None:
        if self._setup.listens or not peer.listens:
            await asyncio.sleep(HEAD_START)

    async def call_back(self, peer: Peer, kind: type[Request]) -> tuple[Connection, Request]:
        """Returns once the leader has said what the connection is for. Raises ConnectError."""
        connection = await self._dial(peer)
        try:
            connection.send_message(CallBack(self._epoch, peer.epoch))
            if not isinstance(request := await connection.receive_message(), kind):
                raise messages.unexpected(request)
        except BaseException as error:
            connection.abort()
            if isinstance(error, ProtocolError):
                raise ConnectError(str(error)) from None
            raise
        return connection, request

    def _can_dial(self, peer: Peer) -> bool:
        """If neither worker listens, either can dial a relay."""
        return peer.listens or not self._setup.listens
