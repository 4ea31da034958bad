"""`mqtt.write`: publishes at QoS 1, within the limits that the broker names."""

import secrets
from collections import deque
from functools import partial

from paho.mqtt.reasoncodes import ReasonCode

from streamgrid.api import Context, TaskError, TransientError
from streamgrid.connectors.backlog import Backlog
from streamgrid.connectors.brokers.auth import BrokerAccess, RefusedError
from streamgrid.connectors.brokers.outbox import BrokerMessage
from streamgrid.connectors.brokers.send_loop import SILENCE, MessageLayout, SendLoop
from streamgrid.connectors.mqtt.connection import MqttConnection, is_topic

_MAX_IN_FLIGHT = 1000
_MAX_SILENCES = 6
"""After so many in a row, another connection is tried."""
_NOT_AUTHORIZED = 0x87
_BAD_MESSAGE_CODES = {0x90, 0x95, 0x99}
"""The reason codes for a bad topic name, a packet too large, and a bad payload."""
_NOT_A_TOPIC = "cannot be published to; a topic is text without +, # or control characters"


class MqttSink:
    def __init__(self, access: BrokerAccess, retain: bool, backlog: Backlog) -> None:
        self._access = access
        self._retain = retain
        self._backlog = backlog
        self._connection = self._new_connection()
        self._is_connected = self._fixed_topic = False
        self._silences = 0
        self._messages: list[BrokerMessage] = []
        self._unpublished = deque[int]()
        self._in_flight: dict[int, int] = {}
        """The index of each unanswered message, by its packet id."""
        self._refusals: dict[int, str] = {}

    async def run(self, ctx: Context, layout: MessageLayout) -> None:
        if layout.topic is not None and not is_topic(layout.topic):
            raise TaskError(f"topic: {layout.topic!r:.80} {_NOT_A_TOPIC}")
        self._fixed_topic = layout.topic is not None
        try:
            connect = partial(self._backlog.retry, self._connect)
            await SendLoop(ctx, layout, self._backlog).run(connect, self._send)
        finally:
            self._connection.close()

    def _new_connection(self) -> MqttConnection:
        connection = MqttConnection(self._access, f"streamgrid{secrets.token_hex(6)}")
        connection.client.on_publish = self._on_answer
        return connection

    async def _connect(self) -> None:
        self._connection.close()
        connection = self._connection = self._new_connection()
        self._is_connected = False
        await connection.open(clean=True)
        if getattr(connection.granted, "MaximumQoS", 1) < 1:
            raise RefusedError(f"{connection.broker} confirms nothing; let it accept QoS 1")
        if self._retain and not getattr(connection.granted, "RetainAvailable", 1):
            raise RefusedError(f"{connection.broker} retains nothing; remove retain")
        self._is_connected, self._silences = True, 0

    async def _send(self, messages: list[BrokerMessage]) -> dict[int, str]:
        self._messages, self._unpublished, self._refusals = (
            messages,
            deque(range(len(messages))),
            {},
        )
        while self._unpublished or self._in_flight:
            await self._backlog.retry(self._advance)
        return self._refusals

    async def _advance(self) -> None:
        """Publishes what the window has room for, and waits for an answer."""
        if not self._is_connected or (self._connection.failure and not self._in_flight):
            await self._connect()
        connection = self._connection
        if not connection.failure:
            self._publish()
        if not (waiting := len(self._in_flight)):
            return
        await connection.changed.within(
            SILENCE, lambda: len(self._in_flight) < waiting or connection.failure
        )
        if len(self._in_flight) < waiting:
            self._silences = 0
        elif connection.failure:
            raise self._hang_up(connection.failure)
        else:
            silence = TransientError(f"{connection.broker} has stopped confirming messages")
            self._silences += 1
            if self._silences >= _MAX_SILENCES:
                self._hang_up(silence)
            raise silence

    def _publish(self) -> None:
        connection = self._connection
        window = min(getattr(connection.granted, "ReceiveMaximum", _MAX_IN_FLIGHT), _MAX_IN_FLIGHT)
        limit = getattr(connection.granted, "MaximumPacketSize", 2**28)
        while self._unpublished and len(self._in_flight) < window:
            topic, _, payload = self._messages[index := self._unpublished.popleft()]
            if not is_topic(topic):
                self._refusals[index] = f"{topic!r:.80} {_NOT_A_TOPIC}"
            elif (size := _packet_size(topic, payload)) > limit:
                self._refusals[index] = f"it takes {size} bytes; {connection.broker} allows {limit}"
            else:
                sent = connection.client.publish(topic, payload, qos=1, retain=self._retain)
                self._in_flight[sent.mid] = index

    def _hang_up(self, failure: TaskError) -> TaskError:
        """Leaves the unanswered messages for the next connection. Returns the error to raise."""
        unanswered = list(self._in_flight.values())
        self._connection.close()
        self._is_connected = False
        self._in_flight.clear()
        self._unpublished.extendleft(reversed(unanswered))
        if not isinstance(failure, TransientError):
            return failure
        # Some brokers refuse a message by hanging up, or with a code that makes paho do so.
        topic, _, payload = self._messages[unanswered[0]]
        return TransientError(
            f'{failure}; if that keeps happening, see whether it allows "{topic}" '
            f"a message of {_packet_size(topic, payload)} bytes"
        )

    def _on_answer(self, _: object, __: None, mid: int, reason: ReasonCode, *___: object) -> None:
        connection, index = self._connection, self._in_flight[mid]
        connection.heard()
        if reason.is_failure:
            topic = self._messages[index][0]
            refusal = f'{connection.broker} refused a message for "{topic}" ({reason})'
            if reason.value == _NOT_AUTHORIZED and self._fixed_topic:
                connection.fail(RefusedError(f"{refusal}; check this user's rights"))
                return
            if reason.value not in (*_BAD_MESSAGE_CODES, _NOT_AUTHORIZED):
                connection.fail(TransientError(refusal))
                return
            self._refusals[index] = refusal
        del self._in_flight[mid]


def _packet_size(topic: str, payload: bytes | None) -> int:
    body = 5 + len(topic.encode()) + len(payload or b"")
    return 1 + (body.bit_length() + 6) // 7 + body
