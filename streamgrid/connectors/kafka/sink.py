"""`kafka.write`: an idempotent producer, which waits for every replica in sync."""

import time
from collections.abc import Collection
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Producer

from streamgrid.api import Context, TransientError
from streamgrid.connectors.backlog import Backlog
from streamgrid.connectors.brokers.auth import BrokerAccess
from streamgrid.connectors.brokers.outbox import BrokerMessage
from streamgrid.connectors.brokers.payloads import MAX_PAYLOAD
from streamgrid.connectors.brokers.send_loop import SILENCE, MessageLayout, SendLoop
from streamgrid.connectors.kafka.client import KafkaClient, NoTopicError

_POLL = 0.1
_TIME_TO_RECONNECT = 1.0
_BAD_MESSAGE_CODES = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError._INVALID_DIFFERENT_RECORD,  # a good one, in a batch whose bad ones were named
)


class KafkaSink(KafkaClient):
    def __init__(self, access: BrokerAccess, mechanism: str, backlog: Backlog) -> None:
        self._backlog = backlog
        self._unanswered = 0
        self._known: set[str] = set()
        settings = {
            "enable.idempotence": True,
            "partitioner": "murmur2_random",  # as Java's producer does
            "message.timeout.ms": 0,  # never, since only the client's own retries repeat nothing
            "message.max.bytes": 2 * MAX_PAYLOAD,
            "queue.buffering.max.messages": 0,  # no limit: what is gathered has its own
        }
        super().__init__(Producer, backlog, access, mechanism, settings)

    async def run(self, ctx: Context, layout: MessageLayout) -> None:
        async def find_topic() -> None:
            if layout.topic is not None:
                await self.partitions(layout.topic)
                self._known.add(layout.topic)

        await SendLoop(ctx, layout, self._backlog).run(find_topic, self._send)

    async def _send(self, messages: list[BrokerMessage]) -> dict[int, str]:
        missing = {}
        for topic in {topic for topic, _, _ in messages} - self._known:
            try:
                await self.partitions(topic)
            except NoTopicError as error:
                missing[topic] = str(error)
            else:
                self._known.add(topic)
        refusals = {at: missing[each[0]] for at, each in enumerate(messages) if each[0] in missing}
        rest = {at: each for at, each in enumerate(messages) if at not in refusals}
        return refusals | await self._deliver(rest)

    async def _deliver(self, messages: dict[int, BrokerMessage]) -> dict[int, str]:
        """A broker refuses a whole batch for one message, so halves are tried until it is found."""
        errors = await self._call(self._produce, messages)
        while self._unanswered:
            await self._retry(partial(self._call, self._await_answer))
        for error in errors.values():
            if error.code() not in _BAD_MESSAGE_CODES:
                raise self._explain(error)
        if len(messages) == 1:
            return {at: f"{self.broker} refused it ({error.str()})" for at, error in errors.items()}
        refusals: dict[int, str] = {}
        failed = sorted(errors)
        for half in filter(None, (failed[: len(failed) // 2], failed[len(failed) // 2 :])):
            refusals |= await self._deliver({at: messages[at] for at in half})
        if overtaking := _overtaking(messages, errors.keys() - refusals, refusals):
            refusals |= await self._deliver(overtaking)
        return refusals

    def _produce(self, messages: dict[int, BrokerMessage]) -> dict[int, KafkaError]:
        """Queues the messages. The errors that it returns grow as the answers come."""
        errors: dict[int, KafkaError] = {}

        def note(index: int, error: KafkaError | None, _: object) -> None:
            self._unanswered -= 1
            if error is not None:
                errors[index] = error

        for index, (topic, key, payload) in messages.items():
            try:
                self._client.produce(topic, payload, key, on_delivery=partial(note, index))
            except KafkaException as error:
                errors[index] = error.args[0]
            else:
                self._unanswered += 1
        return errors

    def _await_answer(self) -> None:
        waiting, since = self._unanswered, time.monotonic()
        while not (self._closed or self._failure):
            self._client.flush(_POLL)
            if self._unanswered < waiting:
                self._latest_error = None
                return
            silence = time.monotonic() - since
            if self._latest_error and silence > _TIME_TO_RECONNECT:
                raise TransientError(f"cannot reach {self.broker}: {self._latest_error}")
            if silence > SILENCE:
                raise TransientError(f"{self.broker} has stopped confirming messages")

    def _serve(self) -> None:
        self._client.poll(0)

    def _close(self) -> None:
        """What is still queued would otherwise arrive among the messages of the next attempt."""
        self._client.purge(blocking=False)
        self._client.poll(0)
        del self._client


def _overtaking(
    messages: dict[int, BrokerMessage], resent: Collection[int], refused: Collection[int]
) -> dict[int, BrokerMessage]:
    """Each key's last message, if an earlier one arrived after it and would outlive compaction."""
    last = {message[:2]: at for at, message in messages.items() if at not in refused}
    overtaken = {last[messages[at][:2]] for at in resent if messages[at][1] is not None}
    return {at: messages[at] for at in sorted(overtaken) if at not in resent}
