"""`up --ssh` and `down`, against real sshds in namespaces."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.system.deploy.farm import COORDINATOR, ROUTER, farm_of
from tests.testbed.cluster import RELAY, STREAMGRID
from tests.testbed.kernel import why_unavailable
from tests.testbed.namespaces import finish, tool

HOSTS = "site-a", "site-b", "r1", "r2"
pytestmark = pytest.mark.slow


@pytest.fixture
async def farm(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    if not (tool("sshd") and tool("nft") and os.geteuid() == 0):
        pytest.skip("needs OpenSSH's server, nftables and root")
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    async with farm_of(tmp_path, HOSTS) as farm:
        addresses = {"hub": ROUTER} | {name: farm.links.hosts[name].address for name in HOSTS}
        for name in addresses:
            settings = f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "PidFile=none"
            own = f"SetEnv=XDG_STATE_HOME={tmp_path / name} PYTHONPATH={Path.cwd()}"
            server = await farm.namespace(name in HOSTS and name).start(
                *(tool("sshd"), "-De", "-f", os.devnull, "-h", str(key)),
                *(f"-o{each}" for each in (*settings, own)),
            )
            assert b"listening" in await server.stderr.readline()
        aliases = "".join(f"Host {name}\n HostName {at}\n" for name, at in addresses.items())
        trust = f"IdentityFile {key}\nUserKnownHostsFile /dev/null\nStrictHostKeyChecking no\n"
        habits = "RemoteCommand tmux attach\nRequestTTY force\n"
        (tmp_path / "ssh_config").write_text(trust + habits + aliases)
        yield farm


def cluster_file(write, workers):
    own = {"ssh": ["-F", "ssh_config"], "command": shlex.join(STREAMGRID)}
    return write("farm.yaml", own | {"coordinator": {"host": "hub"}, "workers": workers})


async def test_the_papers_program_on_hosts_that_ssh_reaches(farm, write):
    relay = {"labels": RELAY, "guest": True, "allow": ["relay"]}
    file = cluster_file(write, {"site-a": None, "site-b": {}, "r1": relay, "r2": relay})
    code, out, err = await farm.cli("up", "--ssh", file)
    assert (code, out) == (0, f"{COORDINATOR}\n"), err
    assert [bool(each.guest) for each in await farm.client.workers()] == [True, True, False, False]
    farm.assert_token_is_unseen(list(farm.folder.rglob("log")))
    assert farm.token not in (farm.folder / "r1/streamgrid/up/farm/workers/r1/token").read_text()
    _, out, _ = await farm.cli("up", "--ssh", file, "--json")
    assert {each["state"] for each in json.loads(out)["daemons"]} == {"running"}

    survivor = await farm.survive_a_throttle_and_a_loss(await farm.start_copy())
    bystander = await farm.namespace("site-a").start(
        *STREAMGRID, "worker", "--name=other", f"--coordinator={COORDINATOR}", env=farm.env
    )
    await farm.workers_become(other="up")
    file = cluster_file(write, {"site-a": {}})  # `down` goes by what was started
    code, _, err = await farm.cli("down")
    assert (code, err.count("unreachable"), err.count("stopped")) == (1, 1, 4), err
    assert [each.pid for each in farm.daemons()] == [bystander.pid]

    file = cluster_file(write, {"site-a": {}, "site-b": {}, survivor: relay})
    assert (await farm.cli("up", "--ssh", file))[0] == 0
    await farm.finish_copy()


async def test_each_hosts_problem_is_named_and_the_rest_start(farm, write):
    for host, chain in (("r1", "input"), ("r2", "output")):
        hook = f"type filter hook {chain} priority 0; tcp dport 7410-7419 drop;"
        rules = f"table ip wall {{ chain c {{ {hook} }}; }}"
        await finish(await farm.namespace(host).start(tool("nft"), rules))
    workers = {
        "site-a": {},
        "away": {"host": "10.0.0.99"},
        "bare": {"host": "site-b", "command": "/nowhere/streamgrid"},
        "old": {"host": "site-b", "command": "echo streamgrid, version 0.0.1 #"},
        "odd": {"host": "site-b", "listen": "10.9.9.9:1"},
        "r1": {"listen": "0.0.0.0:7411", "advertise": f"{farm.links.hosts['r1'].address}:7411"},
        "nat": {"host": "r1", "listen": "0.0.0.0:7412"},
        "r2": {},
    }
    code, out, err = await farm.cli("up", "--ssh", file := cluster_file(write, workers), "--json")
    problems = {each["name"]: each["problem"] for each in json.loads(out)["daemons"]}
    assert {name: text.partition(":")[0] for name, text in problems.items() if text} == {
        "away": "unreachable",
        "bare": "streamgrid missing",
        "old": "version differs",
        "odd": "cannot listen on 10.9.9.9",
        "r1": "port blocked",
        "r2": "port blocked",
    }
    assert [each["name"] for each in json.loads(out)["daemons"] if each["note"]] == ["nat"]
    assert code == 1
    assert f"r2 on r2: port blocked: cannot reach the coordinator at {COORDINATOR}" in err
    await farm.workers_become(**{"site-a": "up"})

    _, _, err = await farm.cli("up", "--ssh", cluster_file(write, {"site-a": {"labels": RELAY}}))
    assert "it is running with other settings" in err
    assert (await farm.cli("down", "--ssh", file))[0] == 0
    assert not farm.daemons()
    assert not list(farm.folder.rglob("token"))
    assert (await farm.cli("down"))[0] == 2
