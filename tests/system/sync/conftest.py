import pytest

from tests.testbed.trees import make


@pytest.fixture
def folder(tmp_path):
    """A source with a little of everything."""
    tree = {"a": b"first", "in": {"b": b"second", "empty": {}}, "link": "in/b", "\udcff": b""}
    return make(tmp_path / "folder", tree)


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"


@pytest.fixture
def second(tmp_path):
    return tmp_path / "second"
