"""Runs a command inside a runner, as a filter from a stream of bytes to a stream of bytes.

The command stays in the runner's process group, and so cannot outlive the runner. Its pipes are
real ones, not the event loop's sockets, so that it can open /dev/stdin and /dev/stdout.
"""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import ExitStack, suppress
from io import FileIO

from streamgrid import user_commands
from streamgrid.errors import TaskError
from streamgrid.user_commands import Program, Silence

_BLOCK = 2**18
Take = Callable[[bytes], Awaitable[object]]


async def pipe_through(
    program: Program,
    chunks: AsyncIterable[bytes],
    take: Take,
    note_silence: Callable[[float], None] = lambda _: None,
) -> None:
    """Raises TaskError unless the command reads all and exits with 0. Cancelling ends it."""
    with ExitStack() as pipes:
        run = _Run(program, pipes)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(run.feed(chunks))
                group.create_task(run.drain(take))
                group.create_task(run.watch())
                group.create_task(run.time_silence(note_silence))
        except* Exception as failures:
            raise failures.exceptions[0] from None
        finally:
            note_silence(0.0)
            await run.end()  # first, or the command would take its closing stdin for the real end


class _Run:
    def __init__(self, program: Program, pipes: ExitStack) -> None:
        def pipe() -> tuple[FileIO, FileIO]:
            outlet, inlet = user_commands.open_pipe(_BLOCK)
            return pipes.enter_context(FileIO(outlet)), pipes.enter_context(FileIO(inlet, "w"))

        # We keep both ends of the command's stdin, to see whether it leaves any input unread.
        self._unread, self._stdin = pipe()
        (self._stdout, its_stdout), (self._stderr, its_stderr) = pipe(), pipe()
        with its_stdout, its_stderr:
            self._process = program.start(stdin=self._unread, stdout=its_stdout, stderr=its_stderr)
        for ours in (self._stdin, self._stdout, self._stderr):
            os.set_blocking(ours.fileno(), False)
        self._tail = user_commands.Stderr(f'"{program.command[0]}"')
        self._silence, self._is_taking = Silence(), False
        self._exited, self._drained, self._done = asyncio.Event(), asyncio.Event(), False
        threading.Thread(target=self._reap, args=[asyncio.get_running_loop()], daemon=True).start()

    async def feed(self, chunks: AsyncIterable[bytes]) -> None:
        async for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                written = self._stdin.write(rest) or 0
                self._silence.piped += written
                rest = rest[written:]
                if self._done:
                    self._tail.check_all_taken(self._unread.fileno())
                if rest:
                    await _ready(self._stdin)
        self._stdin.close()

    async def drain(self, take: Take) -> None:
        while data := await _read(self._stdout):
            self._silence.piped += len(data)
            self._is_taking = True
            await take(data)
            self._is_taking = False
        self._drained.set()

    async def time_silence(self, note: Callable[[float], None]) -> None:
        while not (self._exited.is_set() and self._drained.is_set()):
            unread = user_commands.unread_in(self._unread.fileno())
            is_its_turn = (unread > 0 or self._stdin.closed) and not self._is_taking
            note(self._silence.measure(unread=unread, is_its_turn=is_its_turn))
            with suppress(TimeoutError):
                async with asyncio.timeout(Silence.LOOK_EVERY):
                    await self._exited.wait()
                    await self._drained.wait()

    async def watch(self) -> None:
        logging = asyncio.create_task(self._log())
        try:
            await self._exited.wait()
            if not (code := self._process.returncode):
                await self._drained.wait()  # a child of it may still be at work
            await asyncio.wait([logging], timeout=user_commands.READ_AFTER_EXIT)
        finally:
            logging.cancel()
            await asyncio.wait([logging])
        if code:
            raise TaskError(self._tail.explain(code))
        self._done = True
        self._tail.check_all_taken(self._unread.fileno())

    async def end(self) -> None:
        if self._process.returncode is None:
            await asyncio.to_thread(user_commands.end_tree, self._process.pid)

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        self._process.wait()
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._exited.set)

    async def _log(self) -> None:
        while True:
            data = await _read(self._stderr)
            self._silence.piped += len(data)
            sys.stderr.write("".join(f"{line}\n" for line in self._tail.feed(data)))
            if not data:
                return


async def _read(pipe: FileIO) -> bytes:
    """Always yields to the loop, so that a flood of output cannot starve it."""
    await asyncio.sleep(0)
    while (data := pipe.read(_BLOCK)) is None:
        await _ready(pipe)
    return data


async def _ready(pipe: FileIO) -> None:
    loop, ready, is_read = asyncio.get_running_loop(), asyncio.Event(), pipe.readable()
    (loop.add_reader if is_read else loop.add_writer)(pipe.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_reader if is_read else loop.remove_writer)(pipe.fileno())
