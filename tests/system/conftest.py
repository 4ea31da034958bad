import asyncio
import os
import shutil
import socket
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from streamgrid import new_token
from streamgrid.emulation.scenario import Conditions
from streamgrid.transport.net.addresses import Address
from tests.testbed.cluster import CRAWL, PATIENCE, RELAY, STREAMGRID, Bed
from tests.testbed.files import random_file

WORKERS = {"a": {}, "b": {}, "r1": RELAY, "r2": RELAY}


@pytest.fixture(autouse=True)
def usertasks(tmp_path):
    shutil.copy(Path(__file__).with_name("usertasks.py"), tmp_path)


@pytest.fixture(autouse=True)
def unhurried_polling(monkeypatch):
    """Benchmarks and chaos runs need to see a change sooner, which takes a tenth of a core."""
    monkeypatch.setattr(Bed, "poll_every", 0.05)


@pytest.fixture
async def make_bed(tmp_path):
    """Starts real daemons. With a `rate`, their links are emulated."""
    async with AsyncExitStack() as stack:

        async def make_bed(*names, rate=None, **settings):
            workers = {name: WORKERS[name] for name in names or WORKERS}
            links = rate and Conditions(rate)
            return await stack.enter_async_context(Bed(tmp_path, workers, links, **settings))

        yield make_bed


@pytest.fixture
async def bed(make_bed):
    return await make_bed()


@pytest.fixture
def no_cluster():
    """An environment that names an address of ours, at which nothing answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        own = {"STREAMGRID_COORDINATOR": str(Address.of(held)), "STREAMGRID_TOKEN": new_token()}
        yield os.environ | own


@pytest.fixture
def source(tmp_path):
    return random_file(tmp_path / "source", 12 * 10**6 + 1)


@pytest.fixture
def long_source(tmp_path):
    """At `CRAWL`, a copy of it outlasts any wait of a test, however busy the machine is."""
    return random_file(tmp_path / "long-source", int(CRAWL * (PATIENCE + 3)))


@pytest.fixture
def out(tmp_path):
    """An empty folder, in which any leftover shows."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a small disk on a folder."""
    mounted = []

    def small_disk(folder, size="16m"):
        folder.mkdir(parents=True, exist_ok=True)
        mount = ["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs", folder]
        if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        mounted.append(folder)
        return folder / "filler"

    yield small_disk
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path):
    async def cli(*arguments, env=None):
        process = await asyncio.create_subprocess_exec(
            *STREAMGRID,
            *map(str, arguments),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=tmp_path,
            env=env,
        )
        try:
            out, err = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        return Outcome(process.returncode, out.decode(), err.decode())

    return cli


@pytest.fixture
def eventually():
    """Waits for something that gives no signal of its own, such as a file or another's process."""

    async def eventually(condition):
        async with asyncio.timeout(PATIENCE):
            while not (result := condition()):
                await asyncio.sleep(0.01)
        return result

    return eventually
