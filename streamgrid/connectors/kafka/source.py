"""`kafka.read`: the task's state says where it is in each partition, and nothing else does.

Its consumer is told its partitions and offsets. It joins no group, and resets no offset.

State keys, beside "begun":
    offsets: for each (topic, partition) of this instance, the next offset to read.
    topics: those whose start has been chosen. A partition that one gains later is read from 0.
    ends: without `follow`, the offset at which each (topic, partition) ends.
"""

import asyncio
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from zlib import crc32

from confluent_kafka import (
    TIMESTAMP_NOT_AVAILABLE,
    Consumer,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from streamgrid.api import Context, TaskError
from streamgrid.concurrency import Signal
from streamgrid.connectors.brokers import payloads
from streamgrid.connectors.brokers.auth import BrokerAccess
from streamgrid.connectors.kafka.client import KafkaClient
from streamgrid.spooling.arrival_times import ArrivalTimes

PartitionId = tuple[str, int]

_PREFETCH = 4 * 2**20
_BATCH = 1000
_POLL = 0.1
SETTINGS = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "enable.partition.eof": True,
    "check.crcs": True,
    "queued.max.messages.kbytes": _PREFETCH // 1024,
    "queued.min.messages": 20 * _BATCH,
    "fetch.max.bytes": _PREFETCH,
    "fetch.queue.backoff.ms": 10,
}
_COMMIT_TIMEOUT = 3.0
"""A stop waits for the group's answer, and so does the end of the task."""

_DISCOVER_EVERY = 5.0


class KafkaConsumer(KafkaClient):
    def __init__(
        self, ctx: Context, access: BrokerAccess, mechanism: str, group: str | None
    ) -> None:
        if group == "":
            raise TaskError("group: it is empty; name one, or leave it out")
        self.group = group
        self._events: list[Any] = []
        self._commit_thread = ThreadPoolExecutor(1, "kafka-group")
        settings = {"group.id": group or "streamgrid"}  # the client insists on one
        super().__init__(Consumer, ctx, access, mechanism, SETTINGS | settings)

    async def bounds(self, partition: PartitionId) -> tuple[int, int]:
        """The partition's first offset, and the one after its last."""

        def look_up(timeout: float) -> tuple[int, int]:
            bounds = self._client.get_watermark_offsets(TopicPartition(*partition), timeout)
            if bounds is None or min(bounds) < 0:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            return bounds[0], bounds[1]

        return await self._ask(look_up)

    def known_end(self, partition: PartitionId) -> int:
        """Goes by the latest fetch, so it does not block. It is negative before the first."""
        _, high = self._client.get_watermark_offsets(TopicPartition(*partition), cached=True)
        return int(high)

    def ends_by(self, partition: PartitionId, offset: int) -> bool:
        """A busy partition has no end event."""
        return 0 <= self.known_end(partition) <= offset

    async def assign(self, offsets: dict[PartitionId, int]) -> None:
        await self._call(self._client.incremental_assign, _listed(offsets))

    async def unassign(self, partition: PartitionId) -> None:
        await self._call(self._client.incremental_unassign, [TopicPartition(*partition)])

    async def fetch(self) -> list[Any]:
        """Any messages, and the events that end a partition or find its offset gone."""
        return await self._call(self._fetch)

    def commit_to_group(self, offsets: dict[PartitionId, int]) -> asyncio.Future[str | None]:
        """Gives the reason if the group refuses. A slow answer holds up no fetch."""

        def commit() -> str | None:
            try:
                answers = self._client.commit(offsets=_listed(offsets), asynchronous=False)
            except KafkaException as error:
                return str(error.args[0].str())
            return next((each.error.str() for each in answers if each.error is not None), None)

        return asyncio.wrap_future(self._commit_thread.submit(commit))

    def _fetch(self) -> list[Any]:
        # `consume` alone would wait out its timeout for a full batch.
        if not self._events and (first := self._client.poll(_POLL)) is not None:
            self._keep([first])
        self._serve()
        events, self._events = self._events, []
        return events

    def _serve(self) -> None:
        self._keep(self._client.consume(_BATCH, 0))

    def _keep(self, events: list[Any]) -> None:
        for event in events:
            error = event.error()
            code = None if error is None else error.code()
            if code in (None, KafkaError._PARTITION_EOF, KafkaError._AUTO_OFFSET_RESET):
                self._events.append(event)
            elif code != KafkaError.GROUP_AUTHORIZATION_FAILED:  # reading needs no group
                # To go on might pass over a batch that could not be read.
                self._failure = self._failure or self._explain(error)

    def _close(self) -> None:
        self._commit_thread.shutdown()
        self._client.close()


def _listed(offsets: dict[PartitionId, int]) -> list[TopicPartition]:
    return [TopicPartition(*partition, offset) for partition, offset in offsets.items()]


class GroupOffsets:
    """Copies a source's committed offsets to a consumer group, for the tools that watch lag.

    Nothing is ever read back, so a failure is only warned of.
    """

    def __init__(self, ctx: Context, consumer: KafkaConsumer) -> None:
        self._ctx = ctx
        self._consumer = consumer
        self._sent: dict[PartitionId, int] = {}
        self._answer: asyncio.Future[str | None] | None = None
        self._problem: str | None = None

    async def update(self, offsets: dict[PartitionId, int]) -> None:
        if not offsets or (offsets == self._sent and not self._problem):
            return
        if self._answer is None or self._answer.done():
            self._sent, self._answer = offsets, self._consumer.commit_to_group(offsets)
        await asyncio.wait([self._answer], timeout=_COMMIT_TIMEOUT)
        problem = self._answer.result() if self._answer.done() else "no answer came"
        if problem and problem != self._problem:
            self._ctx.warn(
                f'group "{self._consumer.group}" was not given its offsets ({problem}); '
                "no other consumer may be in that group, and this user needs the right to it"
            )
        self._problem = problem
        if offsets != self._sent and self._answer.done():  # that was for an earlier call
            await self.update(offsets)


@dataclass(eq=False)
class KafkaSource:
    _ctx: Context
    _consumer: KafkaConsumer
    _topics: list[str]
    _format: payloads.PayloadFormat
    _from_latest: bool
    _follow: bool

    def __post_init__(self) -> None:
        self._offsets: dict[PartitionId, int] = self._ctx.state.setdefault("offsets", {})
        self._started: list[str] = self._ctx.state.setdefault("topics", [])
        self._ends: dict[PartitionId, int] = self._ctx.state.setdefault("ends", {})
        if self._follow:
            self._ctx.never_ends()
            self._ends.clear()
        self._assigned: set[PartitionId] = set()
        self._caught_up: set[PartitionId] = set()
        self._first_seen = defaultdict[PartitionId, ArrivalTimes](ArrivalTimes)
        self._group_offsets = (
            GroupOffsets(self._ctx, self._consumer) if self._consumer.group else None
        )
        self._committed: dict[PartitionId, int] = {}
        self._changed = Signal()

    async def run(self) -> None:
        ctx = self._ctx
        if self._group_offsets or self._from_latest:
            ctx.on_commit(self._commit)
        settled = ctx.state.get("begun") and set(self._topics) <= set(self._started)
        await self._discover_partitions(first=True)
        if self._from_latest and not settled:
            await self._await_commit()  # or a restart would choose a later start, leaving a hole
        for partition, end in self._own(self._ends).items():
            if self._offsets[partition] > end:  # it will not be fetched, which would show this
                await self._bridge_gap(partition, "it was cut back")
        discover_at = time.monotonic() + _DISCOVER_EVERY
        await self._assign()
        self._expect()
        while self._follow or self._assigned:
            await self._take(await ctx.wait(self._consumer.fetch()))
            if time.monotonic() >= discover_at:  # which is also how a lost broker is noticed
                await self._discover_partitions(first=False)
                await self._assign()
                self._expect()
                discover_at = time.monotonic() + _DISCOVER_EVERY
        if self._group_offsets:
            await self._await_commit()

    async def _discover_partitions(self, *, first: bool) -> None:
        ctx, consumer = self._ctx, self._consumer
        for topic in self._topics:
            numbers = await ctx.wait(consumer.partitions(topic))
            turn = crc32(topic.encode())
            own = [(topic, n) for n in numbers if (turn + n) % ctx.parallelism == ctx.index]
            is_new = topic not in self._started
            needs_ends = first and not (self._follow or any(each in self._ends for each in own))
            if is_new or needs_ends:
                bounds = {each: await ctx.wait(consumer.bounds(each)) for each in own}
                for partition, (low, high) in bounds.items():
                    start = high if self._from_latest else low
                    self._offsets.setdefault(partition, start if is_new else 0)
                    if not self._follow:
                        self._ends[partition] = high
            if is_new:
                self._started.append(topic)
            if self._follow:
                self._offsets |= {each: 0 for each in own if each not in self._offsets}

    async def _assign(self) -> None:
        new = {
            partition: offset
            for partition, offset in self._offsets.items()
            if partition[0] in self._topics
            and partition not in self._assigned
            and (self._follow or offset < self._ends.get(partition, 0))
        }
        if new:
            self._assigned |= new.keys()
            await self._ctx.wait(self._consumer.assign(new))

    async def _take(self, events: list[Any]) -> None:
        offsets, ends = self._offsets, self._ends
        batches, out_of_range, at_end = defaultdict[PartitionId, list[Any]](list), {}, {}
        for event in events:
            partition = event.topic(), event.partition()
            offset, error = event.offset(), event.error()
            if partition not in self._assigned:
                continue
            if error is not None and error.code() == KafkaError._AUTO_OFFSET_RESET:
                out_of_range[partition] = error.str()
                continue
            at_end[partition] = error is not None
            end = ends.get(partition, offset + 1)
            if error is not None or offset >= end:  # what lay between was no message
                offsets[partition] = max(offsets[partition], min(offset, end))
                continue
            offsets[partition] = offset + 1
            self._ctx.state["begun"] = True
            record = _describe(event)
            try:
                record |= payloads.fields_of(event.value(), self._format)
            except ValueError as problem:
                await payloads.reject(self._ctx, record, event.value(), str(problem))
            else:
                batches[partition].append(record)
        for partition, records in batches.items():
            self._ctx.switch_partition(_name(partition))
            await self._ctx.emit(records)
        for partition, is_at_end in at_end.items():
            if self._follow and (
                is_at_end or self._consumer.ends_by(partition, offsets[partition])
            ):
                self._caught_up.add(partition)
            else:
                self._caught_up.discard(partition)
        for partition in self._assigned & ends.keys():
            if offsets[partition] >= ends[partition]:
                await self._unassign(partition)
        for partition in out_of_range.keys() & self._assigned:
            await self._unassign(partition)
            self._caught_up.discard(partition)
            await self._bridge_gap(partition, out_of_range[partition])
        self._expect()
        if self._follow:
            self._note_backlog()

    def _note_backlog(self) -> None:
        """A message counts from when its partition was first seen to reach past it."""
        now, times = time.monotonic(), []
        for partition in self._caught_up:
            self._first_seen.pop(partition, None)
        for partition in self._assigned - self._caught_up:
            seen, offset = self._first_seen[partition], self._offsets[partition]
            seen.release(offset)
            if (end := self._consumer.known_end(partition)) > offset:
                seen.add(end, now)
            times.append(seen.of(offset))
        self._ctx.note_backlog(min(filter(None, times), default=None))

    def _expect(self) -> None:
        behind = self._assigned - self._caught_up
        self._ctx.expect_partitions(map(_name, behind), map(_name, self._caught_up))

    async def _bridge_gap(self, partition: PartitionId, cause: str) -> None:
        """A gap is a bad record: by default that fails the job, and leaves it resumable."""
        ctx, offset = self._ctx, self._offsets[partition]
        low, high = await ctx.wait(self._consumer.bounds(partition))
        place = f'partition {partition[1]} of "{partition[0]}"'
        if offset < low:
            gap = f"offsets {offset} to {low - 1} of {place} were deleted before they were read"
        elif offset > high:
            gap = f"{place} now ends at offset {high}, but had been read up to {offset}"
        else:
            gap = f"{place} has changed near offset {offset}: {cause}"
        await ctx.reject({"topic": partition[0], "partition": partition[1], "offset": offset}, gap)
        ctx.warn(f"{gap}; it goes on from offset {low}")
        self._offsets[partition] = low
        if partition in self._ends:
            self._ends[partition] = max(low, min(self._ends[partition], high))
        await self._assign()

    async def _unassign(self, partition: PartitionId) -> None:
        self._assigned.remove(partition)
        self._first_seen.pop(partition, None)
        await self._ctx.wait(self._consumer.unassign(partition))

    async def _await_commit(self) -> None:
        await self._ctx.wait(
            self._changed.until(lambda: self._committed == self._own(self._offsets))
        )

    async def _commit(self, saved: dict[str, Any]) -> None:
        offsets = self._own(saved.get("offsets", {}))
        if self._group_offsets:
            await self._group_offsets.update(offsets)
        self._committed = offsets
        self._changed.notify()

    def _own(self, offsets: dict[PartitionId, int]) -> dict[PartitionId, int]:
        """The offsets of a topic that was edited out are kept, in case it comes back."""
        return {each: offset for each, offset in offsets.items() if each[0] in self._topics}


def _name(partition: PartitionId) -> str:
    return f"{partition[0]}/{partition[1]}"


def _describe(message: Any) -> dict[str, Any]:
    kind, timestamp = message.timestamp()
    return {
        "topic": message.topic(),
        "partition": message.partition(),
        "offset": message.offset(),
        "timestamp": None if kind == TIMESTAMP_NOT_AVAILABLE else timestamp,
        "key": payloads.text_if_possible(message.key()),
    }
