"""A sink's loop: gather messages, send them, and wait until the broker has answered for each.

There is no safe point while any is unanswered, so a move or a stop repeats none. But once the
broker is found to be down, checkpoints must go on, and they keep the unanswered batch as unsent.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from streamgrid.api import Context, TaskError
from streamgrid.connectors.backlog import Backlog
from streamgrid.connectors.brokers import payloads
from streamgrid.connectors.brokers.outbox import BrokerMessage, Outbox

T = TypeVar("T")
SendMessages = Callable[[list[BrokerMessage]], Coroutine[Any, Any, dict[int, str]]]
"""Returns why the broker would not have some of the messages, by their index."""

SILENCE = 10.0
"""A broker that has confirmed nothing for these seconds is taken to be down."""
_LINGER = 0.005
_LOOK_EVERY = 0.1


@dataclass(frozen=True)
class MessageLayout:
    """Which part of a record goes where in a message."""

    topic: str | None
    topic_field: str | None
    key_field: str | None
    value_field: str | None
    format: payloads.PayloadFormat

    def __post_init__(self) -> None:
        if (self.topic is None) == (self.topic_field is None):
            raise TaskError("it needs either topic or topic_field, and not both")
        if self.format != "json" and self.value_field is None:
            raise TaskError(f"format: {self.format} needs value_field, to say which field to send")

    def message_of(self, record: Any) -> BrokerMessage:
        """Raises ValueError."""
        topic = self.topic if self.topic_field is None else _field(record, self.topic_field)
        if not isinstance(topic, str):
            raise ValueError(f'its field "{self.topic_field}" is not text, so it names no topic')
        key = None if self.key_field is None else _field(record, self.key_field)
        value = record if self.value_field is None else _field(record, self.value_field)
        payload = payloads.encode(value, self.format, record)
        return topic, payloads.encode(key, _format_of(key)), payload


class SendLoop:
    def __init__(self, ctx: Context, layout: MessageLayout, backlog: Backlog) -> None:
        self._ctx = ctx
        self._layout = layout
        self._backlog = backlog
        self._outbox = Outbox(ctx.state)
        self._has_ended = False
        self._settled = 0
        """How many batches the broker has answered for."""
        backlog.take_over(self._outbox.spooled_size)
        self._note_waiting()

    async def run(
        self, prepare: Callable[[], Coroutine[Any, Any, None]], send: SendMessages
    ) -> None:
        """Both functions are to wait out an outage in the backlog's `retry`."""
        outbox = self._outbox
        await self._see_through(prepare(), is_safe=True)
        while not (self._has_ended and outbox.is_empty):
            await self._gather()
            freed = outbox.advance()
            if outbox.unsent:
                await self._settle(await self._see_through(send(outbox.unsent), is_safe=False))
                self._backlog.note_delivery(freed, held=outbox.spooled_size)

    async def _see_through(self, request: Coroutine[Any, Any, T], *, is_safe: bool) -> T:
        """Awaits a request to the broker. If that stalls, input is taken until it is answered."""
        ctx, work = self._ctx, asyncio.create_task(request)
        try:
            first_try = self._backlog.until_done_or_stalled(work)
            await (ctx.wait(first_try) if is_safe else first_try)
            while not work.done():
                if self._make_room():
                    await self._take(until=asyncio.get_running_loop().time() + _LOOK_EVERY)
                else:
                    await ctx.wait(asyncio.wait([work], timeout=_LOOK_EVERY))
            return work.result()
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)

    async def _settle(self, refusals: dict[int, str]) -> None:
        unsent = self._outbox.unsent
        for index, reason in sorted(refusals.items()):
            topic, key, payload = unsent[index]
            about = {"topic": topic} | ({"key": payloads.text_if_possible(key)} if key else {})
            await payloads.reject(self._ctx, about, payload, reason)
        if len(unsent) > len(refusals):
            self._ctx.state["begun"] = True
        unsent.clear()
        self._settled += 1
        self._note_waiting()

    def _note_waiting(self) -> None:
        self._backlog.note_waiting(range(self._settled, self._settled + self._outbox.batches))

    async def _gather(self) -> None:
        """Lets small batches share one round trip."""
        outbox, clock = self._outbox, asyncio.get_running_loop().time
        if outbox.spooled_size:
            await self._ctx.safe_point()
        while outbox.is_empty and not self._has_ended:
            await self._take(until=None)
        until = clock() + _LINGER
        while self._make_room() and await self._take(until=until):
            pass

    def _make_room(self) -> bool:
        """Spools a whole batch if the backlog may grow. Says whether more input can be taken."""
        outbox = self._outbox
        if outbox.has_whole_batch and self._backlog.has_room(outbox.spooled_size):
            outbox.spool()
        return not (outbox.has_whole_batch or self._has_ended)

    async def _take(self, *, until: float | None) -> bool:
        """Takes one batch of records, and says whether one came in time."""
        ctx = self._ctx
        try:
            async with asyncio.timeout_at(until):
                batch = await anext(ctx.input, None)
        except TimeoutError:
            return False
        if isinstance(batch, bytes):
            raise TaskError(
                f'it takes records, but "{ctx.input.origin}" sends bytes; '
                "put a decode task before it"
            )
        self._has_ended = batch is None
        for record in batch or ():
            try:
                self._outbox.add(self._layout.message_of(record))
            except ValueError as error:
                await ctx.reject(record, str(error))
        self._note_waiting()
        return not self._has_ended


def _field(record: Any, name: str) -> Any:
    """A missing field is not None, which as a value would delete what the broker holds."""
    if isinstance(record, dict) and name in record:
        return record[name]
    for part in name.split("."):
        if not (isinstance(record, dict) and part in record):
            raise ValueError(f'it has no field "{name}"')
        record = record[part]
    return record


def _format_of(key: Any) -> payloads.PayloadFormat:
    if isinstance(key, str):
        return "text"
    return "bytes" if isinstance(key, bytes | bytearray) else "json"
