"""The fast paths of batches against the plain ones."""

import json
from contextlib import suppress
from datetime import date
from enum import IntEnum

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from streamgrid.protocol import value_codec
from streamgrid.records.batch import JsonLines, Values
from streamgrid.records.formats import json_lines
from streamgrid.records.formats.decoder import Decoder
from streamgrid.records.formats.encoder import Encoder, WriteOptions
from streamgrid.records.formats.options import ReadOptions
from streamgrid.records.partitioning import Partitioner
from streamgrid.runner.context.batch_framing import pack, unpack
from streamgrid.testing import run_task

NAMES = st.sampled_from(["a", "b", "a.b", "é", 'q"', ""])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
DOCUMENTS = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)
SPELLINGS = DOCUMENTS.map(json.dumps) | st.sampled_from(
    [
        "1e999",
        "-0",
        "01",
        "1.",
        "9" * 5000,
        '"\\ud800"',
        '"\\x"',
        '"\t"',
        "[1,]",
        "tru",
        "{",
        "}",
        '{"b":1,"b":2}',
    ]
)
PAIRS = st.builds("{}:{}".format, NAMES.map(json.dumps) | st.just('"\\u0061"'), SPELLINGS)
OBJECTS = st.lists(PAIRS, max_size=4).map(lambda pairs: "{" + ",".join(pairs) + "}")
LINES = st.one_of(OBJECTS, OBJECTS, OBJECTS, SPELLINGS, st.builds("{} {}".format, OBJECTS, OBJECTS))


@settings(max_examples=200)
@given(st.lists(LINES, max_size=5), st.lists(NAMES, max_size=3), st.integers(1, 200))
@example(['{"a":1} {"a":2}', '{"a":', "3}"], ["a"], 200)
@example(['{"a":1}{"a":[{}', ",{}]}"], ["a"], 200)
@pytest.mark.slow
def test_decoding_some_fields_equals_decoding_all(lines, fields, step):
    plain = {}
    for number, line in enumerate(lines, 1):
        with suppress(*json_lines.UNREADABLE):
            if isinstance(record := json_lines.read(line.encode()), dict):
                plain[number] = record
    data, decoder = "\n".join(lines).encode(), Decoder(ReadOptions("jsonl"), "in", {}, {}, fields)
    parts = [decoder.feed(data[at : at + step]) for at in range(0, len(data), step)]
    parts.append(decoder.feed(b"", last=True))

    assert [number for batch, _ in parts for number in batch.lines] == list(plain)
    assert sum(len(rejects) for _, rejects in parts) == len(lines) - len(plain)
    for batch, _ in parts:
        expected = Values([plain[number] for number in batch.lines])
        sent = [unpack(frame._replace(parsed=None)) for frame in pack(batch)]
        for fast in (batch, *sent):
            assert repr(fast.columns([*fields, "b"])) == repr(expected.columns([*fields, "b"]))
            assert repr(fast.decoded()) == repr(expected.items)
            shares = (
                [list(part.lines) for part in Partitioner(["a"], 3).split(each)]
                for each in (fast, Values(expected.items, "", batch.lines))
            )
            assert next(shares) == next(shares)


@pytest.mark.parametrize(
    ("uses", "options"),
    [
        ("filter", {"where": "a.b or b > 0"}),
        ("map", {"set": {"c": "a + b"}}),
        ("aggregate", {"by": "a", "values": {"n": "count(b)", "sum": "sum(b)", "top": "max(a.b)"}}),
    ],
)
@settings(max_examples=25)
@given(st.lists(st.dictionaries(NAMES, DOCUMENTS), max_size=6))
@pytest.mark.slow
def test_a_task_gives_the_same_for_lines_as_for_dicts(uses, options, records):
    lines = JsonLines([json.dumps(record).encode() + b"\n" for record in records])
    fast, plain = (
        run_task(uses, [batch], options=options | {"on_error": "skip"})
        for batch in (lines, [*map(json_lines.read, lines.items)])
    )
    assert repr(fast) == repr(plain)


class Level(IntEnum):
    HIGH = 1


class Text(str):
    pass


ODD = st.sampled_from(
    [
        (1,),
        {2},
        b"x",
        bytearray(1),
        date(2026, 1, 1),
        "\ud800",
        Level.HIGH,
        Text("x"),
        2**70,
        *json_lines.read(b"[1.10,-0,1e999]"),
    ]
)
ODD_RECORDS = st.dictionaries(
    NAMES | st.sampled_from([1, None, (1,), Text("k"), Level.HIGH]), DOCUMENTS | ODD, max_size=3
)


@given(st.lists(ODD_RECORDS, min_size=1, max_size=3))
def test_packing_quickly_equals_the_value_codec(records):
    def written(batch):
        return Encoder(WriteOptions("jsonl"), {}).encode(batch, problems := {}), problems

    try:
        plain = value_codec.decode(value_codec.encode(records))
    except value_codec.UnencodableError:
        for as_json in (False, True):
            with pytest.raises(value_codec.UnencodableError):
                pack(Values(records), as_json=as_json)
        return
    [frame], [early] = pack(Values(records)), pack(Values(records), as_json=True)
    assert repr(unpack(frame).items) == repr(plain)
    assert written(unpack(early)) == written(Values(plain))


def test_a_batch_that_keeps_only_its_text_answers_as_before():
    batch = JsonLines([b'{"n":%d,"x":1.50}\n' % n for n in range(4)], "in", range(7, 11)).compact()
    odd = batch.select([0, 1, 0, 1]).compact()
    assert (len(odd), odd.lines, odd.columns(["n"])) == (2, [8, 10], [[1, 3]])
    assert [str(x) for x in odd.columns(["x"])[0]] == ["1.50"] * 2
    assert odd[1:].text == odd.items[1] == b'{"n":3,"x":1.50}\n'
