"""The daemons' metrics and health, and what Prometheus makes of them."""

import asyncio
import json
import re
import shutil
import socket
import subprocess

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from streamgrid.transport.net.addresses import Address
from tests.testbed import ROOT
from tests.testbed.cluster import PATIENCE, scrambled_stream

needs_prometheus = pytest.mark.skipif(
    not all(map(shutil.which, ["prometheus", "promtool"])), reason="needs prometheus and promtool"
)


async def get(address, path, method="GET"):
    reader, writer = await asyncio.open_connection(*Address.parse(address))
    writer.write(f"{method} {path} HTTP/1.0\r\n\r\n".encode())
    head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
    writer.close()
    return int(head.split()[1]), body


async def scrape(address):
    families = text_string_to_metric_families((await get(address, "/metrics"))[1])
    return {
        (each.name.removeprefix("streamgrid_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }


@pytest.fixture
async def watched(make_bed):
    """A bed with a job that has moved, and where its coordinator and a worker serve metrics."""
    bed = await make_bed(rate=2e6, metrics="127.0.0.1:0")
    await bed.workers["r2"].stop()
    worker = await bed.start_worker("r2", "--metrics=127.0.0.1:0", "--monthly-budget=1TB")
    job = await bed.submit(scrambled_stream(bed.folder / "stop"), scheduler="static")
    await bed.until(job, lambda status: status.checkpoint)
    for target in ("r1", "r2"):
        await bed.client.migrate(job, "relay", target)
    await bed.client.why(job)
    daemons = bed.coordinator, worker
    return bed, *[(await daemon.logged("serving metrics"))["address"] for daemon in daemons]


async def test_metrics_and_health(watched):
    bed, coordinator, worker = watched
    figures = await scrape(coordinator)
    assert figures["job_state", "job", "running"] == figures["worker_state", "up", "r2"] == 1
    assert figures["migrations_total", "completed"] == len(
        (await bed.client.status("job")).migrations
    )
    assert figures["task_input_bytes", "job", "sink"] > 0
    sent = {key[1:]: size for key, size in figures.items() if key[0] == "path_sent_bytes_total"}
    assert [size > 0 for size in sent.values()] == [True] * 3, "a series for each stream"
    assert (await scrape(worker))["worker_traffic_bytes_total", "received", "r2"] > 0
    assert await get(coordinator, "/health") == await get(worker, "/health") == (200, "ok\n")
    assert (await get(worker, "/"))[0] == 404
    assert (await get(worker, "/metrics", "POST"))[0] == 400
    assert await get(worker, "/metrics", "HEAD") == (200, "")

    await bed.client.cancel("job")
    figures = await scrape(coordinator)
    assert figures["job_state", "job", "cancelled"] == figures["jobs_ended_total", "cancelled"] == 1
    assert ("task_input_bytes", "job", "sink") not in figures
    await bed.coordinator.stop()
    await bed.workers["r2"].logged("not connected to the coordinator; retrying")
    assert await get(worker, "/health") == (503, "not connected to the coordinator\n")


@pytest.mark.slow
async def test_there_is_no_such_port_unless_asked_for(make_bed, cli):
    bed = await make_bed("a")
    for daemon in bed.daemons:
        sockets = psutil.Process(daemon.process.pid).net_connections()
        assert sum(each.status == psutil.CONN_LISTEN for each in sockets) == 1
    code, _, err = await cli("worker", "--name=b", f"--metrics={bed.address}", env=bed.env)
    assert code == 1
    assert "the port is in use; choose another address with --metrics" in err


@needs_prometheus
@pytest.mark.slow
async def test_prometheus_scrapes_them_and_the_rules_and_docs_fit(watched, write, tmp_path):
    bed, *addresses = watched
    pages = [(await get(address, "/metrics"))[1] for address in addresses]
    for page in pages:
        subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
    subprocess.run(
        ["promtool", "check", "config", ROOT / "configs" / "prometheus.yaml"], check=True
    )
    rules = ROOT / "configs" / "alerts.yaml"
    offered = set(re.findall(r"# TYPE streamgrid_(\w+)", "".join(pages)))
    assert set(re.findall(r"streamgrid_(\w+)", rules.read_text())) <= offered
    assert offered <= set(re.findall(r"`(\w+)`", (ROOT / "docs/reference/metrics.md").read_text()))

    scraping = {"job_name": "streamgrid", "static_configs": [{"targets": addresses}]}
    often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": often, "rule_files": [rules], "scrape_configs": [scraping]}
    with socket.create_server(("127.0.0.1", 0)) as free:
        own = str(Address.of(free))
    prometheus = await asyncio.create_subprocess_exec(
        "prometheus",
        f"--config.file={write('prometheus.yaml', config)}",
        f"--storage.tsdb.path={tmp_path / 'tsdb'}",
        f"--web.listen-address={own}",
    )
    await bed.client.cancel("job")
    noise = {"uses": "workloads:noise", "with": {"until": "never"}}
    await bed.submit({"noise": noise, "it": {"uses": "workloads:doomed", "inputs": ["noise"]}})

    async def query(expression):
        try:
            status, body = await get(own, f"/api/v1/query?query={expression}")
        except ConnectionError:
            return []
        return json.loads(body)["data"]["result"] if status == 200 else []

    firing = "ALERTS{alertstate='firing'}"
    try:
        async with asyncio.timeout(PATIENCE):
            while not (len(await query("up==1")) == 2 and (alerts := await query(firing))):
                await asyncio.sleep(0.2)
        [alert] = alerts
        assert (alert["metric"]["alertname"], alert["metric"]["pipeline"]) == (
            "StreamgridJobFailed",
            "job",
        )
    finally:
        prometheus.terminate()
        await prometheus.wait()


@needs_prometheus
def test_lasting_lag_and_dropping_raise_alerts_but_a_bulk_copy_or_a_blip_does_not(write):
    lag, dropped = "streamgrid_task_lag_seconds", "streamgrid_task_dropped_bytes_total"
    series = {
        f'{lag}{{pipeline="log",never_ends="true"}}': "0+30x10",
        f'{lag}{{pipeline="bulk",never_ends="false"}}': "0+30x10",
        f'{lag}{{pipeline="blip",never_ends="true"}}': "0x7 90 150 0",
        f'{dropped}{{pipeline="camera"}}': "0+1000x10",
        f'{dropped}{{pipeline="blip"}}': "0x4 1000x5",
    }
    firing = [
        {"labels": '{alertname="StreamgridStreamBehind",pipeline="log"}', "value": 1},
        {"labels": '{alertname="StreamgridStreamDropping",pipeline="camera"}', "value": 1},
    ]
    ever = 'count by (alertname, pipeline) (max_over_time(ALERTS{alertstate="firing"}[10m]))'
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": ever, "eval_time": "10m", "exp_samples": firing}],
    }
    tests = write("rules.yaml", {"rule_files": [ROOT / "configs/alerts.yaml"], "tests": [test]})
    subprocess.run(["promtool", "test", "rules", tests], check=True)
