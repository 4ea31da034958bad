"""Records that span lines: the events of `multiline`, and the items of a JSON array."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgrid.errors import OptionError
from streamgrid.protocol import value_codec
from streamgrid.records.formats.decoder import Decoder
from streamgrid.records.formats.options import Multiline, ReadOptions
from streamgrid.records.windowing.watermarks import Live, Tick
from streamgrid.tasks.records.silences import Silences
from streamgrid.testing import run_task

EVENTS = ReadOptions("lines", max_record=20, multiline=Multiline(r"^\d"))
ARRAY = ReadOptions("json", max_record=200)


def decoded(options, data, step=None):
    """The records and the rejects, each with its line. The state is saved after every piece."""
    saved, records, rejects = {}, [], []
    step = step or len(data) or 1
    for piece in [*(data[at : at + step] for at in range(0, len(data), step)), b""]:
        batch, bad = Decoder(options, "in", saved, {}).feed(piece, last=not piece)
        records += zip(batch.lines, batch.decoded(), strict=True)
        rejects += [(each.line, each.reason, each.record) for each in bad]
        saved = value_codec.decode(value_codec.encode(saved))
    return records, sorted(rejects)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_lines_are_joined_up_to_the_next_start(encoding, end):
    data = end.join(["banner", "1 é", "\tat a", "", "2 b", "3 c", " last"]).encode(encoding)
    events = [(1, "banner"), (2, "1 é\n\tat a"), (5, "2 b"), (6, "3 c\n last")]
    for step in (1, None):
        assert decoded(EVENTS, data, step) == ([(n, {"line": text}) for n, text in events], [])


@pytest.mark.parametrize("more", [b" 0123456789\n" * 3, b" " + b"x" * 50 + b"\n b\n", b" \xff\n"])
def test_a_bad_line_spoils_its_event_and_no_other(more):
    records, rejects = decoded(EVENTS, b"1 a\n2 b\n" + more + b"3 c\n")
    assert [record["line"] for _, record in records] == ["1 a", "3 c"]
    assert [(line, text[:4]) for line, _, text in rejects] == [(2, b"2 b\n")]


@pytest.mark.parametrize(("options", "start"), [(EVENTS, b"1\n"), (ARRAY, b'[{"a": "')])
def test_memory_is_bounded(options, start):
    decoder = Decoder(options, "in", saved := {}, {})
    for piece in (start, *[b" more\n" * 100] * 20):
        decoder.feed(piece)
    assert len(value_codec.encode(saved)) < 500


@settings(max_examples=60)
@given(
    st.sampled_from([EVENTS, ARRAY]),
    st.lists(st.sampled_from([*'[]{},"\\\n\r 1é', '{"a":"]"}', "x" * 25, "y" * 201])),
    st.integers(1, 9),
)
def test_batching_changes_nothing(options, parts, step):
    data = "".join(parts).encode()
    assert decoded(options, data, step) == decoded(options, data)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_array(indent, encoding):
    items = [{"a": 'é ], \\"\n'}, {}, {"b": [{"c": [1, 2.5]}, None]}]
    data = json.dumps(items, indent=indent, ensure_ascii=False).replace("\n", "\r\n")
    for step in (1, None):
        records, rejects = decoded(ARRAY, data.encode(encoding), step)
        assert (records, rejects) == (
            [*zip([2, 5, 6] if indent else [1] * 3, items, strict=True)],
            [],
        )


def test_objects_and_arrays_may_follow_each_other():
    records, rejects = decoded(ARRAY, b'{"a":\n1}{"a":2}\n[{"a":3}] []\n{"a":4}')
    assert ([record["a"] for _, record in records], rejects) == ([1, 2, 3, 4], [])


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        (b"7]", "not an object"),
        (b"{a}]", "not valid JSON"),
        (b"{} {}]", "not valid JSON"),
        (b'{"a": "\xff"}]', "not valid UTF-8"),
        (b'{"a": "%b"}]' % (b"x" * 200), "raise max_record"),
        (b'{"a": "b', "ends inside this item"),
        (b"", "has no ]"),
    ],
)
def test_a_bad_item_is_named_by_its_line(rest, reason):
    records, [(line, said, _)] = decoded(ARRAY, b"[{},\n" + rest)
    assert (records, line) == ([(1, {})], 2)
    assert reason in said


def test_each_file_of_a_glob_ends_its_last_event(write):
    write("logs/a.log", "1 a\n b\n")
    path = write("logs/b.log.gz", gzip.compress(b" c\n2 d\n e"))
    options = {"path": path.parent / "*", "format": "lines", "multiline": {"start": r"^\d"}}
    records = run_task("file.read", options=options).records
    assert [record["line"] for record in records] == ["1 a\n b", " c", "2 d\n e"]


def test_a_file_is_resumed_in_the_middle_of_its_array(write):
    items = [{"n": n, "text": "x" * 5000} for n in range(150)]
    options = {"path": write("in.json", json.dumps(items)), "format": "json"}
    assert run_task("file.read", options=options).records == items


def test_decode_joins_each_input_by_itself():
    inputs = {"one": [b"1 a\n", b" b\n"], "other": [b"2 c\n ", b"d"]}
    outcome = run_task(
        "decode", inputs, options={"format": "lines", "multiline": {"start": "^\\d"}}
    )
    assert sorted(record["line"] for record in outcome.records) == ["1 a\n b", "2 c\n d"]


def test_only_a_source_without_an_end_can_be_silent():
    silences = Silences(set())
    silences.hear(Tick(0, 60.0))
    assert not silences.has_lasted(0, 2)
    silences.hear(Tick(0, 0.0, source_event=Live()))
    assert silences.has_lasted(0, 2)
    silences.end(0)
    assert not silences.has_lasted(0, 2)


@pytest.mark.parametrize(
    ("format", "start", "message"),
    [("csv", "a", "format: lines"), ("lines", "(", "no regular"), ("lines", r"^\d*", "every line")],
)
def test_mistaken_options(format, start, message):
    with pytest.raises(OptionError, match=message):
        ReadOptions(format, multiline=Multiline(start))
