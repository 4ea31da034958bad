"""`kafka.read` and `kafka.write`. The modules that import the client load when a task starts."""

from typing import Literal

from streamgrid.api import Context, task
from streamgrid.connectors import require
from streamgrid.connectors.backlog import DEFAULT_SPOOL, Backlog
from streamgrid.connectors.brokers.auth import BrokerAccess, keeping_checkpoints, topics_of
from streamgrid.connectors.brokers.payloads import PayloadFormat
from streamgrid.connectors.brokers.send_loop import MessageLayout
from streamgrid.units import Size

Mechanism = Literal["plain", "scram-sha-256", "scram-sha-512"]


@task(role="source")
async def read(
    ctx: Context,
    broker: str,
    topic: str | list[str],
    format: PayloadFormat = "json",
    start: Literal["earliest", "latest"] = "earliest",
    follow: bool = True,
    group: str | None = None,
    username: str | None = None,
    password: str | None = None,
    mechanism: Mechanism = "plain",
    tls: bool | None = None,
    ca_file: str | None = None,
    cert_file: str | None = None,
    key_file: str | None = None,
) -> None:
    """Reads Kafka topics, and keeps its offsets in the job's checkpoints."""
    require("confluent_kafka", extra="kafka")
    from streamgrid.connectors.kafka.source import KafkaConsumer, KafkaSource

    access = BrokerAccess(broker, username, password, tls, ca_file, cert_file, key_file)
    with keeping_checkpoints(ctx), KafkaConsumer(ctx, access, mechanism, group) as consumer:
        await KafkaSource(ctx, consumer, topics_of(topic), format, start == "latest", follow).run()


@task(role="sink")
async def write(
    ctx: Context,
    broker: str,
    topic: str | None = None,
    topic_field: str | None = None,
    key_field: str | None = None,
    value_field: str | None = None,
    format: PayloadFormat = "json",
    username: str | None = None,
    password: str | None = None,
    mechanism: Mechanism = "plain",
    tls: bool | None = None,
    ca_file: str | None = None,
    cert_file: str | None = None,
    key_file: str | None = None,
    spool: Size = DEFAULT_SPOOL,
) -> None:
    """Writes each record to a Kafka topic, at least once."""
    require("confluent_kafka", extra="kafka")
    from streamgrid.connectors.kafka.sink import KafkaSink

    layout = MessageLayout(topic, topic_field, key_field, value_field, format)
    access = BrokerAccess(broker, username, password, tls, ca_file, cert_file, key_file)
    with keeping_checkpoints(ctx), KafkaSink(access, mechanism, Backlog(ctx, spool)) as sink:
        await sink.run(ctx, layout)
