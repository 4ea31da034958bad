"""`mqtt.read` and `mqtt.write`. The modules that import paho load only when a task starts."""

from streamgrid.api import Context, task
from streamgrid.connectors import require
from streamgrid.connectors.backlog import DEFAULT_SPOOL, Backlog
from streamgrid.connectors.brokers.auth import BrokerAccess, keeping_checkpoints, topics_of
from streamgrid.connectors.brokers.payloads import PayloadFormat
from streamgrid.connectors.brokers.send_loop import MessageLayout
from streamgrid.units import Duration, Size


@task(role="source")
async def read(
    ctx: Context,
    broker: str,
    topic: str | list[str],
    client_id: str,
    format: PayloadFormat = "json",
    session_expiry: Duration = 7 * 86400,
    username: str | None = None,
    password: str | None = None,
    tls: bool | None = None,
    ca_file: str | None = None,
    cert_file: str | None = None,
    key_file: str | None = None,
) -> None:
    """Subscribes to MQTT topics, and acknowledges each message once a checkpoint covers it."""
    require("paho", extra="mqtt")
    from streamgrid.connectors.mqtt.source import MqttSource

    access = BrokerAccess(broker, username, password, tls, ca_file, cert_file, key_file)
    with keeping_checkpoints(ctx):
        await MqttSource(ctx, access, topics_of(topic), client_id, format, session_expiry).run()


@task(role="sink")
async def write(
    ctx: Context,
    broker: str,
    topic: str | None = None,
    topic_field: str | None = None,
    value_field: str | None = None,
    format: PayloadFormat = "json",
    retain: bool = False,
    username: str | None = None,
    password: str | None = None,
    tls: bool | None = None,
    ca_file: str | None = None,
    cert_file: str | None = None,
    key_file: str | None = None,
    spool: Size = DEFAULT_SPOOL,
) -> None:
    """Publishes each record to an MQTT topic, at least once."""
    require("paho", extra="mqtt")
    from streamgrid.connectors.mqtt.sink import MqttSink

    access = BrokerAccess(broker, username, password, tls, ca_file, cert_file, key_file)
    with keeping_checkpoints(ctx):
        await MqttSink(access, retain, Backlog(ctx, spool)).run(
            ctx, MessageLayout(topic, topic_field, None, value_field, format)
        )
