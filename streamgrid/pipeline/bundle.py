"""The modules and included files beside a pipeline, packed into one blob that its hash names."""

import fnmatch
import glob
import hashlib
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Self

import msgspec

from streamgrid.errors import ConfigError, ProtocolError, cause_of
from streamgrid.pipeline.imports import files_needed

if TYPE_CHECKING:
    from streamgrid.pipeline.yaml.document import Document

MAX_SIZE = 8 * 2**20
MAX_FILES = 2000
MAX_PATH = 255
_MAX_PACKED = MAX_SIZE + MAX_FILES * (MAX_PATH + 16)
_RESERVED = sys.stdlib_module_names | {"streamgrid"}
_import_lock = threading.Lock()


@dataclass(frozen=True)
class Bundle:
    data: bytes

    @classmethod
    def collect(
        cls,
        folder: Path,
        modules: Collection[str],
        included: Collection[Path] = (),
        *,
        only_imported: bool = False,
    ) -> Self | None:
        """Packs what is `included`, and the Python files in `folder` if it has any of `modules`.

        With `only_imported`, those are just the modules and whatever they import from there.
        """
        stems = [folder.joinpath(*module.split(".")) for module in modules if _is_module(module)]
        own = [stem for stem in stems if os.path.isfile(f"{stem}.py") or os.path.isdir(stem)]
        if not (own or included):
            return None
        on_the_way = {parent for stem in own for parent in stem.parents}
        code = files_needed(folder, modules) if only_imported else _python_files(folder, on_the_way)
        files, size = dict[str, bytes](), 0
        try:
            for path in chain(code if own else (), included):
                name = path.relative_to(folder).as_posix()
                if name in files or _is_reserved(name):
                    continue
                size += path.stat().st_size
                if size > MAX_SIZE or len(files) == MAX_FILES:
                    raise _too_much(folder, f"{MAX_FILES} files and {MAX_SIZE} bytes")
                files[name.encode().decode()] = path.read_bytes()
        except UnicodeError:
            raise ConfigError(f"the name {name!a} is not UTF-8; rename that file") from None
        except OSError as error:
            raise ConfigError(f"cannot read {error.filename}: {cause_of(error)}") from None
        if limit := _limit_passed(files):
            raise _too_much(folder, limit)
        return cls(msgspec.msgpack.encode(files, order="sorted"))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def files(self) -> dict[str, bytes]:
        """Raises ProtocolError unless the files stay within one folder, and within the limits."""
        if len(self.data) > _MAX_PACKED:
            raise ProtocolError(f"the bundle of modules is over the limit of {MAX_SIZE} bytes")
        try:
            files = msgspec.msgpack.decode(self.data, type=dict[str, bytes])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ProtocolError(f"the bundle of modules is damaged: {error}") from None
        if limit := _limit_passed(files):
            raise ProtocolError(f"the bundle of modules is over the limit of {limit}")
        for name in files:
            if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
                raise ProtocolError(f"the bundle holds {name!r}, which is no path inside it")
        return files

    def check(self) -> None:
        """Raises what `unpack` would, without touching the disk."""
        _ = self.files

    def unpack(self, directory: Path) -> None:
        for name, source in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(source)

    @contextmanager
    def importable(self) -> Iterator[Path]:
        """Lets this process import exactly what would be shipped, and forget it afterwards.

        Yields the directory that the modules then seem to come from.
        """
        roots = {_root(name) for name in self.files if name.endswith(".py")} - {"__main__"}

        def evict() -> dict[str, object]:
            names = [name for name in list(sys.modules) if name.partition(".")[0] in roots]
            return {name: sys.modules.pop(name) for name in names}

        with _import_lock, tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
            self.unpack(Path(directory))
            hidden = evict()
            sys.path.insert(0, directory)
            importlib.invalidate_caches()
            try:
                yield Path(directory)
            finally:
                sys.path.remove(directory)
                sys.path_importer_cache.pop(directory, None)
                evict()
                sys.modules.update(hidden)  # type: ignore[arg-type]


def _is_reserved(name: str) -> bool:
    """Whether the file would shadow a module that the runner itself depends on."""
    return name.endswith(".py") and _root(name) in _RESERVED


def _root(name: str) -> str:
    return name.removesuffix(".py").partition("/")[0]


def _limit_passed(files: Mapping[str, bytes]) -> str | None:
    if len(files) > MAX_FILES or sum(map(len, files.values())) > MAX_SIZE:
        return f"{MAX_FILES} files and {MAX_SIZE} bytes"
    folders: set[str] = set()
    for name in files:
        if len(name.encode()) > MAX_PATH:
            return f"{MAX_PATH} bytes for a path, at {name!r:.80}"
        folders.update(name[:at] for at, letter in enumerate(name) if letter == "/")
        if len(folders) > MAX_FILES:
            return f"{MAX_FILES} folders"
    return None


def _too_much(folder: Path, limit: str) -> ConfigError:
    return ConfigError(
        f"the Python files and included files in {folder} are over the limit of {limit}; "
        "move the pipeline and its modules to their own folder, and put large files on the workers"
    )


def _is_module(name: str) -> bool:
    return all(map(str.isidentifier, name.split(".")))


def _python_files(folder: Path, on_the_way: Collection[Path], *above: Path) -> Iterator[Path]:
    """Skips what cannot be imported, dot-files included, and never wanders through data."""
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    entries = sorted(folder.iterdir())
    if folder not in on_the_way and (
        folder / "pyvenv.cfg" in entries or not any(entry.suffix == ".py" for entry in entries)
    ):
        return
    for entry in entries:
        if entry.suffix == ".py" and entry.stem.isidentifier() and entry.is_file():
            yield entry
        elif entry.name.isidentifier() and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):
            yield from _python_files(entry, on_the_way, *above, real)


def included(document: "Document", folder: Path, patterns: Sequence[str]) -> list[Path]:
    """Finds the files that a pipeline's `include` names. Raises ConfigError."""
    found: dict[Path, None] = {}
    for index, pattern in enumerate(patterns):
        if not pattern or pattern.startswith(("/", "~")) or ".." in PurePosixPath(pattern).parts:
            problem = "is not inside the pipeline's folder; copy or link it there"
        elif not (names := _names(folder, pattern)):
            problem = f"matches no file in {folder}"
        elif hiding := next(filter(_is_reserved, names), None):
            problem = f"would put {hiding} in place of a module that streamgrid needs; rename it"
        else:
            found |= dict.fromkeys(folder / name for name in names)
            continue
        document.complain(("include", index), f'include "{pattern}" {problem}')
    document.raise_problems()
    return list(found)


def _names(folder: Path, pattern: str) -> list[str]:
    """The files that match the pattern. The search stops once there are too many to ship."""
    parts = (*PurePosixPath(pattern).parts, *(["**"] if pattern.endswith("/") else []))
    is_literal = os.path.lexists(folder / pattern)
    names: dict[str, None] = {}
    try:
        for path in _matches(folder / pattern, ()) if is_literal else _matches(folder, parts):
            names[path.relative_to(folder).as_posix()] = None
            if len(names) > MAX_FILES:
                break
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {cause_of(error)}") from None
    return list(names)


def _matches(path: Path, parts: Sequence[str]) -> Iterator[Path]:
    """Unlike `glob`, this keeps broken links, and raises for a folder that it cannot list."""
    if not parts:
        yield from (each for each in _tree(path) if each.is_file() or not each.exists())
    elif not path.is_dir():
        return
    elif parts[0] == "**":
        for each in filter(Path.is_dir, _tree(path)) if parts[1:] else [path]:
            yield from _matches(each, parts[1:])
    elif glob.has_magic(parts[0]):
        for each in _entries(path, parts[0]):
            yield from _matches(each, parts[1:])
    elif os.path.lexists(path / parts[0]):
        yield from _matches(path / parts[0], parts[1:])


def _tree(path: Path, *above: Path) -> Iterator[Path]:
    """Walks a folder, and follows every link that does not lead back up."""
    if not path.is_dir():
        yield path
        return
    real = path.resolve()
    if not any(each.is_relative_to(real) for each in above):
        yield path
        for entry in _entries(path, "*"):
            yield from _tree(entry, *above, real)


def _entries(folder: Path, pattern: str) -> Iterator[Path]:
    """As in a shell, no wildcard matches a leading dot."""
    for name in sorted(fnmatch.filter(os.listdir(folder), pattern)):
        if name != "__pycache__" and (pattern.startswith(".") or not name.startswith(".")):
            yield folder / name
