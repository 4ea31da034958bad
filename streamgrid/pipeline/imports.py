"""Finds the files in a folder that some modules need, by reading their import statements."""

import ast
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path


def files_needed(folder: Path, modules: Iterable[str]) -> Iterator[Path]:
    """Lists no folder, and runs no code. Raises OSError."""
    queue, seen = [tuple(module.split(".")) for module in modules], set[tuple[str, ...]]()
    for parts in queue:
        if not parts or parts in seen or not all(map(str.isidentifier, parts)):
            continue
        seen.add(parts)
        queue.append(parts[:-1])
        stem = folder.joinpath(*parts)
        for path, package in (stem / "__init__.py", parts), (stem.with_suffix(".py"), parts[:-1]):
            if os.path.isfile(path):
                yield path
                queue += _imports(path.read_bytes(), package)
                break


def _imports(source: bytes, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """All that may be a module, since `from a import b` does not tell."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return  # importing the module says what is wrong with it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            yield (module := (*start, *(node.module.split(".") if node.module else ())))
            yield from ((*module, alias.name) for alias in node.names)
