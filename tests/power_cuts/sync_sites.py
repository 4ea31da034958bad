"""Finds the places in the package that sync, by the names that they use."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

import streamgrid

_PACKAGE = Path(streamgrid.__file__).parent
_SYNC = re.compile(r"\b_?(f|fdata)?sync(_file|_file_system|_folders?)?\b")
_EXEMPT = "_blocking(AsyncClient.sync)", "os.sync()"
"""The first is the command of that name, and Linux never comes to the second."""


class Site(NamedTuple):
    path: Path
    call: ast.Call

    @property
    def lines(self):
        numbers = range(self.call.lineno, self.call.end_lineno + 1)
        return frozenset((str(self.path), number) for number in numbers)

    def __str__(self):
        return f"{self.path.relative_to(_PACKAGE)}:{self.call.lineno}: {ast.unparse(self.call)}"


def sync_sites():
    """Yields each call of a function that is named as a sync, or that hands one to a thread."""
    for path in sorted(_PACKAGE.rglob("*.py")):
        if _SYNC.search(source := path.read_text("utf-8")):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and any(map(_is_sync, [node.func, *node.args])):
                    yield from [Site(path, node)] * (ast.unparse(node) not in _EXEMPT)


def _is_sync(node):
    return _SYNC.fullmatch(getattr(node, "id", None) or getattr(node, "attr", ""))
