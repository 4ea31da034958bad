"""Tasks that never do the same thing twice, and yet can prove that each record came exactly once.

A record is a random number, sent with the number before it. A consumer that has missed one, had
one twice, or had one from a past that was since undone, finds that the chain does not join up.
Each task returns all that it took and sent, so that the two ends of each channel can be compared.
"""

import asyncio
import struct
from contextlib import contextmanager, nullcontext

from streamgrid import Context, TransientError, task
from tests.simulation.ledger import ledger_of
from tests.simulation.loop import here
from tests.simulation.world import this_world

MAX_BATCH = 2000
_LINK = struct.Struct("!QQ")


@task(role="source")
async def source(
    ctx: Context,
    count: int,
    pace: float,
    endless: bool = False,
    keys: int = 0,
    keyed: bool = False,
    after: dict | None = None,
) -> dict:
    """An `endless` one acknowledges as it goes, and waits for more once it has sent `count`.

    With `keys`, its records can be shared out, and each key has a chain of its own.
    """

    async def acknowledge(saved):
        await _dawdle(pace)
        this_world().acknowledged[ctx.name] = saved["sent"]

    if endless:
        ctx.never_ends()
        ctx.on_commit(acknowledge)
    async with ledger_of(ctx) if keyed else nullcontext() as ledger:
        story = _Story(ctx, after, ledger)
        while len(story.sent) < count:
            left = count - len(story.sent)
            await (story.send_keyed(keys, left) if keys else story.send(left))
            await ctx.wait(_dawdle(pace))
        if endless:
            await ctx.wait(asyncio.Event().wait())
    return ctx.state


@task(role="transform")
async def transform(
    ctx: Context, limit: int, pace: float, keyed: bool = False, after: dict | None = None
) -> dict:
    """Sends up to two batches for each that it takes. Returns early, after `limit` records."""
    random = this_world().random

    async def pay():
        while ctx.state.get("owed"):
            await story.send(at_most=2)
            ctx.state["owed"] -= 1
            if random.random() < 0.3:
                await ctx.wait(_dawdle(pace))

    async with ledger_of(ctx) if keyed else nullcontext() as ledger:
        story = _Story(ctx, after, ledger)
        await pay()
        while len(story.taken) < limit and (batch := await anext(ctx.input, None)) is not None:
            story.take(batch)
            ctx.state["owed"] = random.choice([0, 1, 1, 1, 2])
            with ctx.unsaveable() if random.random() < 0.1 else nullcontext():
                await _dawdle(pace)
                await pay()
        await story.send(at_most=1)
    return ctx.state


@task(role="sink", movable=False)
async def sink(ctx: Context, pace: float, eager: bool, after: dict | None = None) -> dict:
    """Writes what it takes to a staging file on its worker's disk, and publishes that at the end.

    An `eager` one also commits as it goes, which nothing may then take back.
    """
    story = _Story(ctx, after)
    world = this_world()
    disk, committed = world.disks[ctx.worker], False

    async def sync():
        written = len(staged.records)
        await _dawdle(pace)
        world.require(
            not committed, f"no needless failure: {ctx.name}'s hook outlasts its staging file"
        )
        staged.synced = max(staged.synced, written)

    async def commit(saved):
        await _dawdle(pace)
        world.note("committed", f"{ctx.name} {len(saved['taken'])}")
        staged.committed = max(staged.committed, len(saved["taken"]))

    with _opened(ctx, disk.staging_files[ctx.name], len(story.taken)) as staged:
        ctx.on_checkpoint(sync)
        if eager:
            ctx.on_commit(commit)
        async for batch in ctx.input:
            staged.records += story.take(batch)
            await _dawdle(pace)
        await sync()
        await ctx.ready_to_commit()
        committed = True
        await _dawdle(pace)
        published = disk.published.setdefault(ctx.name, list(staged.records))
        world.require(published == staged.records, f"exactly once: {ctx.name} changes its output")
        world.note("published", ctx.name)
        await _dawdle(pace)
    return ctx.state


@contextmanager
def _opened(ctx, staged, length):
    """Like `file.write`, it waits for an earlier job's runner. Its own job's must be gone."""
    require = this_world().require
    if staged.writer and staged.writer[1].alive:
        require(
            staged.writer[0] != ctx.job, f"one owner: two runners write {ctx.name}'s staging file"
        )
        raise TransientError("an earlier job's runner has the staging file open, as expected")
    require(
        len(staged.records) >= length, f"exactly once: {ctx.name}'s staging file has lost records"
    )
    require(staged.committed <= length, f"exactly once: {ctx.name} goes back on a commit")
    del staged.records[length:]
    staged.synced, staged.writer = min(staged.synced, length), (ctx.job, here())
    try:
        yield staged
    finally:
        staged.writer = None


class _Story:
    """What a task has taken and sent, kept in its state. A `ledger` has the end of each chain."""

    def __init__(self, ctx, after, ledger=None):
        self._ctx, self._world, self._ledger = ctx, this_world(), ledger
        self.sent = ctx.state.setdefault("sent", [])
        self.taken = ctx.state.setdefault("taken", [])
        self._heads = ledger.heads if ledger else ctx.state.setdefault("heads", {})
        ctx.state.setdefault("after", after and after["sent"])

    def take(self, batch):
        origin, start = self._ctx.input.origin, len(self.taken)
        for record in [_LINK.unpack_from(batch)] if isinstance(batch, bytes) else batch:
            key, (before, number) = record.values() if isinstance(record, dict) else ("", record)
            last = self._heads.get(chain := f"{origin}/{key}", 0)
            self._world.require(
                before == last,
                f"exactly once: {self._ctx.name} last had {last} from {origin}, "
                f"and now has what follows {before}",
            )
            self._heads[chain] = number
            self.taken.append([origin, number])
        return self.taken[start:]

    async def send(self, at_most):
        random = self._world.random
        numbers = [random.getrandbits(32) + 1 for _ in range(random.randint(1, at_most) % 3 or 1)]
        links = list(zip([self._heads.get("sent", 0), *numbers], numbers, strict=False))
        if len(links) == 1:
            await self._ctx.emit(_LINK.pack(*links[0]).ljust(random.randrange(MAX_BATCH)))
        else:
            await self._ctx.emit([list(link) for link in links])
        self._note_sent(numbers)

    async def send_keyed(self, keys, at_most):
        random, ends, records = self._world.random, dict(self._ctx.state.get("ends", {})), []
        for _ in range(min(random.randint(1, 4), at_most)):
            key, number = str(random.randrange(keys)), random.getrandbits(32) + 1
            records.append({"key": key, "link": [ends.get(key, 0), number]})
            ends[key] = number
        await self._ctx.emit(records)
        self._ctx.state["ends"] = ends
        self._note_sent([record["link"][1] for record in records])

    def _note_sent(self, numbers):
        self.sent += numbers
        self._heads["sent"] = numbers[-1]
        if self._ledger:
            self._ledger.change(2 * len(numbers))


async def _dawdle(pace):
    """Takes `pace` seconds on average, but often no time at all."""
    world = this_world()
    if world.random.random() < 0.5:
        await asyncio.sleep(world.random.uniform(0, 4 * pace))
    if world.mishaps:
        raise world.mishaps.pop()
