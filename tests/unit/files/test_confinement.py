import os
import stat

import pytest

from streamgrid.files.confinement import UNCONFINED, Confinement, OutsideError
from streamgrid.files.staging import StagingFile


@pytest.fixture
def inside(tmp_path):
    (tmp_path / "inside/sub").mkdir(parents=True)
    return tmp_path / "inside"


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/private").write_text("private")
    return tmp_path / "outside"


@pytest.fixture(params=["root", "grant"])
def confinement(request, inside):
    if request.param == "root":
        return Confinement([str(inside)])
    return Confinement(grants={str(inside): True})


def opened(confinement, path, **how):
    descriptor = confinement.open_folder(str(path), **how)
    try:
        os.listdir(descriptor)
        return os.fstat(descriptor).st_ino
    finally:
        os.close(descriptor)


def test_links_are_followed_wherever_they_end_inside(confinement, inside, outside):
    (inside / "near").symlink_to("../inside/sub")
    (outside / "way-in").symlink_to("../inside")
    for path in (inside / "near", outside / "way-in/near", f"{inside}/sub/../sub/."):
        assert opened(confinement, path, writes=True) == (inside / "sub").stat().st_ino


def test_a_refusal_is_the_same_whatever_is_outside(confinement, inside, outside):
    (inside / "out").symlink_to(outside)
    (outside / "loop").symlink_to("loop")
    for name in ("", "private", "private/x", "missing", "loop", "missing/../../inside"):
        for path in (f"{outside}/{name}", f"{inside}/out/{name}", f"{inside}/../outside/{name}"):
            with pytest.raises(OutsideError) as refusal:
                opened(confinement, path, create=True)
            assert str(refusal.value).startswith(f"{path} leads outside the ")
            assert str(refusal.value).endswith(f": {inside}")
    assert sorted(os.listdir(outside)) == ["loop", "private"]


def test_a_neighbour_whose_name_begins_alike_is_outside(confinement, inside):
    with pytest.raises(OutsideError):
        opened(confinement, f"{inside}-2", create=True)


def test_ordinary_trouble_has_the_usual_errors(confinement, inside):
    (inside / "file").touch()
    (inside / "loop").symlink_to("loop")
    for each in (confinement, UNCONFINED):
        with pytest.raises(FileNotFoundError):
            opened(each, inside / "missing")
        with pytest.raises(NotADirectoryError):
            opened(each, inside / "file", create=True)
    with pytest.raises(OSError, match="symbolic links"):
        opened(confinement, inside / "loop")


def test_missing_folders_are_made_only_within_what_is_allowed(tmp_path):
    confinement = Confinement(grants={f"{tmp_path}/new": True, f"{tmp_path}/above/new": True})
    made = opened(confinement, tmp_path / "new/a/b", create=True)
    assert made == (tmp_path / "new/a/b").stat().st_ino
    with pytest.raises(FileNotFoundError):
        opened(confinement, tmp_path / "above/new", create=True)
    assert os.listdir(tmp_path) == ["new"]


def test_roots_and_grants_must_both_allow_a_path(tmp_path, inside, outside):
    confinement = Confinement([str(inside)], {str(tmp_path): False, f"{inside}/sub": True})
    assert opened(confinement, inside)
    assert opened(confinement, inside / "sub", writes=True)
    with pytest.raises(OutsideError, match=f"the token may write: {inside}/sub$"):
        opened(confinement, inside, writes=True)
    with pytest.raises(OutsideError, match="--root"):
        opened(confinement, outside)
    assert not confinement.is_privileged
    assert Confinement([str(inside)]).is_privileged


def test_a_granted_folder_that_has_become_a_link_grants_nothing(inside, outside):
    (inside / "tenant").symlink_to(outside)
    with pytest.raises(OutsideError, match="its path has a symbolic link"):
        opened(Confinement(grants={f"{inside}/tenant": True}), inside / "tenant")


@pytest.mark.parametrize("use", ["open_folder", "open_file", "remove_temporary"])
def test_a_link_that_appears_after_the_check_is_not_followed(
    confinement, inside, outside, monkeypatch, use
):
    resolve = confinement.resolve

    def resolve_and_swap(path, **how):
        real = resolve(path, **how)
        (inside / "sub").rmdir()
        (inside / "sub").symlink_to(outside)
        return real

    monkeypatch.setattr(confinement, "resolve", resolve_and_swap)
    with pytest.raises(NotADirectoryError):
        getattr(confinement, use)(f"{inside}/sub/{'' if use == 'open_folder' else 'private'}")
    assert (outside / "private").exists()


def test_writing_stays_in_a_folder_whose_name_is_given_to_a_link(confinement, inside, outside):
    with confinement.writing_in(inside / "sub") as folder:
        (inside / "sub").rename(inside / "moved")
        (inside / "sub").symlink_to(outside)
        (folder / "new").touch()
    assert os.listdir(inside / "moved") == ["new"]


def test_a_block_device_in_an_allowed_folder_is_refused(confinement, inside, monkeypatch):
    (inside / "disk").touch()
    monkeypatch.setattr(stat, "S_ISBLK", stat.S_ISREG)
    with pytest.raises(OutsideError, match="block device"):
        confinement.open_file(inside / "disk")


def test_a_staging_file_is_never_a_link_or_a_special_file(inside, outside):
    (inside / "link").symlink_to(outside / "private")
    os.mkfifo(inside / "pipe", 0o400)
    for name in ("link", "pipe"):
        with pytest.raises(OSError, match=r"symbolic links|not a regular file"):
            StagingFile(inside / name, create=True)
    assert stat.S_IMODE((inside / "pipe").stat().st_mode) == 0o400
