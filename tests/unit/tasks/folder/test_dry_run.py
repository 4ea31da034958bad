import stat
from hashlib import sha256

import pytest

from streamgrid.files.confinement import Confinement
from streamgrid.tasks.folder import messages as m
from streamgrid.tasks.folder.compression import Packer
from tests.testbed.conversation import Conversation, converse
from tests.testbed.trees import make, snapshot


def test_a_granted_folder_that_is_not_there_yet_is_listed_and_not_made(source, copy):
    grant = Confinement(grants={str(copy): True})
    done = converse(make(source, {"a": b""}), copy, dry_run=True, confinement=grant)
    assert (done.changes, done.problems) == (["mkdir .", "send a"], [])
    assert not copy.exists()


@pytest.mark.parametrize("exists", [False, True])
def test_a_dry_run_writes_nothing_whatever_it_is_sent(source, copy, tmp_path, exists):
    make(tmp_path, {"source": {"a": b""}} | ({"copy": {}} if exists else {}))
    before = snapshot(tmp_path)
    file = m.Begin(m.Entry(b"x", stat.S_IFREG | 0o644, 0, 0, 0, 0)), m.End(sha256().digest())
    with Conversation(source, copy, dry_run=True) as conversation:
        conversation.receiver.batches.append(Packer().pack(file, 0))
        conversation.finish()
    assert snapshot(tmp_path) == before
