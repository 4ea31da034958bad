"""The examples in configs/ and in the docs work as they are written."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from streamgrid import run_async, validate
from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.deploy.ssh.cluster_file import read_plan
from streamgrid.pipeline.yaml.document import Document
from streamgrid.worker.config import WorkerConfig
from tests import reference
from tests.system.docs.pages import blocks
from tests.testbed import ROOT
from tests.testbed.cluster import RELAY

CONFIGS = ROOT / "configs"


@pytest.fixture
def paths(write, out):
    return {"SOURCE": str(write("source", b"some data\n" * 9999)), "COPY": str(out / "copy")}


def test_the_example_configs_show_the_defaults():
    assert Document(CONFIGS / "coordinator.yaml").parse(CoordinatorConfig) == CoordinatorConfig()
    worker = WorkerConfig(name="relay-1", labels=RELAY)
    assert Document(CONFIGS / "worker.yaml").parse(WorkerConfig) == worker


def test_the_example_cluster_file_is_valid():
    plan = read_plan(CONFIGS / "cluster.yaml")
    assert [(each.daemon.host, bool(each.guest)) for each in plan.workers][1:] == [
        ("backup@office", False),
        ("rented.example", True),
    ]


@pytest.mark.slow
async def test_the_papers_program_on_the_papers_network(paths):
    network = CONFIGS / "paper-network.yaml"
    status = await run_async(CONFIGS / "copy.yaml", network=network, variables=paths)
    assert re.fullmatch("r[1-6]", status.tasks["relay"].worker)
    assert Path(paths["COPY"]).read_bytes() == Path(paths["SOURCE"]).read_bytes()


async def test_the_backup_checks_itself(paths):
    tasks = (await run_async(CONFIGS / "backup.yaml", variables=paths)).tasks
    assert tasks["sent"].result == tasks["stored"].result
    assert tasks["write"].bytes_in < tasks["sent"].result["length"]


@pytest.mark.slow
async def test_the_orders_are_priced(out):
    status = await run_async(CONFIGS / "orders/pipeline.yaml", variables={"OUT": str(out)})
    assert (out / "priced.csv").read_text().splitlines() == [
        "order,item,quantity,price,total",
        '0071,"Cable, 2 m",3,"4,50",13.5',
        '0072,Switch,1,"129,90",129.9',
        '0075,Fibre module,12,"17,25",207.0',
    ]
    assert '"line":6' in (out / "priced.csv.price.rejects").read_text()
    assert status.tasks["price"].rejected == 1


@pytest.mark.slow
async def test_the_errors_of_three_sites_are_counted(out):
    await run_async(CONFIGS / "errors/pipeline.yaml", variables={"OUT": str(out)})
    assert sorted((out / "errors.csv").read_text().splitlines()[1:]) == [
        "2026-03-01T12:00:00Z,2026-03-01T12:01:00Z,login,2,1800",
        "2026-03-01T12:00:00Z,2026-03-01T12:01:00Z,search,1,120",
        "2026-03-01T12:01:00Z,2026-03-01T12:02:00Z,search,2,410",
    ]


@pytest.mark.slow
async def test_the_documented_pipeline_scenario_and_scheduler(write, paths):
    write("widest.py", *blocks("docs/reference/scheduler-api.md", "python", under="Schedulers"))
    status = await run_async(
        write("copy.yaml", *blocks("README.md", "yaml")),
        scheduler="widest:Widest",
        network=write("net.yaml", blocks("docs/reference/scenarios.md", "yaml")[0]),
        variables=paths,
    )
    assert (status.state, status.scheduler) == ("succeeded", "widest:Widest")


async def test_the_documented_tasks(write):
    write("totals.py", "\n".join(blocks("docs/reference/task-api.md", "python")))
    tasks = {
        "count": {"uses": "totals:count_to", "with": {"last": 100}},
        "total": {"uses": "totals:running_total", "inputs": ["count"]},
    }
    assert (await run_async(write("p.yaml", {"tasks": tasks}))).tasks["total"].result == 5050


@pytest.mark.slow
async def test_the_documented_client(make_bed, write, paths, tmp_path):
    bed = await make_bed("r1")
    for name in ("site-a", "site-b"):
        await bed.start_worker(name)
    write("copy.yaml", *blocks("README.md", "yaml"))
    program = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", *blocks("docs/reference/client.md", "python")),
        cwd=tmp_path,
        env=bed.env | paths,
        stdout=subprocess.PIPE,
    )
    printed, _ = await program.communicate()
    assert printed.endswith(b"succeeded 99990\n")


@pytest.mark.parametrize(
    "page", ["reference/tasks/exec", "concepts/networks", "reference/tasks/tcp", "reference/sync"]
)
def test_the_documented_pipelines_are_valid(page, write, paths):
    pipelines = blocks(f"docs/{page}.md", "yaml")
    assert pipelines
    for pipeline in pipelines:
        validate(write("p.yaml", pipeline), variables=paths)


def test_the_task_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.text(), "run `make reference`"


def test_the_documented_completion():
    (script,) = blocks("docs/operating.md", "bash")
    ask = "COMP_WORDS=(streamgrid worker --no-l) COMP_CWORD=2; _streamgrid_completion streamgrid"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    printed = subprocess.check_output(
        ["bash", "-c", f"{script}{ask}; echo $COMPREPLY"], env=os.environ | {"PATH": path}
    )
    assert printed == b"--no-listen\n"
