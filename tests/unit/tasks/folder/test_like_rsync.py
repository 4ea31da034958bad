"""On random trees and edits, a sync leaves what rsync does, and a dry run says what it will do."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import pytest
from hypothesis import assume, example, given, reject, settings
from hypothesis import strategies as st

from tests.testbed.conversation import converse
from tests.testbed.trees import LONG_AGO, snapshot

NAMES = ["a", "b", "c.tmp", "d e", os.fsdecode(b"\xff\n-x")]
RSYNC = ["rsync", "-aHAXS", "--modify-window=-1"]
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
ROUNDS = int(os.environ.get("STREAMGRID_TEST_ROUNDS", "40"))


class Editor:
    def __init__(self, root, random):
        self._root, self._random = root, random
        self._clock = count(LONG_AGO, 1_000_000_007)

    def edit(self):
        random = self._random
        kinds = [self.write] * 4 + [self.mkdir, self.symlink, self.link, self.fifo, self.remove]
        kinds += [self.chmod, self.touch, self.insert, self.rename, self.xattr, self.punch]
        path = self._path()
        with suppress(OSError):
            random.choice(kinds)(path)

    def stamp_folders(self):
        for folder, _, _ in os.walk(self._root):
            if os.stat(folder).st_mtime_ns > LONG_AGO * 1.1:
                self.touch(folder)

    def write(self, path):
        self.remove(path)
        path.write_bytes(self._random.randbytes(self._random.choice([0, 1, 100, 70_000])))
        self.touch(path)

    def mkdir(self, path):
        self.remove(path)
        path.mkdir()

    def symlink(self, path):
        self.remove(path)
        path.symlink_to(self._random.choice([*NAMES, "..", "/nowhere"]))
        self.touch(path)

    def fifo(self, path):
        self.remove(path)
        os.mkfifo(path)
        self.touch(path)

    def link(self, path):
        self.touch(original := self._file())  # or rsync would not notice a link that was broken
        if original != path and not original.is_relative_to(path):
            self.remove(path)
            os.link(original, path)

    def remove(self, path):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)

    def chmod(self, path):
        if not path.is_symlink():
            path.chmod(self._random.choice([0o700, 0o755, 0o2770, 0o4711]))

    def touch(self, path):
        os.utime(path, ns=(moment := next(self._clock), moment), follow_symlinks=False)

    def insert(self, _):
        data = (path := self._file()).read_bytes()
        at = self._random.randint(0, len(data))
        path.write_bytes(data[:at] + b"new" + data[at + self._random.choice([0, 3, 9]) :])
        self.touch(path)

    def punch(self, _):
        os.truncate(path := self._file(), path.stat().st_size + 600_000)
        self.touch(path)

    def rename(self, path):
        path.rename(self._path())

    def xattr(self, path):
        value = self._random.choice([b"", b"one", b"two"])
        os.setxattr(path, "user.note", value, follow_symlinks=False)
        if not value:
            os.removexattr(path, "user.note")

    def _path(self):
        folders = sorted(folder for folder, _, _ in os.walk(self._root))
        return Path(self._random.choice(folders), self._random.choice(NAMES))

    def _file(self):
        paths = (Path(folder, each) for folder, _, names in os.walk(self._root) for each in names)
        if files := sorted(each for each in paths if each.is_file() and not each.is_symlink()):
            return self._random.choice(files)
        raise FileNotFoundError


def run_rsync(*arguments):
    """On a few trees rsync waits for ever, and there is then no reference."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*RSYNC, *arguments], start_new_session=True, **pipes) as rsync:
        try:
            out, err = rsync.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            os.killpg(rsync.pid, signal.SIGKILL)
            reject()
    return subprocess.CompletedProcess(rsync.args, rsync.returncode, out, err)


def without_links(tree):
    return {name: details[:-1] for name, details in tree.items()}


@pytest.mark.skipif(not shutil.which("rsync"), reason="rsync is not installed")
@settings(max_examples=ROUNDS)
@given(st.integers(0, 2**32), st.booleans(), st.booleans(), st.booleans())
@example(2145, False, False, False)  # a folder is in the way of a file that has hard links
@pytest.mark.slow
def test_a_sync_leaves_what_rsync_does(seed, delete, checksum, excludes):
    with TemporaryDirectory(dir=IN_MEMORY) as folder:
        source, ours, theirs = (Path(folder, name) for name in ("source", "ours", "theirs"))
        (source / "kept").mkdir(parents=True)
        editor = Editor(source, random := Random(seed))
        for round in range(3):
            for _ in range(random.randint(1, 12) if round else 30):
                editor.edit()
            (source / "kept").mkdir(exist_ok=True)
            editor.stamp_folders()
            patterns = ["*.tmp", "a/b/"] * (excludes and bool(round))
            flags = ["--delete"] * delete + ["--checksum"] * checksum
            flags += [f"--exclude={each}" for each in patterns]
            rsync = run_rsync(*flags, f"{source}/", theirs)
            options = {"delete": delete, "checksum": checksum, "excludes": patterns}
            before = ours.exists() and snapshot(ours)
            foretold = converse(source, ours, dry_run=True, **options)
            assert before == (ours.exists() and snapshot(ours))
            done = converse(source, ours, **options)
            assert (done.changes, done.problems) == (foretold.changes, foretold.problems)
            if done.problems:  # a folder is in a file's way, and may not be deleted
                assert all("which is not empty" in each for each in done.problems)
                assert b"could not make way" in rsync.stderr
                return
            assume(b"get_acl" not in rsync.stderr)  # rsync has failed, so there is no reference
            assert rsync.returncode == 0, rsync.stderr
            if delete and not excludes:
                assert without_links(snapshot(ours)) == without_links(snapshot(source))
                assert snapshot(ours) == snapshot(theirs) or snapshot(ours) == snapshot(source)
            else:
                listed = snapshot(source).keys()
                kept, expected = snapshot(ours), snapshot(theirs)
                assert {name: each[4] for name, each in kept.items()} == {
                    name: each[4] for name, each in expected.items()
                }
                assert all(
                    kept[name][:-1] == expected[name][:-1]
                    for name in listed & kept.keys()
                    if not patterns
                )
            assert not converse(source, ours, **options).changes
