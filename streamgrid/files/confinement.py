"""Keeps a task within its worker's `--root` folders, and within the grants of a client token.

Whoever may write in a folder can swap links there at any moment, so a path that has been checked is
never simply opened. Its links are resolved, the result is checked, and that result is then opened
one name at a time without following any link. Every call blocks.
"""

import errno
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath, PurePosixPath

from streamgrid.errors import ConfigError, TaskError, listing
from streamgrid.files.durability import closing, ignoring, sync_file

StrPath = str | os.PathLike[str]

_TOP, _DEVICES = PurePosixPath("/"), PurePosixPath("/dev")
_DESCRIPTORS = Path("/proc/self/fd")
_MAX_LINKS = 40
_TO_LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TO_PASS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
"""Opens even a folder that may be entered but not listed."""


class OutsideError(TaskError, PermissionError):
    """A path leads outside what the task may use. The message is the same whatever is there."""


class Confinement:
    """`roots` are real paths. `grants` says of each granted folder whether it may be written."""

    def __init__(self, roots: Sequence[str] = (), grants: Mapping[str, bool] | None = None) -> None:
        self.is_privileged = grants is None
        """The task may set owners, setuid and setgid bits, devices and privileged attributes."""
        self._roots = [PurePosixPath(each) for each in roots]
        self._grants = None if grants is None else {_granted(k): v for k, v in grants.items()}
        self.is_confined = bool(roots) or not (grants is None or grants.get("/"))

    def resolve(self, path: StrPath, *, writes: bool = False) -> str:
        """Returns the real path, which need not exist. Opening that by name is not safe."""
        if not self.is_confined:
            return os.path.realpath(path)
        real = self._follow_links(os.path.join(_start_of(path), path))
        if real is None or not self._allows(real, writes):
            raise self._refusal(path, real, writes)
        return str(real)

    def open_folder(self, path: StrPath, *, writes: bool = False, create: bool = False) -> int:
        """With `create` it makes what is missing, so that the whole path survives a power cut."""
        with self._entered(self.resolve(path, writes=writes or create), create=create) as folder:
            return os.open(".", _TO_LIST, dir_fd=folder)

    def open_file(self, path: StrPath) -> int:
        """Opens a file to read it, without waiting if it is a named pipe."""
        flags = os.O_RDONLY | os.O_NONBLOCK
        if not self.is_confined:
            return os.open(path, flags)
        parent, name = os.path.split(self.resolve(path))
        with self._entered(parent) as folder:
            file = os.open(name or ".", flags | os.O_NOFOLLOW, dir_fd=folder)
        if stat.S_ISBLK(os.fstat(file).st_mode) and not _within(PurePosixPath(parent), [_DEVICES]):
            os.close(file)
            raise OutsideError(f"{path} is a block device, which holds more than its folder does")
        return file

    def status(self, path: StrPath) -> os.stat_result:
        if not self.is_confined:
            return os.stat(path)
        parent, name = os.path.split(self.resolve(path))
        with self._entered(parent) as folder:
            return os.lstat(name or ".", dir_fd=folder)

    @contextmanager
    def scanning(self, path: str) -> Iterator[Iterator[os.DirEntry[str]]]:
        """Like `os.scandir`, but an entry's `path` is of no use."""
        with ExitStack() as stack:
            if self.is_confined:
                descriptor = stack.enter_context(closing(self.open_folder(path)))
                yield stack.enter_context(os.scandir(descriptor))
            else:
                yield stack.enter_context(os.scandir(path))

    @contextmanager
    def writing_in(self, folder: Path) -> Iterator[Path]:
        """Yields a path that stays with this very folder, whatever becomes of the folder's name.

        The caller may add one name to it, and must follow no link that has that name. If the folder
        is missing, so is that path.
        """
        with ExitStack() as stack:
            if self.is_confined:
                try:
                    real = self.resolve(folder, writes=True)
                    folder = path_of(stack.enter_context(self._entered(real)))
                except FileNotFoundError:
                    folder = _DESCRIPTORS / "none"
            yield folder

    def remove_temporary(self, path: str) -> None:
        """Removes a file or a folder of files, but nothing deeper, in case the path is wrong."""
        parent, name = os.path.split(os.path.normpath(path))
        with self._entered(self.resolve(parent, writes=True)) as folder:
            if not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                os.unlink(name, dir_fd=folder)
                return
            with closing(os.open(name, _TO_LIST, dir_fd=folder)) as inner:
                for each in os.listdir(inner):
                    os.unlink(each, dir_fd=inner)
            os.rmdir(name, dir_fd=folder)

    @contextmanager
    def _entered(self, real: str, *, create: bool = False) -> Iterator[int]:
        place, folder = _TOP, os.open(_TOP, _TO_PASS)
        try:
            for name in PurePosixPath(real).parts[1:]:
                place /= name
                if create and self._allows(place, writes=True):
                    _make_lasting(name, folder)
                folder, parent = os.open(name, _TO_PASS, dir_fd=folder), folder
                os.close(parent)
            yield folder
        finally:
            os.close(folder)

    def _follow_links(self, path: str) -> PurePosixPath | None:
        """Returns None for a way that goes outside and turns back, which could test what is there.

        A link that is itself outside may lead anywhere, since no task can have made it.
        """
        place, links = _TOP, 0
        ahead = [(name, False) for name in reversed(path.split("/"))]
        while ahead:
            name, is_trusted = ahead.pop()
            if name == "..":
                if not (is_trusted or self._is_on_the_way(place)):
                    return None
                place = place.parent
            elif (target := _target_of(place / name)) is None:
                place /= name
            elif (links := links + 1) <= _MAX_LINKS:
                is_outside = not self._allows(place, writes=False)
                ahead += ((each, is_outside) for each in reversed(target.split("/")))
                place = _TOP if target.startswith("/") else place
            elif self._allows(place, writes=False):
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                return None
        return place

    def _is_on_the_way(self, place: PurePosixPath) -> bool:
        folders = self._roots if self._grants is None else self._grants
        return self._allows(place, writes=False) or any(place in each.parents for each in folders)

    def _allows(self, place: PurePosixPath, writes: bool) -> bool:
        is_in_roots = not self._roots or _within(place, self._roots)
        return is_in_roots and (self._grants is None or _within(place, self._usable(writes)))

    def _usable(self, writes: bool) -> list[PurePosixPath]:
        return [each for each, may_write in (self._grants or {}).items() if may_write or not writes]

    def _refusal(self, path: StrPath, real: PurePosixPath | None, writes: bool) -> OutsideError:
        granted = self._usable(writes)
        if self._grants is None or (real and _within(real, granted)):
            roots = listing(map(str, self._roots))
            return OutsideError(f"{path} leads outside the worker's --root folders: {roots}")
        folders = listing(map(_described, granted)) or "none"
        use = "write" if writes else "read"
        return OutsideError(f"{path} leads outside the folders that the token may {use}: {folders}")


def path_of(descriptor: int) -> Path:
    """A name for what is open, which no link or rename can turn to anything else."""
    if not _DESCRIPTORS.is_dir():
        raise TaskError(f"under --root or a client token, this task needs Linux's {_DESCRIPTORS}")
    return _DESCRIPTORS / str(descriptor)


def unfollowed(path: StrPath, flags: int) -> int:
    """An `opener` that takes only a regular file that is no link. A new one is private."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError("it is not a regular file")
    return descriptor


def real_roots(folders: Sequence[Path]) -> tuple[str, ...]:
    """The real paths of a worker's `--root` folders. Raises ConfigError."""
    roots = [folder.resolve() for folder in folders]
    for folder in folders:
        if not folder.is_dir():
            raise ConfigError(f"--root {folder} is not a folder; create it")
        for link in filter(Path.is_symlink, (folder, *folder.parents)):
            if _within(link.parent.resolve(), roots):
                raise ConfigError(
                    f"--root {folder} depends on the link {link}, which a job could replace since "
                    "it is in another root; name the folder that it leads to"
                )
    return tuple(map(str, roots))


def _granted(folder: str) -> PurePosixPath:
    """Only a link in / itself is followed. Any other could be the work of another grant."""
    place = PurePosixPath(folder)
    if len(place.parts) > 1 and (target := _target_of(_TOP / place.parts[1])):
        return PurePosixPath(os.path.normpath(_TOP.joinpath(target, *place.parts[2:])))
    return place


def _start_of(path: StrPath) -> str:
    return "" if os.path.isabs(path) else os.getcwd()


def _described(granted: PurePosixPath) -> str:
    is_real = os.path.realpath(granted) == str(granted)
    return str(granted) if is_real else f"{granted} (void, since its path has a symbolic link)"


def _within(place: PurePath, folders: Sequence[PurePath]) -> bool:
    return any(map(place.is_relative_to, folders))


def _target_of(link: PurePosixPath) -> str | None:
    with suppress(OSError):
        return os.readlink(link)
    return None


def _make_lasting(name: str, parent: int) -> None:
    """A folder that exists is synced too, since its maker may have been killed before it could."""
    try:
        os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        with suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
    unsupported = errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EPERM, errno.EROFS
    with ignoring(*unsupported), closing(os.open(".", _TO_LIST, dir_fd=parent)) as folder:
        sync_file(folder)


UNCONFINED = Confinement()
