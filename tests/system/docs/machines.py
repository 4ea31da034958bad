"""Pretend machines on which the manual's blocks are run as a reader would run them.

A machine is a folder, which is both its root and its user's home. The daemons are real, and talk
over loopback. Only addresses and folders are replaced in a block, and ssh, scp, crontab and
systemctl have stand-ins that never leave these folders. A machine with a `launcher` is on a kernel
bed, and only such a one may use `sudo`, which there changes nothing but its own network namespace.
"""

import asyncio
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path

from streamgrid import AsyncClient, ConnectError
from tests.system.docs import systemctl
from tests.testbed import ROOT
from tests.testbed.cluster import PATIENCE, STREAMGRID, Daemon

_PORTS = ("7410", "7411", "7412", "7413")
_ADDRESS = re.compile(r"(?:[\w-]+\.example|0\.0\.0\.0):(\d+)")
_OWN_FOLDER = re.compile(r"(?<![\w~.])/(?=(etc|opt|var/lib)/)")
_DATA_FOLDER = re.compile(r"(ssh://[\w@.-]+|(?<![\w~.]))(/(?:srv|backup|var/log))\b")
_DAEMON = re.compile(r"streamgrid (coordinator|worker) ")
_STAND_INS = {
    # A command that is given no address must not reach a cluster at the default one.
    "streamgrid": """
        export STREAMGRID_COORDINATOR="${{STREAMGRID_COORDINATOR:-{nowhere}}}"
        exec {streamgrid} "$@"
    """,
    "ssh": """
        while [ "${{1#-}}" != "$1" ]; do shift; done
        cd {root}/"$1" && shift && exec env -i HOME="$PWD" PATH="$PATH" sh -c "$*"
    """,
    "scp": """
        for word; do
            shift
            case $word in
                *:/*) word=${{word#*:}} ;;
                *:*) word={root}/${{word%%:*}}/${{word#*:}} ;;
            esac
            set -- "$@" "$word"
        done
        exec cp "$@"
    """,
    "crontab": """
        touch ~/crontab
        if [ "$1" = -l ]; then exec cat ~/crontab; fi
        cat > ~/crontab.new && mv ~/crontab.new ~/crontab
    """,
    "systemctl": 'exec {python} {systemctl} "$@"',
    "sudo": 'exec "$@"',
    "python": 'exec {python} "$@"',
}


class Machines:
    """`machines[NAME]` is the machine of that name. All of them share the folder `data`."""

    def __init__(self, root, nowhere):
        self.root = root
        self.data = root / "data"
        self.programs = root / "bin"
        self.daemons = []
        """Those that were started in the foreground, in order."""
        self._machines = {}
        with ExitStack() as held:
            servers = {
                p: held.enter_context(socket.create_server(("127.0.0.1", 0))) for p in _PORTS
            }
            self.addresses = {p: f"127.0.0.1:{s.getsockname()[1]}" for p, s in servers.items()}
        self.programs.mkdir(parents=True)
        for name, script in _STAND_INS.items():
            script = script.format(
                root=shlex.quote(str(root)),
                nowhere=nowhere,
                streamgrid=shlex.join(STREAMGRID),
                python=shlex.quote(sys.executable),
                systemctl=shlex.quote(systemctl.__file__),
            )
            (self.programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (self.programs / name).chmod(0o755)

    def __getitem__(self, name):
        if name not in self._machines:
            self._machines[name] = Machine(self, self.root / name)
        return self._machines[name]

    def add(self, *names):
        return [self[name] for name in names]

    def localise(self, text):
        text = _ADDRESS.sub(lambda address: self.addresses[address[1]], text)
        text = _OWN_FOLDER.sub("", text)
        return _DATA_FOLDER.sub(lambda path: f"{path[1]}{self.data}{path[2]}", text)

    def folder(self, path):
        """Makes the folder that the manual calls `path`."""
        folder = Path(self.localise(path))
        folder.mkdir(parents=True)
        return folder

    def client(self, token_file):
        return AsyncClient(self.addresses["7410"], token_file=token_file)

    async def workers_become(self, token_file, **states):
        """Returns all the workers by name, once these have the given states."""
        async with asyncio.timeout(PATIENCE):
            while True:
                with suppress(ConnectError):
                    async with self.client(token_file) as client:
                        workers = {worker.name: worker for worker in await client.workers()}
                    if states.items() <= {(name, each.state) for name, each in workers.items()}:
                        return workers
                await asyncio.sleep(0.05)

    async def close(self):
        """Stops every daemon, and checks that none has crashed."""
        await asyncio.gather(
            *(daemon.stop() for daemon in self.daemons),
            *(asyncio.to_thread(systemctl.stop, file) for file in self.root.rglob("pid")),
        )
        assert not [crash for daemon in self.daemons for crash in daemon.crashes()]
        for log in filter(Path.is_file, self.root.rglob("log")):
            assert "Traceback" not in log.read_text(), log


class Machine:
    """It has streamgrid installed wherever the manual installs it, and one shell."""

    def __init__(self, machines, home):
        self.home = home
        self.launcher = ()
        self._machines = machines
        for installation in ("streamgrid-env/bin", "opt/streamgrid/bin"):
            (home / installation).mkdir(parents=True)
            (home / installation / "streamgrid").symlink_to(machines.programs / "streamgrid")
        (home / "etc/systemd/system").mkdir(parents=True)
        (home / "configs").symlink_to(ROOT / "configs")
        self.new_shell()

    def new_shell(self):
        """Forgets what has been exported."""
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{self._machines.programs}:{os.environ['PATH']}",
        }

    def save(self, *blocks):
        """Each block names its file in a comment on its first line."""
        for block in map(self._machines.localise, blocks):
            (self.home / re.match("# (.+)", block)[1]).write_text(block)

    async def run(self, block):
        """Returns what the commands print, all of which must succeed.

        A daemon gets a terminal of its own, and is ready by the time that this returns.
        """
        assert self.launcher or "sudo " not in block, "it would change this very host"
        lines = self._machines.localise(block).replace("\\\n", " ").splitlines()
        printed, starting = "", []
        for are_daemons, commands in groupby(lines, lambda line: bool(_DAEMON.match(line))):
            if are_daemons:
                starting += [(await self._start_daemon(line), line) for line in commands]
            else:
                printed += await self._run_commands("\n".join(commands))
        for daemon, line in starting:
            await daemon.logged("joined" if line.startswith("streamgrid worker") else "listening")
        return printed

    async def _start_daemon(self, line):
        self._machines.daemons.append(daemon := Daemon(await self._start(f"exec {line}", None)))
        return daemon

    async def _run_commands(self, script):
        process = await self._start(f"{script}\nenv -0 > ~/.exported", subprocess.PIPE)
        try:
            printed, complaints = await asyncio.wait_for(process.communicate(), 2 * PATIENCE)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0, f"{script}\n{complaints.decode()}"
        exported = (self.home / ".exported").read_text().split("\0")[:-1]
        self.env = dict(variable.split("=", 1) for variable in exported)
        return printed.decode()

    async def _start(self, script, stdout):
        return await asyncio.create_subprocess_exec(
            *(*self.launcher, "bash", "-ec", script),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            cwd=self.home,
            env=self.env,
            start_new_session=True,
        )
