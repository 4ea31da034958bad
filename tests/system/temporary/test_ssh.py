"""ssh:// places, on real sshds in namespaces. The command runs on the host "laptop"."""

import asyncio
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.system.deploy.farm import farm_of
from tests.testbed import ROOT
from tests.testbed.cluster import PATIENCE, STREAMGRID, within
from tests.testbed.files import random_file, sha256
from tests.testbed.kernel import why_unavailable
from tests.testbed.namespaces import finish, tool

pytestmark = pytest.mark.slow


class Hosts:
    def __init__(self, farm, out):
        self.farm, self.out = farm, out
        self.scratch = farm.folder / "scratch"
        self.scratch.mkdir()
        self.servers = {}

    async def boot(self, host):
        """Its shell prints something, and its sshd forwards nothing."""
        key = self.farm.folder / "key"
        settings = (
            f"AuthorizedKeysFile={key}.pub",
            f"SetEnv=HOME={self.out} TMPDIR={self.scratch} XDG_STATE_HOME={self.scratch}",
            'ForceCommand=printf "Welcome!"; eval "$SSH_ORIGINAL_COMMAND"',
            *("StrictModes=no", "PidFile=none", "DisableForwarding=yes", "LogLevel=INFO"),
        )
        self.servers[host] = await self.farm.namespace(host).start(
            *(tool("sshd"), "-De", "-f", os.devnull, "-h", str(key)),
            *(f"-o{each}" for each in settings),
        )
        assert b"listening" in await self.servers[host].stderr.readline()

    async def wall(self, host, open_ports="22"):
        hook = f'type filter hook input priority 0; iif != "lo" tcp dport != {{ {open_ports} }}'
        rules = f"table ip wall {{ chain c {{ {hook} tcp flags == syn drop; }}; }}"
        await finish(await self.farm.namespace(host).start(tool("nft"), rules))

    async def start(self, *places, **variables):
        own = {
            "STREAMGRID_SSH": f"ssh -F {self.farm.folder}/ssh_config",
            "STREAMGRID_REMOTE": shlex.join(STREAMGRID),
            "TMPDIR": str(self.scratch),
            "XDG_STATE_HOME": str(self.scratch),
            "PYTHONWARNINGS": "default",
        }
        command = sys.executable, "-m", "tests.system.temporary.copying", *map(str, places)
        env = os.environ | own | variables
        return await self.farm.namespace("laptop").start(*command, env=env, cwd=ROOT)

    async def run(self, *places, **variables):
        return await self.outcome(await self.start(*places, **variables))

    async def outcome(self, command):
        """Returns what the command said, once it has ended and has left nothing behind."""
        async with asyncio.timeout(PATIENCE):
            said = (await command.communicate())[1].decode()
        assert "Traceback" not in said
        assert "Warning" not in said
        assert '"event"' not in said
        assert await within(PATIENCE, lambda: not self.strays()), self.strays()
        assert not list(self.scratch.iterdir())
        return said

    def strays(self):
        hosts, own = self.farm.links.hosts, {each.pid for each in self.servers.values()}
        return [p for host in hosts for p in self.farm.processes(host) if p.pid not in own]

    async def until_arrived(self, size):
        def arrived():
            return sum(each.stat().st_size for each in self.out.iterdir()) >= size

        assert await within(PATIENCE, arrived)


@pytest.fixture
async def hosts(tmp_path, out):
    if reason := why_unavailable():
        pytest.skip(reason)
    if not (tool("sshd") and tool("nft") and os.geteuid() == 0):
        pytest.skip("needs OpenSSH's server, nftables and root")
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    async with farm_of(tmp_path, ["laptop", "nas", "vault"]) as farm:
        aliases = (
            f"Host {name}\n HostName {at.address}\n" for name, at in farm.links.hosts.items()
        )
        trust = f"IdentityFile {key}\nUserKnownHostsFile /dev/null\nStrictHostKeyChecking no\n"
        habits = "RemoteCommand tmux attach\nRequestTTY force\nLogLevel ERROR\n"
        (tmp_path / "ssh_config").write_text(trust + habits + "".join(aliases))
        hosts = Hosts(farm, out)
        await asyncio.gather(hosts.boot("nas"), hosts.boot("vault"))
        yield hosts


@pytest.fixture
def small(tmp_path):
    return random_file(tmp_path / "small", 10**6)


async def test_data_goes_directly_if_either_end_has_an_open_port(hosts, small, out):
    addresses = {name: host.address for name, host in hosts.farm.links.hosts.items()}
    await hosts.wall("nas")
    said = await hosts.run(small, "ssh://nas/~/a b%20#?")
    assert f"from this machine to nas directly, to {addresses['laptop']}:7420\n" in said

    await hosts.wall("laptop", "1")
    await hosts.wall("vault", "22, 443")
    said = await hosts.run(
        "ssh://vault/~/a b%20#?", out / "back", "ssh://nas/~/third", STREAMGRID_SSH_PORTS="22,443"
    )
    assert said.count(f"directly, to {addresses['vault']}:443\n") == 2
    assert sha256(out / "back") == sha256(out / "third") == sha256(small)


async def test_with_no_open_port_data_goes_through_ssh(hosts, small, out):
    for host in hosts.farm.links.hosts:
        await hosts.wall(host)
    said = await hosts.run(
        f"ssh://nas{small}", "ssh://laptop/~/none", f"ssh://vault{out}/there", out / "here"
    )
    assert "1: cannot use laptop: ssh: connect to host" in said
    assert "from nas to vault through ssh" in said
    assert "from nas to this machine through ssh" in said
    assert sha256(out / "there") == sha256(out / "here") == sha256(small)


async def test_the_job_outlives_ssh_and_a_reboot(hosts, long_source, out):
    command = await hosts.start(long_source, "ssh://nas/~/copy", STREAMGRID_SSH_PORTS="none")
    await hosts.until_arrived(2e6)
    assert not any("sgw" in line for line in hosts.farm.command_lines().values())
    next(each for each in hosts.farm.processes("laptop") if each.name() == "ssh").kill()
    await hosts.until_arrived(6e6)
    hosts.farm.lose("nas")
    await hosts.servers["nas"].wait()
    await command.stderr.readuntil(b"cannot log in to nas")
    hosts.farm.links.set("laptop", "nas", 1e8)
    await hosts.boot("nas")
    assert "1: succeeded after 2 restarts" in await hosts.outcome(command)
    assert sha256(out / "copy") == sha256(long_source)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
async def test_a_command_that_is_ended_leaves_nothing(hosts, long_source, out, how):
    command = await hosts.start(long_source, "ssh://nas/~/copy")
    await hosts.until_arrived(1)
    (os.killpg if how is signal.SIGINT else os.kill)(command.pid, how)
    assert "lost" not in await hosts.outcome(command)
    assert how is signal.SIGKILL or not list(out.iterdir())
