"""A quick way to learn that a file has no extended attributes, as nearly all have none.

The usual call takes no folder, and the path through /proc that stands in for one takes longer than
all else that is done to compare a file. Linux 6.13 has a call that does, but Python lacks it.
"""

import ctypes
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_NUMBER, _AT_SYMLINK_NOFOLLOW = 465, 0x100
_MACHINES = "x86_64", "aarch64"


def _find_syscall() -> Callable[..., int] | None:
    """A seccomp filter may kill a process for a call that the filter's author did not know."""
    system = os.uname()
    version = [int(number) for number in re.findall(r"\d+", system.release)[:2]]
    if system.sysname == "Linux" and system.machine in _MACHINES and version >= [6, 13]:
        with suppress(OSError):
            if b"\nSeccomp:\t0\n" in Path("/proc/self/status").read_bytes():
                return ctypes.CDLL(None).syscall
    return None


_syscall = _find_syscall()


def surely_has_none(folder: int, name: bytes) -> bool:
    """After any error this is False, so that the usual call reports it."""
    return _syscall is not None and not _syscall(
        _NUMBER, folder, name, _AT_SYMLINK_NOFOLLOW, None, None
    )
