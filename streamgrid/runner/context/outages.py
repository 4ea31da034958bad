"""A task's waits for its server or its disk: the tries, their deadline, and what users see."""

import time
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple, TypeVar

from streamgrid.concurrency import Backoff
from streamgrid.errors import DeadlineError, TransientError
from streamgrid.files.full_disk import FullDiskError
from streamgrid.pipeline.secrets import redact
from streamgrid.units import format_duration

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_BLIP = 1.0
"""An outage that is over within these seconds is not shown."""
_MAX_CAUSE = 1000


class Outage(NamedTuple):
    since: float
    cause: str
    of: str
    """What the task waits for: its "server" or its "disk"."""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since


class Outages:
    """A task may have several requests under way, and each has an outage of its own."""

    def __init__(self, secrets: Collection[str], until_free: Callable[[], Awaitable[None]]) -> None:
        """`until_free` waits while the task is held, as for a move or a stop."""
        self._secrets = secrets
        self._until_free = until_free
        self._by_request: dict[object, Outage] = {}

    @property
    def longest(self) -> Outage | None:
        outage = min(self._by_request.values(), default=None)
        return outage if outage and outage.seconds >= _BLIP else None

    def note(self, request: object, cause: str, of: str = "server") -> Outage:
        earlier = self._by_request.get(request)
        line = redact(cause, self._secrets).partition("\n")[0][:_MAX_CAUSE]
        outage = self._by_request[request] = Outage(
            earlier.since if earlier else time.monotonic(),
            line.encode(errors="backslashreplace").decode(),
            of,
        )
        return outage

    def end(self, request: object) -> None:
        self._by_request.pop(request, None)

    async def retry(self, attempt: Callable[[], Awaitable[T]], deadline: float) -> T:
        request, backoff = object(), Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        try:
            while True:
                try:
                    return await attempt()
                except DeadlineError:
                    raise
                except TransientError as error:
                    of = "disk" if isinstance(error, FullDiskError) else "server"
                    if self.note(request, str(error), of).seconds >= deadline:
                        waited = format_duration(deadline)
                        raise DeadlineError(f"after trying for {waited}: {error}") from None
                await backoff.pause()
                await self._until_free()
        finally:
            self.end(request)
