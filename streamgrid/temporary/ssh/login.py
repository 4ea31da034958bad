"""Running streamgrid on a host, through the system's ssh and its user's own config."""

import asyncio
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NamedTuple, Self

from streamgrid.child_process import plain_environment
from streamgrid.errors import ConfigError, ConnectError, ProtocolError, RejectedError
from streamgrid.protocol import VERSION
from streamgrid.temporary.ssh import GREETING
from streamgrid.temporary.ssh.pipes import Pipes, read_some

FOR_ONE_COMMAND = (
    "-oConnectTimeout=15",
    # What the user lends to a login is not lent to a host that runs a worker, which may be rented.
    "-oForwardAgent=no",
    "-oForwardX11=no",
    "-oClearAllForwardings=yes",
    "-oGSSAPIDelegateCredentials=no",
    "-oTunnel=no",
    "-oControlMaster=no",  # or the user's own logins would inherit all this
    # What the user has set up for a login would take the place of our command, or of its input.
    "-oRemoteCommand=none",
    "-oPermitLocalCommand=no",
    "-oIgnoreUnknown=*",  # the next two came with OpenSSH 8.7; a list would displace the user's
    "-oSessionType=default",
    "-oStdinNull=no",
    "-T",
)
"""ssh keeps the first value that it meets: one on its command line, these, then its config's."""
SSH_FAILED, NOT_FOUND, BAD_USAGE = 255, (126, 127), 2

_KEEP_ALIVE = ("-oServerAliveInterval=10", "-oServerAliveCountMax=3")
"""With these, ssh ends by itself if the command is killed while the network is away."""
_UNINTERRUPTED = ("/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh")
"""ssh shares our terminal, for its prompts. But after Ctrl-C it is needed to cancel the job."""
_STREAMGRID = """sh -c 'PATH=$PATH:$HOME/.local/bin; exec streamgrid "$@"' sh"""
_DEFAULT_PORTS = "7420-7429"
_AUTHORITY = re.compile(
    r"(?:(?P<user>\w[\w.@+\\-]*)@)?"
    r"(?:(?P<host>\w[\w.+-]*)|\[(?P<ipv6>[0-9A-Fa-f:][0-9A-Fa-f:.]*(?:%[\w.-]+)?)\])"
    r"(?::(?P<port>[0-9]{1,5}))?"
)
_NEEDS_ASKING = re.compile(r"Permission denied|Host key verification failed|authentication fail")
_HARMLESS = "Warning: Permanently added"
_LOGIN_TIMEOUT, _SLOW_LOGIN = 150.0, 3.0
_TIME_TO_EXIT, _TIME_FOR_LAST_WORDS = 3.0, 0.1
_KEPT_COMPLAINTS = 4096
_HOW_TO_INSTALL = (
    "install this version there with `pip install .` in a checkout, or with `pip install git+URL` "
    "and the address of its repository (the streamgrid on PyPI is another project); if it is "
    "there already, name it with --remote-streamgrid"
)


class Login(NamedTuple):
    host: str
    user: str | None = None
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Admits nothing that ssh could take for an option, or a ProxyCommand's shell for code."""
        if text.startswith("-") or text.rpartition("@")[2].startswith("-"):
            raise ValueError("has a host or a user that begins with a dash")
        if text.endswith(":"):
            raise ValueError("has a colon after its host, but no port")
        if not (parts := _AUTHORITY.fullmatch(text)):
            raise ValueError("has no host, or one that cannot be read")
        if (port := int(parts["port"]) if parts["port"] else None) is not None and not _is_port(
            port
        ):
            raise ValueError("has a port that is not from 1 to 65535")
        return cls(parts["host"] or parts["ipv6"], parts["user"], port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return (
            (f"{self.user}@" if self.user else "") + host + (f":{self.port}" if self.port else "")
        )


class SshOptions(NamedTuple):
    """Each is text, as a flag would have it. The default is in a variable, if that is set."""

    command: str | None = None
    streamgrid: str | None = None
    ports: str | None = None

    def words(self) -> list[str]:
        text = self.command or os.environ.get("STREAMGRID_SSH") or "ssh"
        try:
            program, *options = shlex.split(text)
        except ValueError:
            raise ConfigError(f'cannot read the ssh command "{text}"; check its quotes') from None
        if not shutil.which(program := os.path.expanduser(program)):
            raise ConfigError(f'there is no program "{program}"; install it, or pass another --ssh')
        return [program, *options]

    def remote_command(self) -> str:
        return f"{self.streamgrid or os.environ.get('STREAMGRID_REMOTE') or _STREAMGRID} serve-ssh"

    def port_numbers(self) -> tuple[int, ...]:
        """None at all rules out direct connections."""
        text = self.ports or os.environ.get("STREAMGRID_SSH_PORTS") or _DEFAULT_PORTS
        ports: list[int] = []
        for part in text.split(",") if text != "none" else ():
            span = re.fullmatch(r" *([0-9]{1,5})(?:-([0-9]{1,5}))? *", part)
            first, last = (int(span[1]), int(span[2] or span[1])) if span else (0, 0)
            if not (_is_port(first) and _is_port(last) and first <= last):
                raise ConfigError(f'"{text}" is not a list of ports; write 443,7420-7429 or none')
            ports += range(first, last + 1)
        return tuple(dict.fromkeys(ports))


def _is_port(number: int) -> bool:
    return 0 < number < 2**16


class Ssh:
    """Logs in to one host, as often as need be. The first login begins as the block is entered.

    Hosts that share a `terminal` first try without prompts, and then take turns to ask.
    """

    def __init__(self, login: Login, options: SshOptions, terminal: asyncio.Lock | None) -> None:
        self.login = login
        self._words = options.words()
        self._remote_command = options.remote_command()
        self._is_openssh = any(os.path.basename(word) == "ssh" for word in self._words)
        self._terminal = terminal if self._is_openssh else None
        self._first: _Process | None = None

    def __enter__(self) -> Self:
        self._first = self._start(may_ask=not self._terminal, is_first=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._first:
            self._first.kill()

    @asynccontextmanager
    async def session(self, output: Callable[[str], None]) -> AsyncIterator[Pipes]:
        """Yields once streamgrid has answered. Any ConnectError is given the cause from ssh.

        It is a RejectedError if the host is there, and trying again soon is of no use.
        """
        first, self._first = self._first, None
        async with AsyncExitStack() as stack:
            try:
                process = first or self._start(may_ask=not self._terminal)
                pipes = await stack.enter_async_context(process.greeted(output if first else None))
            except RejectedError as error:
                if not (self._terminal and _NEEDS_ASKING.search(str(error))):
                    raise
                async with self._terminal:
                    asking = self._start(may_ask=True, is_first=bool(first))
                    pipes = await stack.enter_async_context(asking.greeted(output))
            yield pipes

    async def host_name(self) -> str:
        """The name that the user's ssh config gives the host, which may be an alias."""
        if not self._is_openssh:
            return self.login.host
        process = _Process(self._command("-G"))
        try:
            settings = await process.all_output()
        finally:
            process.kill()
        found = re.search(r"^hostname (\S+)", settings, re.MULTILINE)
        return found[1] if found else self.login.host

    def _start(self, *, may_ask: bool, is_first: bool = False) -> "_Process":
        options = [*FOR_ONE_COMMAND, *_KEEP_ALIVE]
        if not may_ask:
            options.append("-oBatchMode=yes")
        if not is_first:  # a shared connection may be the very one that has died
            options.append("-oControlPath=none")
        return _Process([*_UNINTERRUPTED, *self._command(*options), self._remote_command])

    def _command(self, *options: str) -> list[str]:
        """Any other program gets only what rsync would give it."""
        host, user, port = self.login
        words = [
            *self._words,
            *(("-l", user) if user else ()),
            *(("-p", str(port)) if port else ()),
        ]
        return [*words, *options, "--", host] if self._is_openssh else [*words, host]


class _Process:
    """It is started without the event loop's help, so that it runs while we import."""

    def __init__(self, command: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        self._process = process = subprocess.Popen(
            command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=plain_environment()
        )
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self._pipes = Pipes(self._stdout.fileno(), self._stdin.fileno())
        self._complaints = self._printed = b""

    def kill(self) -> None:
        with self._process:
            self._process.kill()

    async def all_output(self) -> str:
        lines = []
        with suppress(ConnectError):
            while True:
                lines.append(await self._pipes.read_line())
        return b"".join(lines).decode(errors="replace")

    @asynccontextmanager
    async def greeted(self, output: Callable[[str], None] | None) -> AsyncIterator[Pipes]:
        """If the login is slow, `output` gets what ssh has said, which may be what to do."""
        listening, is_greeted = asyncio.create_task(self._listen()), False
        try:
            await self._await_greeting(output)
            is_greeted, self._complaints = True, b""
            yield self._pipes
        except ConnectError:
            if not self._pipes.has_ended:
                is_greeted = False  # a silent ssh is not waited for
                raise
            await self._end(_TIME_TO_EXIT)
            await asyncio.wait([listening], timeout=_TIME_FOR_LAST_WORDS)
            if is_greeted:
                raise ConnectError(_last_line(self._complaints) or "ssh has ended") from None
            raise self._failure() from None
        finally:
            try:
                await self._end(_TIME_TO_EXIT if is_greeted else 0.0)
            finally:
                listening.cancel()
                await asyncio.wait([listening])
                self.kill()

    async def _await_greeting(self, output: Callable[[str], None] | None) -> None:
        def show_complaints() -> None:
            if output and (text := self._complaints.decode(errors="replace").strip()):
                output(text.replace("\r", ""))

        showing = asyncio.get_running_loop().call_later(_SLOW_LOGIN, show_complaints)
        try:
            async with asyncio.timeout(_LOGIN_TIMEOUT):
                while not (line := bytes(await self._pipes.read_line())).startswith(GREETING):
                    self._printed = line.strip()[:_KEPT_COMPLAINTS] or self._printed
        except TimeoutError:
            raise ConnectError(f"no answer in {_LOGIN_TIMEOUT:g} s") from None
        finally:
            showing.cancel()
        theirs = line.removeprefix(GREETING).strip().decode(errors="replace")
        if theirs != str(VERSION):
            raise ProtocolError(
                f"its streamgrid speaks protocol {theirs:.20}, and this one {VERSION}; "
                + _HOW_TO_INSTALL
            )

    async def _listen(self) -> None:
        os.set_blocking(self._stderr.fileno(), False)
        while more := await read_some(self._stderr.fileno()):
            self._complaints = (self._complaints + more)[-_KEPT_COMPLAINTS:]

    async def _end(self, patience: float) -> None:
        """The far end stops at the end of its input, and ssh exits once it has."""
        self._stdin.close()
        self._stdout.close()
        for seconds in (patience, _TIME_TO_EXIT):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await asyncio.to_thread(self._process.wait)
                return
            self._process.terminate()  # unlike a kill, this lets it restore the terminal

    def _failure(self) -> ConnectError:
        status = self._process.returncode
        complaint = _last_line(self._complaints) or _last_line(self._printed)  # as nologin's
        if status is None or status < 0 or status == SSH_FAILED:
            is_refusal = _NEEDS_ASKING.search(complaint)
            return (RejectedError if is_refusal else ConnectError)(complaint or "ssh has ended")
        if status in NOT_FOUND or "No module named streamgrid" in complaint:
            return RejectedError(f"streamgrid is missing there ({complaint}); {_HOW_TO_INSTALL}")
        if status == BAD_USAGE and "serve-ssh" in complaint:
            return RejectedError(f"its streamgrid is too old; {_HOW_TO_INSTALL}")
        cause = complaint or f"status {status}"
        return RejectedError(f"streamgrid did not start there ({cause}); {_HOW_TO_INSTALL}")


def _last_line(text: bytes) -> str:
    """A login may print anything before the error that matters."""
    lines = text.decode(errors="replace").strip().splitlines()
    return next((each for each in reversed(lines) if not each.startswith(_HARMLESS)), "")
