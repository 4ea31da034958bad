"""`file.write` waits for room wherever it finds none, and never trusts a second sync."""

import errno
import gzip
import os
from itertools import count

import pytest

from streamgrid import TransientError
from streamgrid.files import staging
from streamgrid.files.full_disk import FullDiskError
from streamgrid.tasks.file.rolling.options import Roll
from streamgrid.tasks.file.write import write
from tests.power_cuts.sink_context import SinkContext

LINES = [b"one\n", b"two\n", b"three\n"]
ALL = b"".join(LINES)


class Unbroken:
    """A disk that never loses power."""

    promised = None

    def promise(self, _):
        pass


class Patient(SinkContext):
    waits = 0

    def __init__(self):
        super().__init__(Unbroken(), LINES, saves={1, 2})

    async def retry(self, attempt):
        while True:
            try:
                return await attempt()
            except FullDiskError:
                self.waits += 1


def fill_up_at(patch, number, code):
    """Makes the call with this number fail, among those that take room. A write is torn."""
    calls, writev = count(), os.writev

    def failing(name, real):
        def call(*arguments, **keywords):
            takes_room = name != "open" or arguments[1] & os.O_CREAT
            if takes_room and next(calls) == number:
                if name == "writev":
                    writev(arguments[0], [b"".join(arguments[1])[:2]])
                raise OSError(code, "")
            return real(*arguments, **keywords)

        return call

    for name in "open", "writev", "mkdir", "replace":
        patch.setattr(os, name, failing(name, getattr(os, name)))
    move = failing("move", staging.move_unless_taken)
    patch.setattr(staging, "move_unless_taken", move)
    return calls


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("old", {"if_exists": "append"}, {"old": b"old\n" + ALL}),
        ("old", {"if_exists": "backup"}, {"old": ALL, "old.1": b"old\n"}),
        (
            "{seq}.gz",
            {"roll": Roll(size=8)},
            {"old": b"old\n", "00000001.gz": b"one\ntwo\n", "00000002.gz": b"three\n"},
        ),
    ],
)
async def test_any_call_may_find_the_disk_full(tmp_path, monkeypatch, name, options, expected):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    waits = 0
    for number in count():
        (folder := tmp_path / str(number)).mkdir()
        (folder / "old").write_bytes(b"old\n")
        with monkeypatch.context() as patch:
            calls = fill_up_at(patch, number, (errno.ENOSPC, errno.EDQUOT)[number % 2])
            await write.function(ctx := Patient(), f"{folder}/{name}", **options)
        found = {
            each.name: (gzip.decompress if each.suffix == ".gz" else bytes)(each.read_bytes())
            for each in folder.glob("[!.]*")
        }
        assert found == expected
        waits += ctx.waits
        if next(calls) <= number:
            break
    assert waits >= 5


@pytest.mark.parametrize("options", [{}, {"roll": Roll(size=8)}], ids=["plain", "rolling"])
async def test_a_failed_sync_is_not_made_again(tmp_path, monkeypatch, options):
    errors = [OSError(errno.ENOSPC, "")]

    def fail_once(descriptor):
        if errors and os.path.isfile(descriptor):
            raise errors.pop()

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(TransientError, match="no space left on device"):
        await write.function(
            ctx := Patient(), f"{tmp_path}/{'{seq}' if options else 'out'}", **options
        )
    assert (ctx.waits, list(tmp_path.glob("[!.]*"))) == (0, [])
