"""The arguments that a task is called with, and the files that they name."""

import asyncio
import os
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from streamgrid.api import TaskDefinition, TaskError
from streamgrid.api.options import PathUse, complaint
from streamgrid.child_process import RESTRICTED
from streamgrid.errors import StreamgridError, cause_of, printable
from streamgrid.files import sqlite_url
from streamgrid.files.confinement import Confinement, OutsideError, path_of
from streamgrid.pipeline import secrets
from streamgrid.pipeline.named_files import FOR_LIBRARIES, named_files
from streamgrid.pipeline.task_types import SQL_WRITE
from streamgrid.protocol import value_codec
from streamgrid.protocol.assignments import FileInUse, Order


def secret_in(order: Order, name: str) -> str:
    if name not in order.secrets:
        variable = (
            "since a worker with --allow or --root reads no environment variable"
            if RESTRICTED in os.environ
            else "or that environment variable"
        )
        raise TaskError(
            f'its worker has no secret "{name}"; give it a file of that name in its '
            f"--secrets-dir, {variable}"
        )
    return order.secrets[name]


def arguments_for(definition: TaskDefinition, order: Order) -> dict[str, Any]:
    written = value_codec.decode(order.spec.options)
    given = secrets.fill_secrets(written, definition.options, partial(secret_in, order))
    given |= {name: value_codec.decode(result) for name, result in order.arguments.items()}
    is_sqlite = order.spec.uses == SQL_WRITE and sqlite_url.path_in(given.get("url"))
    if is_sqlite and given["url"] != written.get("url"):
        raise TaskError("its url names a file, so it cannot be a secret or a result; write it out")
    try:
        return definition.options.convert(given)
    except ValueError as invalid:
        error = invalid.errors()[0]  # type: ignore[attr-defined]  # pydantic's, not imported here
        option = error["loc"][0]
        source = f' from task "{order.spec.needs[option]}"' if option in order.spec.needs else ""
        is_secret = option in written and written[option] != given[option]
        value = "a secret" if is_secret else f"{error['input']!r:.80}"
        raise TaskError(f'option "{option}" got {value}{source}: {complaint(error)}') from None


async def confine(
    uses: str, arguments: dict[str, Any], confinement: Confinement, held: ExitStack
) -> dict[str, Any]:
    """Refuses a file that is out of bounds. One that a library is to open is opened here first."""
    arguments = dict(arguments)
    for option, path, writes in named_files(uses, arguments) if confinement.is_confined else ():
        try:
            await asyncio.to_thread(confinement.resolve, path, writes=writes)
            if option in FOR_LIBRARIES and os.path.isabs(path):
                descriptor = await asyncio.to_thread(confinement.open_file, path)
                held.callback(os.close, descriptor)
                arguments[option] = str(path_of(descriptor))
        except OutsideError:
            raise
        except OSError as error:
            raise StreamgridError(f"{option}: cannot use {path}: {cause_of(error)}") from None
    return arguments


async def files_in_use(definition: TaskDefinition, arguments: dict[str, Any]) -> list[FileInUse]:
    """Lets the coordinator spot an output that is an input, across links and shared disks."""
    files = []
    for option, path in arguments.items():
        if use := definition.options.path_use(option):
            with suppress(OSError, ValueError):  # the task says best why it cannot use the file
                status = await asyncio.to_thread(os.stat, path)
                identity = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                files.append(FileInUse(printable(str(path)), str(identity), use is PathUse.WRITE))
    return files
