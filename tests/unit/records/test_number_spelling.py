"""A value that no task changed is written as it was read."""

import copy
import csv
import io
import json
import pickle
import sqlite3
from contextlib import closing
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from streamgrid.cli import display
from streamgrid.connectors.brokers import payloads
from streamgrid.connectors.brokers.send_loop import MessageLayout
from streamgrid.protocol import value_codec
from streamgrid.records.batch import Values
from streamgrid.records.formats import json_lines
from streamgrid.records.formats.decoder import Decoder
from streamgrid.records.formats.encoder import Encoder, WriteOptions
from streamgrid.records.formats.options import ReadOptions
from streamgrid.runner.context import batch_framing
from streamgrid.tasks.records import map as map_task
from streamgrid.testing import run_task

JSON_NUMBERS = st.from_regex(
    r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,24})?([eE][-+]?[0-9]{1,3})?", fullmatch=True
) | st.sampled_from(["-0", "-0.0", "1.10", "0.00001", "1e-7", "1e16", "1e+16", "9" * 4400])
WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=5)
CELLS = st.one_of(
    JSON_NUMBERS,
    st.from_regex(r" ?[-+]?([1-9](,[0-9]{3}){0,3}|0{0,2}7)(\.[0-9]{1,3})?%?", fullmatch=True),
    st.sampled_from(["", "-", "n/a", "NaN", "+15555550100", "-05:00", "1 000", "\N{MINUS SIGN}5"]),
    WORDS.map("x{}".format),
)
DOCUMENTS = st.recursive(
    JSON_NUMBERS | WORDS.map(json.dumps) | st.sampled_from(["null", "true", "NaN", '"\\ud800"']),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{','.join(items)}]")
        | inner.map('{{"in":{}}}'.format)
    ),
    max_leaves=3,
)
STEPS = [
    ("filter", {"where": "k != 'none' and (a or true)"}),
    ("map", {"set": {"k": "k.upper()"}}),
    ("map", {"function": f"{map_task.__name__}:rebuild"}),
    ("relay", {}),
]


@pytest.fixture(scope="module", autouse=True)
def function():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(map_task, "rebuild", lambda record: {**record}, raising=False)
        yield


def sent(batch, as_json=False):
    """As another worker gets it."""
    frames = batch_framing.pack(batch, as_json=as_json)
    return [batch_framing.unpack(frame._replace(parsed=None)) for frame in frames]


def through(text, reading, output, steps=STEPS):
    batch, rejects = Decoder(reading, "in", {}, {}).feed(text.encode(), last=True)
    assert not rejects
    for uses, options in steps:
        batch = Values(run_task(uses, sent(batch), options=options).records)
    written = run_task("encode", sent(batch, output == "jsonl"), options={"format": output})
    return written.data.decode()


def literally(line):
    """With each number as its characters."""
    return json.loads(line, parse_float=list, parse_int=list, parse_constant=list)


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
@example([("1.10", "+44"), ("19.90", "0.00001"), ("1,234,567.89", "250.00")], ",")
def test_cells_come_out_as_they_went_in(pairs, delimiter):
    rows = [["k", "a", "b"], *(["K", *pair] for pair in pairs)]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    reading = ReadOptions("csv", delimiter=delimiter, decimal=".", header_line=1)
    output = through(text.getvalue(), reading, "csv")
    assert list(csv.reader(io.StringIO(output, newline=""))) == rows


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(DOCUMENTS, DOCUMENTS), min_size=1, max_size=3), st.sampled_from(["", " "])
)
@example([("1", "2.5"), ("19.90", "-0")], "")
@pytest.mark.slow
def test_json_values_come_out_as_they_went_in(pairs, space):
    lines = [f'{{"k":"K","a":{space}{a},"b":{b}{space}}}' for a, b in pairs]
    output = through("\n".join(lines), ReadOptions("jsonl"), "jsonl")
    assert [*map(literally, output.split("\n")[:-1])] == [*map(literally, lines)]


@given(JSON_NUMBERS)
def test_a_number_keeps_its_digits_from_json_to_csv_and_in_a_message(number):
    assert through(f'{{"a":{number}}}\n', ReadOptions("jsonl"), "csv", ()) == f"a\r\n{number}\r\n"
    value = value_codec.decode(value_codec.encode(payloads.decode(number.encode(), "json")))
    assert payloads.encode(value, "json") == number.encode()


def test_cells_become_valid_json_with_their_digits():
    text = 'a,b,c,d,e\n19.90,+44,"1,000.50",.5, 7\n'
    output = through(text, ReadOptions("csv"), "jsonl", ())
    assert output == '{"a":19.90,"b":44,"c":1000.50,"d":0.5,"e":7}\n'


def test_a_copy_keeps_the_spelling_and_arithmetic_does_not():
    steps = [("map", {"set": {"copy": "a", "sum": "a + 0", "label": 'f"v{a}"'}})]
    output = through('{"a":1.10}\n', ReadOptions("jsonl"), "csv", steps)
    assert output == "a,copy,sum,label\r\n1.10,1.10,1.1,v1.10\r\n"


def test_such_numbers_are_summed_and_grouped_by_value():
    steps = [("aggregate", {"by": "a", "values": {"sum": "sum(b)", "top": "max(b)"}})]
    output = through("a,b\n+1,1.50\n1,2.250\n1,+1\n", ReadOptions("csv"), "csv", steps)
    assert output == "a,sum,top\r\n+1,4.75,2.250\r\n"


@pytest.mark.parametrize(
    ("cell", "number"),
    [("19.90", 19.9), ("+44", 44), ("1,234.50", 1234.5), ("0.1" + "0" * 20 + "1", 0.1)],
)
def test_a_function_sees_an_ordinary_number(cell, number):
    [record] = run_task("decode", [f'k,v\nk,"{cell}"'.encode()], options={"format": "csv"}).records
    value, kind = record["v"], type(number)
    assert isinstance(value, kind)
    assert (value, hash(value), repr(value)) == (number, hash(number), repr(number))
    assert (type(value * 2), f"{value:.1f}", kind(str(value))) == (kind, f"{number:.1f}", number)
    assert json.dumps(value) == json.dumps(number)
    for twin in (copy.deepcopy(value), pickle.loads(pickle.dumps(value))):
        assert (twin, twin.text) == (number, cell)
    with closing(sqlite3.connect(":memory:")) as database:
        assert database.execute("select ?", [value]).fetchone() == (number,)


def test_such_a_number_can_be_a_key():
    assert json_lines.write({"by": {json_lines.read(b"1.10"): 2}}) == b'{"by":{"1.10":2}}'


@pytest.mark.parametrize("payload", [None, b"", b"null", b'{"price":19.90,"none":null}'])
def test_only_a_tombstone_becomes_a_tombstone(payload):
    [[record]] = (each.items for each in sent(Values([payloads.fields_of(payload, "json")])))
    assert MessageLayout("t", None, None, "value", "json").message_of(record) == (
        "t",
        None,
        payload,
    )


@pytest.mark.parametrize("text", ["id,name\n1,a\n", "id,name\n"])
def test_a_header_goes_where_no_row_does(text):
    batch, _ = Decoder(ReadOptions("csv"), "in", {}, {}).feed(text.encode(), last=True)
    [read] = sent(batch)
    none = sent(read.select([False]))
    assert run_task("encode", none, options={"format": "csv"}).data == b"id,name\r\n"
    assert run_task("encode", none, options={"format": "jsonl"}).data == b""


def test_a_header_that_came_first_does_not_add_columns_to_rows():
    given = [Values([], header=["id"]), [{"n": 1}]]
    assert run_task("encode", given, options={"format": "csv"}).data == b"n\r\n1\r\n"


def test_an_int_of_any_length_is_written():
    huge, digits = 10**5000, "1" + "0" * 5000
    for format, text in {"csv": f"n\r\n{digits}\r\n", "jsonl": f'{{"n":{digits}}}\n'}.items():
        assert Encoder(WriteOptions(format), {}).encode(Values([{"n": huge}]), {}) == text.encode()


def test_a_result_of_any_length_is_printed(capsys):
    huge = 10**5000
    display.print_json({huge: [-huge, Fraction(huge, 3), 1 << 2**20]})
    [(key, [negative, third, vast])] = json.loads(capsys.readouterr().out).items()
    assert (Decimal(key), Decimal(negative), third) == (huge, -huge, f"{key}/3")
    assert int(vast, 16) == 1 << 2**20


def test_an_empty_value_in_a_table_of_one_column_is_kept():
    text = b'n\r\n1\r\n""\r\n3\r\n'
    batch, rejects = Decoder(ReadOptions("csv"), "in.csv", {}, {}).feed(text + b"\r\n", last=True)
    assert not rejects
    assert Encoder(WriteOptions("csv"), {}).encode(batch, {}) == text


def test_rows_of_empty_cells_are_not_passed_over_in_silence():
    decoder = Decoder(ReadOptions("csv"), "in.csv", {}, {})
    batch, _ = decoder.feed(b"a,b\n\n1,2\n,\n,\n", last=True)
    assert batch.items == [{"a": 1, "b": 2}]
    assert decoder.take_warnings() == [
        "in.csv has rows of only empty cells, from line 4, which are passed over"
    ]


def test_a_json_payload_may_have_a_byte_order_mark():
    assert payloads.decode('{"a":1}'.encode("utf-8-sig"), "json") == {"a": 1}
