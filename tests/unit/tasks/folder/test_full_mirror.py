import errno
import os

import pytest

from streamgrid.tasks.folder.source import sender
from tests.testbed.conversation import converse
from tests.testbed.trees import contents, make


@pytest.mark.parametrize("is_still_listing", [False, True])
def test_a_mirror_with_no_room_deletes_first(source, copy, monkeypatch, is_still_listing):
    pwrite = os.pwrite

    def full_until_deleted(*arguments):
        if (copy / "monday").exists():
            raise OSError(errno.ENOSPC, "full")
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", full_until_deleted)
    monkeypatch.setattr(sender, "_TIME_SLICE", -1 if is_still_listing else 60)
    make(source, {"tuesday": os.urandom(10**6), "z": b"1"} | {str(n): {} for n in range(20)})
    assert not converse(source, make(copy, {"monday": b"old"}), delete=True).problems
    assert contents(copy) == contents(source)
