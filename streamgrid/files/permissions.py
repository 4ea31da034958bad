"""Who may use a file, and how a copy of it is kept as closed. Calls that touch a file block.

A stream carries an `Access`, which combines that of every file that has gone into it, and so can
only narrow. Users and groups differ between machines, so an `Access` tells apart only the members
of one named group and everybody else. The owner of a copy may always use it.
"""

import errno
import grp
import os
import re
import stat
import struct
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from msgspec import Struct

from streamgrid.files.durability import ignoring

_READ, _WRITE = 4, 2
_MODE = re.compile(r"(?:0o?)?([4-7][0-7]{2})")
_UNSUPPORTED = {errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS}
"""The errors of a file system that lacks the feature, or of a user who may not use it."""

# Linux keeps an ACL in this attribute, as a version and then its entries.
_ACL = "system.posix_acl_access"
_ACL_VERSION = struct.pack("<I", 2)
_ACL_ENTRY = struct.Struct("<HHI")


class Access(Struct, frozen=True):
    """This is a stored format. Each number is a digit of a mode, without its execute bit."""

    members: int = _READ | _WRITE
    others: int = _READ | _WRITE
    group: str | None = None
    """The group's name, or None if its members are treated like the others."""

    def __and__(self, other: "Access") -> "Access":
        groups = {self.group, other.group} - {None}
        group = groups.pop() if len(groups) == 1 else None
        ours, theirs = self.seen_from(group), other.seen_from(group)
        return _access(ours.members & theirs.members, ours.others & theirs.others, group)

    @property
    def everyone(self) -> int:
        return self.members & self.others

    def seen_from(self, group: str | None) -> "Access":
        """The access for a file of `group`. The members of a different group could be anybody."""
        return self if group == self.group else Access(self.everyone, self.everyone)


OPEN, PRIVATE = Access(), Access(0, 0)


class _Tag(IntEnum):
    OWNER = 1
    NAMED_USER = 2
    GROUP = 4
    NAMED_GROUP = 8
    MASK = 16
    OTHERS = 32


class _Entry(NamedTuple):
    tag: int
    bits: int
    id: int = 0


class Permissions(NamedTuple):
    """The permissions of one file. A plain mode is held as the ACL that it stands for."""

    owner: int
    group: int
    entries: tuple[_Entry, ...]

    @classmethod
    def of(cls, file: int | Path) -> Self:
        """A link is not followed."""
        status = os.stat(file, follow_symlinks=isinstance(file, int))
        plain = _Entry(_Tag.OWNER, 0), _Entry(_Tag.GROUP, 0), _Entry(_Tag.OTHERS, 0)
        if acl := _read_acl(file):
            return cls(status.st_uid, status.st_gid, acl)
        return cls(status.st_uid, status.st_gid, plain).with_mode(status.st_mode)

    @classmethod
    def of_new(cls, probe: Path) -> Self:
        """The permissions that the umask and the folder give a new file, as `probe` shows."""
        probe.unlink(missing_ok=True)
        probe.touch(exist_ok=False)
        try:
            return cls.of(probe)
        finally:
            probe.unlink()

    @classmethod
    def from_numbers(cls, numbers: list[list[int]]) -> Self:
        (owner, group), *entries = numbers
        return cls(owner, group, tuple(map(_Entry._make, entries)))

    def as_numbers(self) -> list[list[int]]:
        """This is a stored format: the owner and the group, and then each entry."""
        return [[self.owner, self.group], *([*map(int, each)] for each in self.entries)]

    @property
    def mode(self) -> int:
        bits = self._bits
        return sum(bits[tag] << shift for tag, shift in self._shifts.items())

    @property
    def access(self) -> Access:
        """A user whom the ACL names could be anybody, so nobody gets more than such a user has."""
        bits, named = self._bits, _READ | _WRITE
        mask = bits.get(_Tag.MASK, named)
        for entry in self.entries:
            if entry.tag in (_Tag.NAMED_USER, _Tag.NAMED_GROUP):
                named &= entry.bits & mask
        members, others = bits[_Tag.GROUP] & mask & named, bits[_Tag.OTHERS] & named
        return _access(members, others, _group_name(self.group))

    def with_mode(self, mode: int) -> Self:
        """The permissions as chmod would leave them."""
        bits = {tag: mode >> shift & 7 for tag, shift in self._shifts.items()}
        entries = (each._replace(bits=bits.get(each.tag, each.bits)) for each in self.entries)
        return self._replace(entries=tuple(entries))

    def within(self, access: Access) -> Self:
        access = access.seen_from(_group_name(self.group))
        limits: dict[int, int] = {
            _Tag.OWNER: _READ | _WRITE,
            _Tag.NAMED_USER: access.everyone,
            _Tag.GROUP: access.members,
            _Tag.NAMED_GROUP: access.everyone,
            _Tag.MASK: access.members | access.others,
            _Tag.OTHERS: access.others,
        }
        return self._limited(limits)

    def give(self, file: int, access: Access, mode: int | None = None) -> bool:
        """Applies these permissions to a private file: with `mode`, or else within `access`.

        Returns whether the file system then keeps out every reader that it should.
        """
        for owner, group in (-1, self.group), (self.owner, -1):
            with ignoring(*_UNSUPPORTED):
                os.fchown(file, owner, group)
        status = os.fstat(file)
        wanted = self._replace(group=status.st_gid)
        if status.st_gid != self.group:  # users whom the ACL names keep their rights
            wanted = wanted._limited(dict.fromkeys((_Tag.GROUP, _Tag.OTHERS), self.access.everyone))
        wanted = wanted.within(access) if mode is None else wanted.with_mode(mode)
        try:
            _write_acl(file, wanted.entries)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            if _Tag.MASK in wanted._bits:  # a mode would give the ACL's mask to the group
                wanted = wanted.with_mode(wanted.mode & stat.S_IRWXU)
        set_mode(file, wanted.mode)
        return not os.fstat(file).st_mode & ~wanted.mode & (stat.S_IRGRP | stat.S_IROTH)

    @property
    def _bits(self) -> dict[int, int]:
        return {entry.tag: entry.bits for entry in self.entries}

    @property
    def _shifts(self) -> dict[int, int]:
        """The position of each entry's digit in a mode."""
        middle = _Tag.MASK if _Tag.MASK in self._bits else _Tag.GROUP
        return {_Tag.OWNER: 6, middle: 3, _Tag.OTHERS: 0}

    def _limited(self, limits: dict[int, int]) -> Self:
        entries = (
            each._replace(bits=each.bits & with_execute(limits.get(each.tag, each.bits)))
            for each in self.entries
        )
        return self._replace(entries=tuple(entries))


def access_of(file: int) -> Access:
    """The access of an open file. A pipe counts as private, since its data could be anybody's."""
    kind = os.fstat(file).st_mode
    return Permissions.of(file).access if stat.S_ISREG(kind) or stat.S_ISBLK(kind) else PRIVATE


def parse_mode(text: str) -> int:
    if not (match := _MODE.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is not a mode that lets the owner read, such as 600 or 644")
    return int(match[1], 8)


def set_mode(file: int | Path, mode: int) -> None:
    """Does a chmod where that is allowed. A folder keeps its setgid bit."""
    status = os.stat(file)
    kept = status.st_mode & stat.S_ISGID if stat.S_ISDIR(status.st_mode) else 0
    with ignoring(*_UNSUPPORTED):
        os.chmod(file, mode | kept)


def with_execute(bits: int) -> int:
    """Whoever may read may also run a program, or enter a folder. Takes a digit or a mode."""
    return bits | (bits & 0o444) >> 2


def private(path: str, flags: int) -> int:
    """An `opener` for `open` that creates a file which only its owner can use."""
    return os.open(path, flags, 0o600)


def _access(members: int, others: int, group: str | None) -> Access:
    if group is None or members == others:
        return Access(members & others, members & others)
    return Access(members, others, group)


@lru_cache(1024)
def _group_name(group: int) -> str | None:
    with suppress(KeyError):
        return grp.getgrgid(group).gr_name
    return None


def _read_acl(file: int | Path) -> tuple[_Entry, ...]:
    if hasattr(os, "getxattr"):
        with ignoring(errno.ENODATA, *_UNSUPPORTED):
            entries = os.getxattr(file, _ACL, follow_symlinks=isinstance(file, int))
            entries = entries.removeprefix(_ACL_VERSION)
            return tuple(map(_Entry._make, _ACL_ENTRY.iter_unpack(entries)))
    return ()


def _write_acl(file: int, entries: tuple[_Entry, ...]) -> None:
    """The three entries of a plain mode remove any ACL that the file had from its folder."""
    if hasattr(os, "setxattr"):
        os.setxattr(file, _ACL, _ACL_VERSION + b"".join(_ACL_ENTRY.pack(*each) for each in entries))
