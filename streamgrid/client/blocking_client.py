"""The client for programs that do not use asyncio."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from streamgrid.client.async_client import AsyncClient
from streamgrid.client.validation import StrPath
from streamgrid.protocol.status import JobStatus, LogLine

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(method(self._client, *args, **kwargs))

    return call


class Client:
    """AsyncClient, with methods that block. It has its own thread, so notebooks can use it."""

    def __init__(
        self,
        coordinator: str | None = None,
        *,
        token: str | None = None,
        token_file: StrPath | None = None,
        reconnect_for: float = 60.0,
    ) -> None:
        self._client = AsyncClient(
            coordinator, token=token, token_file=token_file, reconnect_for=reconnect_for
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._run(self._client.close())
            self._run(self._loop.shutdown_asyncgens())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    submit = _blocking(AsyncClient.submit)
    sync = _blocking(AsyncClient.sync)
    status = _blocking(AsyncClient.status)
    wait = _blocking(AsyncClient.wait)
    cancel = _blocking(AsyncClient.cancel)
    stop = _blocking(AsyncClient.stop)
    jobs = _blocking(AsyncClient.jobs)
    decisions = _blocking(AsyncClient.decisions)
    workers = _blocking(AsyncClient.workers)
    links = _blocking(AsyncClient.links)
    link_history = _blocking(AsyncClient.link_history)
    why = _blocking(AsyncClient.why)
    tap = _blocking(AsyncClient.tap)
    migrate = _blocking(AsyncClient.migrate)
    drain = _blocking(AsyncClient.drain)
    revoke = _blocking(AsyncClient.revoke)
    forget = _blocking(AsyncClient.forget)

    def watch(self, job: str, interval: float = 0.25) -> Iterator[JobStatus]:
        """The job's status now, then every `interval` seconds, and last as it ended."""
        return self._iterate(self._client.watch(job, interval))

    def logs(self, job: str, *, follow: bool = False, tail: int | None = None) -> Iterator[LogLine]:
        """What the job has printed and met, or the last `tail` lines. With `follow`, to its end."""
        return self._iterate(self._client.logs(job, follow=follow, tail=tail))

    def _iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        async def next_item() -> T | None:
            return await anext(items, None)

        while item := self._run(next_item()):
            yield item

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # for when Ctrl-C ends the wait
