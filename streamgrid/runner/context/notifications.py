"""What a task has for the client that follows it, kept until that client has handled it."""

from collections import deque

from streamgrid.concurrency import Signal

PAGE = 4 * 2**20
"""The most that one answer holds, and so the size of the largest item."""
_WINDOW = 2 * PAGE
_OVERHEAD = 48
"""The room that an item takes beyond its bytes, so that tiny ones are bounded too."""
_HOLD_FOR = 10.0
"""A request waits only so long for an item, since its client may have gone."""


class NotificationQueue:
    """Items are numbered from 0. A client asks by number, so it may ask twice without harm."""

    def __init__(self, changed: Signal) -> None:
        self.handled = 0
        self._items = deque[bytes]()
        self._held = 0
        self._changed = changed

    @property
    def queued(self) -> int:
        """How many items there have been."""
        return self.handled + len(self._items)

    def has_room(self) -> bool:
        return self._held < _WINDOW

    def put(self, item: bytes) -> None:
        self._items.append(item)
        self._held += len(item) + _OVERHEAD
        if len(self._items) == 1:
            self._changed.notify()

    async def fetch(self, handled: int) -> tuple[int, list[bytes]]:
        """Forgets the items before number `handled`. Returns the next, after the first's number."""
        while self._items and self.handled < handled:
            self._held -= len(self._items.popleft()) + _OVERHEAD
            self.handled += 1
        self._changed.notify()
        await self._changed.within(_HOLD_FOR, lambda: self._items)
        page, size = list[bytes](), 0
        for item in self._items:
            size += len(item) + _OVERHEAD
            if page and size > PAGE:
                break
            page.append(item)
        return self.handled, page
