import asyncio
import json
import shutil
import signal
import subprocess

import pytest

from streamgrid import TaskError, TransientError
from streamgrid.testing import run_task_async
from tests.compatibility import states
from tests.system.connectors.brokers.rig import certificate, closed_port, feeding
from tests.system.connectors.brokers.servers import fails_a_handshake

pytest.importorskip("paho.mqtt", reason='needs the "mqtt" extra')
from tests.system.connectors.brokers.mosquitto import PROGRAM, Mosquitto

pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs mosquitto")


@pytest.fixture
async def broker(tmp_path, eventually):
    broker = Mosquitto(tmp_path, eventually)
    yield broker
    await broker.close()


def reading(broker, /, **options):
    return {"broker": broker.address, "topic": "in/#", "client_id": "reader"} | options


async def start_reading(rig, broker, *, field="value", every="100ms", keys=None, **options):
    await rig.read("mqtt.read", reading(broker, **options), field=field, every=every, **keys or {})
    await broker.subscribed("reader", "in/#")


async def warm_up(rig, broker):
    """Lets the source see that the broker counts its packet ids."""
    for count in (1, 2, 3):
        await broker.publish("in/a", ["-1"])
        await rig.collected(count)


async def pass_on(rig, broker, payloads):
    """Publishes these, and waits until the source has emitted some, saved or not."""
    before = (await rig.status()).tasks["it"].bytes_out
    await broker.publish("in/a", payloads)
    await rig.until(lambda status: status.tasks["it"].bytes_out > before)


async def write(broker, records, **options):
    options = {"broker": broker.address} | options
    return await run_task_async("mqtt.write", [records], options=options, compare=False)


@pytest.mark.slow
async def test_each_message_is_read_once_through_a_move_a_kill_and_a_stop(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1", "r2"), broker.start())
    await broker.publish("in/kept", ['"retained"'], retain=True)
    await start_reading(rig, broker, every="300ms")
    await warm_up(rig, broker)
    async with feeding(lambda numbers: broker.publish("in/a", numbers)) as sent:
        await rig.flows()
        await rig.move()
        await rig.flows()
        await rig.kill()
        await rig.flows()
        await rig.stop()
        await rig.resume()
        await rig.flows()
    assert await rig.collected(len(sent) + 4) == ["retained", -1, -1, -1, *sent]
    assert not (await rig.status()).warnings


async def test_nothing_is_acknowledged_before_a_checkpoint(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1"), broker.start(verbose=True))
    await start_reading(rig, broker, every="1h")
    await broker.publish("in/a", range(1000, 1500))
    await rig.until(lambda status: status.tasks["sink"].bytes_in > 500 * 20)
    assert broker.log.count("Sending PUBLISH to reader") == 500  # not Mosquitto's usual 20
    assert "PUBACK from reader" not in broker.log
    await rig.bed.client.cancel(rig.job, discard=True)
    await start_reading(rig, broker)
    assert await rig.collected(500) == list(range(1000, 1500))
    await rig.eventually(lambda: broker.log.count("PUBACK from reader") == 500)


@pytest.mark.slow
async def test_a_stop_acknowledges_what_it_saves(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1"), broker.start(verbose=True))
    await start_reading(rig, broker, every="1h")
    await pass_on(rig, broker, range(500))
    await rig.stop()
    await rig.eventually(lambda: "Client reader " in broker.log)
    assert broker.log.count("PUBACK from reader") == len(rig.committed()) > 0


@pytest.mark.slow
async def test_a_new_message_under_an_old_id_is_not_taken_for_a_repeat(make_rig, broker):
    """The broker goes back to what it saved, and so counts the same ids again."""
    rig, _ = await asyncio.gather(make_rig("a", "r1"), broker.start())
    await start_reading(rig, broker)
    await warm_up(rig, broker)
    await rig.stop()
    await broker.stop()
    await broker.start()
    await rig.resume(every="1h")
    await pass_on(rig, broker, [-1])
    await pass_on(rig, broker, [-1])
    await rig.stop()
    await broker.stop(signal.SIGKILL)
    await broker.start()
    await rig.resume()
    await pass_on(rig, broker, [-1])
    await rig.bed.client.stop(rig.job, now=True)
    await rig.resume(every="100ms")
    assert await rig.collected(6) == [-1] * 6


@pytest.mark.slow
async def test_a_restart_of_the_broker_loses_nothing_or_is_warned_of(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1"), broker.start())
    await start_reading(rig, broker, every="300ms")
    await warm_up(rig, broker)
    await broker.publish("in/a", range(300))
    await broker.stop()
    await broker.start()
    await broker.publish("in/a", range(300, 600))
    assert (await rig.collected(603))[3:] == list(range(600))
    assert not [each for each in (await rig.status()).warnings if "made again" not in each]

    await broker.stop()
    broker.database.unlink()
    await rig.until(lambda status: "cannot reach the broker" in (status.tasks["it"].note or ""))
    await broker.start()
    await rig.warned('has lost the session "reader"')
    await broker.subscribed("reader", "in/#")
    await broker.publish("in/a", [600])
    assert (await rig.collected(604))[3:] == list(range(601))
    assert (await rig.status()).restarts == 0


@pytest.mark.slow
async def test_an_overflow_of_the_brokers_queue_is_warned_of(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1"), broker.start(max_queued_messages=30))
    await start_reading(rig, broker)
    await warm_up(rig, broker)
    await rig.stop()
    await broker.publish("in/a", range(200))
    await rig.resume()
    await rig.collected(30)
    await broker.publish("in/a", [200])
    status = await rig.warned("seems to have dropped messages")
    assert "to 204;" in status.warnings[0]


@pytest.mark.slow
async def test_a_resumed_source_follows_its_edited_topics_but_keeps_its_session(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1"), broker.start())
    await start_reading(rig, broker, field="topic")
    await warm_up(rig, broker)
    await rig.stop()
    await rig.resume(client_id="other")
    assert 'saved with client_id "reader"' in (await rig.ended()).error
    await rig.resume(client_id="reader", topic=["new/+"])
    await broker.subscribed("reader", "new/+")
    await broker.publish("in/a", [1])
    await broker.publish("new/a", [1])
    assert (await rig.collected(4))[3:] == ["new/a"]


@pytest.mark.slow
async def test_bad_and_empty_payloads(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1"), broker.start())
    await start_reading(rig, broker, field=None)
    await broker.publish("in/a", ['{"n": 1}', ""])
    await broker.publish("in/b", ["2"], qos=0)
    good = [{"topic": "in/a", "value": {"n": 1}}, {"topic": "in/a", "value": None, "payload": ""}]
    assert await rig.collected(3) == [*good, {"topic": "in/b", "value": 2}]
    await broker.publish("in/a", ["{bad", b"\xff", "[" * 200 + "]" * 200, b"1" * 2**23, "3"])
    status = await rig.ended()
    assert "the payload is not JSON" in status.error
    assert '{"topic":"in/a","value":"{bad"}' in status.error
    await rig.bed.client.cancel(rig.job)

    rig.path.unlink()
    keys = {"on_error": "skip", "rejects": rig.bed.folder / "rejects", "worker": "r1", "labels": {}}
    await start_reading(rig, broker, keys=keys)
    await rig.eventually(lambda: rig.committed()[-1:] == [3])
    await rig.until(lambda status: status.tasks["it"].rejected == 4)


@pytest.mark.slow
async def test_a_backlog_stays_with_the_broker(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1"), broker.start())

    async def fill(first, end):
        await broker.subscribed("reader", "in/#")
        await broker.publish("in/a", (f"{n:08}" * 6000 for n in range(first, end)))

    grown = await rig.blocked_memory("mqtt.read", reading(broker, format="text"), 4000, fill)
    assert grown < 50e6  # of 192 MB


@pytest.mark.slow
async def test_a_backlog_longer_than_the_packet_ids(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1", "r2"), broker.start())
    await start_reading(rig, broker, keys={"runs": True})
    await warm_up(rig, broker)
    await rig.stop()
    await broker.publish("in/a", range(1, 70_001))
    await rig.resume()
    await rig.eventually(lambda: rig.committed()[-1][1] > 15_000)
    await rig.kill()
    for goal in range(30_000, 70_001, 10_000):
        await rig.eventually(lambda goal=goal: rig.committed()[-1][1] >= goal)
    # Acknowledgements that the broker had yet to read die with the connection, so some may repeat.
    first, *others = runs = rig.committed()[3:]
    assert (first[0], runs[-1][1]) == (1, 70_000)
    assert len(others) <= 1
    assert all(start <= first[1] for start, _ in others)
    assert not (await rig.status()).warnings


@pytest.mark.slow
async def test_a_sink_repeats_nothing_in_a_move_or_a_stop(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1", "r2"), broker.start())
    heard = await broker.listen("out")
    await rig.write("mqtt.write", {"broker": broker.address, "topic": "out"})
    await rig.flows()
    await rig.move()
    await rig.flows()
    await rig.stop()
    await rig.resume()
    await rig.flows()
    rig.gate.touch()
    count = (await rig.ended()).tasks["source"].result
    await broker.catch_up(heard, count)
    assert [json.loads(message.payload) for message in heard] == [{"n": n} for n in range(count)]


@pytest.mark.slow
async def test_a_sink_loses_nothing_in_a_kill_or_a_restart_of_the_broker(make_rig, broker):
    rig, _ = await asyncio.gather(make_rig("a", "r1", "r2"), broker.start())
    heard = await broker.listen("out")
    await rig.write("mqtt.write", {"broker": broker.address, "topic": "out", "value_field": "n"})
    await rig.flows()
    await rig.kill()
    await rig.flows()
    await broker.stop()
    await rig.until(lambda status: "cannot reach the broker" in (status.waiting_for or ""))
    await rig.flows()
    await rig.move()
    await rig.flows()
    await broker.start()
    await rig.until(lambda status: not status.waiting_for)
    rig.gate.touch()
    status = await rig.ended()
    assert (status.state, status.restarts) == ("succeeded", 1)
    count = status.tasks["source"].result
    await broker.catch_up(heard, count)
    assert {int(message.payload) for message in heard} == set(range(count))


async def test_what_cannot_be_published_is_rejected(broker, eventually, tmp_path):
    (acl := tmp_path / "acl").write_text("topic readwrite out/#\n")
    await broker.start(max_packet_size=1000, message_size_limit=500, acl_file=acl)
    heard = await broker.listen("out/#")
    records = [
        {"to": "out/a", "text": "first"},
        {"to": "out/a", "text": "x" * 2000},
        {"to": "out/+", "text": "wildcard"},
        {"to": "secret", "text": "denied"},
        {"to": "out/a"},
        {"to": "out/b", "text": None},
    ]
    options = {"topic_field": "to", "value_field": "text", "format": "text", "on_error": "skip"}
    reasons = [each["reason"] for each in (await write(broker, records, **options)).rejects]
    assert len(reasons) == 4
    assert "Not authorized" in reasons[-1]
    await eventually(lambda: heard and heard[-1].topic == "out/b")
    assert {(each.topic, each.payload) for each in heard} == {("out/a", b"first"), ("out/b", b"")}
    with pytest.raises(TaskError, match="check this user's rights"):
        await write(broker, [{}], topic="secret")
    with pytest.raises(TransientError, match='allows "out/a" a message of 715 bytes'):
        await write(broker, ["x" * 700], topic="out/a")


@pytest.mark.skipif(not shutil.which("mosquitto_passwd"), reason="needs mosquitto_passwd")
@pytest.mark.slow
@fails_a_handshake
async def test_passwords_and_tls(make_rig, broker, tmp_path, monkeypatch):
    monkeypatch.setenv("RIGHT", "open sesame")
    monkeypatch.setenv("WRONG", "open barley")
    subprocess.run(
        ["mosquitto_passwd", "-c", "-b", tmp_path / "users", "me", "open sesame"], check=True
    )
    server, client = certificate(tmp_path / "server.pem"), certificate(tmp_path / "client.pem")
    tls = {"cafile": client, "certfile": server, "keyfile": server, "require_certificate": "true"}
    await broker.start(allow_anonymous="false", password_file=tmp_path / "users", **tls)
    access = {"username": "me", "ca_file": server, "cert_file": client}
    rig = await make_rig("a", "r1")
    await rig.read("mqtt.read", reading(broker, **access, password={"secret": "WRONG"}))
    status = await rig.ended()
    assert (status.restarts, "check username and password" in status.error) == (0, True)

    await start_reading(rig, broker, **access, password={"secret": "RIGHT"})
    access |= {"password": "open sesame", "topic": "in/a"}
    await write(broker, records := [{"n": n, "pad": "x" * 2000} for n in range(100)], **access)
    assert (await rig.collected(100))[:100] == records
    await rig.stop()
    await rig.resume(password={"secret": "WRONG"})
    await rig.until(lambda status: "check username and password" in (status.waiting_for or ""))

    with pytest.raises(TaskError, match="is not trusted"):
        await write(broker, [{}], **access | {"ca_file": client})
    with pytest.raises(TransientError, match="check the port, tls and cert_file"):
        await write(broker, [{}], topic="in/a")


async def test_a_broker_that_is_away_or_cannot_confirm(broker):
    with closed_port() as address, pytest.raises(TransientError, match="connection refused"):
        await run_task_async("mqtt.read", options=reading(broker) | {"broker": address})
    await broker.start(max_qos=0)
    with pytest.raises(TaskError, match='will not send "in/#" at QoS 1'):
        await run_task_async("mqtt.read", options=reading(broker))
    with pytest.raises(TaskError, match="confirms nothing"):
        await write(broker, [{}], topic="out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"broker": ""}, "HOST:PORT"),
        ({"topic": "a/#/b"}, "is not a filter"),
        ({"topic": []}, "the list is empty"),
        ({"client_id": ""}, "cannot name a session"),
        ({"session_expiry": 0}, "must outlast a restart"),
        ({"password": "x"}, "no username"),
        ({"ca_file": "ca.pem"}, "relative path"),
        ({"ca_file": __file__}, "must be PEM"),
    ],
)
async def test_options_that_cannot_work(broker, options, message):
    with pytest.raises(TaskError, match=message):
        await run_task_async("mqtt.read", options=reading(broker, **options))


async def test_a_reader_goes_on_from_what_a_release_saved(broker):
    await broker.start(verbose=True)
    await broker.leave_unacknowledged("reader", "in/a", ["1", "2", "3"], acknowledged=1)
    await broker.publish("in/a", ["4"])
    options = reading(broker, topic="in/a")
    records = await states.go_on("mqtt.read", states.mqtt_read(), options, endless=True)
    assert records == [{"topic": "in/a", "value": 4}]
