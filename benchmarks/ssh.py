"""OpenSSH between two hosts of a kernel bed, with keys and settings of its own. Needs root."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from tests.testbed.kernel import KernelLinks
from tests.testbed.namespaces import KernelBedError, tool

_PORT = 2222


@asynccontextmanager
async def ssh(
    links: KernelLinks, folder: Path, source: str, target: str
) -> AsyncIterator[list[str]]:
    """Yields what goes before a remote command."""
    if not (tool("sshd") and os.geteuid() == 0):
        raise KernelBedError("the comparison with ssh needs OpenSSH's server, and root")
    key, host = folder / "ssh-key", links.hosts[target]
    if not key.exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    settings = f"AuthorizedKeysFile={key}.pub", f"ListenAddress={host.address}:{_PORT}"
    server = await host.namespace.start(
        *(tool("sshd"), "-De", "-f", os.devnull, "-h", str(key)),
        *(f"-o{each}" for each in (*settings, "StrictModes=no", "PidFile=none", "UseDNS=no")),
    )
    try:
        if b"listening" not in (line := await server.stderr.readline()):
            raise KernelBedError(f"sshd did not start: {line.decode()}")
        trusting = f"UserKnownHostsFile={os.devnull}", "StrictHostKeyChecking=no", "LogLevel=error"
        yield [
            *links.hosts[source].namespace.launcher,
            *("ssh", "-F", "none", "-i", str(key), "-p", str(_PORT)),
            *(f"-o{each}" for each in trusting),
            host.address,
        ]
    finally:
        server.terminate()
        await asyncio.wait_for(server.wait(), 10)
