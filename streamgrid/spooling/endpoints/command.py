"""A command as the first or the last task of a job."""

import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from subprocess import PIPE
from textwrap import indent
from typing import IO

from streamgrid import user_commands
from streamgrid.errors import TaskError
from streamgrid.files.permissions import PRIVATE
from streamgrid.spooling.endpoints import LIVE_BUFFER, Endpoint, EndpointHost, spawn
from streamgrid.spooling.protocol import BLOCK
from streamgrid.units import format_size
from streamgrid.user_commands import Silence

MAX_OUTPUT = 2**20
_PIPE_SIZE = 2**20
_OUTPUT_IN_AN_ERROR = 2000
_LOOK_EVERY = 0.5
_KEEP_OPEN = sys.executable, "-ISc", "import select; p = select.poll(); p.register(1, 0); p.poll()"


class Command(Endpoint):
    """As a sink, the command sees the end of its input only if the job has sent it everything.

    The death of this process would close the pipe. So a *keeper* process, in a session of its own,
    holds the pipe open for as long as anything could read it.
    """

    name = "its command"
    access = PRIVATE
    """A command's output is private, since nothing says what the command has read."""

    def __init__(
        self,
        command: Sequence[str],
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        title: str | None = None,
        may_prompt: bool = False,
    ) -> None:
        """With `may_prompt`, the command's stderr is shown unchanged until its data begins."""
        self._may_prompt = may_prompt
        self._program = user_commands.Program(command, cwd, env or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._keeper: subprocess.Popen[bytes] | None = None
        self._stderr = user_commands.Stderr(title or f'"{command[0]}"')
        self._stdout = bytearray()
        self._stdout_size = 0
        self._exited = threading.Event()
        self._problem: str | None = None
        self._is_spent = self._has_all_input = False
        self._silence = Silence()

    def start(self, host: EndpointHost, *, is_sink: bool) -> None:
        self._host, self._is_sink = host, is_sink
        self._outlet, self._inlet = user_commands.open_pipe(
            LIVE_BUFFER if self.is_live else _PIPE_SIZE
        )
        if is_sink:
            self._keeper = user_commands.Program(_KEEP_OPEN, None, {}).start(
                stdout=self._inlet, stderr=subprocess.DEVNULL, start_new_session=True
            )
            self._process = self._program.start(stdin=self._outlet, stdout=PIPE, stderr=PIPE)
            os.set_blocking(self._inlet, False)  # so that each byte that it takes is counted
        else:
            self._process = self._program.start(stdout=self._inlet, stderr=PIPE)
            os.close(self._inlet)
        spawn(self._watch, self._process)
        spawn(self._time_silence)

    def read(self) -> bytes:
        """A failed command's output is read to its end, even if a child keeps the pipe open."""
        while not self._is_spent:
            self._is_spent = bool(self._problem)
            if select.select([self._outlet], [], [], 0 if self._is_spent else _LOOK_EVERY)[0]:
                self._may_prompt = False
                data = os.read(self._outlet, _PIPE_SIZE if self._is_spent else BLOCK)
                self._silence.piped += len(data)
                return data
        return b""

    def write(self, data: bytes) -> None:
        """We keep the pipe's read end too, to see whether the command leaves input unread."""
        rest = memoryview(data)
        while rest:
            try:
                written = os.write(self._inlet, rest)
            except BlockingIOError:
                select.select([], [self._inlet], [])
            else:
                self._silence.piped += written
                rest = rest[written:]
        if self._exited.is_set():
            self._check_all_taken()

    def finish(self) -> bytes:
        if self._keeper:
            self._keeper.kill()
            self._keeper.wait()
            os.close(self._inlet)
            self._has_all_input = True
        self._exited.wait()
        if self._problem:
            raise TaskError(self._problem)
        self._check_all_taken()
        if self._stdout_size > MAX_OUTPUT:
            self._host.warn(f"its result has only the last {format_size(MAX_OUTPUT)} of the output")
        return bytes(self._stdout)

    def abort(self) -> None:
        if self._process and self._process.returncode is None:
            user_commands.end_tree(self._process.pid)

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        readers = [spawn(_drain, process.stderr, self._take_stderr)]
        if self._is_sink:
            readers.append(spawn(_drain, process.stdout, self._take_stdout))
        code = process.wait()
        for reader in readers:  # a child of a sink's command may still be working on the data
            reader.join(None if self._is_sink and not code else user_commands.READ_AFTER_EXIT)
        if code:
            self._problem = self._stderr.explain(code)
            if printed := self._stdout[-_OUTPUT_IN_AN_ERROR:].decode(errors="replace").strip():
                self._problem += f"\nits stdout ends:\n{indent(printed, '  ')}"
            if self._is_sink:
                self._host.fail(self._problem)
        self._exited.set()
        try:
            self._check_all_taken()
        except TaskError as error:  # a write may be waiting for room that will never come
            self._host.fail(str(error))

    def _time_silence(self) -> None:
        while not self._exited.wait(Silence.LOOK_EVERY):
            in_pipe = user_commands.unread_in(self._outlet)
            if self._is_sink:
                unread, is_its_turn = in_pipe, in_pipe > 0 or self._has_all_input
            else:
                unread, is_its_turn = 0, in_pipe == 0
            self._host.note_silence(self._silence.measure(unread=unread, is_its_turn=is_its_turn))
        self._host.note_silence(0)

    def _check_all_taken(self) -> None:
        if self._is_sink and not self._problem:
            self._stderr.check_all_taken(self._outlet)

    def _take_stderr(self, data: bytes) -> None:
        self._silence.piped += len(data)
        lines = self._stderr.feed(data)
        with suppress(OSError):
            if self._may_prompt:
                os.write(2, data)
                return
            for line in lines:
                self._host.output(line)

    def _take_stdout(self, data: bytes) -> None:
        self._silence.piped += len(data)
        self._stdout_size += len(data)
        self._stdout += data
        del self._stdout[:-MAX_OUTPUT]


def _drain(pipe: IO[bytes], take: Callable[[bytes], None]) -> None:
    with pipe:
        while data := os.read(pipe.fileno(), BLOCK):
            take(data)
    take(b"")
