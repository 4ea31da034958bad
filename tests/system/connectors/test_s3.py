"""The S3 tasks against SeaweedFS: first in this process, then with daemons that are killed."""

import asyncio
import os
import random
import re
import shutil
import signal
import threading
import uuid
import zlib
from collections import Counter

import pytest

pytest.importorskip("botocore", reason='needs the "s3" extra')
from streamgrid import TaskError, TransientError
from streamgrid.connectors.s3 import parts, source
from streamgrid.testing import run_task
from tests.compatibility import states
from tests.system.connectors.s3_mock import error
from tests.system.connectors.seaweed import BUCKET, KEYS, Answer, Proxy, Seaweed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed` on PATH"),
]

MIB = 2**20
DATA = random.Random(0).randbytes(11 * MIB + 1)
BRISK = {"checkpoint_every": "100ms"}

NOISE = """
import asyncio, os, zlib
from streamgrid import TaskError, task

@task(role="source")
async def noise(ctx, folder: str):
    "A block for each byte in `allowed`. Never the same twice, so a stale part would show."
    async def note(state):
        open(f"{folder}/saved-{state.get('sent', 0)}", "w").close()

    ctx.on_commit(note)
    ctx.progress(0, 2**30)  # or it would pass for endless, and a cancel would deliver it
    ctx.state.setdefault("crc", 0)
    while True:
        stop = os.path.exists(f"{folder}/stop")
        if ctx.state.setdefault("sent", 0) < os.path.getsize(f"{folder}/allowed"):
            await ctx.emit(block := os.urandom(2**20 + 1))
            ctx.state.update(crc=zlib.crc32(block, ctx.state["crc"]), sent=ctx.state["sent"] + 1)
        elif stop:
            return ctx.state["crc"]
        else:
            await ctx.wait(asyncio.sleep(0.01))

@task
async def fail(ctx, when: str):
    while not os.path.exists(when):
        await ctx.wait(asyncio.sleep(0.01))
    raise TaskError("no")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Seaweed(folder := tmp_path_factory.mktemp("seaweed"))
    server.start()
    yield server
    server.kill()
    shutil.rmtree(folder)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("S3_PASSWORD", KEYS.secret)


@pytest.fixture
def key():
    return uuid.uuid4().hex


def options(via, key, **more):
    keys = {"access_key": KEYS.access, "secret_key": KEYS.secret}
    return {"url": f"s3://{BUCKET}/{key}", "endpoint": via.endpoint, **keys, **more}


def read(via, key, **more):
    return run_task("s3.read", options=options(via, key, **more), timeout=60).data


def write(via, key, data, **more):
    batches = [data[start : start + MIB - 1] for start in range(0, len(data), MIB - 1)]
    given = options(via, key, part_size="5MiB", **more)
    return run_task("s3.write", batches, options=given, compare=False, timeout=60).result


@pytest.mark.parametrize("size", [0, 1, 5 * MIB, len(DATA)])
def test_an_object_is_written_exactly_though_saved_at_every_safe_point(server, key, size):
    assert write(server, key, DATA[:size]) == f"s3://{BUCKET}/{key}"
    assert server.get(key) == DATA[:size]


def test_an_odd_key_means_the_same_to_both_tasks(server, key):
    write(server, name := f"{key}/a b+c%20d&e=ü😀?#[*]~ ", b"odd")
    assert server.get(name) == read(server, name) == read(server, f"{key}/") == b"odd"


def test_if_exists(server, key):
    server.put(key, b"old")
    with pytest.raises(TaskError, match="already exists; remove it, or set if_exists to replace"):
        write(server, key, b"new")
    assert (server.get(key), server.uploads(key)) == (b"old", [])
    write(server, key, b"new", if_exists="replace")
    assert server.get(key) == b"new"


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [("a", "a/b", "/a is an object"), ("a", "a/b/c", "/a is an object"), ("a/b", "a", "under it")],
)
def test_a_write_does_not_hide_an_object_on_a_server_with_folders(server, key, old, new, problem):
    write(server, f"{key}/{old}", b"old")
    with pytest.raises(TaskError, match=f"{problem}, and on this server one name cannot be both"):
        write(server, f"{key}/{new}", b"new", if_exists="replace")
    assert server.uploads(f"{key}/{new}") == []
    write(server, f"{key}/{old}2", b"beside")
    assert read(server, f"{key}/") == b"oldbeside"


@pytest.mark.parametrize("moment", ["part", "completes"])
def test_an_object_that_appears_meanwhile_is_kept(server, proxy, key, moment):
    def meddle(request, forward):
        if getattr(request, moment):
            server.put(key, b"theirs")
        return forward()

    proxy.meddle = meddle
    with pytest.raises(TaskError, match="something else created it meanwhile"):
        write(proxy, key, b"ours")
    assert server.get(key) == b"theirs"
    assert server.uploads(key)  # for a job that is resumed with if_exists: replace


@pytest.mark.parametrize("if_exists", ["fail", "replace"])
def test_a_lost_answer_to_the_last_request_is_no_failure(server, proxy, key, if_exists):
    def meddle(request, forward):
        answer = forward()
        return None if request.completes else answer

    proxy.meddle = meddle
    write(proxy, key, b"data", if_exists=if_exists)
    assert server.get(key) == b"data"


@pytest.mark.parametrize("answer", [error(200, "InternalError"), Answer(200), Answer(503), None])
def test_the_last_request_is_not_taken_to_have_worked(server, proxy, key, answer):
    proxy.meddle = lambda request, forward: answer if request.completes else forward()
    with pytest.raises(TransientError, match=f"cannot write s3://{BUCKET}/{key}"):
        write(proxy, key, b"data")
    assert server.get(key) is None
    assert not any(request.command == "DELETE" for request in proxy.requests)


def test_a_server_without_conditional_writes(server, proxy, key):
    refusal = error(501, "NotImplemented")
    proxy.meddle = lambda r, forward: refusal if r.headers["if-none-match"] else forward()
    write(proxy, key, b"data")
    assert server.get(key) == b"data"


def test_requests_are_tried_again(server, proxy, key):
    seen = Counter()

    def meddle(request, forward):
        seen[what := (request.command, request.path)] += 1
        return error(503, "SlowDown") if seen[what] == 1 else forward()

    proxy.meddle = meddle
    write(proxy, key, b"data")
    seen.clear()
    assert read(proxy, key) == b"data"


def test_a_part_that_the_server_lost_leaves_the_old_object(server, proxy, key):
    server.put(key, b"old")
    pretence = Answer(200, headers=(("etag", '"0"'),))
    proxy.meddle = lambda request, forward: pretence if request.part == 1 else forward()
    with pytest.raises(TaskError, match="the server has lost or changed part 1"):
        write(proxy, key, DATA[: 6 * MIB], if_exists="replace")
    assert server.get(key) == b"old"


def test_the_list_of_parts_is_followed_to_its_end(server, proxy, key):
    def meddle(request, forward):
        answer = forward()
        if request.command != "GET":
            return answer
        number = int("".join(re.findall(r"marker=(\d+)", request.path)) or 0) + 1
        held = re.findall("<Part>.*?</Part>", answer.body.decode())
        page = "".join(part for part in held if f"<PartNumber>{number}<" in part)
        more = (
            f"<IsTruncated>true</IsTruncated><NextPartNumberMarker>{number}</NextPartNumberMarker>"
        )
        return Answer(
            200, f"<ListPartsResult>{page}{more * (number < 3)}</ListPartsResult>".encode()
        )

    proxy.meddle = meddle
    write(proxy, key, DATA)
    assert server.get(key) == DATA
    assert any("part-number-marker=2" in request.path for request in proxy.requests)


def test_a_part_left_by_an_earlier_attempt_is_not_joined(server, proxy, key):
    def meddle(request, forward):
        if request.completes:
            assert (
                server.ask("PUT", request.path.replace("?", "?partNumber=2&"), b"x").status == 200
            )
        return forward()

    proxy.meddle = meddle
    write(proxy, key, b"data")
    assert server.get(key) == b"data"


def test_an_object_with_too_many_parts_does_not_appear(server, key, monkeypatch):
    monkeypatch.setattr(parts, "MAX_PARTS", 1)
    with pytest.raises(TaskError, match="set a larger part_size"):
        write(server, key, DATA[: 5 * MIB + 1])
    assert server.get(key) is None


def test_a_prefix_is_read_in_order_though_saved_at_every_safe_point(server, key, monkeypatch):
    monkeypatch.setattr(source, "RANGE", 3)
    objects = {"b/c": b"no end", "a": b"first\n", "b-c": b"second\n", "empty": b"", "z/": b""}
    for name, data in objects.items():
        server.put(f"{key}/{name}", data)
    server.put(f"{key}-other/a", b"elsewhere")
    server.put(f"{key}/c", b"last")
    assert read(server, f"{key}/") == b"first\nsecond\nno endlast"
    assert read(server, f"{key}/", end_lines=True) == b"first\nsecond\nno end\nlast\n"
    assert read(server, f"{key}/empty", end_lines=True) == b""


def test_a_listing_is_followed_past_its_first_page(server, key):
    for number in range(1002):
        server.put(f"{key}/{number:04}", b"%d," % number if number % 1001 == 0 else b"")
    assert read(server, f"{key}/") == b"0,1001,"


def test_a_folder_mark_does_not_hide_the_object_of_its_name(server, proxy, key):
    """Amazon lets `logs` and `logs/` both exist, as SeaweedFS does not."""

    def meddle(request, forward):
        answer = forward()
        if "list-type" not in request.path:
            return answer
        return Answer(200, answer.body.replace(b"/logs-mark<", b"/logs/<"))

    for name, data in {"logs": b"all ", "logs-mark": b"", "more": b"of it"}.items():
        server.put(f"{key}/{name}", data)
    proxy.meddle = meddle
    assert read(proxy, f"{key}/") == b"all of it"


def test_a_page_that_is_no_listing_does_not_cut_it_short(server, proxy, key):
    def meddle(request, forward):
        if "continuation-token" in request.path:
            return Answer(200, b"<html></html>")
        if "list-type" in request.path:
            return server.ask("GET", request.path.replace("list-type=2", "list-type=2&max-keys=1"))
        return forward()

    for name in "abc":
        server.put(f"{key}/{name}", name.encode())
    proxy.meddle = meddle
    with pytest.raises(TransientError, match="the server's answer has no IsTruncated"):
        read(proxy, f"{key}/")


@pytest.mark.parametrize("change", ["replace", "replace unnoticed", "delete"])
def test_an_object_that_changes_fails_the_read(server, proxy, key, change):
    server.put(key, b"old")

    def meddle(request, forward):
        if request.command == "HEAD":
            return forward()
        server.ask("DELETE" if change == "delete" else "PUT", request.path, b"new")
        return server.ask("GET", request.path) if "unnoticed" in change else forward()

    def ranged(request, forward):
        answer = meddle(request, forward)
        if request.command == "GET" and answer.status == 200:
            return Answer(206, answer.body, (*answer.headers, ("content-range", "bytes 0-2/3")))
        return answer

    proxy.meddle = ranged
    with pytest.raises(TaskError, match="it has changed or gone since the job began") as raised:
        read(proxy, key)
    assert raised.type is TaskError


@pytest.mark.parametrize(
    ("task", "given", "problem"),
    [
        (read, {}, "no such bucket or object; to read all under a prefix, end the url with a"),
        (read, {"url": f"s3://{BUCKET}/nothing/"}, "there is no object under that prefix"),
        (read, {"url": "s3://nowhere/"}, "there is no such bucket"),
        (read, {"secret_key": "wrong"}, "access is denied; check the keys"),
        (read, {"access_key": None, "secret_key": None}, "denied; give access_key and secret_key"),
        (write, {"secret_key": "wrong"}, "access is denied; check the keys"),
        (write, {"access_key": None, "secret_key": None}, "denied; give access_key and secret_key"),
    ],
)
def test_a_mistake_fails_at_once(server, key, task, given, problem):
    with pytest.raises(TaskError, match=problem) as raised:
        task(server, key, *([b"data"] if task is write else []), **given)
    assert raised.type is TaskError


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (Answer(400), "400; check the endpoint, the region, and that no session_token has expired"),
        (Answer(403), "permissions and the worker's clock$"),
        (Answer(301), "in another region"),
    ],
)
def test_a_first_refusal_has_no_body_so_its_likely_causes_are_named(proxy, key, answer, problem):
    proxy.meddle = lambda request, forward: answer
    for attempt in (lambda: read(proxy, key), lambda: write(proxy, key, b"data")):
        with pytest.raises(TaskError, match=problem) as raised:
            attempt()
        assert raised.type is TaskError


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("RequestTimeTooSkewed", "the worker's clock is too far from the server's"),
        ("InvalidObjectState", "it is archived; restore it"),
        ("AccountProblem", "the server answered 403 AccountProblem: no"),
    ],
)
def test_not_every_403_is_about_the_keys(server, proxy, key, code, problem):
    server.put(key, b"data")
    proxy.meddle = lambda r, forward: error(403, code) if r.command in ("GET", "PUT") else forward()
    with pytest.raises(TransientError, match=problem):
        read(proxy, key)
    with pytest.raises(TransientError, match=problem):
        write(proxy, key, b"data", if_exists="replace")


@pytest.mark.parametrize("method", ["PUT", "GET", "POST"])
def test_an_upload_that_the_server_lost_fails_the_job(proxy, key, method):
    def meddle(request, forward):
        is_lost = request.command == method and "uploadId" in request.path
        return error(404, "NoSuchUpload") if is_lost else forward()

    proxy.meddle = meddle
    with pytest.raises(TaskError, match="its unfinished upload is gone") as raised:
        write(proxy, key, b"data")
    assert raised.type is TaskError


def test_an_endpoint_that_names_the_bucket_does_not_misplace_the_object(server, proxy, key):
    """As https://BUCKET.HOST does, where the whole path is the key."""
    proxy.meddle = lambda r, forward: server.ask(r.command, f"/{BUCKET}{r.path}", r.body)
    with pytest.raises(TaskError, match="take the bucket's name out of endpoint"):
        write(proxy, key, b"data")
    assert (server.get(f"{BUCKET}/{key}"), server.uploads(f"{BUCKET}/{key}")) == (None, [])


def test_a_refusal_in_mid_stream_can_be_waited_out(server, proxy, key):
    server.put(key, b"data")
    expired = error(400, "ExpiredToken")
    proxy.meddle = lambda r, forward: expired if r.command in ("GET", "PUT") else forward()
    with pytest.raises(TransientError, match="answered 400"):
        read(proxy, key)
    with pytest.raises(TransientError, match="answered 400 ExpiredToken"):
        write(proxy, key, b"data", if_exists="replace")


def test_the_environment_does_not_override_the_options(server, proxy, key, monkeypatch):
    for name in ("ENDPOINT", "ENDPOINT_URL", "ENDPOINT_URL_S3", "METADATA_ENDPOINT"):
        monkeypatch.setenv(f"AWS_{name}", proxy.endpoint)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "PROFILE"):
        monkeypatch.setenv(f"AWS_{name}", "other")
    server.ask("PUT", "/public")
    write(server, key, b"data", url=(url := f"s3://public/{key}"))
    assert read(server, key, url=url) == b"data"
    assert read(server, key, url=url, access_key=None, secret_key=None, anonymous=True) == b"data"
    assert not proxy.requests


def on(worker, uses, via, key, *inputs, **more):
    given = options(via, key, secret_key={"secret": "S3_PASSWORD"}, **more)
    return {"uses": uses, "with": given, "inputs": inputs, "worker": worker}


def backup(bed, via, key, worker="b"):
    bed.write("noisy.py", NOISE)
    allow(bed, 0)
    return {
        "source": {"uses": "noisy:noise", "with": {"folder": bed.folder}, "worker": "a"},
        "write": on(worker, "s3.write", via, key, "source", part_size="5MiB"),
    }


def allow(bed, blocks):
    """Five make a part and a bit. Returns how many are allowed in all."""
    with (bed.folder / "allowed").open("ab") as file:
        file.write(bytes(blocks))
        return file.tell()


@pytest.fixture
def saved(eventually):
    async def saved(bed, blocks):
        await eventually((bed.folder / f"saved-{allow(bed, blocks)}").exists)

    return saved


def sent(proxy, part):
    return [request.part for request in proxy.requests].count(part)


async def assert_backed_up(bed, job, server, key):
    (bed.folder / "stop").touch()
    status = await bed.client.wait(job)
    assert status.state == "succeeded", status.error
    assert zlib.crc32(server.get(key)) == status.tasks["source"].result
    assert not server.uploads(key)
    return status


async def test_a_write_goes_on_after_a_kill_of_its_worker(
    make_bed, server, proxy, key, saved, eventually
):
    bed = await make_bed("a", "b")
    job = await bed.submit(backup(bed, proxy, key), recovery=BRISK)
    await saved(bed, 5)
    bed.coordinator.process.send_signal(signal.SIGSTOP)  # so that part 2 is in no checkpoint
    allow(bed, 11)
    await eventually(lambda: sent(proxy, 3))
    await bed.workers["b"].stop(signal.SIGKILL)
    bed.coordinator.process.send_signal(signal.SIGCONT)
    assert server.get(key) is None
    await bed.start_worker("b")
    assert (await assert_backed_up(bed, job, server, key)).recoveries[0].checkpoint
    assert sum(request.path.endswith("?uploads") for request in proxy.requests) == 1
    stored = (path.read_bytes() for path in bed.state_dir.rglob("*.db*"))
    assert not any(KEYS.secret.encode() in data for data in stored)


@pytest.mark.parametrize("published", [False, True])
async def test_a_kill_in_the_middle_of_the_commit(make_bed, server, proxy, key, published):
    bed = await make_bed("a", "b")
    killed = threading.Event()

    def meddle(request, forward):
        if not request.completes or killed.is_set():
            return forward()
        killed.set()
        bed.workers["b"].runners()[0].kill()
        return forward() if published else None

    proxy.meddle = meddle
    allow(bed, 6)
    job = await bed.submit(backup(bed, proxy, key))
    assert (await assert_backed_up(bed, job, server, key)).restarts == 1
    assert (sent(proxy, 1), sent(proxy, 2)) == (1, 1)


async def test_a_write_goes_on_after_a_restart_of_its_server(make_bed, server, key, saved):
    bed = await make_bed("a", "b")
    job = await bed.submit(backup(bed, server, key), recovery=BRISK)
    await saved(bed, 5)
    server.kill()
    try:
        await saved(bed, 40)  # which is twice what the task holds for a server that is up
        await bed.until(job, lambda status: "connection refused" in (status.waiting_for or ""))
    finally:
        await asyncio.to_thread(server.start)
    assert (await assert_backed_up(bed, job, server, key)).restarts == 0


async def test_a_write_that_never_reached_its_server_is_stopped_and_resumed(
    make_bed, server, proxy, key, saved
):
    bed = await make_bed("a", "b")
    proxy.meddle = lambda request, forward: Answer(503)
    job = await bed.submit(backup(bed, proxy, key), recovery=BRISK)
    await saved(bed, 26)
    assert (await bed.client.stop(job)).resumable
    proxy.meddle = lambda request, forward: forward()
    job = await bed.client.submit(bed.folder / "job.yaml", resume=job)
    await assert_backed_up(bed, job, server, key)


async def test_a_write_whose_worker_is_lost_for_good_resumes_on_another(
    make_bed, server, key, saved
):
    bed = await make_bed("a", "b")
    job = await bed.submit(backup(bed, server, key), recovery=BRISK)
    await saved(bed, 5)
    await bed.workers["b"].stop(signal.SIGKILL)
    await bed.until(job, lambda status: status.waiting_for)
    await bed.client.stop(job)
    allow(bed, 6)
    pipeline = bed.write("job.yaml", {"tasks": backup(bed, server, key, "a")})
    await assert_backed_up(bed, await bed.client.submit(pipeline, resume=job), server, key)


async def test_a_job_that_is_cancelled_leaves_nothing(make_bed, server, key, saved, eventually):
    bed = await make_bed("a", "b")
    job = await bed.submit(backup(bed, server, key), recovery=BRISK)
    await saved(bed, 1)
    assert server.uploads(key)
    await bed.client.cancel(job)
    await eventually(lambda: not server.uploads(key))
    assert server.get(key) is None


async def test_nothing_appears_while_another_task_can_still_fail(make_bed, server, key, eventually):
    bed = await make_bed("a")
    gate = bed.folder / "gate"
    bed.write("noisy.py", NOISE)
    tasks = {
        "read": {"uses": "file.read", "with": {"path": bed.write("x", "x")}, "worker": "a"},
        "write": on("a", "s3.write", server, key, "read"),
        "other": {"uses": "noisy:fail", "with": {"when": gate}},
    }
    job = await bed.submit(tasks, recovery=BRISK)
    await bed.until(job, lambda status: "before it commits" in (status.tasks["write"].note or ""))
    gate.touch()
    assert (await bed.client.wait(job)).state == "failed"
    await eventually(lambda: not server.uploads(key))
    assert server.get(key) is None


@pytest.fixture
async def restore(make_bed, server, proxy, key, out):
    """A read that has been saved in the middle of its second object, and waits for `gate`."""
    for name in "ab":
        server.put(f"{key}/{name}", DATA)
    gate = threading.Event()

    def meddle(request, forward):
        if request.path.endswith("/b") and not request.headers["range"].startswith("bytes=0-"):
            gate.wait()
        return forward()

    proxy.meddle = meddle
    bed = await make_bed("a", "b")
    sink = {"uses": "file.write", "with": {"path": out / "copy"}, "inputs": ["read"], "worker": "b"}
    tasks = {"read": on("a", "s3.read", proxy, f"{key}/"), "write": sink}
    try:
        job = await bed.submit(tasks, recovery=BRISK)
        held = len(DATA) + source.RANGE
        status = await bed.until(job, lambda s: s.checkpoint and s.tasks["write"].bytes_in == held)
        await bed.until(job, lambda s: s.checkpoint.number > status.checkpoint.number + 1)
        yield bed, job, gate
    finally:
        gate.set()


async def test_a_read_goes_on_after_a_kill_of_its_worker(restore, proxy, out):
    bed, job, gate = restore
    await bed.workers["a"].stop(signal.SIGKILL)
    proxy.requests.clear()
    gate.set()
    await bed.start_worker("a")
    assert (await bed.client.wait(job)).state == "succeeded"
    assert (out / "copy").read_bytes() == DATA + DATA
    assert sorted(request.headers["range"] for request in proxy.requests) == [
        f"bytes={4 * MIB}-{8 * MIB - 1}",
        f"bytes={8 * MIB}-{11 * MIB}",
    ]


async def test_a_read_goes_on_after_a_restart_of_its_server(restore, server, out):
    bed, job, gate = restore
    server.kill()
    gate.set()
    try:
        await bed.until(job, lambda status: "cannot read s3://" in (status.waiting_for or ""))
    finally:
        await asyncio.to_thread(server.start)
    status = await bed.client.wait(job)
    assert (status.state, status.restarts) == ("succeeded", 0), status.error
    assert (out / "copy").read_bytes() == DATA + DATA


async def test_an_object_that_changed_while_its_reader_was_down(restore, server, key, out):
    bed, job, gate = restore
    await bed.workers["a"].stop(signal.SIGKILL)
    server.put(f"{key}/b", DATA[::-1])
    gate.set()
    await bed.start_worker("a")
    assert f"{key}/b: it has changed" in (await bed.client.wait(job)).error
    assert not (out / "copy").exists()


async def test_a_reader_goes_on_from_what_a_release_saved(server, key):
    for name, data in {"a": b"was read", "b": b"in part", "c": b", whole", "d": b"late"}.items():
        server.put(f"{key}/{name}", data)
    state = states.s3_read(BUCKET, key)
    assert bytes(await states.go_on("s3.read", state, options(server, f"{key}/"))) == b"part, whole"


async def test_a_writer_goes_on_from_what_a_release_saved(server, key):
    server.ask("POST", f"/{BUCKET}/{key}?uploads=", headers=states.S3_MARK)
    [upload] = server.uploads(key)
    server.ask("PUT", f"/{BUCKET}/{key}?partNumber=1&uploadId={upload}", b"1" * 5 * MIB)
    state = states.s3_write(BUCKET, key, upload)
    await states.go_on("s3.write", state, options(server, key, part_size="5MiB"), [b"end"])
    assert server.get(key) == b"1" * 5 * MIB + b"2" * 5 * MIB + b"tail, end"
