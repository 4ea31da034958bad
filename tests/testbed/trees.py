"""Folders for tests of `sync`: making them, and describing all that a copy of one must keep."""

import os
import stat
import subprocess
from pathlib import Path

LONG_AGO = 1_500_000_000_123_456_789


def make(root, contents):
    """A dict is a folder, bytes are a file, and text is the target of a symbolic link."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        path = root / name
        if isinstance(content, dict):
            make(path, content)
            continue
        path.symlink_to(content) if isinstance(content, str) else path.write_bytes(content)
        os.utime(path, ns=(LONG_AGO, LONG_AGO), follow_symlinks=False)
    return root


def contents(root):
    """The opposite of `make`."""

    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return contents(path) if path.is_dir() else path.read_bytes() if path.is_file() else None

    return {path.name: content(path) for path in root.iterdir()}


def snapshot(root):
    """Each path's kind, mode, time, owner, attributes, content, and first hard link."""
    found, first_links, ahead = {}, {}, [Path(root)]
    while ahead:
        status = (path := ahead.pop()).lstat()
        name, content = str(path.relative_to(root)), None
        if stat.S_ISDIR(status.st_mode):
            ahead += sorted(path.iterdir())
        elif stat.S_ISREG(status.st_mode):
            content = path.read_bytes()
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        keys = os.listxattr(path, follow_symlinks=False)
        xattrs = {key: os.getxattr(path, key, follow_symlinks=False) for key in keys}
        owner, first = (status.st_uid, status.st_gid), first_links.setdefault(status.st_ino, name)
        found[name] = oct(status.st_mode), status.st_mtime_ns, owner, xattrs, content, first
    return found


def differences(source, copy):
    """What rsync would still change in `copy`."""
    command = ["rsync", "-aHAXcni", "--delete", "--modify-window=-1", f"{source}/", f"{copy}/"]
    return os.fsdecode(subprocess.run(command, capture_output=True, check=True).stdout).split("\n")[
        :-1
    ]
