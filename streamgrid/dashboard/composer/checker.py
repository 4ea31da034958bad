"""Puts a draft through the same loader as `submit`, in a process of its own.

The loader imports the user's modules, which may hang or crash whatever process imports them.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast, get_type_hints

import msgspec

from streamgrid import tasks
from streamgrid.child_process import guarded, running
from streamgrid.client import catalogue
from streamgrid.client.validation import StrPath, load
from streamgrid.errors import ConfigError, ConnectError
from streamgrid.logging_setup import log
from streamgrid.pipeline.bundle import Bundle
from streamgrid.pipeline.loader import Pipeline
from streamgrid.pipeline.secrets import redact
from streamgrid.pipeline.yaml.document import DocumentError, Problem
from streamgrid.pipeline.yaml.variables import names_in
from streamgrid.protocol.job_spec import STDIO
from streamgrid.scheduling import registry
from streamgrid.transport.control_connection import ControlConnection

P = ParamSpec("P")
T = TypeVar("T")

_ADVICE = "a module should do its work in its tasks, and not as it is imported"


class CheckResult(NamedTuple):
    pipeline: Pipeline | None
    problems: list[Problem]


def check(path: StrPath, text: str, variables: dict[str, str], *, local: bool) -> CheckResult:
    try:
        pipeline = load(path, local=local, variables=variables, text=text)
    except DocumentError as error:
        problems = error.problems
    except ConfigError as error:
        problems = [Problem(1, (), str(error))]
    else:
        problems = [
            Problem(1, ("tasks", name), f'task "{name}" uses {task.uses}, which needs a terminal')
            for name, task in pipeline.spec.tasks.items()
            if task.uses in STDIO
        ]
        if not problems:
            return CheckResult(pipeline, [])
    # A message may quote a value, and the environment is where people keep passwords.
    hidden = [os.environ.get(name, "") for name in names_in(text) if name not in variables]
    return CheckResult(
        None, [each._replace(message=redact(each.message, hidden)) for each in problems]
    )


def options_of(uses: str, folder: StrPath, *, scheduler: bool = False) -> dict[str, Any]:
    """The JSON Schema of a type's options. If it is empty, `check` says why."""
    try:
        with ExitStack() as stack:
            if ":" in uses and (bundle := Bundle.collect(Path(folder), [uses.partition(":")[0]])):
                stack.enter_context(bundle.importable())
            if scheduler:
                return catalogue.schema_of(registry.options_of(uses))
            definition = tasks.find(uses)
            return catalogue.schema_of(definition.options) | {"description": definition.summary}
    except ConfigError:
        return {}


class CheckerProcess:
    """A child process that runs `check` and `options_of`."""

    def __init__(self, patience: float = 30) -> None:
        self.patience = patience
        self._turn = asyncio.Lock()
        self._cleanup = AsyncExitStack()
        self._child: ControlConnection | None = None

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Raises ConfigError if the child hangs or crashes. Paths reach it as text."""
        result = get_type_hints(function)["return"]
        async with self._turn:
            child = self._child = self._child or await self._start()
            try:
                child.send_bytes(_encode((function.__name__, args, kwargs)))
                async with asyncio.timeout(self.patience):
                    return cast(T, _decode(await child.receive_bytes(), result))
            except BaseException as error:
                await self.close()
                if isinstance(error, TimeoutError):
                    problem = f"took over {self.patience:g} s"
                elif isinstance(error, ConnectError):
                    problem = "crashed Python"
                else:
                    raise
        raise ConfigError(f"importing your modules {problem}; {_ADVICE}")

    async def restart(self) -> None:
        """The next call goes to a process that has imported nothing yet."""
        async with self._turn:
            await self.close()

    async def close(self) -> None:
        self._child = None
        await self._cleanup.aclose()

    async def _start(self) -> ControlConnection:
        _, streams = await self._cleanup.enter_async_context(running(__name__, log.warning))
        return ControlConnection(*streams)


def _encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=str)


def _decode(data: bytes | bytearray, kind: Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=lambda _, path: Path(path))


async def _serve(sock: socket.socket) -> None:
    parent = await ControlConnection.over(sock)
    functions: dict[str, Callable[..., object]] = {"check": check, "options_of": options_of}
    with suppress(ConnectError):
        while True:
            name, args, kwargs = _decode(await parent.receive_bytes(), Any)
            parent.send_bytes(_encode(functions[name](*args, **kwargs)))


if __name__ == "__main__":
    with guarded() as sockets:
        asyncio.run(_serve(*sockets))
