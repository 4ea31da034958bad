"""Deleting, overlapping, and keeping within the destination."""

import os
import shutil
import stat
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from streamgrid.errors import TaskError, TransientError
from streamgrid.files.confinement import Confinement
from streamgrid.tasks.folder import messages as m
from streamgrid.tasks.folder import tree
from streamgrid.tasks.folder.compression import Packer
from streamgrid.tasks.folder.excludes import Excludes
from tests.testbed.conversation import Conversation, converse
from tests.testbed.trees import contents, make, snapshot

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture
def home():
    """Unlike `tmp_path`, this folder is within reach of any user who is given it."""
    with TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def unprivileged(home):
    """A block in which modes count, even if the tests are run by root."""
    if os.geteuid():
        yield
        return
    for path in (home, *home.rglob("*")):
        os.lchown(path, NOBODY, -1)
    os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


def test_nothing_is_deleted_unless_that_is_asked_for(source, copy):
    converse(make(source, {"a": b"1"}), make(copy, {"extra": b"2"}))
    assert contents(copy) == {"a": b"1", "extra": b"2"}


@pytest.mark.parametrize(("limit", "left"), [(2, {"x": {"y": b"", "z": b""}}), (3, {})])
def test_past_the_limit_nothing_is_deleted(source, copy, limit, left):
    make(copy, {"x": {"y": b"", "z": b""}})
    done = converse(make(source, {"a": b"1"}), copy, delete=True, max_delete=limit)
    assert contents(copy) == {"a": b"1"} | left
    assert ["the limit is 2" in each for each in done.problems] == [True] * bool(left)


def test_an_empty_source_deletes_nothing(source, copy):
    (problem,) = converse(make(source, {}), make(copy, {"a": b"1"}), delete=True).problems
    assert "the source is empty" in problem
    assert contents(copy) == {"a": b"1"}


def test_a_missing_source_does_not_even_make_the_destination(source, copy):
    with pytest.raises(FileNotFoundError):
        converse(source, copy, delete=True)
    assert not copy.exists()


@pytest.mark.parametrize("secret", [b"file", {"inner": b""}])
def test_a_partly_unreadable_source_deletes_nothing(home, secret):
    source, copy = home / "source", home / "copy"
    converse(make(source, {"secret": secret, "old": b""}), copy)
    (source / "old").rename(source / "new")
    (source / "secret").chmod(0)
    with unprivileged(home):
        done = converse(source, copy, delete=True)
    (source / "secret").chmod(0o700)
    assert done.problems[0] == '"secret" cannot be read: permission denied'
    assert "nothing is deleted" in done.problems[1]
    assert contents(copy) == {"secret": secret, "old": b"", "new": b""}


def test_folders_that_may_not_be_written_are_filled_and_pruned(home):
    source, copy = home / "source", home / "copy"
    make(source, {"locked": {"a": b"1", "gone": {"b": b""}}})
    with unprivileged(home):
        for change in (lambda: None), lambda: (source / "locked/gone").rename(source / "moved"):
            for folder in source.rglob("*/"):
                folder.chmod(0o755)
            change()
            for folder in source.rglob("*/"):
                folder.chmod(0o555)
            assert not converse(source, copy, delete=True).problems
            assert snapshot(copy) == snapshot(source)


def test_what_is_excluded_is_not_deleted(source, copy):
    make(copy, {"old": {"x.tmp": b"", "y": b""}})
    converse(make(source, {"a": b"", "b.tmp": b""}), copy, delete=True, excludes=["*.tmp"])
    assert contents(copy) == {"a": b"", "old": {"x.tmp": b""}}


@pytest.mark.parametrize(
    ("pattern", "covered", "spared"),
    [
        ("*.tmp", "a/b\n.tmp", "a.tmp2"),
        ("/build", "build/x", "a/build"),
        ("./build", "build", "a/build"),
        ("a/b", "x/a/b", "a/x/b"),
        ("cache/", "x/cache/y", "x/cache"),
        ("#*#", "#draft#", "draft"),
        ("!old", "!old", "old"),
    ],
)
def test_patterns(pattern, covered, spared):
    excludes = Excludes([pattern.encode()])
    assert excludes.cover(covered.encode())
    assert not excludes.cover(spared.encode())


@pytest.mark.parametrize(
    ("destination", "relation"),
    [("source", "is the same as"), ("alias/new/deep", "is inside"), (".", "holds")],
)
def test_source_and_destination_may_not_overlap(source, tmp_path, destination, relation):
    before = snapshot(make(source, {"a": b""}))
    (tmp_path / "alias").symlink_to(source)
    with pytest.raises(TaskError, match=relation):
        converse(source, tmp_path / destination)
    assert snapshot(source) == before


def test_a_single_file_goes_into_a_folder_or_becomes_the_destination(source, copy):
    make(source, {"a": b"1", "other": b""})
    converse(source / "a", make(copy, {"extra": b""}), delete=True)
    converse(source / "a", copy / "new/b")
    assert contents(copy) == {"a": b"1", "extra": b"", "new": {"b": b"1"}}
    with pytest.raises(TaskError, match="is the same as"):
        converse(source / "a", source)


def test_two_syncs_of_one_source_take_turns_but_others_may_merge(source, copy, tmp_path):
    with Conversation(make(source, {"a": b""}), copy):
        with pytest.raises(TransientError, match="another sync"):
            converse(source, copy)
        converse(make(tmp_path / "other", {"b": b""}), copy)
    converse(source, copy)
    assert contents(copy) == {"a": b"", "b": b""}


def test_links_that_are_there_already_lead_nowhere(source, copy, tmp_path):
    outside = make(tmp_path / "outside", {"file": b"old", "linked": b"same", "victim": b"kept"})
    make(copy, {"folder": str(outside), "file": str(outside / "file"), "extra": str(outside)})
    os.link(outside / "linked", copy / "linked")
    make(
        source,
        {"folder": {"file": b"new"}, "file": b"new", "linked": b"same", "big": bytes(99_999)},
    )
    (source / "linked").chmod(0o600)
    with Conversation(source, copy, delete=True) as conversation:
        os.link(
            outside / "victim",
            copy / os.fsdecode(conversation.receiver._workspace.names.part(b"big")),
        )
        before = snapshot(outside)
        assert not conversation.finish().problems
    assert snapshot(outside) == before
    assert snapshot(copy) == snapshot(source)


@pytest.mark.parametrize("path", [b"../x", b"/../x", b"link/x", b"a/../../x", b"..", b"x\0"])
def test_no_path_that_arrives_leads_outside(source, copy, tmp_path, path):
    make(copy, {"link": "..", "a": {}})

    def entry(kind, **fields):
        return m.Entry(path, kind | 0o777, 0, 0, 0, 0, **fields)

    root, link = (
        m.Entry(b"", stat.S_IFDIR | 0o755, 0, 0, 0, 0),
        entry(stat.S_IFREG, first=b"../source/a"),
    )
    messages = [
        m.Listing(entry(stat.S_IFDIR), [], [], [], True, True, False),
        m.Listing(root, [link], [], [], True, False, False),
        *(m.Begin(entry(stat.S_IFLNK, target=b"t")), m.End(b""), m.Sign(path)),
    ]
    with Conversation(make(source, {"a": b""}), copy) as conversation:
        before = snapshot(source), tmp_path.stat().st_mode
        conversation.receiver.batches.append(Packer().pack(messages, 0))
        conversation.until(lambda: conversation.problems)
    assert sorted(os.listdir(tmp_path)) == ["copy", "source"]
    assert (snapshot(source), tmp_path.stat().st_mode) == before


@pytest.mark.parametrize("path", [b"../outside", b"link", b"secret.key"])
def test_a_receiver_gets_only_what_the_source_offers(source, copy, tmp_path, path):
    make(tmp_path, {"outside": b"private"})
    make(source, {"link": "../outside", "secret.key": b"private"})
    with Conversation(source, copy, excludes=["*.key"]) as conversation:
        conversation.sender.hear(Packer().pack([m.Want(path, stat.S_IFREG, 7, 0)], 0))
        conversation.until(lambda: conversation.tally.done)
    assert b"private" not in contents(copy).values()


@pytest.fixture
def ignoring_case(copy, monkeypatch):
    """Makes the destination find a name whatever its case is, as macOS and Windows shares do."""
    lstat = os.lstat

    def find(name, dir_fd=None):
        if dir_fd is not None and os.readlink(f"/proc/self/fd/{dir_fd}").startswith(str(copy)):
            same = (each for each in tree.names_in(dir_fd) if each.lower() == name.lower())
            name = next(same, name)
        return lstat(name, dir_fd=dir_fd)

    def link(source, target, *, dst_dir_fd, **_):
        raise OSError

    monkeypatch.setattr(os, "lstat", find)
    monkeypatch.setattr(os, "link", link)
    monkeypatch.setattr("streamgrid.files.staging._renameat2", lambda: None)


def test_names_that_collide_are_reported_and_overwrite_nothing(source, copy, ignoring_case):
    make(source, {"A": b"upper", "a": b"lower", "D": {"x": b"upper"}, "d": {"x": b"lower"}})
    make(copy, {"extra": b""})
    for _ in range(2):
        problems = converse(source, copy, delete=True).problems
        assert sorted(each[:12] for each in problems[:2]) == ['"a" collides', '"d" collides']
        assert contents(copy) == {"A": b"upper", "D": {"x": b"upper"}, "extra": b""}


@as_root
def test_root_keeps_owners_and_devices_but_not_for_a_client_token(source, copy, tmp_path):
    os.chown(program := make(source, {"program": b"#!"}) / "program", 12345, 23456)
    program.chmod(0o6755)
    os.mknod(source / "null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    assert not converse(source, copy).problems
    assert snapshot(copy) == snapshot(source)
    granted = make(tmp_path / "granted", {})
    done = converse(source, granted, confinement=Confinement(grants={str(granted): True}))
    assert done.problems == ['"null" is a device, which only root may make']
    assert snapshot(granted)["program"][0:3:2] == ("0o100755", (0, 0))


def test_acls_are_kept_and_none_is_inherited(source, copy):
    if not shutil.which("setfacl"):
        pytest.skip("setfacl is not installed")
    make(source, {"shared": {"plain": b"1", "named": b"2"}})
    for flags, path in (["-dm", "u:4321:rwx"], "shared"), (["-m", "g:4321:r"], "shared/named"):
        if subprocess.run(["setfacl", *flags, source / path]).returncode:
            pytest.skip("this file system has no ACLs")
    converse(source, copy)
    assert snapshot(copy) == snapshot(source)


def test_a_file_is_not_named_after_a_folder_that_is_missing(source, copy):
    with pytest.raises(TaskError, match="is not a folder; make it first"):
        converse(make(source, {"a": b"1"}) / "a", f"{copy}/")
    assert not copy.exists()


def test_nothing_is_written_under_the_mount_point_of_a_disk_that_has_gone(source, copy):
    with pytest.raises(TransientError, match="which is unmounted"):
        converse(make(source, {"a": b"1"}), make(copy, {}) / "inbox", mount=str(copy))
    assert contents(copy) == {}
