"""`ctx.retry`."""

import asyncio

import pytest

from streamgrid import TaskError, TransientError, task
from streamgrid.runner.context import outages
from streamgrid.testing import run_task


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(outages, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(outages, "_BLIP", 0)
    monkeypatch.setattr("streamgrid.testing.instance.DEADLINE", 0.2)


def run(*errors, nested=False):
    left = list(errors)

    async def attempt():
        if left:
            raise left.pop(0)
        return "done"

    @task
    async def asking(ctx):
        return await ctx.retry((lambda: ctx.retry(attempt)) if nested else attempt)

    return run_task(asking, compare=False).result


def test_only_a_transient_error_is_waited_out():
    assert run(TransientError("down"), TransientError("down")) == "done"
    with pytest.raises(TaskError, match=r"^no such user$"):
        run(TransientError("down"), TaskError("no such user"))


@pytest.mark.parametrize("nested", [False, True])
def test_the_deadline_ends_the_tries(nested):
    with pytest.raises(TransientError, match=r"^after trying for 0.2 s: down$"):
        run(*[TransientError("down")] * 100, nested=nested)


async def test_a_held_task_makes_no_new_try_and_its_note_has_no_secret():
    free, held, tries = asyncio.Event(), asyncio.Event(), []

    async def until_free():
        held.set()
        await free.wait()

    async def attempt():
        tries.append(free.is_set())
        if not free.is_set():
            raise TransientError("open sesame did not get through\nmore")

    waits = outages.Outages(["open sesame"], until_free)
    retrying = asyncio.create_task(waits.retry(attempt, 60))
    await held.wait()
    assert waits.longest.cause.endswith(" did not get through")
    assert "sesame" not in waits.longest.cause
    free.set()
    await retrying
    assert (tries, waits.longest) == ([False, True], None)
