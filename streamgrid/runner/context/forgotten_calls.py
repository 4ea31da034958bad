"""Finds the calls that a task has made without `await`, such as `ctx.emit(batch)`.

Python would only warn, and the job would succeed without the data.
"""

import asyncio
from collections.abc import Coroutine
from inspect import CORO_CREATED, getcoroutinestate
from typing import Any

from streamgrid.errors import TaskError

Call = Coroutine[Any, Any, None]


class ForgottenCalls:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._first: str | None = None

    def watch(self, call: Call) -> Call:
        self._calls = [*self._unstarted(), call]
        return call

    async def refuse(self) -> None:
        """The error is raised every later time too, so a task cannot get past it by catching it."""
        if self._unstarted():
            await asyncio.sleep(0)  # one that was given to a subtask starts now
            for forgotten in self._unstarted():
                name = getattr(forgotten, "__name__", "").lstrip("_")
                self._first = self._first or f"ctx.{name}"
                forgotten.close()
        if call := self._first:
            raise TaskError(f"it calls {call}() without awaiting it; write `await {call}(...)`")

    def _unstarted(self) -> list[Call]:
        return [call for call in self._calls if getcoroutinestate(call) == CORO_CREATED]
