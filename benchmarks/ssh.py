"""OpenSSH between two hosts of a kernel bed, with keys and settings of its own. Needs root."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from tests.testbed.hosts import Host
from tests.testbed.kernel import KernelLinks
from tests.testbed.namespaces import KernelBedError, tool

PORT = 2222
_TRUSTING = f"UserKnownHostsFile={os.devnull}", "StrictHostKeyChecking=no", "LogLevel=error"


class Server(NamedTuple):
    address: str
    key: Path

    @property
    def client(self) -> list[str]:
        """The ssh command, without the host."""
        options = (f"-o{each}" for each in _TRUSTING)
        return ["ssh", "-F", "none", "-i", str(self.key), "-p", str(PORT), *options]


@asynccontextmanager
async def sshd(host: Host, folder: Path) -> AsyncIterator[Server]:
    """A login has `folder` for its home, so that it spends no time on the user's own profile."""
    if not (tool("sshd") and os.geteuid() == 0):
        raise KernelBedError("the comparison with ssh needs OpenSSH's server, and root")
    if not (key := folder / "ssh-key").exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    settings = (
        *(f"AuthorizedKeysFile={key}.pub", f"ListenAddress={host.address}:{PORT}"),
        *(f"SetEnv=HOME={folder}", "Subsystem=sftp internal-sftp", "MaxStartups=200"),
        *("StrictModes=no", "PidFile=none", "UseDNS=no"),
    )
    server = await host.namespace.start(
        tool("sshd"), "-De", "-f", os.devnull, "-h", str(key), *(f"-o{each}" for each in settings)
    )
    try:
        if b"listening" not in (line := await server.stderr.readline()):
            raise KernelBedError(f"sshd did not start: {line.decode()}")
        yield Server(host.address, key)
    finally:
        server.terminate()
        await asyncio.wait_for(server.wait(), 10)


@asynccontextmanager
async def ssh(
    links: KernelLinks, folder: Path, source: str, target: str
) -> AsyncIterator[list[str]]:
    """Yields what goes before a remote command."""
    async with sshd(links.hosts[target], folder) as server:
        yield [*links.hosts[source].namespace.launcher, *server.client, server.address]
