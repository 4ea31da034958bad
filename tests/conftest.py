import asyncio
import compileall
import gc
import json
import os

import pytest
import uvloop
from hypothesis import settings

from tests.testbed import ROOT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each daemon and runner would compile the package again."""
    compileall.compile_dir(ROOT / "streamgrid", quiet=1)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow; run it with `make test ARGS=--slow`")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": new_loop}


def new_loop():
    """uvloop would only log what pytest-timeout raises in it, and a test that hangs would go on."""

    def on_exception(loop, context):
        loop.default_exception_handler(context)
        if isinstance(failure := context.get("exception"), pytest.fail.Exception):
            for task in asyncio.all_tasks(loop):
                task.cancel(str(failure))

    loop = uvloop.new_event_loop()
    loop.set_exception_handler(on_exception)
    return loop


@pytest.fixture(autouse=True)
def collected_garbage():
    """What a test leaves unclosed must warn now, and not in whichever test the collector runs."""
    gc.collect()
    gc.freeze()  # what is older than the test need not be searched again
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path):
    """No test may reach a cluster, a token or a cloud that the person running it has."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("STREAMGRID_TOKEN", raising=False)
    monkeypatch.delenv("STREAMGRID_COORDINATOR", raising=False)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes or JSON (which is YAML) to a file in the test's folder."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str | bytes):
            content = json.dumps(content, default=str)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
