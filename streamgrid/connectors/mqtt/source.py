"""`mqtt.read`: a persistent session, whose messages are acknowledged as checkpoints cover them.

State keys, beside AckTracker's and "begun":
    client_id: the session's name, once the broker has had it.
    topics: the filters that the session may be subscribed to.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from paho.mqtt.client import MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from streamgrid.api import Context, TaskError, TransientError
from streamgrid.connectors.brokers import payloads
from streamgrid.connectors.brokers.auth import BrokerAccess, RefusedError
from streamgrid.connectors.mqtt.acks_and_repeats import WINDOW, AckTracker, CheckpointPacing
from streamgrid.connectors.mqtt.connection import MqttConnection, is_filter, is_name

_MAX_INBOX = 2**20
_OVERHEAD = 1000
_RECONNECT_AFTER = 0.2
_RUN_PAUSE = 3.0
"""Repeats come without a break, so a run that stops for this long is not one."""
_FOR_EVER = 2**32 - 1


@dataclass(eq=False)
class MqttSource:
    _ctx: Context
    _access: BrokerAccess
    _topics: list[str]
    _client_id: str
    _format: payloads.PayloadFormat
    _session_expiry: float

    def __post_init__(self) -> None:
        _check(self._ctx, self._topics, self._client_id, self._session_expiry)
        self._expiry = min(round(self._session_expiry), _FOR_EVER)
        self._acks = AckTracker(self._ctx.state)
        self._connection = MqttConnection(self._access, self._client_id)
        self._inbox: list[MQTTMessage] = []
        self._inbox_size = 0
        self._inbox_since = 0.0
        self._is_emitting = False
        self._pacing = CheckpointPacing()
        self._checkpoint_timer: asyncio.TimerHandle | None = None
        self._has_warned_of_window = False

    async def run(self) -> None:
        ctx, acks = self._ctx, self._acks
        ctx.never_ends()
        ctx.on_commit(self._commit)
        try:
            await self._connect()
            while True:
                await ctx.wait(self._await_event())
                if self._inbox:
                    await self._emit_inbox()
                elif failure := self._connection.failure:
                    await self._recover(failure)
                else:
                    acks.give_up_run()
                if acks.misled and not self._inbox:
                    await self._reconnect()
        finally:
            self._connection.close()
            if self._checkpoint_timer:
                self._checkpoint_timer.cancel()

    async def _await_event(self) -> None:
        connection, acks = self._connection, self._acks

        def has_event() -> object:
            return connection.failure or (self._inbox and not acks.full)

        if acks.awaited:
            await connection.changed.within(_RUN_PAUSE, has_event)
        else:
            await connection.changed.until(has_event)

    async def _open(self) -> None:
        self._connection.close()
        connection = self._connection = MqttConnection(self._access, self._client_id)
        connection.client.on_message = self._on_message
        connection.client.on_subscribe = self._on_subscribe
        # No Maximum Packet Size: the broker would drop a larger message without a word.
        await connection.open(
            clean=False, SessionExpiryInterval=self._expiry, ReceiveMaximum=WINDOW
        )

    async def _connect(self) -> None:
        ctx = self._ctx
        await ctx.wait(ctx.retry(self._open))
        connection, client = self._connection, self._connection.client
        if "client_id" in ctx.state and not connection.session_present:
            ctx.warn(
                f'{connection.broker} has lost the session "{self._client_id}", so messages may '
                "be missing; check its persistence, and session_expiry"
            )
        granted = getattr(connection.granted, "SessionExpiryInterval", self._expiry)
        if granted < self._expiry and "client_id" not in ctx.state:
            ctx.warn(f"{connection.broker} keeps messages for only {granted} s while it is away")
        if not connection.session_present:
            self._acks.session_lost()
        if dropped := [each for each in ctx.state.get("topics", ()) if each not in self._topics]:
            client.on_unsubscribe = lambda *_: ctx.state.update(topics=self._topics)
            client.unsubscribe(dropped)
        ctx.state.update(client_id=self._client_id, topics=self._topics + dropped)
        options = SubscribeOptions(qos=1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        client.subscribe([(topic, options) for topic in self._topics])

    async def _recover(self, failure: TaskError) -> None:
        if not isinstance(failure, TransientError):
            raise failure
        await self._reconnect()
        self._ctx.warn(
            f"{failure}, and made again; if that keeps happening, see whether another "
            f'client is also called "{self._client_id}"'
        )

    async def _reconnect(self) -> None:
        self._connection.close()
        self._acks.disconnected()
        self._pacing = CheckpointPacing()
        await self._ctx.wait(asyncio.sleep(_RECONNECT_AFTER))
        await self._connect()

    async def _emit_inbox(self) -> None:
        ctx, acks = self._ctx, self._acks
        messages, self._inbox, self._inbox_size = self._inbox, [], 0
        self._is_emitting = True
        self._connection.resume()
        ctx.state["begun"] = True
        records = []
        for message in messages:
            topic, payload = message.topic, bytes(message.payload)
            content = topic.encode(), payload
            if message.qos and not acks.take(message.mid, content, duplicate=message.dup):
                continue
            try:
                records.append({"topic": topic} | payloads.fields_of(payload, self._format))
            except ValueError as error:
                await payloads.reject(ctx, {"topic": topic}, payload, str(error))
        if jump := acks.jump:
            ctx.warn(
                f"{self._connection.broker} seems to have dropped messages: its packet ids jump "
                f"from {jump[0]} to {jump[1]}; let it queue more, or if it crashed, save more "
                "often (Mosquitto: max_queued_messages, autosave_interval)"
            )
            acks.jump = None
        self._acknowledge()
        await ctx.emit(records)
        self._is_emitting = False
        ctx.note_backlog(self._inbox_since if self._inbox else None)

    async def _commit(self, saved: dict[str, Any]) -> None:
        self._acks.commit(saved)
        self._acknowledge()
        self._connection.changed.notify()

    def _acknowledge(self) -> None:
        now = time.monotonic()
        if not self._connection.failure and (due := self._acks.due()):
            for packet_id in due:
                self._connection.client.ack(packet_id, 1)
            self._pacing.acknowledged(len(due), now)
        self._pace_checkpoints(now)

    def _pace_checkpoints(self, now: float) -> None:
        ctx, pacing = self._ctx, self._pacing
        if self._checkpoint_timer:
            self._checkpoint_timer.cancel()
        if (delay := pacing.delay(self._acks.in_flight, now)) is not None:
            self._checkpoint_timer = asyncio.get_running_loop().call_later(
                delay, ctx.request_checkpoint
            )
        if pacing.is_behind and pacing.window < WINDOW and not self._has_warned_of_window:
            self._has_warned_of_window = True
            ctx.warn(
                f"{self._connection.broker} has a backlog, but sends only {pacing.window:,} "
                "messages for each checkpoint; let it have more in flight, or its queue may "
                "overflow (EMQX: max_inflight; Mosquitto: max_inflight_messages)"
            )

    def _on_message(self, _: object, __: None, message: MQTTMessage) -> None:
        if not self._inbox:
            self._inbox_since = time.monotonic()
            if not self._is_emitting:
                self._ctx.note_backlog(self._inbox_since)
        self._inbox.append(message)
        self._inbox_size += _OVERHEAD + len(message.topic) + len(message.payload)
        self._connection.heard()
        if self._inbox_size >= _MAX_INBOX:
            self._connection.pause()

    def _on_subscribe(
        self, _: object, __: None, ___: int, reasons: list[ReasonCode], *____: object
    ) -> None:
        for topic, reason in zip(self._topics, reasons, strict=True):
            if reason.value != 1:
                self._connection.fail(
                    RefusedError(
                        f'{self._connection.broker} will not send "{topic}" at QoS 1 ({reason}); '
                        "check its settings and this user's rights"
                    )
                )


def _check(ctx: Context, topics: list[str], client_id: str, session_expiry: float) -> None:
    if ctx.parallelism > 1:
        raise TaskError("it has one session, so one instance; remove parallelism")
    if not is_name(client_id):
        raise TaskError(f"client_id: {client_id!r:.80} cannot name a session; choose another")
    if session_expiry < 1:
        raise TaskError("session_expiry: a session must outlast a restart; make it 1s or more")
    for topic in topics:
        if not is_filter(topic):
            raise TaskError(
                f"topic: {topic!r:.80} is not a filter; + stands for one whole level, "
                "and # for the rest"
            )
    if (saved := ctx.state.get("client_id", client_id)) != client_id:
        raise TaskError(
            f'it was saved with client_id "{saved}", whose session holds its messages; '
            "change that back, or drop this task's state"
        )
