"""How live text is cut."""

import pytest

from streamgrid import TaskError
from streamgrid.protocol import value_codec
from streamgrid.records.formats.options import MAX_RECORD
from streamgrid.tasks.live.pieces import Lines, Piece


def cut(data, step):
    """The cutter is made anew from its saved state for each batch."""
    state, pieces = {}, []
    for at in range(0, len(data), step):
        pieces += Lines(state).feed(data[at : at + step])
        state = value_codec.decode(value_codec.encode(state))
    pieces += Lines(state).finish()
    assert Lines(state).finish() == []
    return pieces


@pytest.mark.parametrize("step", [7, 5000, 10**6])
def test_pieces_are_small_and_hold_whole_lines(step):
    long = b"x" * 5000 + b"\n"
    data = b"a line\n" * 1000 + long + b"\n\nmore\nunfinished"
    *whole, last = pieces = cut(data, step)
    assert b"".join(each.data for each in pieces) == data
    assert last == Piece(b"unfinished", b"")
    assert all(each.data.endswith(b"\n") and each.lead_in == b"" for each in whole)
    assert [each.data for each in whole if len(each.data) > 4096] == [long]


def test_a_line_is_released_at_once():
    assert Lines({}).feed(b"GET\nGE") == [Piece(b"GET\n", b"")]


@pytest.mark.parametrize("step", [2**20, 2**23])
def test_an_endless_line_is_refused(step):
    with pytest.raises(TaskError, match=r"not text.*cut_at: keyframes"):
        cut(b"x" * MAX_RECORD + b"\n", step)


@pytest.mark.parametrize("step", [1, 1000])
def test_video_is_refused_but_not_text_that_looks_like_it(step):
    with pytest.raises(TaskError, match="--cut-at keyframes"):
        cut(b"\x47\x40\0\x10".ljust(188, b"\n") * 4, step)
    text = (b"GET".ljust(187) + b"\n") * 4
    assert b"".join(each.data for each in cut(text, step)) == text
