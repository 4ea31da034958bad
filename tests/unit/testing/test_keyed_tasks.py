"""Keyed state, timers and event time under `streamgrid.testing`, and the mistakes they invite."""

import math
from datetime import UTC, datetime, timedelta

import pytest

from streamgrid import TaskError, task
from streamgrid.runner.state.keyed import mapping
from streamgrid.runner.state.keyed.changes import Changes
from streamgrid.testing import CheckError, run_task
from tests.system.docs.pages import blocks

VISITS = [[{"user": "ann", "at": 1}, {"user": "bob", "at": 2}], [{"user": "ann", "at": 500}]]
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def documented(page, under=None):
    names = {}
    for block in blocks(f"docs/reference/{page}", "python", under=under):
        exec(block, names)
    return names


def test_the_documented_first_visits():
    visits = [{"user": user, "page": page} for user, page in ("a1", "b1", "a2", "c1")]
    first_visits = documented("keyed-state.md")["first_visits"]
    outcome = run_task(first_visits, [visits[:1], visits[1:]], key="user")
    assert (outcome.records, outcome.result) == ([visits[0], visits[1], visits[3]], 3)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_the_documented_join_however_it_is_batched(size):
    events = [(1, "order", 0), (2, "order", 5), (3, "order", 9), (1, "payment", 3000)]
    events += [(2, "payment", 3700), (3, "payment", 10), (4, "order", 9000)]
    records = [dict(zip(("order", "kind", "at"), each, strict=True)) for each in events]
    batches = [records[at : at + size] for at in range(0, len(records), size)]
    unpaid = documented("keyed-state.md")["unpaid"]
    outcome = run_task(unpaid, batches, key="order", options={"on_error": "skip"})
    assert ([each["order"] for each in outcome.records], len(outcome.rejects)) == ([2, 3, 4], 1)


def test_the_documented_silence():
    assert len(documented("testing.md", under="Keyed state and timers")["outcome"].records) == 2


def test_a_silence_closes_the_windows_of_an_idle_source():
    @task(event_time=True)
    async def deadlines(ctx):
        time = ctx.event_time(lateness="1s", idle_timeout=timedelta(seconds=10))
        timers = ctx.timers(clock=time)
        async for batch in ctx.input:
            time.advance(record["at"] for record in batch)
            for record in batch:
                timers.set(record["user"], record["at"] + 60)
            await ctx.emit([math.isinf(timers.now) for _ in timers.due()])

    assert run_task(deadlines, [VISITS[0], timedelta(seconds=5)]).records == [True, True]
    assert run_task(deadlines, [VISITS[0], timedelta(seconds=15)]).records == [False, False]


@task
async def collect(ctx):
    seen = ctx.keyed("seen")
    times = seen.setdefault("all", {"times": []})["times"]
    async for batch in ctx.input:
        times += (record["at"] for record in batch)
        seen.pop("ann", None) if "ann" in seen else seen.update(ann=1)


@pytest.mark.parametrize("compare", [True, False])
@pytest.mark.parametrize(
    ("owner", "name", "key"),
    [(mapping, "_is_shared", "all"), (Changes, "before_write", "(all|ann)")],
)
def test_a_change_that_the_tracking_misses_is_named(monkeypatch, owner, name, key, compare):
    run_task(collect, VISITS, compare=compare)
    monkeypatch.setattr(owner, name, lambda *_: False)
    with pytest.raises(
        CheckError, match=rf"test_keyed_tasks.py:\d+\): the key '{key}' of .*'seen'"
    ):
        run_task(collect, VISITS, compare=compare)


def test_a_removal_that_the_tracking_misses_is_named(monkeypatch):
    monkeypatch.setattr(Changes, "before_removal", lambda *_: None)
    with pytest.raises(CheckError, match="the key 'ann' of its keyed state 'seen' is not as it"):
        run_task(collect, VISITS)


def on_each_batch(step, key=()):
    @task(event_time=True)
    async def trial(ctx):
        time = ctx.event_time(lateness=0)
        async for batch in ctx.input:
            step(ctx, time, batch)

    return run_task(trial, VISITS, key=key)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda ctx, time, batch: ctx.keyed().update(total=1), "`key` is .user.*'total' is not"),
        (lambda ctx, time, batch: ctx.timers().set((1, "ann"), 1), r"\(1, 'ann'\) is not"),
        (lambda ctx, time, batch: ctx.timers().set("ann", NOON), r"call its \.timestamp"),
        (lambda ctx, time, batch: ctx.timers().cancel("ann", NOON), r"call its \.timestamp"),
        (lambda ctx, time, batch: ctx.timers().set("ann", math.nan), "and not nan"),
        (lambda ctx, time, batch: ctx.timers(clock="event"), "the clock of timers is"),
        (lambda ctx, time, batch: time.advance(NOON for _ in batch), r"call its \.timestamp"),
        (lambda ctx, time, batch: time.advance("1" for _ in batch), "since 1970, and not '1'"),
        (lambda ctx, time, batch: time.advance(math.inf for _ in batch), "cannot be infinite"),
        (lambda ctx, time, batch: time.advance(batch[0]["at"]), "the times of all records"),
        (lambda ctx, time, batch: None, "did not give the times of a batch to advance"),
    ],
)
def test_a_mistake_is_named(step, message):
    with pytest.raises(TaskError, match=message):
        on_each_batch(step, key="user")


def test_a_record_without_a_time_leaves_the_watermark_alone():
    def step(ctx, time, batch):
        time.advance(each["at"] if each["user"] == "bob" else None for each in batch)
        assert time.watermark == 2

    assert on_each_batch(step).warnings == []


def test_times_in_milliseconds_are_warned_of_once():
    outcome = on_each_batch(lambda ctx, time, batch: time.advance(1.7e12 for _ in batch))
    assert ["check the unit" in each for each in outcome.warnings] == [True]


@task(event_time=True)
async def periodic(ctx, step: float, until: float | None = None):
    time = ctx.event_time()
    timers, fired = ctx.timers(clock=time), 0
    timers.set("ann", 0)
    async for batch in ctx.input:
        time.advance(record["at"] for record in batch)
    for key, at in timers.due():
        fired += 1
        if until is None or at < until:
            timers.set(key, at + step)
    return fired


@pytest.mark.parametrize("step", [60, 1e308])
def test_a_timer_that_always_sets_the_next_fails_rather_than_hangs(step):
    with pytest.raises(TaskError, match="the timer for 'ann' has set the next 10,000 times"):
        run_task(periodic, VISITS, options={"step": step})


def test_a_long_chain_of_timers_may_run_through_the_times_of_the_input():
    assert run_task(periodic, VISITS, options={"step": 1 / 32, "until": 600}).result == 19_201
