"""The files that the options of built-in tasks name, as the coordinator and runners check them."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from streamgrid.errors import ProtocolError, listing
from streamgrid.files import sqlite_url
from streamgrid.pipeline.task_types import SQL_WRITE
from streamgrid.protocol import value_codec
from streamgrid.protocol.grants import lies_in
from streamgrid.protocol.job_spec import TaskSpec

FOR_LIBRARIES = ("ca_file", "cert_file", "key_file")
"""A connector hands these to a library, which opens them by name."""
_READ = {
    "file.read": ("path", "rotated"),
    "folder.read": ("path",),
    "http.listen": ("cert_file", "key_file"),
    **dict.fromkeys(("mqtt.read", "mqtt.write", "kafka.read", "kafka.write"), FOR_LIBRARIES),
    **dict.fromkeys((SQL_WRITE, "http.write"), FOR_LIBRARIES),
}
_WRITTEN = {"file.write": ("path",), "folder.read": ("receipts",), "folder.write": ("path",)}


class NamedFile(NamedTuple):
    option: str
    path: str
    writes: bool


def named_files(uses: str, options: Mapping[str, Any]) -> Iterator[NamedFile]:
    """Leaves out what is empty or not yet text, such as a secret."""
    if uses == SQL_WRITE and (database := sqlite_url.path_in(options.get("url"))):
        yield NamedFile("url", database, writes=True)
    written = _WRITTEN.get(uses, ())
    for option in (*_READ.get(uses, ()), *written):
        if (path := options.get(option)) and isinstance(path, str):
            if option == "rotated":
                path = posixpath.join(posixpath.dirname(str(options.get("path"))), path)
            yield NamedFile(option, path, option in written or bool(options.get("remove_source")))


def options_of(task: TaskSpec) -> dict[str, Any]:
    """Raises ProtocolError."""
    if not isinstance(options := value_codec.decode(task.options), dict):
        raise ProtocolError("a task's options are not a mapping")
    return options


def beyond_roots(task: TaskSpec, roots: Sequence[str]) -> str | None:
    """What to say of a task that names a file outside its worker's roots."""
    for option, path, _ in named_files(task.uses, options_of(task)) if roots else ():
        if path.startswith("/") and not lies_in(path, roots):
            return (
                f'has {path!r} for its {option}, but worker "{task.worker}" keeps to its --root '
                f"folders: {listing(roots)}"
            )
    return None
