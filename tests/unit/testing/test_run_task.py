"""`streamgrid.testing` passes every built-in task, and catches the mistakes that it is for."""

import asyncio
import gc
import gzip
import hashlib
import itertools
import random
import re
import uuid
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from streamgrid import ConfigError, OutputPath, Size, StopReason, StreamgridError, TaskError, task
from streamgrid.tasks import BUILTINS, compression
from streamgrid.tasks.file.write import OutputFile
from streamgrid.testing import CheckError, Outcome, harness, run_task, run_task_async
from tests.testbed import ROOT

DATA = random.Random(0).randbytes(600_000)
NUMBERS = [[1, 2], [3], [4, 5]]
CODECS = {
    "gzip": (gzip.compress, gzip.decompress),
    "zstd": (compression.zstd.compress, compression.zstd.decompress),
}
COVERED = set()


def covers(uses):
    COVERED.add(uses)
    return pytest.mark.parametrize("uses", [uses])


def cut(data, size=100_000):
    return [data[at : at + size] for at in range(0, len(data), size)]


def refusal(*args, **kwargs):
    with pytest.raises(CheckError) as caught:
        run_task(*args, **kwargs)
    return str(caught.value)


@pytest.fixture
def target(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "file"


# The built-in tasks.


def test_every_built_in_is_covered():
    """But for those that need a worker or a server, which tests/system has."""
    outside = ("folder.", "stdin", "stdout", "exec", "tcp", "s3", "mqtt", "kafka")
    outside += ("http.listen", "syslog.listen", "sql.write", "http.write")
    assert {uses for uses in BUILTINS if not uses.startswith(outside)} == COVERED


@covers("decode")
def test_decode_with_two_inputs(uses):
    inputs = {"one": cut(b"a,b\n1,2\n3,4", 3), "other": cut(b"b;a\n6;5", 2)}
    records = run_task(uses, inputs, options={"format": "csv"}).records
    assert sorted(record["a"] for record in records) == [1, 3, 5]


@covers("sql")
def test_sql(uses):
    options = {"query": "SELECT median(a) AS a FROM input"}
    assert run_task(uses, [[{"a": 1}, {"a": 2}]], options=options).records == [{"a": 1.5}]


@covers("encode")
def test_encode(uses):
    outcome = run_task(uses, [[{"a": 1}], [{"a": 2}]], options={"format": "csv"})
    assert outcome.data == b"a\r\n1\r\n2\r\n"


@covers("parse")
def test_parse(uses):
    outcome = run_task(uses, [[{"line": "a=1"}], [{"line": "a=2"}]], options={"format": "logfmt"})
    assert outcome.records == [{"a": "1"}, {"a": "2"}]


@covers("filter")
def test_filter(uses):
    assert run_task(uses, [[{"a": 1}], [{"a": 0}]], options={"where": "a"}).records == [{"a": 1}]


@covers("route")
def test_route(uses):
    options = {"routes": [{"name": "some", "condition": "a"}], "unmatched": "drop"}
    assert run_task(uses, [[{"a": 1}], [{"a": 0}]], options=options).records == [{"a": 1}]


@covers("map")
def test_map(uses):
    assert run_task(uses, [[{}], [{}]], options={"set": {"a": "1"}}).records == [{"a": 1}] * 2


@covers("lookup")
def test_lookup(uses, write, monkeypatch):
    monkeypatch.setenv("STREAMGRID_FILES", str(write("t.csv", "a,b\n1,2\n").parent))
    outcome = run_task(uses, [[{"a": 1}]] * 2, options={"file": "t.csv", "match": {"a": "a"}})
    assert outcome.records == [{"a": 1, "b": 2}] * 2


@covers("dedupe")
def test_dedupe(uses):
    assert run_task(uses, [[{"a": 1}], [{"a": 1}]], options={"by": "a"}).records == [{"a": 1}]


@covers("aggregate")
def test_aggregate(uses):
    assert run_task(uses, [[{}], [{}]], options={"values": {"n": "count()"}}).records == [{"n": 2}]


@covers("file.read")
@pytest.mark.parametrize("size", [0, len(DATA)])
def test_file_read(uses, size, write):
    assert run_task(uses, options={"path": write("source", DATA[:size])}).data == DATA[:size]


@covers("file.write")
@pytest.mark.parametrize("size", [0, 250_000])
@pytest.mark.parametrize(("if_exists", "kept"), [("fail", b""), ("replace", b""), ("append", b"a")])
def test_file_write(uses, size, if_exists, kept, target):
    if if_exists != "fail":
        target.write_bytes(b"a")
    outcome = run_task(uses, cut(DATA[:size]), options={"path": target, "if_exists": if_exists})
    assert outcome.result == str(target)
    assert target.read_bytes() == kept + DATA[:size]
    assert list(target.parent.iterdir()) == [target]


def test_file_write_would_fail_if_it_kept_what_it_wrote_before_a_crash(target, monkeypatch):
    resume = OutputFile._resume
    monkeypatch.setattr(
        OutputFile, "_resume", lambda self, _: resume(self, self.staging_path.stat().st_size)
    )
    assert "after a crash" in refusal("file.write", [b"a", b"b"], options={"path": target})


@covers("relay")
def test_relay(uses):
    outcome = run_task(uses, {"numbers": NUMBERS, "none": [], "bytes": cut(DATA)})
    assert outcome == Outcome(data=DATA, records=[1, 2, 3, 4, 5], result=None)


@covers("checksum")
def test_checksum(uses):
    outcome = run_task(uses, cut(DATA))
    assert outcome.data == DATA
    assert outcome.result == {"crc32": zlib.crc32(DATA), "length": len(DATA)}


@covers("compress")
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    ("inputs", "joined"), [([], b""), ({"one": [b"a", b"c", b"d"], "two": [b"b"]}, b"abcd")]
)
def test_compress(uses, codec, inputs, joined):
    packed = run_task(uses, inputs, options={"codec": codec}).data
    assert packed
    assert CODECS[codec][1](packed) == joined


@covers("decompress")
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("saved_frame", [2**20, 100_000])
def test_decompress(uses, codec, saved_frame, monkeypatch):
    monkeypatch.setattr(compression, "MAX_SAVED_FRAME", saved_frame)
    frames = [DATA[:250_000], bytes(700_000), b"end"]
    packed = b"".join(map(CODECS[codec][0], frames))
    assert run_task(uses, cut(packed), options={"codec": codec}).data == b"".join(frames)


@pytest.mark.parametrize("codec", CODECS)
def test_decompress_with_several_inputs(codec):
    inputs = {name: cut(CODECS[codec][0](name.encode() * 300_000) * 2, 99) for name in "ab"}
    data = run_task("decompress", inputs, options={"codec": codec}).data
    assert (data.count(b"a"), data.count(b"b"), len(data)) == (600_000, 600_000, 1_200_000)


# Mistakes.


def test_the_documented_mistake():
    page = (ROOT / "docs/reference/testing.md").read_text()
    code, message = re.findall("```[a-z]+\n(.*?)```", page, re.DOTALL)[:2]
    with pytest.raises(AssertionError) as caught:
        exec(compile(code, "example.py", "exec"), {})
    assert str(caught.value).startswith(message)
    assert "local variable" in str(caught.value)


def test_a_loss_is_blamed_on_its_safe_point_however_late_it_shows():
    @task
    async def remember(ctx):
        mark = b"none"
        async for batch in ctx.input:
            mark = batch if batch == b"mark" else mark
            await ctx.emit(b".")
        await ctx.emit(mark)

    message = refusal(remember, [b"x"] * 6 + [b"mark"] + [b"x"] * 9)
    assert "a move at safe point 8 (" in message
    assert "from byte 16, its output has b'none' instead of b'mark'" in message


def test_the_rest_of_a_batch_in_a_local_variable():
    @task
    async def singly(ctx):
        async for batch in ctx.input:
            for record in batch:
                await ctx.emit([record])
                await ctx.safe_point()

    assert "records[1] is 3 instead of 2" in refusal(singly, NUMBERS)


def test_a_local_variable_held_over_a_second_safe_point():
    @task
    async def late(ctx):
        if not ctx.state:
            ctx.state["asked"], answer = True, 42
        await ctx.safe_point()
        return answer

    with pytest.raises(CheckError, match=r"safe point 1 .*raises UnboundLocalError") as caught:
        run_task(late)
    assert isinstance(caught.value.__cause__, UnboundLocalError)
    with pytest.raises(UnboundLocalError, match="had resumed after a move at safe point 1"):
        run_task(late, compare=False)


def test_state_kept_in_an_option():
    @task
    async def collect(ctx, seen: list):
        async for batch in ctx.input:
            seen += batch
        return seen

    assert "its result is [3, 4, 5]" in refusal(collect, NUMBERS, options={"seen": []})


@pytest.mark.parametrize("compare", [True, False])
def test_state_that_cannot_travel(compare):
    @task
    async def digest(ctx):
        async for batch in ctx.input:
            ctx.state.setdefault("hash", hashlib.sha256()).update(batch)

    message = refusal(digest, [b"a"], compare=compare)
    assert re.search(r"saved at safe point 2 \(.*test_run_task.py:\d+\): ctx.state\['hash", message)


@task
async def blunder(ctx, kind: str):
    if kind == "early":
        await ctx.emit(b"header")
    if kind == "commit":
        await ctx.ready_to_commit()
    async for batch in ctx.input:
        if kind == "forgotten":
            ctx.emit(batch)
        if kind == "record":
            await ctx.emit([object()])
        if kind == "own":
            raise TaskError("no good")
    return {"result": object(), "large": bytes(5 * 2**20)}.get(kind)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("early", "emits before reading any input"),
        ("commit", "before the end of its input"),
        ("forgotten", "without awaiting it"),
        ("record", r"batch\[0\] is .* cannot travel"),
        ("result", "its result is .* cannot travel"),
        ("large", "its result is over the limit"),
        ("own", "^no good$"),
    ],
)
def test_what_would_fail_the_job_is_raised(kind, message):
    with pytest.raises(StreamgridError, match=message):
        run_task(blunder, [b"a"], options={"kind": kind})


def test_a_forgotten_emit_fails_a_task_that_catches_the_error_and_leaves_no_warning():
    @task
    async def careless(ctx):
        ctx.emit(b"lost")
        with suppress(TaskError):
            await ctx.wait(asyncio.sleep(0))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(TaskError, match=r"ctx.emit\(\) without awaiting it"):
            run_task(careless)
        gc.collect()
    assert not caught


def test_a_sink_that_repeats_itself_after_a_crash(target):
    @task
    async def append(ctx, path: OutputPath):
        with open(path, "ab") as file:
            async for batch in ctx.input:
                file.write(batch)

    message = refusal(append, [b"a", b"b"], options={"path": target})
    assert "after a crash that takes it back to safe point 1" in message
    assert f"from byte 1, {target} has b'ab' instead of b'b'" in message
    assert "harmless to do twice" in message


def test_a_commit_that_cannot_be_done_twice(target):
    @task
    async def publish(ctx, path: OutputPath):
        await ctx.ready_to_commit()
        Path(path).touch(exist_ok=False)

    assert re.search("a crash .* FileExistsError", refusal(publish, options={"path": target}))


def test_a_source_that_starts_over():
    @task
    async def count(ctx, tally: bool = False):
        for number in range(3):
            await ctx.emit([number])
            if tally:
                ctx.state["sent"] = ctx.state.get("sent", 0) + 1
            await ctx.safe_point()

    assert "records[1] is 0 instead of 1" in refusal(count)
    assert "records[1] is 0 instead of 1" in refusal(count, options={"tally": True})
    assert "starts over each time" in refusal(count, compare=False)
    message = refusal(count, options={"tally": True}, compare=False, timeout=0.05)
    assert re.search("did not end within .*; if it starts over", message)


def test_a_task_that_waits_for_ever_is_cancelled():
    reasons = []

    @task
    async def stuck(ctx):
        try:
            await ctx.wait(asyncio.Event().wait())
        finally:
            reasons.append(ctx.stop_reason)

    assert "did not end within" in refusal(stuck, timeout=0.02)
    assert reasons == [StopReason.CANCELLED]


def test_an_endless_source_does_not_fill_the_memory(monkeypatch):
    @task
    async def endless(ctx):
        while True:
            await ctx.emit(DATA)

    monkeypatch.setattr(harness, "MAX_OUTPUT", 2**20)
    assert "did not end within 1 MiB of output" in refusal(endless)


def test_a_task_without_a_safe_point():
    async def burst(ctx, batches: int = 2):
        for _ in range(batches):
            await ctx.emit(b"a")

    @task
    async def shut(ctx):
        with ctx.unsaveable():
            return [batch async for batch in ctx.input]

    assert "never reaches a safe point" in refusal(task(burst))
    assert "never reaches a safe point" in refusal(shut, NUMBERS)
    assert run_task(task(burst), options={"batches": 1}).data == b"a"
    assert run_task(task(checkpoint=False)(burst)).data == b"aa"


# Tasks that are right.


def test_a_task_that_is_not_deterministic():
    @task
    async def tag(ctx):
        async for batch in ctx.input:
            await ctx.emit([(record, uuid.uuid4()) for record in batch])

    assert re.search("(?s)one undisturbed run to the next.*compare=False", refusal(tag, NUMBERS))
    records = run_task(tag, NUMBERS, compare=False).records
    assert [number for number, _ in records] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("movable", "stop"), [(True, ["moved"]), (False, ["durable", "suspended"])]
)
def test_each_safe_point_sees_a_move_and_a_crash(movable, stop):
    story = []

    @task(movable=movable)
    async def count(ctx):
        async def make_durable():
            story.append("durable")

        ctx.on_checkpoint(make_durable)
        try:
            for number in range(ctx.state.get("next", 0), 2):
                story.append(number)
                await ctx.emit([number])
                ctx.state["next"] = number + 1
                await ctx.safe_point()
        finally:
            story.append(ctx.stop_reason)

    assert run_task(count, compare=False).records == [0, 1]
    assert story == [0, *stop, 1, "durable", "suspended", 1, *stop, None, None]


def test_a_task_that_alters_its_state_as_it_starts_gets_on():
    @task
    async def poll(ctx):
        ctx.state["starts"] = ctx.state.get("starts", 0) + 1
        while (number := ctx.state.get("next", 0)) < 2:
            await ctx.safe_point()
            await ctx.emit([await ctx.wait(asyncio.sleep(0, number))])
            ctx.state["next"] = number + 1

    assert run_task(poll).records == [0, 1]


def test_a_task_that_emits_as_it_resumes_gets_on():
    @task
    async def announce(ctx):
        if ctx.resumed:
            await ctx.emit(b"|")
        async for batch in ctx.input:
            await ctx.emit(batch)

    assert run_task(announce, [b"a", b"b"], compare=False).data == b"|a|b|"


def test_locals_are_safe_in_an_unsaveable_block():
    @task
    async def pairs(ctx):
        async for first in ctx.input:
            with ctx.unsaveable():
                await ctx.emit([first + await anext(ctx.input)])

    assert run_task(pairs, cut(b"abcd", 1)).records == [b"ab", b"cd"]


def test_input_taken_by_a_subtask():
    @task
    async def patient(ctx):
        while batch := await asyncio.wait_for(anext(ctx.input, None), 5):
            await ctx.emit(batch)

    assert run_task(patient, NUMBERS).records == [1, 2, 3, 4, 5]


def test_batch_boundaries_and_nan_make_no_difference():
    @task
    async def recut(ctx):
        async for batch in ctx.input:
            for piece in cut(batch, 1 if ctx.resumed else 2):
                await ctx.emit(piece)
        return [float("nan")]

    assert run_task(recut, [b"abcd", b"ef"]).data == b"abcdef"


def test_a_task_that_cannot_be_saved_runs_once():
    runs = itertools.count(1)

    @task(checkpoint=False)
    async def whole(ctx):
        await ctx.emit(b"header")
        ctx.state["anything"] = object()
        return next(runs), [ctx.input.origin async for _ in ctx.input]

    assert run_task(whole, {"a": NUMBERS, "b": [b"x"]}).result == (1, ["a", "b", "a", "a"])


def test_a_temporary_file_lasts_as_long_as_the_run(target):
    @task
    async def spool(ctx):
        if not ctx.resumed:
            ctx.temporary_file(target)
            target.write_text("kept")
        await ctx.safe_point()
        return target.read_text()

    assert run_task(spool).result == "kept"
    assert not target.exists()


# Arguments.


@task
async def sized(ctx, size: Size):
    return size


def test_options_are_converted():
    assert run_task(sized, options={"size": "2 KiB"}).result == 2048


@pytest.mark.parametrize(
    ("what", "inputs", "options", "message"),
    [
        (sized, None, {}, 'lacks the option "size"'),
        (sized, None, {"sise": 1}, 'has no option "sise"; did you mean "size"'),
        (sized, None, {"size": "big"}, "got 'big' for option \"size\""),
        (sized.function, None, {}, "decorate it with @streamgrid.task"),
        ("rely", [], {}, 'did you mean "relay"'),
        ("relay", None, {}, "has nothing to read"),
        ("file.read", [], {"path": "x"}, "is a source"),
        ("relay", b"data", {}, "an input is a list of batches"),
        ("relay", [{"n": 1}], {}, "an input is a list of batches"),
    ],
)
def test_bad_arguments(what, inputs, options, message):
    with pytest.raises(ConfigError, match=message):
        run_task(what, inputs, options=options)


async def test_the_async_form_leaves_nothing_running():
    before = asyncio.all_tasks()
    assert (await run_task_async("relay", iter(NUMBERS))).records == [1, 2, 3, 4, 5]
    assert asyncio.all_tasks() == before
    with pytest.raises(StreamgridError, match="await run_task_async"):
        run_task("relay", NUMBERS)


def test_a_task_that_waits_for_a_commit_gets_one():
    @task(role="source")
    async def one_at_a_time(ctx):
        acknowledged = asyncio.Queue()
        ctx.on_commit(lambda saved: acknowledged.put(saved.get("sent", 0)))
        while True:
            while await ctx.wait(acknowledged.get()) < ctx.state.get("sent", 0):
                pass
            if (sent := ctx.state.get("sent", 0)) == 2:
                return
            await ctx.emit([sent])
            ctx.state["sent"] = sent + 1

    assert run_task(one_at_a_time).records == [0, 1]
