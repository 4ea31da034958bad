"""The programs that copy a folder, and how a run of one is measured."""

import asyncio
import os
import shlex
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.paths.network import DIRECT, bare_links, with_relays
from benchmarks.ssh import PORT, Server, sshd
from benchmarks.sync.trees import warm
from streamgrid.emulation.scenario import Conditions
from tests.testbed.cluster import STREAMGRID
from tests.testbed.hosts import Host, output_of
from tests.testbed.kernel import KernelLinks

Command = Sequence[object]
Contender = Callable[[Server, Path, Path], Command]


def streamgrid(server: Server, source: Path, copy: Path) -> Command:
    reach = "--ssh", shlex.join(server.client), "--remote-streamgrid", shlex.join(STREAMGRID)
    return *STREAMGRID, "sync", *reach, source, f"ssh://{server.address}{copy}"


def rsync(server: Server, source: Path, copy: Path, *flags: str) -> Command:
    ends = f"{source}/", f"{server.address}:{copy}"
    return _made_durable(copy, "rsync", "-aHS", *flags, "-e", shlex.join(server.client), *ends)


def rsync_z(server: Server, source: Path, copy: Path) -> Command:
    return rsync(server, source, copy, "-z")


def rclone(server: Server, source: Path, copy: Path) -> Command:
    """It has eight times its usual connections, and is spared its remote `md5sum` of each file.

    In its usual order they would all be in one folder, where they take turns for a round trip each.
    """
    login = f"host={server.address},port={PORT},key_file={server.key}"
    remote = f":sftp,{login},disable_hashcheck,shell_type=none:{copy}"
    flags = "--transfers=32", "--order-by=size,mixed", "--max-backlog=-1", "--no-check-dest"
    return _made_durable(copy, "rclone", "copy", "--config=", "--links", *flags, source, remote)


def _made_durable(copy: Path, *command: object) -> Command:
    """The hosts share their disks, so the sync costs no second login."""
    return "sh", "-c", '"$@" && sync -f "$0"', copy, *command


class Run(NamedTuple):
    seconds: float
    traffic: int
    """The bytes that crossed the sender's device either way, with headers."""
    is_cut_off: bool = False


@dataclass
class Sites:
    """A host that sends, and the ssh server of the one that receives."""

    links: KernelLinks
    server: Server

    @property
    def sender(self) -> Host:
        return self.links.hosts["a"]

    async def copy(
        self, contender: Contender, source: Path, copy: Path, limit: float | None = None
    ) -> Run:
        warm(source, copy)
        return await self.run(contender(self.server, source, copy), limit)

    async def run(self, command: Command, limit: float | None = None) -> Run:
        """What earlier runs have left unwritten is synced first."""
        await asyncio.to_thread(os.sync)
        began, before = time.monotonic(), sum(self.sender.traffic())
        process = await self.sender.start(*(("timeout", limit) if limit else ()), *command)
        _, errors = await output_of(process)
        seconds = time.monotonic() - began
        is_cut_off = bool(limit and process.returncode and seconds >= limit)
        assert is_cut_off or not process.returncode, errors.decode()[-2000:]
        return Run(seconds, sum(self.sender.traffic()) - before, is_cut_off)


@asynccontextmanager
async def two_sites(folder: Path, link: Conditions | None) -> AsyncIterator[Sites]:
    """With no link, the server is on the sender's own host, which is loopback."""
    async with (
        bare_links(folder, with_relays({DIRECT: link or Conditions(1e6)})) as links,
        sshd(links.hosts["b" if link else "a"], folder) as server,
    ):
        yield Sites(links, server)
