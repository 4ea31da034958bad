import asyncio
import json
import ssl
from contextlib import suppress

import pytest

from streamgrid import TaskError, TransientError
from streamgrid.testing import run_task_async
from tests.compatibility import states
from tests.system.connectors.brokers.rig import certificate, closed_port, feeding
from tests.system.connectors.brokers.servers import kafka_broker, serving

pytest.importorskip("confluent_kafka", reason='needs the "kafka" extra')
from confluent_kafka import KafkaError, Producer

from streamgrid.connectors.kafka.source import SETTINGS, KafkaConsumer
from tests.system.connectors.brokers.cluster import REAL, MockCluster, RealCluster, only_on_the_mock

PRODUCE, OFFSET_COMMIT = 0, 8


@pytest.fixture
def kafka():
    cluster = RealCluster() if REAL else MockCluster()
    yield cluster
    cluster.close()


async def read(kafka, topic, **options):
    options = {"broker": kafka.address, "topic": topic, "follow": False} | options
    return await run_task_async("kafka.read", options=options, compare=False, timeout=60)


async def write(kafka, records, **options):
    options = {"broker": kafka.address} | options
    return await run_task_async(
        "kafka.write", [records], options=options, compare=False, timeout=60
    )


def values(outcome):
    return [record["value"] for record in outcome.records]


def assert_exact(read, sent, partitions):
    for number in range(partitions):
        assert [n for n in read if n % partitions == number] == sent[number::partitions]


@pytest.mark.slow
async def test_each_message_is_read_once_through_a_move_a_kill_and_a_stop(make_rig, kafka):
    rig, topic = await make_rig("a", "r1", "r2"), await kafka.topic(3)
    await rig.read("kafka.read", {"broker": kafka.address, "topic": topic}, parallelism=2)
    async with feeding(lambda numbers: kafka.produce(topic, numbers, lambda n: n % 3)) as sent:
        await rig.flows()
        await rig.move("it.0")
        await rig.flows()
        await rig.kill("it.1")
        await rig.flows()
        await rig.stop()
        await rig.resume()
        await rig.flows()
    assert_exact(await rig.collected(len(sent)), sent, 3)
    tasks = (await rig.status()).tasks
    assert all(tasks[name].bytes_out for name in ("it.0", "it.1"))


async def test_records_tombstones_and_bad_payloads(kafka):
    topic = await kafka.topic()
    await kafka.produce(topic, [{"n": 1}, None], key="k")
    await kafka.produce(topic, [b"", b"{bad", b"\xff", 2], key=b"\xfe")
    outcome = await read(kafka, topic, on_error="skip")
    first, *rest = outcome.records
    assert first.pop("timestamp") > 10**12
    assert first == {"topic": topic, "partition": 0, "offset": 0, "key": "k", "value": {"n": 1}}
    rest = [(each["offset"], each["key"], each["value"]) for each in rest]
    assert rest == [(1, "k", None), (2, b"\xfe", None), (5, b"\xfe", 2)]
    bad = [each["record"] for each in outcome.rejects]
    assert [bad[0]["offset"], bad[0]["value"], bad[1]["base64"]] == [3, "{bad", "/w=="]
    raw = (await read(kafka, topic, format="bytes")).records
    assert [each["value"] for each in raw[1:5]] == [None, b"", b"{bad", b"\xff"]


async def test_a_group_is_given_the_position_after_gaps(kafka, monkeypatch):
    def compacted(reader, events, keep=KafkaConsumer._keep):
        keep(reader, [each for each in events if each.error() or each.offset() in (0, 1, 5, 9)])

    monkeypatch.setattr(KafkaConsumer, "_keep", compacted)
    await kafka.produce(topic := await kafka.topic(2), range(10))
    assert values(await read(kafka, topic, group=topic)) == [0, 1, 5, 9]
    assert kafka.committed(topic, topic) == 10


async def test_a_bounded_read_ends_where_the_topic_ended_as_it_began(kafka, monkeypatch):
    async def bounds(reader, partition, bounds=KafkaConsumer.bounds):
        found = await bounds(reader, partition)
        await kafka.produce(topic, ["later"])
        ends.append(found[1])
        return found

    ends = []  # a crash before the first checkpoint has it ask again
    monkeypatch.setattr(KafkaConsumer, "bounds", bounds)
    await kafka.produce(topic := await kafka.topic(), range(3))
    assert values(await read(kafka, topic)) == [0, 1, 2] + ["later"] * (ends[-1] - 3)


async def test_the_marker_of_a_transaction_may_end_a_topic(kafka, monkeypatch):
    topic = await kafka.topic()
    producer = Producer(kafka.settings | {"transactional.id": topic})
    producer.init_transactions(30)
    for value in "12":
        producer.begin_transaction()
        producer.produce(topic, value)
        producer.commit_transaction(30)
    if not REAL:  # the mock gives its markers no CRC, which makes them damaged batches
        with pytest.raises(TransientError, match=r"offset 1 .* failed CRC32C"):
            await read(kafka, topic)
        monkeypatch.setitem(SETTINGS, "check.crcs", False)
    assert values(await read(kafka, topic)) == [1, 2]


@pytest.mark.slow
async def test_offsets_lost_to_retention_are_never_skipped_silently(make_rig, kafka):
    rig, topic = await make_rig("a", "r1"), await kafka.topic()
    await kafka.produce(topic, range(5))
    options = {"broker": kafka.address, "topic": topic}
    await rig.read("kafka.read", options, worker="r1", labels={})
    await rig.collected(5)
    await rig.stop()
    await kafka.produce(topic, range(5, 8))
    await kafka.produce(topic, range(8, 10))
    kafka.delete_before(topic, 8)
    await rig.resume(follow=False, group=topic)
    gap = f'offsets 5 to 7 of partition 0 of "{topic}" were deleted before they were read'
    assert gap in (await rig.ended()).error
    await rig.resume(follow=False, on_error="skip", rejects=str(rig.bed.folder / "rejects"))
    status = await rig.ended()
    assert status.tasks["sink"].result == [0, 1, 2, 3, 4, 8, 9]
    assert any(gap in each for each in status.warnings)
    assert gap in json.loads((rig.bed.folder / "rejects").read_text())["reason"]
    assert kafka.committed(topic, topic) == 10


@pytest.mark.slow
async def test_a_stop_gives_the_group_its_last_offsets(make_rig, kafka):
    rig, topic = await make_rig("a", "r1"), await kafka.topic()
    await kafka.produce(topic, range(3))
    options = {"broker": kafka.address, "topic": topic, "group": topic}
    await rig.read("kafka.read", options, every="1h")
    await rig.until(lambda status: status.tasks["sink"].bytes_in)
    if not REAL:
        kafka.fail(OFFSET_COMMIT, KafkaError.COORDINATOR_LOAD_IN_PROGRESS)  # which takes a retry
    await rig.stop()
    assert kafka.committed(topic, topic) == 3


@only_on_the_mock
@pytest.mark.slow
async def test_a_bounded_read_notices_a_partition_that_was_cut_back(make_rig, kafka):
    rig, topic = await make_rig("a", "r1"), await kafka.topic()
    await kafka.produce(topic, range(5))
    await rig.read("kafka.read", {"broker": kafka.address, "topic": topic})
    await rig.collected(5)
    await rig.stop()
    kafka.grow(topic, 1)
    await kafka.produce(topic, ["new"])
    await rig.resume(follow=False)
    assert "now ends at offset 1, but had been read up to 5" in str((await rig.ended()).error)


@pytest.mark.slow
async def test_latest_is_settled_for_an_added_topic_before_it_emits(make_rig, kafka):
    rig, first, added = await make_rig("a", "r1"), await kafka.topic(), await kafka.topic()
    await rig.read("kafka.read", {"broker": kafka.address, "topic": first, "start": "latest"})
    async with feeding(lambda numbers: kafka.produce(first, numbers)):
        await rig.collected(1)
    await rig.stop()
    before = (await rig.status()).tasks["it"].bytes_out
    async with feeding(lambda numbers: kafka.produce(added, numbers)):
        await rig.resume(every="5s", topic=added)
        saved = (await rig.status()).checkpoint.number
        status = await rig.until(lambda status: status.tasks["it"].bytes_out > before)
    assert status.checkpoint.number > saved


@pytest.mark.slow
async def test_latest_is_chosen_once(make_rig, kafka):
    rig, topic = await make_rig("a", "r1", "r2"), await kafka.topic()
    await kafka.produce(topic, ["old"])
    options = {"broker": kafka.address, "topic": topic, "start": "latest", "group": topic}
    await rig.read("kafka.read", options)
    await rig.eventually(lambda: kafka.committed(topic, topic) == 1)
    await rig.bed.client.stop(rig.job, now=True)
    await kafka.produce(topic, ["new"])
    await rig.resume()
    assert await rig.collected(1) == ["new"]


@pytest.mark.slow
async def test_new_partitions_are_read_from_their_start(make_rig, kafka):
    rig, topic = await make_rig("a", "r1"), await kafka.topic()
    options = {"broker": kafka.address, "topic": topic, "start": "latest", "group": topic}
    await rig.read("kafka.read", options)
    await rig.eventually(lambda: kafka.committed(topic, topic) == 0)
    kafka.grow(topic, 2)
    await kafka.produce(topic, [1, 2], partition=1)
    assert await rig.collected(2) == [1, 2]


@only_on_the_mock
@pytest.mark.slow
async def test_both_ends_outlast_the_broker_going_down_and_the_sink_a_kill(make_rig, kafka):
    rig, topic = await make_rig("a", "r1", "r2"), await kafka.topic()
    options = {"broker": kafka.address, "topic": topic}
    collect = {"path": rig.path, "field": "value", "runs": False}
    numbers = {"uses": "ends:numbers", "with": {"until": rig.gate}, "worker": "a"}
    sink = {"uses": "kafka.write", "with": options | {"value_field": "n"}, "inputs": ["numbers"]}
    await rig.submit(
        {
            "numbers": numbers,
            "it": sink | {"labels": {"role": "relay"}},
            "read": {"uses": "kafka.read", "with": options, "worker": "a"},
            "collect": {"uses": "ends:collect", "with": collect, "inputs": ["read"], "worker": "a"},
        }
    )
    await rig.flows()
    kafka.down()
    kafka.up()
    await rig.collected(len(rig.committed()) + 500)
    assert (await rig.status()).restarts == 0
    kafka.down()
    await rig.kill()
    kafka.up()
    await rig.collected(len(rig.committed()) + 500)
    rig.gate.touch()
    status = await rig.until(lambda status: status.tasks["it"].state == "finished")
    written = [int(message.value()) for message in kafka.messages(topic)]
    assert set(written) >= set(range(status.tasks["numbers"].result))
    assert await rig.collected(len(written)) == written


@only_on_the_mock
@pytest.mark.slow
async def test_a_sink_is_saved_while_its_broker_is_down_and_repeats_nothing(make_rig, kafka):
    rig, topic = await make_rig("a", "r1"), await kafka.topic()
    await rig.write("kafka.write", {"broker": kafka.address, "topic": topic, "value_field": "n"})
    await rig.flows()
    kafka.down()
    await rig.until(lambda status: "cannot reach the broker" in (status.waiting_for or ""))
    await rig.flows()
    kafka.up()
    rig.gate.touch()
    status = await rig.ended()
    assert (status.state, status.restarts) == ("succeeded", 0)
    written = [int(message.value()) for message in kafka.messages(topic)]
    assert written == list(range(status.tasks["source"].result))


@pytest.mark.slow
async def test_a_sink_repeats_nothing_in_a_move_or_a_stop(make_rig, kafka):
    rig, topic = await make_rig("a", "r1", "r2"), await kafka.topic()
    await rig.write("kafka.write", {"broker": kafka.address, "topic": topic, "value_field": "n"})
    await rig.flows()
    await rig.move()
    await rig.flows()
    await rig.stop()
    await rig.resume()
    await rig.flows()
    rig.gate.touch()
    count = (await rig.ended()).tasks["source"].result
    assert [int(message.value()) for message in kafka.messages(topic)] == list(range(count))


@pytest.mark.slow
async def test_a_backlog_stays_with_the_broker(make_rig, kafka):
    rig, topic = await make_rig("a", "r1"), await kafka.topic(50)  # the mock keeps 5 MB of each

    async def fill(first, end):
        payloads = (b"%08d" % n * 6000 for n in range(first, end))
        await kafka.produce(topic, payloads, lambda payload: int(payload[:8]) % 50)

    options = {"broker": kafka.address, "topic": topic, "format": "text"}
    assert await rig.blocked_memory("kafka.read", options, 4000, fill) < 70e6  # of 192 MB


async def test_keys_tombstones_and_what_cannot_be_written(kafka):
    topic = await kafka.topic()
    records = [
        {"to": topic, "id": "a", "row": {"n": 1}},
        {"to": topic, "id": 7, "row": None},
        {"to": topic, "id": "a"},
        {"to": topic, "id": "a", "row": "x" * 2**22},
        {"to": f"{topic}-not", "id": "a", "row": 1},
        {"to": "a/b", "id": "a", "row": 1},
    ]
    fields = {"topic_field": "to", "key_field": "id", "value_field": "row"}
    outcome = await write(kafka, records, **fields, on_error="skip")
    written = {(message.key(), message.value()) for message in kafka.messages(topic)}
    assert written == {(b"a", b'{"n":1}'), (b"7", None)}
    expected = 'no field "row"', "over the limit", "has no topic", "is not a topic"
    for reject, words in zip(outcome.rejects, expected, strict=True):
        assert words in reject["reason"]


@only_on_the_mock
@pytest.mark.slow
async def test_one_refused_message_does_not_take_its_batch_with_it(make_rig, kafka, write_lines):
    rig, topic = await make_rig("a"), await kafka.topic()
    kafka.fail(PRODUCE, *[KafkaError.MSG_SIZE_TOO_LARGE] * 3)  # four, two, then one
    options = {"broker": kafka.address, "topic": topic, "value_field": "n", "on_error": "skip"}
    options["rejects"] = rejects = rig.bed.folder / "rejects"
    source = {"uses": "file.read", "with": write_lines(4), "worker": "a"}
    sink = {"uses": "kafka.write", "with": options, "inputs": ["source"], "worker": "a"}
    await rig.submit({"source": source, "it": sink})
    assert (await rig.ended()).state == "succeeded"
    refused = [json.loads(line)["record"]["value"] for line in rejects.read_text().splitlines()]
    written = [message.value().decode() for message in kafka.messages(topic)]
    assert (sorted(refused + written), len(refused) <= 1) == (list("0123"), True)


@pytest.fixture
def validating(monkeypatch):
    """The mock finds no record invalid. This refuses each batch of three that has a negative."""

    class Validating(Producer):
        queued = ()

        def produce(self, topic, payload, key, on_delivery):
            self.queued += ((topic, payload, key, on_delivery),)

        def flush(self, timeout):
            while batch := self.queued[:3]:
                self.queued = self.queued[3:]
                bad = [payload for _, payload, *_ in batch if int(payload) < 0]
                for topic, payload, key, on_delivery in batch:
                    if not bad:
                        super().produce(topic, payload, key, on_delivery=on_delivery)
                    elif payload in bad:
                        on_delivery(KafkaError(KafkaError.INVALID_RECORD), None)
                    else:
                        on_delivery(KafkaError(KafkaError._INVALID_DIFFERENT_RECORD), None)
            return super().flush(timeout)

    monkeypatch.setattr("streamgrid.connectors.kafka.sink.Producer", Validating)


async def test_only_the_invalid_records_of_a_batch_are_rejected(kafka, validating):
    topic, records = await kafka.topic(), [{"n": n} for n in (-1, 2, -3, 4, 5)]
    outcome = await write(kafka, records, topic=topic, value_field="n", on_error="skip")
    assert [reject["record"]["value"] for reject in outcome.rejects] == ["-1", "-3"]
    assert {int(each.value()) for each in kafka.messages(topic)} == {2, 4, 5}


async def test_a_key_ends_with_its_last_value_though_an_earlier_was_sent_again(kafka, validating):
    topic, records = await kafka.topic(), [{"k": "a", "n": n} for n in (1, -2, 3, 4, 5)]
    await write(kafka, records, topic=topic, key_field="k", value_field="n", on_error="skip")
    written = [int(each.value()) for each in kafka.messages(topic)]
    assert (set(written), written[-1]) == ({1, 3, 4, 5}, 5)


@pytest.fixture
def write_lines(tmp_path):
    def write_lines(count):
        (path := tmp_path / "lines").write_text("".join(f'{{"n":{n}}}\n' for n in range(count)))
        return {"path": path, "format": "jsonl"}

    return write_lines


@only_on_the_mock
@pytest.mark.slow
async def test_a_group_that_refuses_is_only_warned_of(make_rig, kafka):
    rig, topic = await make_rig("a", "r1"), await kafka.topic()
    await kafka.produce(topic, [1])
    kafka.fail(OFFSET_COMMIT, *[KafkaError.GROUP_AUTHORIZATION_FAILED] * 2)
    await rig.read("kafka.read", {"broker": kafka.address, "topic": topic, "group": "watched"})
    await rig.warned('group "watched" was not given its offsets')
    await rig.eventually(lambda: kafka.committed("watched", topic) == 1)
    assert (rig.committed(), (await rig.status()).restarts) == ([1], 0)


async def test_an_unknown_topic_is_named_and_not_made(kafka):
    topic = f"{await kafka.topic()}-not"
    with pytest.raises(TaskError, match=f'has no topic "{topic}"'):
        await write(kafka, [{}], topic=topic)
    with pytest.raises(TaskError, match=f'has no topic "{topic}"'):
        await read(kafka, topic)


async def test_an_unreachable_broker_is_waited_for(kafka, monkeypatch):
    monkeypatch.setattr("streamgrid.connectors.kafka.client._TIMEOUTS", (0.5,))
    with closed_port() as address, pytest.raises(TransientError, match="Connection refused"):
        await read(kafka, "any", broker=address)
    with pytest.raises(TaskError, match="HOST:PORT"):
        await read(kafka, "any", broker=f"{kafka.address},")


@only_on_the_mock
@pytest.mark.slow
async def test_tls_through_a_proxy(kafka, tmp_path):
    async def copy(reader, writer):
        with suppress(OSError, RuntimeError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*kafka.address.split(":"))
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    server, client = certificate(tmp_path / "server.pem"), certificate(tmp_path / "client.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client)
    tls.load_cert_chain(server)
    tls.verify_mode = ssl.CERT_REQUIRED
    topic = await kafka.topic()
    async with serving(relay, tls) as port:
        kafka.advertise(port)
        access = {"broker": f"127.0.0.1:{port}", "ca_file": server, "cert_file": client}
        await write(kafka, [{"n": 1}], topic=topic, **access)
        assert (await read(kafka, topic, **access)).records[0]["value"] == {"n": 1}
        with pytest.raises(TaskError, match="is not trusted"):
            await read(kafka, topic, **access | {"ca_file": client})


@pytest.mark.slow
async def test_a_wrong_password_fails_the_job(make_rig, monkeypatch):
    monkeypatch.setenv("WRONG", "open barley")
    rig = await make_rig("a", "r1")
    async with serving(kafka_broker(heard := bytearray())) as port:
        access = {"broker": f"127.0.0.1:{port}", "username": "me", "password": {"secret": "WRONG"}}
        await rig.read("kafka.read", access | {"topic": "any"})
        status = await rig.ended()
    assert (status.restarts, "check username, password" in status.error) == (0, True)
    assert b"\0me\0open barley" in heard


async def test_a_reader_goes_on_from_what_a_release_saved(kafka):
    await kafka.produce(topic := await kafka.topic(), range(9))
    options = {"broker": kafka.address, "topic": topic, "follow": False}
    records = await states.go_on("kafka.read", states.kafka_read(topic), options)
    assert [record["value"] for record in records] == [4, 5, 6]


async def test_a_writer_goes_on_from_what_a_release_saved(kafka):
    topic = await kafka.topic()
    options = {"broker": kafka.address, "topic": topic}
    await states.go_on("kafka.write", states.broker_write(topic), options, [[3]])
    messages = [(each.key(), each.value()) for each in kafka.messages(topic)]
    assert messages == [(b"k", b"1"), (None, b"2"), (None, b"3")]


@pytest.mark.parametrize(
    ("partitions", "follow", "window", "closed"),
    [
        (4, True, {}, 99),
        (4, False, {"lateness": 0}, 100),
        pytest.param(5, True, {}, 99, marks=pytest.mark.slow, id="one is empty"),
    ],
)
@pytest.mark.slow
async def test_a_backlog_in_order_has_no_late_records(
    make_bed, eventually, kafka, tmp_path, partitions, follow, window, closed
):
    """Windows over a topic, whose partitions are each read at their own pace."""
    bed, topic = await make_bed("a"), await kafka.topic(partitions)
    await kafka.produce(topic, range(10_000), lambda n: n % 4)
    reading = {"broker": kafka.address, "topic": topic, "follow": follow}
    counting = {"values": {"n": "count()"}, "window": {"size": 100, "time_field": "value"} | window}
    writing = {"path": tmp_path / "n{seq}", "format": "jsonl", "roll": {"period": 0.2}}
    tasks = {
        "read": {"uses": "kafka.read", "with": reading},
        "count": {"uses": "aggregate", "with": counting, "inputs": ["read"]},
        "write": {"uses": "file.write", "with": writing, "inputs": ["count"], "worker": "a"},
    }
    job = await bed.submit(tasks)

    def counts():
        files = tmp_path.glob("n[0-9]*")
        return [json.loads(line)["n"] for file in files for line in file.read_text().splitlines()]

    await bed.until(job, lambda status: status.tasks["write"].bytes_in)
    await eventually(lambda: len(counts()) >= closed)
    assert counts() == [100] * closed
    assert (await bed.client.status(job)).tasks["count"].late == 0
