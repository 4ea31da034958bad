"""When a task may be saved. No I/O."""

from collections.abc import Callable


class SafePoints:
    """Parks a task at the first moment that its state tells the whole story.

    That is while it waits at a safe point, and nothing that it began elsewhere, in a subtask or
    an enclosing block, is half done.
    """

    def __init__(self) -> None:
        self.parked = False
        self._save: Callable[[], None] | None = None
        self._waits = 0
        self._holds = 0
        self._batch_in_hand = False

    @property
    def wanted(self) -> bool:
        return self._save is not None

    @property
    def safe(self) -> bool:
        return self._waits > 0 and self._holds == 0 and not self._batch_in_hand

    def park(self, save: Callable[[], None]) -> None:
        """Calls `save` at that moment, which may be now, and stays parked until `unpark`."""
        self._save = save
        self._try_to_park()

    def unpark(self) -> None:
        self._save, self.parked = None, False

    def begin_wait(self) -> None:
        self._waits += 1
        self._batch_in_hand = False
        self._try_to_park()

    def end_wait(self) -> None:
        self._waits -= 1

    def begin_hold(self) -> None:
        self._holds += 1

    def end_hold(self) -> None:
        self._holds -= 1

    def batch_taken(self) -> None:
        """A wait that encloses the taking is no longer safe: the batch is not in the state yet."""
        self._batch_in_hand = True

    def _try_to_park(self) -> None:
        if self._save and self.safe:
            save, self._save, self.parked = self._save, None, True
            save()
