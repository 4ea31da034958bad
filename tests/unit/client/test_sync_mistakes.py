import pytest

from streamgrid.client.place import Place
from streamgrid.client.sync.mistakes import refuse_several_sources, remember
from streamgrid.errors import ConfigError
from tests.testbed.trees import make

VAULT = Place.parse("vault:/backup")
FOLDERS = {"a": {"notes": b"1"}, "b": {"notes": b"22"}, "copy": {"notes": b"1"}, "empty": {}}


@pytest.fixture
def place(tmp_path):
    make(tmp_path, FOLDERS)
    return lambda name: Place(str(tmp_path / name))


@pytest.mark.parametrize(
    ("source", "other"), [("a", "b"), ("a/notes", "b/notes"), ("a/notes", "b")]
)
def test_a_second_source_is_not_taken_for_a_destination(place, source, other):
    with pytest.raises(ConfigError, match="would be overwritten"):
        refuse_several_sources(place(source), [place(other), VAULT])


def test_real_destinations_pass_and_go_on_passing(place):
    refuse_several_sources(place("a"), [place("new"), place("empty"), place("copy"), place("b")])
    remember(place("a"), [VAULT, place("b")])
    refuse_several_sources(place("a"), [place("b"), VAULT])
    with pytest.raises(ConfigError):
        refuse_several_sources(place("copy"), [place("b"), VAULT])
