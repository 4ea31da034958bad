"""A file's mode, time, owner and extended attributes, which include its ACLs. Every call blocks.

Users and groups go by their names, and by their numbers where the other machine lacks the name.
"""

import errno
import grp
import os
import pwd
import stat
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from streamgrid.files.durability import ignoring
from streamgrid.tasks.folder.listxattrat import surely_has_none
from streamgrid.tasks.folder.messages import Entry, Names, Xattrs

_REFUSED = errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS
"""The errors of a file system that lacks the feature, or of a user who may not use it."""
_ACLS = _ACCESS_ACL, _DEFAULT_ACL = b"system.posix_acl_access", b"system.posix_acl_default"
_FOR_ANYONE, _FOR_ROOT = (b"user.", *_ACLS), (b"user.", b"trusted.", b"security.", *_ACLS)
_MACHINES_OWN = b"security.selinux"
_ACL_HEADER, _ACL_ENTRY = 4, struct.Struct("<HHI")
_NAMED_USER, _NAMED_GROUP = 2, 8
_UNCHANGED = -1
_LATEST = 2**63 - 1


def describe(status: os.stat_result, file: int, name: bytes | None = None) -> Entry:
    """Describes what has `name` in the folder `file`, or with no name, `file` itself."""
    mode, mtime = status.st_mode, status.st_mtime_ns
    if not -_LATEST < mtime < _LATEST:
        mtime = _LATEST if mtime > 0 else -_LATEST
    size = status.st_size if stat.S_ISREG(mode) else status.st_rdev
    xattrs = _read_xattrs(file, name, _FOR_ROOT)
    entry = Entry(name or b"", mode, size, mtime, status.st_uid, status.st_gid, xattrs)
    if name and stat.S_ISLNK(mode):
        entry.target = os.readlink(name, dir_fd=file)
    return entry


class Introductions:
    """The sender's side: it names each user and group once."""

    def __init__(self) -> None:
        self._users, self._groups = {0}, {0}

    def needed_for(self, entries: list[Entry]) -> list[Names]:
        users, groups = {each.owner for each in entries}, {each.group for each in entries}
        for acl in (each.xattrs.get(key) for each in entries if each.xattrs for key in _ACLS):
            for tag, _, number in _acl_entries(acl or b""):
                if tag in (_NAMED_USER, _NAMED_GROUP):
                    (users if tag == _NAMED_USER else groups).add(number)
        if users <= self._users and groups <= self._groups:
            return []
        return [
            Names(
                _named(users, self._users, pwd.getpwuid), _named(groups, self._groups, grp.getgrgid)
            )
        ]


class Restorer:
    """The receiver's side. One that is not privileged gives away nothing of its user's."""

    def __init__(self, *, is_privileged: bool) -> None:
        self._is_privileged = is_privileged
        self.is_root = is_privileged and os.geteuid() == 0
        self._own_user, self._own_groups = os.geteuid(), {os.getegid(), *os.getgroups()}
        self._namespaces = _FOR_ROOT if self.is_root else _FOR_ANYONE
        self._users: dict[int, int] = {}
        self._groups: dict[int, int] = {}

    def learn(self, names: Names) -> None:
        for number, name in names.users.items():
            with suppress(KeyError, ValueError):
                self._users[number] = pwd.getpwnam(os.fsdecode(name)).pw_uid
        for number, name in names.groups.items():
            with suppress(KeyError, ValueError):
                self._groups[number] = grp.getgrnam(os.fsdecode(name)).gr_gid

    def localise(self, entry: Entry) -> None:
        """Puts the entry in this machine's terms, and leaves out what may not be set here."""
        entry.owner = self._users.get(entry.owner, entry.owner)
        entry.group = self._groups.get(entry.group, entry.group)
        if not self.is_root:
            if not (self._is_privileged and entry.owner == self._own_user):
                entry.owner, entry.mode = _UNCHANGED, _without(stat.S_ISUID, entry.mode)
            if not (self._is_privileged and entry.group in self._own_groups):
                entry.group, entry.mode = _UNCHANGED, _without(stat.S_ISGID, entry.mode)
        if entry.xattrs:
            kept = (each for each in entry.xattrs.items() if _is_kept(each[0], self._namespaces))
            entry.xattrs = {k: self._local_acl(v) if k in _ACLS else v for k, v in kept} or None

    def are_set(
        self, entry: Entry, status: os.stat_result, file: int, name: bytes | None = None
    ) -> bool:
        """Whether a file has all of the entry's attributes, its time apart."""
        return (
            entry.mode == status.st_mode
            and _has_owner(entry, status)
            and entry.xattrs == _read_xattrs(file, name, self._namespaces)
        )

    def apply(self, entry: Entry, file: int, name: bytes | None = None) -> None:
        """Sets them on what has `name` in the folder `file`, or with no name, on `file` itself."""
        mode = entry.mode
        target, how = (name, {"dir_fd": file, "follow_symlinks": False}) if name else (file, {})
        try:
            if name or not _has_owner(entry, os.fstat(file)):  # looking costs less than changing
                os.chown(target, entry.owner, entry.group, **how)  # type: ignore[arg-type]
        except OSError as error:
            if error.errno not in _REFUSED:
                raise
            mode = _without(stat.S_ISUID | stat.S_ISGID, mode)
        present = _read_xattrs(file, name, self._namespaces)
        if present != entry.xattrs and not _write_xattrs(
            file, name, present or {}, entry.xattrs or {}
        ):
            mode &= ~stat.S_IRWXG  # these bits were the ACL's mask, and not the group's rights
        try:
            if not stat.S_ISLNK(mode):
                os.chmod(target, stat.S_IMODE(mode), **how)  # type: ignore[arg-type]
        except OSError as error:
            if error.errno not in _REFUSED:
                raise
        os.utime(target, ns=(time.time_ns(), entry.mtime), **how)  # type: ignore[arg-type]

    def _local_acl(self, acl: bytes) -> bytes:
        numbers = {_NAMED_USER: self._users, _NAMED_GROUP: self._groups}
        entries = (
            (tag, numbers.get(tag, {}).get(number, number), bits)
            for tag, bits, number in _acl_entries(acl)
        )
        packed = (_ACL_ENTRY.pack(tag, bits, number) for tag, number, bits in sorted(entries))
        return acl[:_ACL_HEADER] + b"".join(packed)


def _has_owner(entry: Entry, status: os.stat_result) -> bool:
    return entry.owner in (status.st_uid, _UNCHANGED) and entry.group in (status.st_gid, _UNCHANGED)


def _without(bits: int, mode: int) -> int:
    """A program must not run as someone who is not its owner. On a folder the bits do no harm."""
    return mode if stat.S_ISDIR(mode) else mode & ~bits


def _named(
    numbers: set[int], known: set[int], look_up: Callable[[int], tuple[str, *tuple[object, ...]]]
) -> dict[int, bytes]:
    names = {}
    for number in numbers - known:
        with suppress(KeyError):
            names[number] = os.fsencode(look_up(number)[0])
    known |= numbers
    return names


def _acl_entries(acl: bytes) -> Iterator[tuple[int, int, int]]:
    body = acl[_ACL_HEADER:]
    return _ACL_ENTRY.iter_unpack(body[: len(body) - len(body) % _ACL_ENTRY.size])


def _is_kept(key: bytes, namespaces: tuple[bytes, ...]) -> bool:
    return key.startswith(namespaces) and key != _MACHINES_OWN and b"\0" not in key


def _target(file: int, name: bytes | None) -> int | bytes:
    """The calls for extended attributes take no folder, but this path leads through one."""
    return b"/proc/self/fd/%d/%s" % (file, name) if name else file


def _read_xattrs(file: int, name: bytes | None, namespaces: tuple[bytes, ...]) -> Xattrs | None:
    if (name and surely_has_none(file, name)) or not hasattr(os, "listxattr"):
        return None
    target, follows = _target(file, name), not name
    try:
        if not (keys := os.listxattr(target, follow_symlinks=follows)):
            return None
    except OSError as error:
        if error.errno not in _REFUSED:
            raise
        return None
    xattrs = {}
    for key in map(os.fsencode, keys):
        with ignoring(errno.ENODATA):
            if _is_kept(key, namespaces):
                xattrs[key] = os.getxattr(target, key, follow_symlinks=follows)
    return xattrs or None


def _write_xattrs(file: int, name: bytes | None, present: Xattrs, wanted: Xattrs) -> bool:
    """Returns False if there is an ACL that the file system does not take."""
    if not hasattr(os, "setxattr"):
        return _ACCESS_ACL not in wanted
    target, follows, has_acl = _target(file, name), not name, _ACCESS_ACL not in wanted
    if not name and not (mode := os.fstat(file).st_mode) & stat.S_IWUSR:
        with ignoring(*_REFUSED):
            os.chmod(file, mode | stat.S_IWUSR)
    for key in present.keys() - wanted.keys():
        with ignoring(*_REFUSED):
            os.removexattr(target, key, follow_symlinks=follows)
    for key in sorted(wanted, key=_ACCESS_ACL.__eq__):  # that one may take our right to write
        with ignoring(*_REFUSED):
            os.setxattr(target, key, wanted[key], follow_symlinks=follows)
            has_acl |= key == _ACCESS_ACL
    return has_acl
