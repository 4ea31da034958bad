import json

import pytest
import uvloop
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow; run it with `make test ARGS=--slow`")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path):
    """No test may reach a cluster, or a token, that the person running it has."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("STREAMGRID_TOKEN", raising=False)
    monkeypatch.delenv("STREAMGRID_COORDINATOR", raising=False)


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
