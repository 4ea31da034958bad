"""A process's bonds: opening them, accepting them, and keeping each path dialled.

The first message on every connection names the bond that it joins. Either end may add connections,
and an end that has forgotten the bond refuses them, which is how the other end learns of that.
"""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.errors import ConnectError, ProtocolError, RejectedError, UnreachableError
from streamgrid.protocol import messages
from streamgrid.protocol.messages import BondJoined, JoinBond, Message, Refused
from streamgrid.protocol.paths import Path
from streamgrid.transport.multipath.bond import Bond
from streamgrid.transport.multipath.path import PathKey
from streamgrid.transport.net.connection import Connection
from streamgrid.transport.security.tls import HANDSHAKE_TIMEOUT

_LIST_EVERY = 0.5
_FIRST_PAUSE = 0.01
_URGENT_PAUSE, _LONGEST_PAUSE = 1.0, 5.0
"""The longest time from one dial of a path to the next: with no connection, and otherwise."""
_HEAD_START = 0.3
"""The longest that a new bond waits for its best path, once another has connected."""
_TIME_TO_REDIAL = 0.5
_MOST_ERRORS = 3
_MAX_GUEST_GREETING = 4 * 2**10
"""What a guest says of a path is kept, and is repeated in every report."""
MAX_UNCLAIMED = 256
"""How many connections a guest may have spent on bonds whose data nobody expects yet."""


class Dialler(Protocol):
    def paths(self) -> Sequence[Path]:
        """The paths that this end can dial now, the best first."""

    async def dial(self, path: Path, request: JoinBond) -> Connection:
        """Returns a connection on which `request` has been sent. Raises ConnectError."""


class Bonds:
    def __init__(self, capacity: int, background: BackgroundTasks) -> None:
        """`capacity` is the most bytes that a bond holds out of order, or not yet taken."""
        self._capacity = capacity
        self._background = background
        self._by_name: dict[str, Bond] = {}
        self._by_far_name: dict[str, Bond] = {}
        self._unclaimed: dict[str, list[str]] = {}
        """For each guest, the name of the bond that each such connection joined, oldest first."""

    async def open(self, dialler: Dialler) -> Bond:
        """Returns once a path has connected. Raises ConnectError once all have failed."""
        bond = self._new()
        try:
            await _PathKeeper(bond, dialler, self._background, defers=False).until_connected()
        except BaseException:
            bond.abort()
            raise
        return bond

    def dial_too(self, bond: Bond, dialler: Dialler, *, at_once: bool) -> None:
        """Adds this end's own paths to a bond that the other end has opened.

        Unless that is `at_once`, it is when the other end has failed to keep any connection up.
        """

        def review() -> None:
            if at_once or bond.alone_for > _TIME_TO_REDIAL:
                _PathKeeper(bond, dialler, self._background, defers=True)

        bond.on_review = review
        review()

    async def accept(self, connection: Connection, request: JoinBond) -> Bond | None:
        """Takes ownership of `connection`. Returns its bond, if it is the first to join that."""
        if _is_too_long(request, connection):
            await _refuse(connection, "the description of the path is too long")
            return None
        is_new = not request.addressee and request.sender not in self._by_far_name
        if is_new:
            self._by_far_name[request.sender] = new = self._new()
            new.far_name, new.guest, new.quota = request.sender, connection.guest, connection.quota
        known = self._by_name if request.addressee else self._by_far_name
        bond = known.get(request.addressee or request.sender)
        if not (bond and bond.guest == connection.guest and bond.far_name == request.sender):
            await _refuse(connection, "the connection was closed")
        elif bond.has_room_for_connection:
            connection.send_message(BondJoined(bond.name, connection.uplink))
            bond.add(connection, PathKey(request.path, dialled_here=False), connection.uplink)
            if bond.guest and bond.quota is not None:
                self._limit_unclaimed(bond.guest, bond)
        else:
            connection.abort()
        return bond if is_new else None

    def close(self) -> None:
        for bond in list(self._by_name.values()):
            bond.abort()

    def _new(self) -> Bond:
        bond = Bond(self._capacity, self._forget)
        self._by_name[bond.name] = bond
        return bond

    def _limit_unclaimed(self, guest: str, joined: Bond) -> None:
        """A bond outlives its connections, and keeps what each of them has brought."""
        bonds = map(self._by_name.get, (*self._unclaimed.get(guest, ()), joined.name))
        unclaimed = [bond for bond in bonds if bond and bond.quota is not None]
        self._unclaimed[guest] = [bond.name for bond in unclaimed]
        if len(unclaimed) > MAX_UNCLAIMED:
            unclaimed[0].abort()

    def _forget(self, bond: Bond) -> None:
        del self._by_name[bond.name]
        if self._by_far_name.get(bond.far_name) is bond:
            del self._by_far_name[bond.far_name]


def _is_too_long(greeting: Message, connection: Connection) -> bool:
    return bool(connection.guest) and len(messages.encode(greeting)) > _MAX_GUEST_GREETING


async def _refuse(connection: Connection, reason: str) -> None:
    """The dialler hangs up first, since our reset could overtake the answer."""
    try:
        connection.send_message(Refused(reason))
        with suppress(ConnectError, ProtocolError, TimeoutError):
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                await connection.receive()
    finally:
        connection.abort()


def _why_unlisted(path: Path, listed: Sequence[Path]) -> str:
    """Names the parts of a path that no listed path has. The coordinator knows what befell them."""
    remaining = {part for each in listed for part in _parts_of(each)}
    gone = " or ".join(part for part in _parts_of(path) if part not in remaining)
    return f"{gone or path.address or 'the path'} is no longer available"


def _parts_of(path: Path) -> Iterator[str]:
    if path.uplink:
        yield f"uplink {path.uplink.device}"
    if path.relay:
        yield f'relay "{path.relay}"'
    if path.far_uplink:
        yield f"the far end's uplink {path.far_uplink.device}"


class _PathKeeper:
    """Keeps as many connections on each of the dialler's paths as the bond's two ends want."""

    def __init__(
        self, bond: Bond, dialler: Dialler, background: BackgroundTasks, *, defers: bool
    ) -> None:
        self._bond = bond
        self._dialler = dialler
        self._background = background
        self._changed = Signal()
        self._listed: Sequence[Path] = ()
        self._list_at = 0.0
        self._defers = defers
        """The other end opened the bond, so a way that both can dial is left to that end."""
        self._dials: dict[Path, set[asyncio.Task[None]]] = defaultdict(set)
        self._tries = Counter[Path]()
        """How often each path has been dialled since it last had all of its connections."""
        self._dialled_at: dict[Path, float] = {}
        self._errors: dict[Path, ConnectError] = {}
        bond.on_review = self._review
        self._review()

    async def until_connected(self) -> None:
        bond, began = self._bond, time.monotonic()
        await self._changed.until(
            lambda: bond.is_connected or bond.lost or self._errors.keys() >= {*self._listed}
        )
        if not bond.is_connected:
            raise self._failure()
        await self._changed.within(  # or the first bytes might take a relay for no reason
            min(_HEAD_START, 0.05 + time.monotonic() - began),
            lambda: not self._listed or not self._dials[self._listed[0]],
        )

    def _failure(self) -> ConnectError:
        """An answer from the far end says more than the paths that did not reach it."""
        errors = [self._errors[path] for path in self._listed if path in self._errors]
        answers = [each for each in errors if not isinstance(each, UnreachableError)]
        if answers or self._bond.lost:
            return answers[0] if answers else ConnectError(self._bond.lost)
        causes = dict.fromkeys(map(str, errors[:_MOST_ERRORS]))
        return UnreachableError("; ".join(causes) or "there is no path")

    def _review(self) -> None:
        now = time.monotonic()
        if self._bond.lost or now >= self._list_at:
            earlier, self._listed = self._listed, () if self._bond.lost else self._dialler.paths()
            self._list_at = now + _LIST_EVERY
            for path in earlier:
                if path not in self._listed:
                    self._close(path)
        for path in self._listed:
            bonded = self._bond.machine.path(PathKey(path, dialled_here=True), now)
            wanted, dials = max(bonded.width_needed, bonded.width_asked), self._dials[path]
            if self._defers and self._bond.machine.is_redundant(bonded):
                wanted = 0
            elif bonded.has_backed_off:
                wanted = max(wanted, len(bonded.subflows) + 1)
            for _ in range(wanted - len(bonded.subflows) - len(dials)):
                dials.add(self._background.spawn(self._dial(path)))
            if len(bonded.subflows) > wanted:
                self._bond.drop(bonded.subflows[-1], "it is not needed")
        self._changed.notify()

    def _close(self, path: Path) -> None:
        for dial in self._dials.pop(path, ()):
            dial.cancel()
        self._errors.pop(path, None)
        self._dialled_at.pop(path, None)
        del self._tries[path]
        bonded = self._bond.machine.path(PathKey(path, dialled_here=True), time.monotonic())
        reason = self._bond.lost or _why_unlisted(path, self._listed)
        for subflow in list(bonded.subflows):
            self._bond.drop(subflow, reason)
        if not (bonded.error or self._bond.lost):  # why it had already failed says more
            bonded.error = reason

    async def _dial(self, path: Path) -> None:
        bond, key = self._bond, PathKey(path, dialled_here=True)
        await self._pause(path)
        self._dialled_at[path] = time.monotonic()
        try:
            connection, answer = await self._join(path)
        except ConnectError as error:
            self._tries[path] += 1
            self._errors[path] = error
            bond.machine.path(key, time.monotonic()).error = str(error)
            if bond.far_name:
                is_final = isinstance(error, RejectedError)
                bond.note_dial_failure(
                    str(error if is_final else self._failure()), is_final=is_final
                )
        else:
            self._tries[path] = 1
            self._errors.pop(path, None)
            bond.add(connection, key, answer.uplink)
            for subflow in list(bond.machine.path(key, time.monotonic()).subflows):
                if subflow.has_backed_off:
                    bond.drop(subflow, "a new connection has replaced it")
        self._dials[path] -= {asyncio.current_task()}
        self._review()

    async def _pause(self, path: Path) -> None:
        """The pause ends early if the bond gains its first connection, or loses its last."""
        was_connected = self._bond.is_connected
        if tries := self._tries[path]:
            longest = _LONGEST_PAUSE if was_connected else _URGENT_PAUSE
            seconds = min(_FIRST_PAUSE * 2 ** min(tries - 1, 10), longest) * random.uniform(0.5, 1)
            if path in self._errors:  # a dial that has timed out has been pause enough
                seconds = max(0.0, self._dialled_at[path] + seconds - time.monotonic())
            await self._changed.within(seconds, lambda: self._bond.is_connected != was_connected)

    async def _join(self, path: Path) -> tuple[Connection, BondJoined]:
        bond = self._bond
        connection = await self._dialler.dial(path, JoinBond(bond.name, bond.far_name, path))
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                answer = await connection.receive_message()
            if isinstance(answer, Refused):
                raise RejectedError(answer.reason)
            if not isinstance(answer, BondJoined):
                raise messages.unexpected(answer)
            if _is_too_long(answer, connection):
                raise ProtocolError("the description of its uplink is too long")
            if not bond.far_name:
                bond.far_name, bond.guest = answer.name, connection.guest
                bond.quota = connection.quota
            if answer.name != bond.far_name:  # the far end took a late dial for a new bond
                raise RejectedError("the connection was closed")
        except BaseException as error:
            connection.abort()
            if isinstance(error, ProtocolError | TimeoutError):
                raise ConnectError(str(error) or "timed out") from None
            raise
        return connection, answer
