"""A child process lasts as long as the block that runs it."""

import asyncio
import errno
import os
import resource
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import uvloop

from streamgrid import child_process
from tests.testbed.cluster import within


async def test_a_child_is_dead_before_its_pidfile_goes(tmp_path, monkeypatch):
    (tmp_path / "sleeper.py").write_text("import time; time.sleep(60)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    seen = []

    @contextmanager
    def pidfile(pid):
        seen.append(psutil.pid_exists(pid))
        yield
        seen.append(psutil.pid_exists(pid))

    async with child_process.running("sleeper", print, pidfile=pidfile):
        assert seen == [True]
    assert seen == [True, False]


async def test_the_last_output_of_a_child_is_not_lost():
    lines = []
    async with child_process.running("no_such_module", lines.append) as (child, _):
        assert await child.ended() == "exited with status 1"
    assert "No module named no_such_module" in lines[-1]


@contextmanager
def descriptors_left(count):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 32, hard))
        taken = []
        with suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for descriptor in taken[count:]:
            stack.callback(os.close, descriptor)
        for descriptor in taken[:count]:
            os.close(descriptor)
        yield


def holdings():
    return psutil.Process().num_fds(), psutil.Process().children()


async def settled_holdings():
    await start_and_end()
    await asyncio.sleep(0.001)  # a transport closes in the next turn of the loop
    return holdings()


async def start_and_end(**options):
    async with child_process.running("this", lambda _: None, **options):
        pass


def test_running_out_of_descriptors_at_any_point_of_a_start_leaks_none():
    async def sweep():
        before, outcomes = await settled_holdings(), set()
        for count in range(16):
            try:
                with descriptors_left(count):
                    await start_and_end()
                outcomes.add(None)
            except OSError as error:
                outcomes.add(error.errno)
            assert await within(5, lambda: holdings() == before)
        return outcomes

    assert uvloop.run(sweep()) == {errno.EMFILE, None}


def test_a_start_that_is_cancelled_or_cannot_be_recorded_leaves_nothing():
    def pidfile(_):
        raise OSError(errno.EMFILE, "no pidfile")

    async def sweep():
        before = await settled_holdings()
        with pytest.raises(OSError, match="no pidfile"):
            await start_and_end(pidfile=pidfile)
        for turns in range(1, 8):
            start = asyncio.create_task(start_and_end())
            for _ in range(turns):
                await asyncio.sleep(0)
            start.cancel()
            await asyncio.wait([start])
            assert await within(5, lambda: holdings() == before)

    uvloop.run(sweep())
