"""Which calls each instance has left running in the loop's threads.

Cancelling `asyncio.to_thread` does not stop its thread, which may yet write to the task's output.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

running_calls: ContextVar[set[Future[Any]]] = ContextVar("running_calls")


class TrackingExecutor(ThreadPoolExecutor):
    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        call = super().submit(function, *args, **kwargs)
        (calls := running_calls.get(set())).add(call)
        call.add_done_callback(calls.discard)
        return call
