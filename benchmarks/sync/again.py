"""The bytes that a second run sends: after a few changes, and after a kill."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

from benchmarks.sync.contenders import rsync, rsync_z, streamgrid, two_sites
from benchmarks.sync.real_tree import LINK
from benchmarks.sync.trees import differences, small_tree
from streamgrid.emulation.scenario import Conditions
from tests.testbed.cluster import MBIT_100, PATIENCE, within
from tests.testbed.files import random_file, same_content
from tests.testbed.hosts import output_of

_FAST = 100 * MBIT_100
_SLOW_FOR = 5.5


async def changes(options, folder, targets):
    source, runs = small_tree(folder / "source", options.files // 10), {}
    random_file(source / "large", options.size)
    for each in (contenders := (streamgrid, rsync, rsync_z)):
        subprocess.run(["cp", "-a", source, folder / each.__name__], check=True)
    _insert(source / "large", options.size // 3, os.urandom(1000))
    for path in sorted(source.rglob("*.txt"))[::2000]:
        _insert(path, 0, b"a new first line\n")
    random_file(source / "new", 10_000)
    async with two_sites(folder, LINK) as sites:
        for each in contenders:
            run = runs[each] = await sites.copy(each, source, folder / each.__name__)
            print(f"        {each.__name__}: {run.traffic / 1e3:,.0f} KB in {run.seconds:.1f} s")
    assert not differences(source, folder / "streamgrid")
    ratio = runs[streamgrid].traffic / runs[rsync].traffic
    targets.check(ratio <= 2, f"a few changes: {ratio:.2f} of rsync's bytes", "2 at most")


async def killed(options, folder, targets):
    """To save time, the link is slow only for some seconds before the kill.

    All that is sent beyond the file's size counts as sent again, even the headers.
    """
    (source := folder / "source").mkdir()
    size, copy = 2 * options.size, folder / "copy"
    random_file(source / "file", size)
    async with two_sites(folder, Conditions(_FAST)) as sites:
        command = await sites.sender.start(*streamgrid(sites.server, source, copy))
        assert await within(PATIENCE, lambda: sites.sender.traffic().sent > 0.45 * size)
        sites.links.set_rate("a", "b", MBIT_100)
        await asyncio.sleep(_SLOW_FOR)
        command.kill()
        await output_of(command)
        before = sites.sender.traffic().sent
        assert not (copy / "file").exists()
        sites.links.set_rate("a", "b", _FAST)
        await sites.copy(streamgrid, source, copy)
        excess = sites.sender.traffic().sent - size
    assert await same_content(source / "file", copy / "file")
    figure = (
        f"killed at {before / size:.0%} of {size / 1e9:g} GB: {excess / 1e6:.1f} MB more than the "
        f"file was sent, which is {excess / MBIT_100:.2f} s at 100 Mbit/s"
    )
    targets.check(excess <= 2 * MBIT_100, figure, "2 s at most")


def _insert(path: Path, at: int, data: bytes) -> None:
    with path.open("rb") as old, (edited := path.with_name("edited")).open("wb") as new:
        new.write(old.read(at) + data)
        shutil.copyfileobj(old, new)
    edited.replace(path)
