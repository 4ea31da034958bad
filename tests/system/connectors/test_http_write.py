"""`http.write` in real jobs."""

import json

import pytest

from tests.testbed.listening import free_port
from tests.unit.connectors.http.test_http_write import serving

pytestmark = pytest.mark.slow


async def test_files_appear_through_an_outage_and_a_crash(make_bed, out, eventually, monkeypatch):
    def append(numbers):
        with log.open("a") as file:
            file.writelines(json.dumps({"n": n}) + "\n" for n in numbers)

    def published():
        return sum(path.read_bytes().count(b"\n") for path in out.glob("*.jsonl"))

    monkeypatch.setenv("KEY", "open sesame")
    bed = await make_bed("a")
    log = bed.write("log", "")
    async with serving(lambda _: 503) as server:
        read = {"path": log, "format": "jsonl", "follow": True}
        write = {"path": f"{out}/{{seq}}.jsonl", "format": "jsonl", "roll": {"period": 0.2}}
        post = {"url": server.url, "headers": {"X-Key": {"secret": "KEY"}}, "batch": {"time": 0.1}}
        tasks = {
            "read": {"uses": "file.read", "with": read, "worker": "a"},
            "write": {"uses": "file.write", "with": write, "inputs": ["read"], "worker": "a"},
            "post": {"uses": "http.write", "with": post, "inputs": ["read"]},
        }
        job = await bed.submit(tasks, recovery={"checkpoint_every": "100ms"})
        append(range(5500))
        await eventually(lambda: published() == 5500)
        await bed.until(job, lambda status: "answered 503" in str(status.waiting_for))
        bed.workers["a"].runners()[0].kill()
        append(range(5500, 5510))
        await eventually(lambda: published() == 5510)
        server.answer = lambda _: 200
        await eventually(lambda: sum(map(len, server.accepted)) >= 5510)
        await bed.client.cancel(job)
    assert [each["n"] for batch in server.accepted for each in batch] == list(range(5510))
    assert server.requests[-1][0]["X-Key"] == "open sesame"


async def test_it_feeds_a_listener_that_starts_later(make_bed, out):
    bed, port, records = await make_bed("a"), free_port(), [{"n": n} for n in range(2500)]
    log = bed.write("log", "".join(json.dumps(record) + "\n" for record in records))
    post = {"url": f"http://127.0.0.1:{port}/", "headers": {"Authorization": "Bearer sesame"}}
    sending = {
        "read": {"uses": "file.read", "with": {"path": log, "format": "jsonl"}, "worker": "a"},
        "post": {"uses": "http.write", "with": post, "inputs": ["read"]},
    }
    write = {"path": out / "taken", "format": "jsonl"}
    taking = {
        "take": {"uses": "http.listen", "with": {"port": port, "token": "sesame"}, "worker": "a"},
        "write": {"uses": "file.write", "with": write, "inputs": ["take"], "worker": "a"},
    }
    sender, taker = await bed.submit(sending, "send"), await bed.submit(taking, "take")
    assert (await bed.client.wait(sender)).state == "succeeded"
    await bed.client.cancel(taker)
    await bed.client.wait(taker)
    assert [*map(json.loads, (out / "taken").read_text().splitlines())] == records
