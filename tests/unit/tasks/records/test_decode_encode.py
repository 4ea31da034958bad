"""Files as people save them, through the tasks that read and write records."""

import base64
import codecs
import csv
import gzip
import io
import json
import os
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgrid import TaskError
from streamgrid.records.batch import Values
from streamgrid.records.formats.csv.column_types import TypeInference
from streamgrid.records.formats.decoder import Decoder
from streamgrid.records.formats.encoder import Encoder, WriteOptions
from streamgrid.records.formats.options import ReadOptions
from streamgrid.tasks.compression import zstd
from streamgrid.testing import run_task

CLEAN = "name,status,ratio\nZoë,404,1.5\nBo,200,-0.25\n"
RECORDS = [
    {"name": "Zoë", "status": 404, "ratio": 1.5},
    {"name": "Bo", "status": 200, "ratio": -0.25},
]
UNPACK = {"": bytes, ".gz": gzip.decompress, ".zst": zstd.decompress}


def decode(data, format="csv", step=None, **options):
    data = data.encode() if isinstance(data, str) else data
    step = step or len(data) or 1
    batches = [data[at : at + step] for at in range(0, len(data), step)]
    return run_task("decode", batches, options={"format": format, **options})


def read(path, format, **options):
    return run_task("file.read", options={"path": path, "format": format, **options}).records


def write_records(path, batches, format, **options):
    return run_task("file.write", batches, options={"path": path, "format": format, **options})


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.replace(",", "\t").encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ", "),
        "sep=|\n" + CLEAN.replace(",", "|"),
        CLEAN.replace("\n", "\n\n,,\n"),
        "Requests in March\n\n" + CLEAN,
        "Requests in March,,\n" + CLEAN,
        "Requests\n" + CLEAN,
        CLEAN.replace("\nBo", "\nname, status, ratio\nBo"),
        CLEAN.rstrip(),
        CLEAN.replace("-", "\N{MINUS SIGN}"),
    ],
)
@pytest.mark.parametrize("step", [None, 3])
def test_a_csv_gives_the_same_records_however_it_was_saved_or_cut(saved, step):
    assert repr(decode(saved, step=step).records) == repr(RECORDS)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "12"], ["007", "12"]),
        (["1" * 30, "2"], [int("1" * 30), 2]),
        (['"1,000"', '"2,500.50"'], [1000, 2500.5]),
        (['"1,000"', "2.5"], [1000, 2.5]),
        (['"100,200"', '"1,234,567"'], [100200, 1234567]),
        (["1 000", "5"], [1000, 5]),
        (['"1\n2"', "3", "4"], ["1\n2", 3, 4]),
        (["+4915112345678", "5"], ["+4915112345678", "5"]),
        (["1", "", "3"], [1, None, 3]),
        (["1", "n/a", "3"], [1, "n/a", 3]),
        (["-", "-", "500"], ["-", "-", 500]),
        (["555 123 456", "5"], ["555 123 456", "5"]),
        (['"two\r\nlines"', '"a ""b"""'], ["two\r\nlines", 'a "b"']),
        (["x" * 200_000], ["x" * 200_000]),
    ],
)
def test_a_cell_becomes_a_number_only_if_nothing_is_lost(cells, values):
    text = "k,v\n" + "".join(f"k,{cell}\n" for cell in cells)
    assert [record["v"] for record in decode(text).records] == values


@pytest.mark.parametrize("identifier", ["007", "+4912345678"])
def test_an_identifier_is_kept_even_after_the_sample(identifier):
    assert decode(f"k,v\nk,1\nk,2\nk,{identifier}\n", sample=3).records[-1]["v"] == identifier


@pytest.mark.parametrize(
    ("saved", "first"),
    [
        ("Our staff\nname,city\nAda,Paris\n", {"name": "Ada", "city": "Paris"}),
        ("Staff,\n,\nname,city\nAda,Paris\n", {"name": "Ada", "city": "Paris"}),
        ("Staff\n\nname,city\nAda,Paris\n", {"name": "Ada", "city": "Paris"}),
        ("a\nb\nc\nd\nname,n\nAda,1\n", {"name": "Ada", "n": 1}),
        ("land,2025,2026\nPeru,1,2\n", {"land": "Peru", "2025": 1, "2026": 2}),
        ("the name,n\nAda,n/a\nBo,2\n", {"the name": "Ada", "n": "n/a"}),
    ],
)
def test_the_header_is_found(saved, first):
    assert decode(saved).records[0] == first


@pytest.mark.parametrize(
    ("saved", "way_out", "first"),
    [
        ("tags\na;b\nc;d\n", {"header_line": 1}, {"tags": "a;b"}),
        (
            "full name\nLi, Ada\nNg, Bo\n",
            {"header_line": 1, "delimiter": ";"},
            {"full name": "Li, Ada"},
        ),
        ("name,\na,1\nb,2\n", {"header_line": 1, "columns": ["k", "n"]}, {"k": "a", "n": 1}),
        (
            "host,,\nweb,eu,up\ndb,us,down\ncache,eu,up\n",
            {"header_line": 1},
            {"host": "web", "column_2": "eu", "column_3": "up"},
        ),
        (
            "Our staff,\nname,city\nAda,Paris\n",
            {"header_line": 2},
            {"name": "Ada", "city": "Paris"},
        ),
        (
            "Who,,Sums,\nk,c,n,m\na,x,1,2\n",
            {"header_line": 2},
            {"k": "a", "c": "x", "n": 1, "m": 2},
        ),
        ("Sales, March\nk,n\na,1\n", {"header_line": 2}, {"k": "a", "n": 1}),
        ("a,30\nb,25\n", {"columns": ["k", "n"]}, {"k": "a", "n": 30}),
        ("1,2\n3,4\n", {"header_line": 1}, {"1": 3, "2": 4}),
    ],
)
def test_a_header_in_doubt_is_not_guessed(saved, way_out, first):
    with pytest.raises(TaskError, match="set header_line, or columns"):
        decode(saved)
    assert decode(saved, **way_out).records[0] == first


@pytest.mark.parametrize(
    ("saved", "message", "way_out", "first"),
    [
        (
            "a,b\nZoë,1\n".encode("cp1252"),
            "set encoding",
            {"encoding": "cp1252"},
            {"a": "Zoë", "b": 1},
        ),
        (
            "a,b\nx,1\n".encode("utf-16-le"),
            "encoding: utf-16-le",
            {"encoding": "utf-16-le"},
            {"a": "x", "b": 1},
        ),
        (
            "a,b;c\n1,2;3\n",
            "set delimiter",
            {"delimiter": ";", "types": "text"},
            {"a,b": "1,2", "c": "3"},
        ),
        ("a;b\nx;1,234\n", "set decimal", {"decimal": ","}, {"a": "x", "b": 1.234}),
        ('a,b\nx,"1,000"\ny,5\n', "set decimal", {"decimal": "."}, {"a": "x", "b": 1000}),
        ('a,b\nx,"100,200,300"\n', "text", {"types": "text"}, {"a": "x", "b": "100,200,300"}),
        ("a,a\n1,2\n", "twice", {"columns": ["a", "b"], "header_line": 1}, {"a": 1, "b": 2}),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(saved, message, way_out, first):
    with pytest.raises(TaskError, match=message):
        decode(saved)
    assert decode(saved, **way_out).records[0] == first


@pytest.mark.parametrize("row", ["1,2,3", "1", '"1"x,2', '"1,2'])
def test_a_row_that_does_not_fit_is_rejected_and_the_rest_is_read(row):
    outcome = decode(f"a,b\n5,6\n{row}\n7,8\n9,10\n", on_error="skip")
    assert [record["a"] for record in outcome.records] == [5, 7, 9]
    assert [(each["line"], each["record"]) for each in outcome.rejects] == [(3, row)]


@pytest.mark.parametrize(
    "row",
    [
        '1,"say "x"\n2,3\nend"',
        '1,"one\n2,3\nsay "x" end"',
        '1,"LONG\n2,3\nend"',
        '1,"one\nLONG\nend"',
        '1,"one\n2,3\nLONG"',
        '1,LONG,"LONG\n2,3\nend"',
        '1,"LONG"',
    ],
)
@pytest.mark.parametrize("step", [None, 700])
def test_no_part_of_a_bad_row_passes_for_a_record(row, step):
    text = f"a,b\n5,6\n{row}\n7,8\n9,10\n".replace("LONG", "x" * 5000)
    outcome = decode(text, step=step, max_record=2000, on_error="skip")
    assert [record["a"] for record in outcome.records] == [5, 7, 9]
    assert min(each["line"] for each in outcome.rejects) == 3


def test_a_header_that_is_too_long_cannot_be_skipped():
    with pytest.raises(TaskError, match="its header is too long"):
        decode(f"a,{'b' * 99}\nx,y\nz,w\n", max_record=50, on_error="skip")


def test_lines_end_only_at_newlines():
    lines = decode("a\u2028b\r\n\nc\rd", "lines", step=2).records
    assert lines == [{"line": "a\u2028b"}, {"line": ""}, {"line": "c\rd"}]


def test_a_bad_line_fails_with_its_place_or_is_kept_whole(write):
    path = write("in.jsonl", b'{"n": 1}\n{bad\n{"n": "\xff"}\n[1]\n{"n": 2}')
    with pytest.raises(TaskError, match=r"(?s)in.jsonl:2: it is not valid JSON.*the record: \{bad"):
        read(path, "jsonl")
    outcome = run_task("file.read", options={"path": path, "format": "jsonl", "on_error": "skip"})
    assert outcome.records == [{"n": 1}, {"n": 2}]
    assert [each["line"] for each in outcome.rejects] == [2, 3, 4]
    assert base64.b64decode(outcome.rejects[1]["base64"]) == b'{"n": "\xff"}\n'


def test_an_endless_line_is_refused_without_being_held():
    decoder, block = Decoder(ReadOptions("jsonl"), "in", {}, {}), b"x" * 2**20
    tracemalloc.start()
    try:
        rejects = [reject for _ in range(100) for reject in decoder.feed(block)[1]]
        batch, more = decoder.feed(b'\n{"n": 1}\n')
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * 2**20
    assert [(each.line, "max_record" in each.reason) for each in rejects + more] == [(1, True)]
    assert (batch.decoded(), list(batch.lines)) == ([{"n": 1}], [2])


def test_a_glob_reads_each_file_by_its_own_header_and_codec(write, tmp_path):
    write("in [1]/a.csv", "x,y\n1,2")
    write("in [1]/b.csv.gz", gzip.compress(b"y;x\n4;3\n") + gzip.compress(b"6;5\n"))
    write("in [1]/deep/c.csv.zst", zstd.compress(b"x,y\n7,8\n"))
    assert [each["x"] for each in read(tmp_path / "in [1]/**/*.csv*", "csv")] == [1, 3, 5, 7]
    with pytest.raises(TaskError, match="no file matches"):
        read(tmp_path / "*.tsv", "csv")


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_cell_means_the_same_in_every_file_of_a_glob(write, tmp_path, names):
    write(f"{names[0]}.csv", "k,zip\nk,10001\n")
    write(f"{names[1]}.csv", "k,zip\nk,10001\nk,02134\n")
    assert {each["zip"] for each in read(tmp_path / "*.csv", "csv")} == {"02134", "10001"}


@pytest.mark.parametrize(
    ("many", "few", "values"),
    [
        ("10001", ["02134"], {"10001", "02134"}),
        ("Emma", ["1984"] * 9, {"Emma", "1984"}),
        ("7", ["unknown"] * 9, {7, "unknown"}),
        ("", ["Emma"], {"", "Emma"}),
        ("1,000", ["2,500.50"], {1000, 2500.5}),
        ("1,000", ["2,5"], {1, 2.5}),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_rows_does_not_change_a_column(write, many, few, values, order):
    path = write("in.csv", "k;v\n" + "".join(f"k;{v}\n" for v in ([many] * 20 + few)[::order]))
    assert {each["v"] for each in read(path, "csv", sample=5)} == values


def test_instances_that_read_streams_agree_on_a_cell():
    def zips(text):
        decoder = Decoder(ReadOptions("csv"), "in", {}, {}, (), TypeInference({}, is_shared=True))
        return decoder.feed(text, last=True)[0].columns(["zip"])[0]

    assert zips(b"k,zip\nk,10001\n") == [10001]
    assert zips(b"k,zip\nk,10001\nk,02134\n") == [10001, "02134"]


def test_a_stream_says_once_that_a_column_of_numbers_has_identifiers():
    decoder = Decoder(ReadOptions("csv", sample=2), "in", {}, {})
    for data in (b"k,zip\nk,10001\n", b"k,02134\n", b"k,02135\n"):
        decoder.feed(data)
    [warning] = decoder.take_warnings()
    assert 'column "zip" is read as numbers, but "02134" stays text' in warning


def test_a_number_keeps_its_spelling_whatever_type_it_is_given():
    text = b"i,f\r\n007,5\r\n2.0,NaN\r\n1e3,+1.50\r\n"
    records = decode(text, types={"i": "int", "f": "float"}).records
    assert run_task("encode", [records], options={"format": "csv"}).data == text
    as_json = run_task("encode", [records], options={"format": "jsonl"}).data
    assert as_json == b'{"i":7,"f":5.0}\n{"i":2,"f":null}\n{"i":1000,"f":1.50}\n'


def test_a_compressed_file_resumes_anywhere_and_as_bytes_is_left_alone(write):
    packed = gzip.compress("".join(f"{n:0200}\n" for n in range(5000)).encode())
    path = write("in.gz", packed)
    assert [int(each["line"]) for each in read(path, "lines")] == list(range(5000))
    assert run_task("file.read", options={"path": path}).data == packed


@pytest.mark.parametrize("content", [gzip.compress(b"a\nb\n", mtime=0)[:-4], b"a\nb\n", b""])
def test_a_damaged_compressed_file_is_refused(write, content):
    with pytest.raises(TaskError, match=r"cannot read .*in\.gz"):
        read(write("in.gz", content), "lines")


@pytest.mark.parametrize("suffix", UNPACK)
def test_a_column_that_appears_late_is_written(tmp_path, suffix):
    path = tmp_path / "out" / f"o.csv{suffix}"
    path.parent.mkdir()
    write_records(path, [[{"a": "x\ny"}], [{"b": 2, "a": 3}], [{"c": [4]}]], "csv")
    assert UNPACK[suffix](path.read_bytes()) == b'a,b,c\r\n"x\ny",,\r\n3,2,\r\n,,[4]\r\n'
    assert list(path.parent.iterdir()) == [path]


def test_a_stream_cannot_take_a_late_column_and_says_so():
    with pytest.raises(TaskError, match='has no column "b"; list the columns'):
        run_task("encode", [[{"a": 1}], [{"b": 2}]], options={"format": "csv"})


def test_formulas_stay_text_and_negative_numbers_stay_numbers():
    def cells(**options):
        record = dict(enumerate(["=1+1", "@x", "-2+3", "+A1", "\t=1", "-5", -5, -0.5]))
        data = run_task("encode", [[record]], options={"format": "csv", **options}).data
        return list(csv.reader(io.StringIO(data.decode())))[1]

    assert cells() == ["'=1+1", "'@x", "'-2+3", "'+A1", "'\t=1", "-5", "-5", "-0.5"]
    assert cells(escape_formulas=False)[0] == "=1+1"


INERT = [
    "-",
    "--",
    "@",
    "+15555550100",
    "+1 (555) 010-0100",
    "-5%",
    "-05:00",
    "-$5.00",
    "-70 dBm",
    "\tx",
]
FORMULAS = [
    "=A1",
    " =1",
    "-cmd|' /C calc'!A0",
    "-1+SUM(A1)",
    "-1-A1",
    "+1/f(2)",
    "@SUM(1)",
    "-5 A1",
]


def test_only_what_a_spreadsheet_could_run_is_guarded_and_that_is_counted():
    encoder = Encoder(WriteOptions("csv"), {})
    data = encoder.encode(Values([{"v": text} for text in INERT + FORMULAS]), {})
    cells = [cell for [cell] in csv.reader(io.StringIO(data.decode()))]
    assert cells == ["v", *INERT, *(f"'{text}" for text in FORMULAS)]
    assert encoder.guarded == len(FORMULAS)


def test_an_appended_number_is_respelt_only_if_the_file_would_give_it_another_meaning(write):
    records = decode("k;n\nb;1.000\nc;2,50\n").records + decode("k,n\nd,3.10\n").records
    write_records(path := write("o.csv", "k,n\na,1.5\n"), [records], "csv", if_exists="append")
    assert path.read_text() == "k,n\na,1.5\nb,1000\nc,2.50\nd,3.10\n"


@pytest.mark.parametrize("suffix", UNPACK)
def test_appending_follows_the_header_that_is_there(write, suffix):
    pack = {"": bytes, ".gz": gzip.compress, ".zst": zstd.compress}[suffix]
    path = write(f"o.csv{suffix}", pack(b"b;a\n1;2"))
    write_records(path, [[{"a": 4, "b": 3}]], "csv", if_exists="append")
    assert UNPACK[suffix](path.read_bytes()) == b"b;a\n1;2\n3;4\r\n"


def test_appending_keeps_the_decimal_mark_and_never_mixes_encodings(write):
    path = write("o.csv", "k;n\na;1,5\n")
    write_records(path, [[{"k": "b", "n": 2.5}]], "csv", if_exists="append")
    assert [each["n"] for each in read(path, "csv")] == [1.5, 2.5]
    with pytest.raises(TaskError, match="it is not in UTF-8"):
        write_records(write("p.csv", "k\nZoë\n".encode("cp1252")), [], "csv", if_exists="append")


@pytest.mark.parametrize("suffix", UNPACK)
def test_no_records_make_a_valid_empty_file(tmp_path, suffix):
    write_records(path := tmp_path / f"o.jsonl{suffix}", [], "jsonl")
    assert read(path, "jsonl") == []


@given(
    st.lists(st.fixed_dictionaries({"a": st.text(), "b": st.text().map("x{}".format)}), max_size=5)
)
@pytest.mark.slow
def test_text_survives_a_csv(records):
    written = run_task("encode", [records], options={"format": "csv", "escape_formulas": False})
    assert decode(written.data, types="text").records == records


@pytest.fixture
def corpus():
    """A folder of public inputs: csv-spectrum/, json-valid/*.json, and logs-*/ with real logs."""
    if not (folder := os.environ.get("STREAMGRID_TEST_CORPUS")):
        pytest.skip("set STREAMGRID_TEST_CORPUS to a folder of public CSV, JSON and log files")
    return Path(folder)


def test_csv_spectrum(corpus):
    paths = list((corpus / "csv-spectrum/csvs").iterdir())
    assert paths
    for path in paths:
        expected = json.loads((corpus / f"csv-spectrum/json/{path.stem}.json").read_bytes())
        assert read(path, "csv", types="text") == expected, path
        spelt = [
            {k: "" if v is None else str(v) for k, v in row.items()} for row in read(path, "csv")
        ]
        assert spelt == expected, path


def test_every_valid_json_document_as_a_field(corpus, write, tmp_path):
    documents = [path.read_bytes() for path in (corpus / "json-valid").glob("*.json")]
    text = b"".join(b'{"v":%b}\n' % each.replace(b"\n", b" ") for each in documents)
    records = read(write("in.jsonl", text), "jsonl")
    assert records == [{"v": json.loads(each)} for each in documents] != []
    write_records(tmp_path / "out.jsonl", [records], "jsonl")
    assert read(tmp_path / "out.jsonl", "jsonl") == records


def test_real_logs(corpus):
    paths = [*corpus.glob("logs-*/*.log"), *corpus.glob("logs-*/*.gz")]
    assert paths
    for path in paths:
        text = UNPACK[".gz" if path.suffix == ".gz" else ""](path.read_bytes()).decode()
        lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
        assert [each["line"] for each in read(path, "lines")] == lines
        if ".json" in path.suffixes:
            assert read(path, "jsonl") == [*map(json.loads, lines)]


def test_every_valid_json_document_as_an_array(corpus):
    paths = [*(corpus / "json-valid").glob("*.json")]
    assert paths
    for path in paths:
        value = json.loads(data := path.read_bytes())
        items = value if isinstance(value, list) else [value]
        batch, rejects = Decoder(ReadOptions("json"), "in", {}, {}).feed(data, last=True)
        assert batch.decoded() == [each for each in items if isinstance(each, dict)], path
        assert len(batch) + len(rejects) == len(items), path
        decoder = Decoder(ReadOptions("json"), "in", {}, {})
        fed = [decoder.feed(bytes([byte]))[0].decoded() for byte in b'[{"v":%b}]' % data]
        assert [record for some in fed for record in some] == [{"v": value}], path
