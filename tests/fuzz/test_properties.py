import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.properties import TARGETS


@st.composite
def damaged(draw, target):
    """A sample with a few stretches replaced, and perhaps cut off."""
    data = bytearray(draw(st.sampled_from(target.samples)))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        filling = draw(st.sampled_from(target.words) | st.binary(max_size=3))
        data[at : at + draw(st.integers(0, 4))] = filling
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=150)
@given(data=st.data())
def test_damaged_input_is_understood_or_refused(name, data):
    TARGETS[name].holds(data.draw(damaged(TARGETS[name])))
