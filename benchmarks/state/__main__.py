"""A task with a large keyed state is filled, saved, moved at 400 Mbit/s, killed and restored."""

import asyncio
import os
import time

from benchmarks.harness import main
from benchmarks.state.speed import speed
from benchmarks.state.state_tasks import CHANGES
from benchmarks.state.trial import ENTRY_BYTES, HOMES, LINK, Load, running

AFTERWARDS = 3
"""For so many seconds after a move, a stall still counts as its doing."""
LOADS = {"nargs": "+", "choices": ["paced", "busy"], "default": ["paced", "busy"]}
AGAINST = {"type": os.path.abspath, "help": "another checkout, for the case `speed`"}
SHARES = {"nargs": "+", "type": float, "default": [0.1, 1], "help": "of the full size"}


async def check_fill(trial, targets):
    await trial.filled()
    settled_at = await trial.saved(3)
    print(f"        filled and saved {trial.checkpoints[-1].size / 1e6:.0f} MB")
    check_interval(trial, targets, "as it is filled, and after", 0, settled_at)


def check_interval(trial, targets, when, start, end):
    longest = trial.longest_unsaved(start, end)
    targets.check(longest <= 5, f"{longest:.1f} s between checkpoints {when}", "5 s")


async def check_uploads(trial, targets):
    """Returns the task's usual rate."""
    first = trial.checkpoints[-1]
    await trial.saved(rounds := 3)
    last = trial.checkpoints[-1]
    changed = CHANGES * (rounds if trial.load.is_busy else last.at - first.at)
    ratio = (last.size - first.size) / (changed * ENTRY_BYTES[trial.load.shape])
    targets.check(ratio <= 3, f"checkpoints upload {ratio:.2f} times what changed", "3")
    return trial.rate(first.at, last.at)


async def check_move(trial, targets, usual_rate):
    """Returns the pause."""
    asked_at = time.monotonic()
    move = await trial.move()
    moved_at = time.monotonic()
    await asyncio.sleep(AFTERWARDS)
    end = await trial.saved()
    figure = f"moved in {moved_at - asked_at:.1f} s, with a pause of {move.pause_ms:.0f} ms"
    targets.check(move.pause_ms <= 100, figure, "100 ms")
    if not trial.load.is_aggregate:  # which sends nothing while its groups are open
        gap = trial.longest_gap("sink", asked_at, end) * 1000
        targets.check(gap <= 100, f"the sink's longest gap is {gap:.0f} ms", "100 ms")
    old, new = (
        trial.longest_gap(name, asked_at, end) * 1000 for name in (move.source, move.target)
    )
    figure = f"the old runner's longest stall is {old:.0f} ms, and the new one's {new:.0f} ms"
    targets.check(old <= 100, figure, "100 ms for the old one")
    share = trial.rate(asked_at, max(moved_at, asked_at + 1)) / usual_rate
    targets.check(share >= 0.7, f"it keeps {share:.0%} of {usual_rate:,.0f} a second", "70%")
    check_interval(trial, targets, "during and after the move", asked_at, end)
    return move.pause_ms


def check_memory(trial, targets):
    trial.note_peaks()
    plain, peaks = trial.load.plain_memory(), trial.peaks
    limit = 1.5 * plain + 150e6
    figure = ", ".join(f"{name} {peaks[name] / 1e6:.0f} MB" for name in ("coordinator", *HOMES))
    target = f"{limit / 1e6:.0f} MB, since a plain dict takes {plain / 1e6:.0f} MB"
    targets.check(max(peaks.values()) <= limit, figure, target)


async def life(folder, targets, load):
    """Returns the pause of its move."""
    print(load, flush=True)
    async with running(folder, load) as trial:
        await check_fill(trial, targets)
        pause = await check_move(trial, targets, await check_uploads(trial, targets))
        print(f"        restored {await trial.kill():.1f} s after a kill")
        check_memory(trial, targets)
    return pause


async def lives(options, folder, targets, shape, entries):
    for kind in options.load:
        loads = [Load(shape, round(entries * share), kind == "busy") for share in options.share]
        pauses = [await life(folder, targets, load) for load in loads]
        if len(pauses) > 1:
            growth = pauses[-1] / pauses[0]
            targets.check(growth <= 2, f"the pause grows {growth:.2f} times with the state", "2")


async def text(options, folder, targets):
    await lives(options, folder, targets, "text", options.entries)


async def dicts(options, folder, targets):
    await lives(options, folder, targets, "dicts", options.entries)


async def groups(options, folder, targets):
    await lives(options, folder, targets, "groups", options.groups)


async def windows(options, folder, targets):
    await lives(options, folder, targets, "windows", options.groups)


async def compaction(options, folder, targets):
    """The state is rewritten quickly until a new base is begun, and is then paced again."""
    load = Load("text", round(options.entries * options.share[-1]))
    print(load, "compacted", flush=True)
    async with running(folder, load) as trial:
        await trial.filled()
        await trial.saved(2)
        earlier = set(trial.bed.state_dir.rglob("*.base*"))
        trial.churn.write_text(str(min(load.entries // 10, 100_000)))
        began = await trial.until(lambda: set(trial.bed.state_dir.rglob("*.base*")) - earlier)
        trial.churn.unlink()
        largest = trial.checkpoints[-1].size
        end = await trial.until(lambda: trial.checkpoints[-1].size < largest)
        gap = trial.longest_gap("sink", began - 1, end) * 1000
        print(f"        compacted in {end - began:.1f} s; the sink's longest gap is {gap:.0f} ms")
        check_interval(trial, targets, "during the compaction", began, end)
        check_memory(trial, targets)


async def outrun(options, folder, targets):
    """A small state is rewritten flat out, several times as fast as its link can carry it."""
    load, link = Load("text", 200_000), LINK._replace(rate=LINK.rate / 4)
    print(load.entries, "entries rewritten flat out, at 100 Mbit/s", flush=True)
    async with running(folder, load, link) as trial:
        trial.churn.write_text("inf")
        began = await trial.filled()
        await asyncio.sleep(AFTERWARDS)
        asked_at = time.monotonic()
        move = await trial.move()
        moved_at = time.monotonic()
        await asyncio.sleep(1)
        rates = trial.rate(began, asked_at), trial.rate(trial.slowed[0], moved_at)
        figure = (
            f"moved in {moved_at - asked_at:.1f} s, for {moved_at - trial.slowed[0]:.1f} s of "
            f"which it was slowed from {rates[0]:,.0f} to {rates[1]:,.0f} changes a second; a "
            f"pause of {move.pause_ms:.0f} ms, and the sink's longest gap is "
            f"{trial.longest_gap('sink', asked_at, moved_at + 0.5) * 1000:.0f} ms"
        )
        targets.check(not move.error, figure, "it moves")


if __name__ == "__main__":
    cases = [text, dicts, groups, windows, compaction, outrun, speed]
    sizes = {"entries": 10_000_000, "groups": 3_000_000, "lines": 1_000_000, "share": SHARES}
    main(cases, __doc__, **sizes, load=LOADS, runs=3, against=AGAINST)
