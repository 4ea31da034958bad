"""The first copy of a real tree, over long links."""

import asyncio
from pathlib import Path

from benchmarks.harness import Targets
from benchmarks.paths.network import DIRECT, bed_for, way, with_relays
from benchmarks.ssh import sshd
from benchmarks.sync.contenders import Run, Sites, rclone, rsync, rsync_z, streamgrid, two_sites
from benchmarks.sync.trees import differences, extent, warm
from tests.testbed.cluster import STREAMGRID
from tests.testbed.kernel import COORDINATOR

LINK, LOSSY_LINK = way(100, 40), way(100, 100, 0.001)
_ENOUGH_FILES = 50_000
_SHARE = 0.4
"""Of rsync's time, where one TCP connection cannot fill the network."""


async def clean(options, folder, targets):
    tree = options.tree
    async with two_sites(folder, LINK) as sites:
        ours = await sites.copy(streamgrid, tree, folder / "copy")
        compressed = await _peer(sites, rsync_z, tree, folder)
        plain = await _peer(sites, rsync, tree, folder)
        await _peer(sites, rclone, tree, folder, ours.seconds)
    _check_copy(targets, tree, folder / "copy", ours)
    _compare(targets, "clean link", ours, "rsync", plain, 1)
    _compare(targets, "clean link", ours, "rsync -z", compressed, 1.1)


async def lossy(options, folder, targets):
    """The peers mostly wait, so they run at the same time, each on a network of its own."""

    async def apart(peer):
        async with two_sites(folder, LOSSY_LINK) as sites:
            return await _peer(sites, peer, tree, folder, ours.seconds / _SHARE + 1)

    tree = options.tree
    async with two_sites(folder, LOSSY_LINK) as sites:
        ours = await sites.copy(streamgrid, tree, folder / "copy")
    plain, _, _ = await asyncio.gather(*map(apart, (rsync, rsync_z, rclone)))
    _check_copy(targets, tree, folder / "copy", ours)
    _compare(targets, "lossy link", ours, "rsync", plain, _SHARE)


async def three_paths(options, folder, targets):
    """Relays are workers, so this is the one case that has a standing cluster."""
    tree = options.tree
    async with (
        bed_for(folder, with_relays(dict.fromkeys((DIRECT, "r1", "r2"), LINK))) as bed,
        sshd(bed.links.hosts["b"], folder) as server,
    ):
        sites, token = Sites(bed.links, server), bed.write("token", bed.token)
        token.chmod(0o600)
        reach = "--coordinator", COORDINATOR, "--token-file", token, "--via=role=relay"
        warm(tree)
        ours = await sites.run([*STREAMGRID, "sync", *reach, tree, f"b:{folder}/copy"])
        plain = await _peer(sites, rsync, tree, folder)
    _check_copy(targets, tree, folder / "copy", ours)
    _compare(targets, "three paths", ours, "rsync", plain, _SHARE)


async def _peer(sites: Sites, peer, tree: Path, folder: Path, limit: float | None = None) -> Run:
    (copy := folder / peer.__name__).mkdir()
    run = await sites.copy(peer, tree, copy, limit)
    progress = f", with {extent(copy)} there" if run.is_cut_off else ""
    print(f"        {peer.__name__}: {_describe(run)}{progress}", flush=True)
    return run


def _check_copy(targets: Targets, tree: Path, copy: Path, run: Run) -> None:
    whole, wrong = extent(tree), differences(tree, copy)
    figure = f"{whole} in {_describe(run)}: {wrong[:3] or 'identical'}"
    is_met = whole.files >= _ENOUGH_FILES and not wrong
    targets.check(is_met, figure, f"{_ENOUGH_FILES:,} files, identical")


def _compare(targets: Targets, case: str, ours: Run, peer: str, theirs: Run, most: float) -> None:
    ratio = ours.seconds / theirs.seconds
    figure = f"{case}: {'under ' * theirs.is_cut_off}{ratio:.2f} of the time of {peer}"
    targets.check(ratio <= most, figure, f"{most} at most")


def _describe(run: Run) -> str:
    return f"{'over ' * run.is_cut_off}{run.seconds:.1f} s, {run.traffic / 1e6:.0f} MB on the wire"
