"""Edits to a draft change what they mean to, and nothing else of its text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgrid import ConfigError
from streamgrid.dashboard.components.graph import Edge
from streamgrid.dashboard.composer.draft import Draft
from streamgrid.dashboard.composer.yaml_values import ABSENT
from tests.testbed import ROOT
from tests.unit.dashboard.composer.drafts import TEXT, drafted

EXAMPLES = [
    path
    for path in sorted((ROOT / "configs").rglob("*.yaml"))
    if "\ntasks:" in path.read_text() and "&" not in path.read_text()
]


@pytest.mark.parametrize(
    ("place", "value", "old", "new"),
    [
        ("write.with.path", "/a b", "/out ", "/a b "),
        ("write.with.path", "a: #b", "/out ", '"a: #b" '),
        ("write.with.format", "lines", "format:\n", "format: lines\n"),
        ("write.with.format", ABSENT, "            format:\n", ""),
        ("write.worker", "007", "*site\n", '*site\n        worker: "007"\n'),
        ("write.inputs", ["read", "x"], "only one\n", "only one\n        - x\n"),
        ("write.labels.role", "r", "*site", "{site: 1.10, role: r}"),
        ("read.with.format", ABSENT, ", format: bytes", ""),
        ("read.with.path", ABSENT, "path: '${SOURCE}', ", ""),
        ("read.with.follow", True, "bytes}", "bytes, follow: true}"),
    ],
)
def test_one_value_changes(place, value, old, new):
    draft = drafted()
    draft.put(("tasks", *place.split(".")), value)
    assert draft.text == TEXT.replace(old, new)
    draft.undo()
    assert draft.text == TEXT


def test_what_an_anchor_shares_is_not_changed_behind_the_users_back():
    draft = drafted()
    for edit in (
        lambda: draft.put(("tasks", "read", "labels", "x"), "y"),
        lambda: draft.remove_task("read"),
    ):
        with pytest.raises(ConfigError, match="edit it in the YAML"):
            edit()
    assert draft.text == TEXT


def test_renaming_and_removing_take_the_edges_along():
    draft = drafted(text := TEXT.replace("*site", "{}"))
    draft.rename_task("read", "fetch")
    assert draft.text == text.replace("read:", "fetch:").replace("- read", "- fetch")
    draft.connect(Edge("fetch", "write", "path"))
    assert draft.get(("tasks", "write", "with", "path")) is ABSENT
    draft.remove_task("fetch")
    assert draft.tasks == {"write": {"uses": "file.write", "with": {"format": None}, "labels": {}}}
    assert "# where it goes" in draft.text


def test_renaming_a_checksum_keeps_it_verified():
    text = """tasks:
  sent: {uses: checksum}
  stored: {uses: checksum, with: {verify: sent}}  # the copy
  mine: {uses: "my:task", with: {verify: sent}}
"""
    draft = drafted(text)
    draft.rename_task("sent", "first")
    assert draft.text == text.replace("sent", "first", 2)


def test_a_task_can_follow_a_block_with_no_final_line_end():
    draft = drafted(text := "tasks:\n  # ours\n  a:\n    uses: |\n      relay")
    draft.add_task("relay")
    assert draft.text == text.replace("|", "|-") + "\n  relay:\n    uses: relay\n"


def test_json_stays_json():
    draft = drafted(json.dumps({"tasks": {"a": {"uses": "x"}, "b": {"inputs": ["a"]}}}, indent=2))
    draft.rename_task("a", "first")
    draft.connect(Edge(draft.add_task("relay"), "b"))
    draft.put(("tasks", "b", "inputs"), ["x", "first", "relay"])
    draft.remove_task("relay")
    assert json.loads(draft.text) == draft.data


def test_each_setting_of_an_edge_keeps_the_others():
    draft = drafted("tasks:\n  a: {uses: x}\n  b: {uses: y, inputs: [{from: a, live: false}]}\n")
    draft.set_on_edge(edge := Edge("a", "b"), "via", {"role": "relay"})
    assert draft.tasks["b"]["inputs"] == [{"from": "a", "live": False, "via": {"role": "relay"}}]
    draft.set_on_edge(edge, "via", ABSENT)
    assert draft.edge_setting(edge, "live") is False
    draft.set_on_edge(edge, "live", ABSENT)
    assert draft.tasks["b"]["inputs"] == ["a"]


def test_from_nothing():
    draft = drafted("# mine")
    names = [draft.add_task(uses) for uses in ("file.read", "relay", "relay")]
    draft.connect(edge := Edge("read", "relay"))
    draft.set_on_edge(edge, "via", {"role": "relay"})
    draft.remove_task("relay2")
    draft.put(("scheduler", "uses"), "paper")
    assert names == ["read", "relay", "relay2"]
    assert draft.text == (
        "# mine\ntasks:\n  read:\n    uses: file.read\n  relay:\n    uses: relay\n"
        "    inputs: [{from: read, via: {role: relay}}]\nscheduler: paper\n"
    )
    draft.put(("scheduler", "with", "window"), "2s")
    assert draft.text.endswith("scheduler:\n  uses: paper\n  with:\n    window: 2s\n")


@pytest.mark.parametrize("text", ["a: [", "- 1", "a: 1\na: 2"])
def test_text_that_is_broken_is_left_alone(text):
    with pytest.raises(ConfigError, match="mend the YAML first"):
        drafted(text).add_task("relay")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
@pytest.mark.slow
def test_every_task_of_the_examples_can_be_edited(path):
    draft = drafted(text := path.read_text())
    for name in draft.tasks:
        draft.put(("tasks", name, "with", "new"), ["x, y"])
        draft.rename_task(name, "other")
        draft.rename_task("other", name)
        draft.put(("tasks", name, "with", "new"), ABSENT)
    assert draft.text == text
    for name in draft.tasks:
        draft.remove_task(name)
    assert draft.data["tasks"] == {}


def test_saving_keeps_line_ends_links_and_modes(write, tmp_path):
    real = write("real.yaml", TEXT.replace("\n", "\r\n"))
    real.chmod(0o600)
    (link := tmp_path / "link.yaml").symlink_to(real)
    draft = Draft()
    draft.open(link)
    assert draft.is_saved
    draft.put(("name",), "new")
    assert not draft.would_overwrite(link)
    assert draft.would_overwrite(write("other.yaml", "theirs"))
    draft.save(link)
    assert real.read_bytes() == TEXT.replace(": copy", ": new").replace("\n", "\r\n").encode()
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    with pytest.raises(ConfigError, match="no such file"):
        draft.save(tmp_path / "absent" / "x.yaml")


@pytest.mark.parametrize(
    ("before", "after"),
    [(b"a: 1\rb: 2\r", b"a: 1\rb: 2\rc: 3\r"), (b"#\r\na: 1\nb: 2\n", b"#\na: 1\nb: 2\nc: 3\n")],
)
def test_a_file_keeps_its_usual_line_end(before, after, tmp_path):
    (file := tmp_path / "x.yaml").write_bytes(before)
    draft = Draft()
    draft.open(file)
    assert draft.is_saved
    draft.put(("c",), 3)
    draft.save(file)
    assert file.read_bytes() == after


def test_variables_do_not_pass_to_another_file(write):
    draft = drafted()
    draft.variables["SOURCE"] = "/of/the/first"
    draft.open(write("second.yaml", TEXT))
    assert draft.variables == {}


def test_a_read_only_file_is_not_replaced(write):
    (file := write("kept.yaml", TEXT)).chmod(0o444)
    with pytest.raises(ConfigError, match="is read-only"):
        drafted("name: new").save(file)
    assert file.read_text() == TEXT


COMMENTED = """\
name: mine  # 0
tasks:
  it:
    with:  # 1
      # 2
      path: '/in'  # 3
      format: csv  # 4
    uses: file.read  # 5
    labels:
      a: b  # 6
      c: d  # 7
    worker: w  # 8
"""
FIELDS = [("name",)] + [
    ("tasks", "it", *place.split("."))
    for place in ("with.path", "with.format", "uses", "labels", "worker")
]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(FIELDS), max_size=6, unique=True), st.randoms(), st.booleans())
@pytest.mark.slow
def test_fields_that_are_emptied_and_typed_again_leave_the_text_as_it_was(places, random, via):
    draft = drafted(COMMENTED)
    values = {place: draft.get(place) for place in places}
    for place in places:
        draft.put(place, ABSENT)
        assert draft.get(place) is ABSENT
    if via:
        draft.rename_task("it", "other")
        draft.remove_task(draft.add_task("relay"))
        draft.rename_task("other", "it")
    for place in random.sample(places, len(places)):
        draft.put(place, {"a": "b"} if place[-1] == "labels" else "half")
        draft.put(place, values[place])
    assert draft.text == COMMENTED


def test_a_new_task_inherits_nothing_from_a_removed_one_of_its_name():
    draft = drafted("tasks:\n  relay:\n    uses: relay\n    worker: w  # old\n  b: {}\n")
    draft.put(("tasks", "relay", "worker"), ABSENT)
    draft.remove_task("relay")
    draft.put(("tasks", draft.add_task("relay"), "worker"), "w")
    assert "# old" not in draft.text


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (lambda draft: draft.put(("tasks", "it", "worker"), "x"), ["it"]),
        (lambda draft: draft.set_text("broken: ["), ["it"]),
        (lambda draft: draft.rename_task("it", "new"), ["new"]),
        (lambda draft: draft.set_text(COMMENTED.replace("a: b", "a: x")), []),
        (lambda draft: draft.remove_task("it"), []),
        (Draft.undo, []),
        (Draft.new, []),
    ],
)
def test_rejected_text_lasts_as_long_as_the_value_that_it_was_to_replace(change, left):
    draft = drafted(COMMENTED)
    draft.reject(("tasks", "it", "labels"), "labels", "a b", "no colon")
    change(draft)
    assert [place[1] for place in draft.rejected] == left


def test_a_copy_of_a_private_pipeline_is_private(write, tmp_path):
    (file := write("mine.yaml", TEXT)).chmod(0o600)
    draft = Draft()
    draft.open(file)
    draft.save(copy := tmp_path / "copy.yaml")
    assert copy.stat().st_mode & 0o777 == 0o600
