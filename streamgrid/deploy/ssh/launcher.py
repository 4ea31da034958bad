"""`up --ssh` and `down --ssh`, through the system's ssh and its user's own config."""

import asyncio
import os
import re
import subprocess
from contextlib import suppress
from importlib.metadata import version
from ipaddress import ip_address
from pathlib import Path

import msgspec

from streamgrid.child_process import plain_environment
from streamgrid.deploy import started_daemons
from streamgrid.deploy.daemon_status import COORDINATOR, LISTEN_ADVICE, DaemonStatus, Report
from streamgrid.deploy.ssh.cluster_file import ClusterPlan, DaemonPlan, read_plan
from streamgrid.deploy.ssh.host_agent import (
    AgentReply,
    AgentRequest,
    CheckPort,
    StartDaemon,
    StopDaemon,
)
from streamgrid.deploy.started_daemons import SshDaemon, StartedCluster
from streamgrid.errors import StreamgridError, cause_of
from streamgrid.temporary.ssh.login import BAD_USAGE, FOR_ONE_COMMAND, NOT_FOUND, SSH_FAILED
from streamgrid.transport.net.addresses import DEFAULT_COORDINATOR, Address
from streamgrid.transport.security import certificates

_AT_ONCE = 8
"""sshd starts to drop connections when ten are logging in."""
_OPTIONS = ("-oBatchMode=yes", *FOR_ONE_COMMAND)
_TIMEOUT = 150.0
_REPLY = re.compile(r'^\{"state":.*', re.MULTILINE)
"""The host's shell may print anything before and after the agent's reply."""


class HostError(StreamgridError):
    """A host cannot be reached, or cannot run our version of streamgrid."""


class Ssh:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def check(self, daemon: SshDaemon) -> None:
        """Raises HostError unless the host has our version."""
        printed = await self._run(daemon, f"{daemon.command} --version")
        if not (found := re.search(r"streamgrid, version (\S+)", printed)):
            raise HostError(f"streamgrid missing: `{daemon.command}` is some other program")
        if found[1] != (ours := version("streamgrid")):
            raise HostError(f"version differs: it has {found[1]}, and this machine {ours}")

    async def send(self, daemon: SshDaemon, request: AgentRequest) -> AgentReply:
        try:
            printed = await self._run(daemon, f"{daemon.command} agent", request=request)
            found = _REPLY.search(printed)
            return msgspec.json.decode(found[0] if found else "", type=AgentReply)
        except HostError as error:
            return AgentReply("failed", str(error))
        except msgspec.DecodeError:
            return AgentReply(
                "failed", f"`{daemon.command}` gave no answer; does it pass on its input?"
            )

    async def host_name(self, daemon: SshDaemon) -> str:
        """The name that the user's ssh config gives the host, which may be an alias."""
        settings = await self._run(daemon, flags=("-G",))
        found = re.search(r"^hostname (\S+)", settings, re.MULTILINE)
        return found[1] if found else daemon.host

    async def _run(
        self,
        daemon: SshDaemon,
        *command: str,
        flags: tuple[str, ...] = (),
        request: AgentRequest | None = None,
    ) -> str:
        async with self._slots:
            try:
                process = await asyncio.create_subprocess_exec(
                    *("ssh", *daemon.ssh, *_OPTIONS, *flags, "--", daemon.host, *command),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    cwd=daemon.folder if os.path.isdir(daemon.folder) else None,
                    env=plain_environment(),
                )
            except OSError as error:
                raise StreamgridError(f"cannot run ssh: {cause_of(error)}") from None
            assert process.stdin
            with suppress(RuntimeError):  # uvloop's, if ssh has already ended; its status says why
                process.stdin.write(msgspec.json.encode(request))
            process.stdin.close()
            try:
                async with asyncio.timeout(_TIMEOUT):
                    out, err = await process.communicate()
            except TimeoutError:
                raise HostError(f"unreachable: no answer in {_TIMEOUT:g} s") from None
            finally:
                if process.returncode is None:
                    process.kill()
                    await process.wait()
        printed = out.decode(errors="replace")
        complaint = _last_line(err.decode(errors="replace")) or _last_line(printed)  # as nologin's
        if (status := process.returncode) == SSH_FAILED:
            raise HostError(f"unreachable: {complaint}")
        if status in NOT_FOUND or "No module named streamgrid" in complaint:
            raise HostError(f"streamgrid missing: {complaint}; install it, or set `command`")
        if status == BAD_USAGE and request:
            raise HostError(f"version differs: {complaint}; upgrade streamgrid there")
        if status:
            raise HostError(f"`{daemon.command}` failed: {complaint or f'status {status}'}")
        return printed


def _last_line(text: str) -> str:
    """A login may print anything before the error that matters."""
    return text.strip().rpartition("\n")[2]


async def up(file: Path, token: str) -> Report:
    """Starts whatever can be started and is not running, so it may be repeated."""
    return await _ClusterStart(read_plan(file), token).run(started_daemons.over_ssh(file))


async def down(file: Path) -> Report:
    started, ssh = started_daemons.over_ssh(file), Ssh()
    daemons = started.daemons or read_plan(file).daemons

    async def stop(daemon: SshDaemon) -> DaemonStatus:
        reply = await ssh.send(daemon, StopDaemon(daemon.cluster, daemon.name))
        if reply.problem and started.daemons:
            reply.problem += f"; run `down` again later, or {started.how_to_forget}"
        return DaemonStatus(daemon.name, daemon.host, reply.state, reply.problem)

    # The coordinator goes first, so that its jobs stay as they are for the next `up`.
    statuses: dict[SshDaemon, DaemonStatus] = {}
    for is_coordinator in (True, False):
        turn = [each for each in daemons if (each.name == COORDINATOR) == is_coordinator]
        statuses |= zip(turn, await asyncio.gather(*map(stop, turn)), strict=True)
    started.daemons = [each for each in started.daemons if statuses[each].problem]
    if started.daemons:
        started.save()
    else:
        started.forget()
    return Report(None, list(statuses.values()))


class _ClusterStart:
    """One `up`: checks the hosts, starts the coordinator, then the workers, and tries each port."""

    def __init__(self, plan: ClusterPlan, token: str) -> None:
        self._plan = plan
        self._token = token
        self._ssh = Ssh()
        self._statuses = {
            each: DaemonStatus(each.name, each.host, "not started") for each in plan.daemons
        }

    async def run(self, started: StartedCluster) -> Report:
        coordinator, report = self._plan.coordinator, Report(None, list(self._statuses.values()))
        await asyncio.gather(*map(self._check_host, self._plan.daemons))
        if self._statuses[coordinator.daemon].problem:
            return report
        workers = [each for each in self._plan.workers if not self._statuses[each.daemon].problem]
        started.add(each.daemon for each in (coordinator, *workers))

        address = await self._coordinators_address()
        if not (bound := await self._start(coordinator, listen=str(_listening_for(address)))):
            return report
        address = address if address.port else address._replace(port=Address.parse(bound).port)
        report.coordinator = str(address)
        addresses = await asyncio.gather(
            *(self._start(w, name=w.daemon.name, coordinator=str(address)) for w in workers)
        )
        ports = {w.daemon: at for w, at in zip(workers, addresses, strict=True) if at is not None}
        await asyncio.gather(*(self._check_port(w, ports) for w in workers if ports.get(w.daemon)))
        return report

    async def _check_host(self, daemon: SshDaemon) -> None:
        try:
            await self._ssh.check(daemon)
        except HostError as error:
            self._statuses[daemon].problem = str(error)

    async def _coordinators_address(self) -> Address:
        if self._plan.address:
            return Address.parse(self._plan.address)
        daemon, settings, _ = self._plan.coordinator
        listen = Address.parse(settings.get("listen", DEFAULT_COORDINATOR))
        if "listen" in settings and not listen.is_wildcard:
            return listen
        return listen._replace(host=await self._ssh.host_name(daemon))

    async def _start(self, plan: DaemonPlan, **defaults: str) -> str | None:
        """Returns the daemon's address: empty if it does not listen, and None after a problem."""
        daemon, settings, guest = plan
        token = certificates.worker_token(self._token, guest) if guest else self._token
        request = StartDaemon(daemon.cluster, daemon.name, defaults | settings, token)
        reply, status = await self._ssh.send(daemon, request), self._statuses[daemon]
        key = "address" if daemon.name == COORDINATOR and "listen" not in settings else "listen"
        advice = f"choose another with `{key}` in the cluster file"
        status.state = reply.state
        status.problem = reply.problem and reply.problem.replace(LISTEN_ADVICE, advice)
        return reply.address

    async def _check_port(self, plan: DaemonPlan, ports: dict[SshDaemon, str]) -> None:
        """Connects from the host of the next worker, since it is workers that will dial it."""
        worker, workers = plan.daemon, list(ports)
        after = workers.index(worker)
        others = (each for each in (*workers[after:], *workers[:after]) if each.host != worker.host)
        if (caller := next(others, None)) and (
            problem := (await self._ssh.send(caller, CheckPort(ports[worker]))).problem
        ):
            status = self._statuses[worker]
            failure = f"{caller.host} cannot reach {ports[worker]}: {problem}"
            if plan.settings.get("advertise"):
                status.problem = f"port blocked: {failure}; open the port, or correct `advertise`"
            else:
                status.note = f"{failure}; it will dial out instead, as a worker behind NAT does"


def _listening_for(address: Address) -> Address:
    is_loopback = address.host == "localhost"
    with suppress(ValueError):
        is_loopback = ip_address(address.host).is_loopback
    wildcard = "::" if ":" in address.host else "0.0.0.0"
    return address if is_loopback else address._replace(host=wildcard)
