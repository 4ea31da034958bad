"""A real folder that is laid out as a history says, and whose changes are added to that history.

The folder is compared with its last known state after each call that could change it, so the code
under test works on real files. Nothing is really synced, and thread pools run their work at once.
"""

import builtins
import fcntl
import io
import os
import shutil
import stat
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from streamgrid.files import durability, staging
from streamgrid.tasks.file import write
from tests.power_cuts.history import (
    ROOT,
    Boot,
    Chmod,
    Create,
    Promise,
    Rename,
    Sync,
    Truncate,
    Write,
    promised,
    tree,
)

_CHANGING = "open write writev pwrite ftruncate chmod mkdir rmdir link unlink rename replace"


class Disk:
    """A sync does nothing if one of the `ignored` lines is on the stack."""

    def __init__(self, root):
        self.root = root
        self.ignored = frozenset()
        self.syncing_lines = set()
        """Each file and line that has been on the stack during a sync."""
        self.history = []
        self.is_recording = False
        """False in a run that will not be crashed, which need only check what it finds."""
        self._lock = threading.RLock()
        self._nodes, self._descriptors, self._contents, self._names = {}, {}, {}, {}

    @property
    def promised(self):
        return promised(self.history)

    def promise(self, value):
        with self._lock:
            self._look()
            self.history.append(Promise(value))

    def settle(self):
        """Puts all that has been done so far on the disk, such as a scenario's given files."""
        self._look()
        self.history.append(Boot())

    @contextmanager
    def installed(self):
        umask = os.umask(0o022)
        with pytest.MonkeyPatch.context() as patch:
            for name in _CHANGING.split():
                patch.setattr(os, name, self._watched(getattr(os, name)))
            for module in (builtins, io):
                patch.setattr(module, "open", self._watched(module.open))
            if renameat2 := staging._renameat2():
                patch.setattr(staging, "_renameat2", lambda: self._watched(renameat2))
            patch.setattr(os, "fsync", self._sync)
            patch.setattr(durability, "sync_file_system", self._sync_all)
            patch.delattr(fcntl, "F_FULLFSYNC", raising=False)
            patch.setattr(ThreadPoolExecutor, "submit", _run_at_once)
            patch.setattr(write, "version", partial(self._version, write.version))
            try:
                yield self
            finally:
                os.umask(umask)

    @contextmanager
    def holding(self, history, *, record):
        self.history = list(history)
        paths = self._lay_out()
        try:
            if record:
                self._start_recording(paths)
            yield
        finally:
            with self._lock:
                self.is_recording = False
                while self._descriptors:
                    os.close(self._descriptors.popitem()[1])
            shutil.rmtree(self.root)

    def _lay_out(self):
        self.root.mkdir()
        paths = {ROOT: self.root}
        for name, node, mode, data, mtime in tree(self.history):
            path = f"{self.root}/{name}"
            if node in paths:
                os.link(paths[node], path)
            elif stat.S_ISDIR(mode):
                os.mkdir(path, mode)
            else:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, mode)
                os.write(descriptor, data)
                os.utime(descriptor, ns=(mtime, mtime))
                os.close(descriptor)
            paths[node] = path
        self._nodes = {os.stat(path).st_ino: node for node, path in paths.items()}
        return paths

    def _start_recording(self, paths):
        self._descriptors = {node: os.open(path, os.O_RDONLY) for node, path in paths.items()}
        self._contents = {node: self._read(node)[:2] for node in self._descriptors}
        self._names = dict(self._walk(ROOT))
        self.is_recording = True

    def _watched(self, function):
        def watched(*arguments, **keywords):
            with self._lock:
                result = function(*arguments, **keywords)
                self._look()
            return result

        return watched

    def _version(self, real_version, status):
        """A file that is laid out again gets a new inode, as it would not after a real crash."""
        inode, *rest = real_version(status)
        return self._nodes.get(inode, -inode), *rest

    def _sync(self, descriptor):
        with self._lock:
            self._look()
            node = self._nodes.get(os.fstat(descriptor).st_ino)
            if self.is_recording and node is not None:
                self.syncing_lines |= (lines := set(_stack()))
                if self.ignored.isdisjoint(lines):
                    self.history.append(Sync(node))

    def _sync_all(self, _):
        self._look()
        if self.is_recording:
            self.syncing_lines |= (lines := set(_stack()))
            if self.ignored.isdisjoint(lines):
                self.history += map(Sync, self._descriptors)

    def _look(self):
        if not self.is_recording:
            return
        self.is_recording = False  # since looking opens files
        names = dict(self._walk(ROOT))
        self.is_recording = True
        for node in dict.fromkeys(names.values()):
            self.history += self._changes_to(node)
        gone = {place: self._names[place] for place in self._names.keys() - names.keys()}
        new = dict(names.items() - self._names.items())
        if gone or new:
            (node,) = {*gone.values(), *new.values()}  # or a call that is not watched has done this
            self.history.append(Rename(node, min(gone, default=None), min(new, default=None)))
        self._names = names

    def _walk(self, folder):
        with os.scandir(self._descriptors[folder]) as entries:
            found = list(entries)
        for entry in found:
            node = self._nodes.get(entry.inode()) or self._adopt(folder, entry)
            yield (folder, entry.name), node
            if entry.is_dir():
                yield from self._walk(node)

    def _adopt(self, folder, entry):
        """Each node is held open, so that no later one gets its inode."""
        node = self._nodes[entry.inode()] = 1 + sum(type(each) is Create for each in self.history)
        self._descriptors[node] = os.open(entry.name, os.O_RDONLY, dir_fd=self._descriptors[folder])
        mode, _, mtime = self._read(node)
        self._contents[node] = mode, b""
        self.history.append(Create(node, mode, mtime))
        return node

    def _read(self, node):
        status = os.fstat(descriptor := self._descriptors[node])
        data = os.pread(descriptor, status.st_size, 0) if stat.S_ISREG(status.st_mode) else b""
        return status.st_mode, data, status.st_mtime_ns

    def _changes_to(self, node):
        (old_mode, old), (mode, data, mtime) = self._contents[node], self._read(node)
        self._contents[node] = mode, data
        if mode != old_mode:
            yield Chmod(node, mode)
        if len(data) < len(old):
            yield Truncate(node, len(data), mtime)
        if not old.startswith(data):
            offset = len(old) if data.startswith(old) else 0
            yield Write(node, offset, data[offset:], mtime)


def _stack():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame.f_code.co_filename, frame.f_lineno


def _run_at_once(_, function, /, *arguments, **keywords):
    """This keeps the order of events fixed, and the caller of a sync on the stack."""
    future = Future()
    try:
        future.set_result(function(*arguments, **keywords))
    except Exception as error:
        future.set_exception(error)
    return future
