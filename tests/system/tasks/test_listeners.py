"""`http.listen` and `syslog.listen` on real daemons."""

import asyncio
import json
import socket
from random import Random

import aiohttp
import psutil
import pytest

from tests.chaos import requests
from tests.testbed.listening import free_port


async def post(port, body, path="/", **options):
    """Waits for the port to open, and returns the status of the answer."""
    async with aiohttp.ClientSession() as session:
        while True:
            try:
                async with session.post(
                    f"http://127.0.0.1:{port}{path}", json=body, **options
                ) as r:
                    return r.status
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(0.02)


def to_file(out, source):
    sink = {"command": ["dd", "bs=1", f"of={out}/records"]}
    return {
        "json": {"uses": "encode", "with": {"format": "jsonl"}, "inputs": [source]},
        "out": {"uses": "exec", "with": sink, "inputs": ["json"], "worker": "a"},
    }


def written(out):
    text = (out / "records").read_text() if (out / "records").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


@pytest.mark.slow
async def test_no_acknowledged_request_is_lost_to_a_kill_a_stop_or_a_cancel(make_bed):
    assert await requests.run(await make_bed("a", "b"), requests.FAULTS, Random(0))


@pytest.mark.slow
async def test_a_spool_server_that_dies_during_a_cancel_loses_nothing(make_bed, out):
    bed, port = await make_bed("a", "b"), free_port()
    tasks = requests.pipeline(port, out)
    tasks["other"] = {"uses": "syslog.listen", "with": {"port": free_port()}, "worker": "a"}
    tasks["out"]["inputs"].append("other")
    job = await bed.submit(tasks)
    assert await post(port, {"request": 0}) == 200
    server = psutil.Process((await bed.workers["a"].logged("holder started", task="in"))["pid"])
    server.suspend()
    cancelling = asyncio.create_task(bed.client.cancel(job))
    await bed.until(job, lambda status: status.tasks["other"].state == "finished")
    server.kill()
    status = await cancelling
    assert (status.state, requests.delivered(out)) == ("cancelled", {0: 1})
    assert status.restarts


async def test_windows_close_behind_otlp_logs(make_bed, out, eventually, monkeypatch):
    monkeypatch.setenv("INTAKE", "sesame")
    bed, port = await make_bed("a"), free_port()
    options = {"port": port, "token": {"secret": "INTAKE"}}
    counting = {"values": {"n": "count()"}, "window": {"time_field": "time", "size": "1min"}}
    tasks = {
        "in": {"uses": "http.listen", "with": options, "worker": "a"},
        "count": {"uses": "aggregate", "with": counting, "inputs": ["in"]},
    }
    await bed.submit(tasks | to_file(out, "count"), recovery={"checkpoint_every": "100ms"})
    logs = [{"timeUnixNano": str((1_700_000_040 + at) * 10**9)} for at in (0, 1, 61)]
    body = {"resourceLogs": [{"scopeLogs": [{"logRecords": logs}]}]}
    assert await post(port, body, "/v1/logs", headers={"Authorization": "Bearer sesame"}) == 200
    [row] = await eventually(lambda: written(out))
    assert (row["window_start"][:19], row["n"]) == ("2023-11-14T22:14:00", 2)


@pytest.mark.slow
async def test_both_work_with_max_lag(make_bed, out, eventually):
    bed, web, log = await make_bed("a"), free_port(), free_port()
    live = {"worker": "a", "max_lag": "1min"}
    tasks = {
        "http": {"uses": "http.listen", "with": {"port": web}, **live},
        "syslog": {"uses": "syslog.listen", "with": {"port": log}, **live},
        "both": {"uses": "filter", "with": {"where": "line"}, "inputs": ["http", "syslog"]},
    }
    job = await bed.submit(tasks | to_file(out, "both"), recovery={"checkpoint_every": "100ms"})
    assert await post(web, {"line": "posted"}) == 200

    def has_both():
        sender.sendto(b"<14>sent", ("127.0.0.1", log))
        return {record["line"] for record in written(out)} == {"posted", "<14>sent"}

    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        await eventually(has_both)
    assert (await bed.client.cancel(job)).state == "cancelled"
