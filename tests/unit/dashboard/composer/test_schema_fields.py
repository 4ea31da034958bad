"""Fields read what people type, and show it again as they typed it."""

from pathlib import Path

import pytest

from streamgrid import ConfigError
from streamgrid.dashboard.composer import checker
from streamgrid.dashboard.composer.schema_fields import fields_of, options_in, unknown_keys
from tests.unit.dashboard.composer.drafts import drafted


@pytest.mark.parametrize(
    ("uses", "label", "typed", "value"),
    [
        ("file.read", "path *", "123", "123"),
        ("file.read", "follow", "true", True),
        ("filter", "where *", "a in [1, 2]: # x", "a in [1, 2]: # x"),
        ("exec", "command *", "tar, c", ["tar", "c"]),
        (
            "map",
            "set",
            "kb: round(bytes / 1024, 1)\nb: c",
            {"kb": "round(bytes / 1024, 1)", "b": "c"},
        ),
        ("aggregate", "window.size", "10s", "10s"),
        ("file.read", "multiline.start", r"^\[\d{4}: #", r"^\[\d{4}: #"),
        ("parse", "pattern", r"(?P<a>\d+): [a-z]{2}", r"(?P<a>\d+): [a-z]{2}"),
        ("parse", "types", "status: int", {"status": "int"}),
        ("lookup", "match *", "host: name", {"host": "name"}),
        ("dedupe", "within", "10min", "10min"),
        ("s3.read", "secret_key", "{secret: s3}", {"secret": "s3"}),
    ],
)
def test_fields_read_what_people_type(uses, label, typed, value, tmp_path):
    fields = {each.label: each for each in fields_of(checker.options_of(uses, tmp_path), ())}
    assert fields[label].read(typed) == value
    assert fields[label].read(fields[label].format(value)) == value


@pytest.mark.parametrize(
    ("label", "typed", "written"),
    [("command *", "chmod, 0755, 1e3", "[chmod, 0755, 1e3]"), ("env", "V: 3.10", "{V: 3.10}")],
)
def test_numbers_keep_their_spelling(label, typed, written, tmp_path):
    fields = fields_of(checker.options_of("exec", tmp_path), ("tasks", "it", "with"))
    field, draft = next(each for each in fields if each.label == label), drafted("")
    draft.put(field.place, field.read(typed))
    assert written in draft.text
    assert field.format(draft.get(field.place)).strip("[]") == typed


def test_a_list_that_needs_quotes_says_so(tmp_path):
    command, *_ = fields_of(checker.options_of("exec", tmp_path), ())
    with pytest.raises(ConfigError, match="quote a value"):
        command.read("cat, ${FILE}")
    assert command.read('cat, "${FILE}"') == ["cat", "${FILE}"]


def option(uses, name):
    fields = options_in(uses, checker.options_of(uses, Path()))
    return next(each for each in fields if each.place == ("with", name))


@pytest.mark.parametrize(
    "expression",
    ['"paris"', "'paris'", '"a" + b', '"#" + id', "[a, b]", '{"a": 1}', "null", "(a +\n  b)"],
)
def test_an_expression_is_taken_as_it_is_typed(expression):
    field, draft = option("map", "set"), drafted("")
    draft.put(("set",), field.read(typed := f'site: {expression}\n"a: b": c'))
    assert draft.data["set"] == {"site": expression.replace("\n  ", "\n"), "a: b": "c"}
    assert field.format(draft.data["set"]) == typed


def test_expressions_that_were_not_touched_stay_as_they_were():
    field, earlier = option("map", "set"), {"a": 1, "b": "x +\ny\n", "c": True}
    assert field.read(field.format(earlier) + "\nd: 2", earlier) == earlier | {"d": "2"}


@pytest.mark.parametrize(
    ("uses", "name", "typed"),
    [
        ("map", "set", "site"),
        ("map", "set", "a: 1\na: 2"),
        ("exec", "env", "COLOR: #fff"),
        ("exec", "env", "A: room #4"),
    ],
)
def test_no_part_of_what_is_typed_is_dropped(uses, name, typed):
    with pytest.raises(ConfigError, match=r"on each line|twice"):
        option(uses, name).read(typed)


@pytest.mark.parametrize("typed", ["\t", r"\t", r'"\t"'])
def test_a_tab_can_be_typed(typed):
    assert option("file.read", "delimiter").read(typed) == "\t"
    assert option("file.read", "path").read(r"C:\temp") == r"C:\temp"


def test_keys_that_no_field_is_for_are_found_at_any_depth():
    known = [("uses",), ("inputs",), ("with", "by"), ("with", "window", "size")]
    task = {"uses": "x", "input": [], "with": {"by": {"any": 1}, "window": {"sise": 1}}}
    assert dict(unknown_keys(task, known, ("with",))) == {
        ("input",): ["inputs"],
        ("with", "window", "sise"): ["size"],
    }
