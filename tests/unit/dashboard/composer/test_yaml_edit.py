"""Rewriting YAML text keeps its comments, whatever the values."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgrid.dashboard.composer import yaml_edit
from streamgrid.dashboard.composer.yaml_values import parse


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("k:\n- a  # 1\n- b  # 2\n", [*"axyb"], "k:\n- a  # 1\n- x\n- y\n- b  # 2\n"),
        ("k:\n- a\n- b\n- c  # 3\n", [*"cd"], "k:\n- c  # 3\n- d\n"),
        ("k: [a,  # 1\n    b]\n", [*"xab"], "k: [x, a,  # 1\n    b]\n"),
        ("k: [a,  # 1\n    b]\n", ["a"], "k: [a,  # 1\n    ]\n"),
        ("k: |  # why\n  a\n", "b", "k: b  # why\n"),
        ("k:  # why\n", {"a": "b"}, "k:  # why\n  a: b\n"),
    ],
)
def test_comments_stay_beside_what_they_are_about(text, value, expected):
    assert yaml_edit.rewrite(text, {"k": value}) == expected


VALUES = st.recursive(
    st.booleans() | st.integers() | st.text(st.characters(exclude_categories=["Cs"]), max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), VALUES, min_size=1), min_size=2, max_size=4)
)
@pytest.mark.slow
def test_any_values_can_follow_any_others(values):
    text = "# kept\n"
    for value in values:
        text = yaml_edit.rewrite(text, value)
        assert parse(text) == value
    assert text.startswith("# kept\n")
