"""A pipeline that is given as a dict."""

from copy import deepcopy
from datetime import timedelta
from pathlib import Path

import pytest

from streamgrid import ConfigError, validate
from streamgrid.client.validation import load
from streamgrid.protocol import value_codec


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pipeline(**options):
    read = {"uses": "file.read", "with": {"path": Path("${in}.csv"), "format": "csv"}}
    return {"tasks": {"read": read, "map": {"uses": "map", "inputs": ("read",), "with": options}}}


def test_values_are_copied_and_text_stays_text(tmp_path):
    given = pipeline(set={"a": 1, 2: True, "c": "'${HOME}'", "d": "1.10"}, on_error="skip")
    given["recovery"] = {"checkpoint_every": timedelta(minutes=1)}
    before = deepcopy(given)
    spec = load(given, local=True).spec
    options = {name: value_codec.decode(task.options) for name, task in spec.tasks.items()}
    assert options["read"]["path"] == str(tmp_path / "${in}.csv")
    assert options["map"] == {"set": {"a": "1", "2": "true", "c": "'${HOME}'", "d": "1.10"}}
    assert (spec.name, spec.recovery.checkpoint_every, spec.bundle) == ("pipeline", 60, None)
    assert given == before


@pytest.mark.parametrize(
    ("options", "place", "message"),
    [
        ({"dorp": "a"}, '["dorp"]', 'did you mean "drop"'),
        ({"set": {"a": "1 +"}}, '["set"]["a"]', "not a Python expression"),
        ({"drop": ["a", {"b"}]}, '["drop"][1]', "of type set"),
        ({"function": len}, '["function"]', "put it in a module"),
        ({"set": {1: "a", "1": "b"}}, '["set"]', "is there twice"),
    ],
)
def test_errors_name_the_place_in_the_dict(options, place, message):
    with pytest.raises(ConfigError, match=message) as caught:
        validate(pipeline(**options))
    assert str(caught.value).startswith(f'pipeline["tasks"]["map"]["with"]{place}: ')


def test_what_a_dict_cannot_do_is_refused():
    loop = {}
    loop["tasks"] = loop
    for given, message in [
        (loop, "in a loop"),
        ({}, 'pipeline: the dict lacks "tasks"'),
        (pipeline(function="__main__:f"), "move it to a module"),
    ]:
        with pytest.raises(ConfigError, match=message):
            validate(given)
    with pytest.raises(ConfigError, match="put their values in it"):
        validate(pipeline(drop="a"), variables={"in": "x"})


def test_only_the_modules_that_are_imported_are_shipped(tmp_path):
    needed = {
        "mine.py": "import json, kit.a\ndef f(record):\n    import lazy\n    return record",
        "lazy.py": "import mine",
        "kit/__init__.py": "",
        "kit/a.py": "from . import b\nfrom .deep.c import x",
        "kit/b.py": "",
        "kit/deep/c.py": "from .. import b\nx = 1",
        "rates.csv": "",
    }
    for name, text in (needed | {"passwords.py": "", "kit/unused.py": "", "work/x.py": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    loaded = load(pipeline(function="mine:f") | {"include": [Path("rates.csv")]}, local=True)
    assert loaded.bundle.files.keys() == needed.keys()
