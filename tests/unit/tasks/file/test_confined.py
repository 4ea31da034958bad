"""The file tasks under a confinement, with links that lead out of it."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from streamgrid import tasks
from streamgrid.api.record_context import RecordContext
from streamgrid.errors import ConfigError, StreamgridError
from streamgrid.files.confinement import Confinement, OutsideError, real_roots
from streamgrid.pipeline.named_files import named_files
from streamgrid.runner.instance.arguments import confine
from streamgrid.tasks.file.follow.discovery import Discovery
from streamgrid.testing import run_task_async
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.roots import Roots


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/private.log").write_text("private\n")
    yield tmp_path / "outside"
    assert {each.name: each.read_text() for each in (tmp_path / "outside").iterdir()} == {
        "private.log": "private\n"
    }


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "root").mkdir()
    monkeypatch.setattr(RecordContext, "confinement", Confinement([f"{tmp_path}/root"]))
    return tmp_path / "root"


async def run(uses, inputs=None, **options):
    return await run_task_async(uses, inputs, options=options, compare=False)


async def test_a_glob_reads_through_links_that_stay_inside(root):
    (root / "sub").mkdir()
    (root / "sub/a.log").write_text("a\n")
    (root / "link").symlink_to("sub")
    assert (await run("file.read", path=f"{root}/l*/*.log")).data == b"a\n"


@pytest.mark.parametrize("path", ["out/private.log", "*/*.log", "**", "../outside/*"])
async def test_nothing_outside_is_read(root, outside, path):
    (root / "out").symlink_to(outside)
    with pytest.raises(StreamgridError, match="leads outside") as refusal:
        await run("file.read", path=f"{root}/{path}")
    assert "private" in path or "private" not in str(refusal.value)


def test_a_follower_leaves_out_logs_and_rotated_files_that_are_outside(root, outside):
    (root / "a.log").write_text("a\n")
    for name in ("b.log", "a.log.1"):
        (root / name).symlink_to(outside / "private.log")
    found = Discovery(f"{root}/*.log", None, RecordContext.confinement, [])
    assert found.denied == {f"{root}/b.log", f"{root}/a.log.1"}
    (entry,) = found.entries.values()
    (root / "a.log").unlink()
    (root / "a.log").symlink_to(outside / "private.log")
    with pytest.raises(OutsideError):
        entry.open()


async def test_a_file_is_appended_to_and_files_roll_within_the_root(root):
    (root / "log").write_text("one\n")
    await run("file.write", [b"two\n"], path=f"{root}/log", if_exists="append")
    assert (root / "log").read_text() == "one\ntwo\n"
    options = {"path": f"{root}/{{site}}/{{seq}}.jsonl", "format": "jsonl", "roll": {"size": 99}}
    await run("file.write", [[{"site": "n"}]], **options)
    assert sorted(os.listdir(root)) == ["log", "n"]
    assert (root / "n/00000001.jsonl").read_text() == '{"site":"n"}\n'


@pytest.mark.parametrize(
    "options",
    [
        {"path": "out/new"},
        {"path": "file", "if_exists": "replace"},
        {"path": "file", "if_exists": "append"},
        {"path": "out/{seq}", "roll": {"size": 99}},
    ],
)
async def test_nothing_outside_is_written(root, outside, options):
    (root / "out").symlink_to(outside)
    (root / "file").symlink_to(outside / "private.log")
    options = options | {"path": f"{root}/{options['path']}"}
    with pytest.raises(StreamgridError, match="leads outside"):
        await run("file.write", [b"x\n"], **options)


async def test_a_certificate_is_opened_for_its_library_if_it_is_inside(root, outside):
    (root / "ca").write_text("ca")
    confinement = RecordContext.confinement
    with ExitStack() as held:
        arguments = await confine("mqtt.read", {"ca_file": f"{root}/ca"}, confinement, held)
        (root / "ca").unlink()
        (root / "ca").symlink_to(outside / "private.log")
        assert Path(arguments["ca_file"]).read_text() == "ca"
        with pytest.raises(OutsideError):
            await confine("kafka.write", {"key_file": f"{root}/ca"}, confinement, held)


def test_every_option_of_a_built_in_task_that_names_a_file_is_known():
    for uses in tasks.BUILTINS:
        options = tasks.find(uses).options
        files = {n for n in options.defaults if options.path_use(n) or n.endswith("_file")}
        known = named_files(uses, dict.fromkeys(options.defaults, "/x"))
        assert files <= {each.option for each in known}, uses


def test_the_worker_removes_only_its_spools_and_what_is_within_bounds(tmp_path, root, outside):
    spools = tmp_path / "state/spools"
    (spools / "job.task").mkdir(parents=True)
    (root / "part").touch()
    (root / "out").symlink_to(outside)
    roots = Roots(WorkerConfig(roots=(root,)), spools)
    for path in (outside, root / "out/private.log", f"{spools}/../../outside"):
        with pytest.raises(OutsideError):
            roots.remove_temporary(str(path), None)
    with pytest.raises(OutsideError):
        roots.remove_temporary(f"{root}/part", {str(root): False})
    for path in (spools / "job.task", root / "part", root / "out"):
        roots.remove_temporary(str(path), None)
    assert os.listdir(spools) == os.listdir(root) == []


def test_a_root_may_not_depend_on_a_link_in_another(root, outside):
    (root / "out").symlink_to(outside)
    assert real_roots([root / "out"]) == (str(outside),)
    with pytest.raises(ConfigError, match="which a job could replace"):
        real_roots([root, root / "out"])
