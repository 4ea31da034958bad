"""The S3 tasks against mocks of what services do, and of where credentials come from."""

import gzip
import json
import os
import random
from contextlib import contextmanager
from urllib.parse import parse_qsl

import pytest

pytest.importorskip("botocore", reason='needs the "s3" extra')
from streamgrid import TaskError
from streamgrid.child_process import RESTRICTED
from streamgrid.connectors.s3 import parts
from streamgrid.testing import run_task
from tests.compatibility import states
from tests.system.connectors.brokers.servers import privately_certified
from tests.system.connectors.s3_mock import Store, document, error
from tests.system.connectors.seaweed import Answer, Proxy

KEYS = {"access_key": "given", "secret_key": "secret"}
NO_KEYS = dict.fromkeys(KEYS)
DATA = random.Random(0).randbytes(1000)
WRITE_ONLY = [("head",), ("head", "parts")]


@contextmanager
def serving(answer, tls=None):
    with Proxy(tls=tls) as proxy:
        proxy.meddle = answer
        try:
            yield proxy
        finally:
            proxy.shutdown()


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def server(store, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with serving(store) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


def options(server, key="k", **more):
    return {"url": f"s3://b/{key}", "endpoint": server.endpoint, **KEYS, **more}


def put(server, **more):
    run_task("s3.write", [DATA], options=options(server, **more), compare=False, timeout=60)


def get(server, key="k", **more):
    return run_task("s3.read", options=options(server, key, **more), compare=False, timeout=60).data


def signers(server):
    proofs = {request.headers["authorization"] for request in server.requests}
    return {proof and tuple(proof.partition("=")[2].split("/")[0:3:2]) for proof in proofs}


@pytest.mark.slow
def test_parts_do_not_grow_where_they_must_be_equal(server, store, monkeypatch):
    store.equal_parts = True
    for name, size in {"_FIRST_SIZE": 100, "_EQUAL_SIZE": 300, "_GROW_AFTER": 2}.items():
        monkeypatch.setattr(parts, name, size)
    with pytest.raises(TaskError, match="InvalidPart"):
        put(server)
    monkeypatch.setattr(parts, "_R2", "127.0.0.1")
    put(server)
    assert store.objects == {"k": DATA}


def test_google_has_no_conditional_writes(server, store):
    store.conditional = False
    put(server)
    assert store.objects == {"k": DATA}
    sent = {name.lower() for request in server.requests for name in request.headers}
    assert not [name for name in sent if "checksum" in name or "trailer" in name]


@pytest.mark.slow
async def test_a_conflict_is_followed_by_a_new_upload(make_bed, server, store):
    store.conflicts, bed = 1, await make_bed("a")
    source = {"uses": "file.read", "with": {"path": bed.write("x", "data")}, "worker": "a"}
    sink = {"uses": "s3.write", "with": options(server), "inputs": ["read"], "worker": "a"}
    status = await bed.client.wait(await bed.submit({"read": source, "write": sink}))
    assert (status.state, status.restarts) == ("succeeded", 1), status.error
    assert (store.objects, store.uploads) == ({"k": b"data"}, {})


@pytest.mark.parametrize("denied", WRITE_ONLY)
@pytest.mark.slow
def test_keys_that_may_only_write(server, store, denied):
    store.denied, store.objects = denied, {"old": b"theirs"}
    put(server)
    with pytest.raises(TaskError, match="it already exists"):
        put(server, key="old")
    assert store.objects == {"k": DATA, "old": b"theirs"}
    put(server, key="old", if_exists="replace")
    assert store.objects["old"] == DATA


def test_nothing_is_overwritten_where_neither_side_can_look(server, store):
    store.denied, store.conditional, store.objects = ("head",), False, {"k": b"theirs"}
    with pytest.raises(TaskError, match="let them read it, or set if_exists to replace"):
        put(server)
    assert store.objects == {"k": b"theirs"}
    assert list(store.uploads.values()) == [{1: DATA}]


@pytest.mark.parametrize("again", [None, error(404, "NoSuchUpload")])
def test_a_last_answer_that_is_lost_to_keys_that_may_only_write(server, store, again):
    def meddle(request, forward):
        if request.completes and store.objects:
            return again or store(request)
        answer = store(request)
        return None if request.completes else answer

    store.denied, server.meddle = ("head",), meddle
    if again:
        with pytest.raises(TaskError, match="or else an earlier try, whose answer was lost, did"):
            put(server)
    else:
        put(server)
    assert store.objects == {"k": DATA}


@pytest.mark.parametrize("denied", [(), *WRITE_ONLY])
async def test_an_upload_that_a_release_saved_goes_on(server, store, denied):
    store.denied, store.uploads["u"] = denied, {1: b"1" * 5 * 2**20}
    [store.marks["u"]] = states.S3_MARK.values()
    state = states.s3_write("b", "k", "u")
    await states.go_on("s3.write", state, options(server), [b"end"])
    assert store.objects == {"k": b"1" * 5 * 2**20 + b"2" * 5 * 2**20 + b"tail, end"}


def test_a_server_that_ignores_ranges_is_not_believed(server, store, monkeypatch):
    def meddle(request, forward):
        answer = store(request)
        whole = Answer(200, DATA, (answer.headers[0], ("content-length", len(DATA))))
        return whole if request.command == "GET" else answer

    store.objects["k"], server.meddle = DATA, meddle
    assert get(server) == DATA
    monkeypatch.setattr("streamgrid.connectors.s3.source.RANGE", 500)
    with pytest.raises(TaskError, match="does not send the range"):
        get(server)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "AWS_CA_BUNDLE"])
@pytest.mark.slow
def test_a_private_authority(server, store, tmp_path, monkeypatch, variable):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    with serving(store, privately_certified(tmp_path)) as secure:
        monkeypatch.setenv(variable, str(tmp_path / "other"))
        with pytest.raises(TaskError, match=r"is not trusted .* name its authority"):
            put(secure)
        monkeypatch.setenv(variable, str(tmp_path / "ca"))
        put(secure)
        assert get(secure) == DATA


@pytest.fixture
def profiles(server, write, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(write("config", _PROFILES)))


_PROFILES = """
[default]
aws_access_key_id = usual
aws_secret_access_key = secret
[profile backup]
aws_access_key_id = named
aws_secret_access_key = secret
region = eu-west-1
[profile role]
role_arn = arn:aws:iam::123456789012:role/writer
source_profile = backup
[profile empty]
"""


@pytest.mark.parametrize(
    ("given", "signer"),
    [
        (KEYS, ("given", "us-east-1")),
        ({"endpoint": None}, ("usual", "us-east-1")),
        ({"profile": "backup"}, ("named", "eu-west-1")),
        ({"profile": "backup", "region": "auto"}, ("named", "auto")),
        ({"anonymous": True}, None),
    ],
)
def test_who_signs(server, profiles, given, signer):
    put(server, **NO_KEYS | given)
    assert get(server, **NO_KEYS | given) == DATA
    assert signers(server) == {signer}


def test_variables_are_used_and_without_any_it_is_anonymous(server, monkeypatch):
    put(server, **NO_KEYS)
    assert signers(server) == {None}
    server.requests.clear()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "variable")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    assert get(server, **NO_KEYS) == DATA
    assert signers(server) == {("variable", "us-east-1")}


@pytest.mark.parametrize(
    ("name", "problem"), [("typo", "could not be found"), ("empty", "no keys")]
)
def test_a_profile_that_cannot_be_used(server, profiles, name, problem):
    with pytest.raises(TaskError, match=f"{name}.* {problem}") as raised:
        put(server, **NO_KEYS, profile=name)
    assert (raised.type, server.requests) == (TaskError, [])


def test_a_role_is_assumed_or_its_refusal_is_named(server, store, profiles, monkeypatch):
    def grant(request, forward):
        assert dict(parse_qsl(request.body.decode()))["RoleArn"].endswith("role/writer")
        keys = "<AccessKeyId>assumed</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
        keys += "<SessionToken>t</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
        result = f"<AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult>"
        return document("AssumeRoleResponse", result)

    with serving(grant) as sts:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.endpoint)
        put(server, **NO_KEYS, profile="role")
        assert (store.objects, signers(server)) == ({"k": DATA}, {("assumed", "us-east-1")})
        sts.meddle = lambda *_: Answer(403, b"<R>%b</R>" % error(403, "AccessDenied").body)
        with pytest.raises(TaskError, match=r"its role was refused \(AccessDenied"):
            get(server, **NO_KEYS, profile="role")


def test_a_containers_role(server, monkeypatch):
    keys = {"AccessKeyId": "container", "SecretAccessKey": "s", "Token": "t"}
    answer = Answer(200, json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"}).encode())
    with serving(lambda *_: answer) as agent:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent.endpoint)
        put(server, **NO_KEYS)
    assert signers(server) == {("container", "us-east-1")}


def test_a_worker_with_allow_lends_no_credentials(server, profiles, monkeypatch):
    monkeypatch.setenv(RESTRICTED, "1")
    put(server, **NO_KEYS)
    with pytest.raises(TaskError, match="lends no profile"):
        get(server, **NO_KEYS, profile="backup")
    assert signers(server) == {None}


@pytest.mark.parametrize(
    ("names", "first", "given", "between"),
    [
        (("a.log", "b.log"), b"one", {}, b"\n"),
        (("a.log", "b.log"), b"one\n", {}, b""),
        (("a.log", "b.log"), b"one", {"end_lines": False}, b""),
        (("a.txt", "b.txt"), "one\n".encode("utf-16"), {}, b""),
        (("dump.csv.aa", "dump.csv.ab"), b"one", {}, b""),
    ],
)
def test_only_whole_text_files_are_parted_by_a_newline(server, store, names, first, given, between):
    store.objects = dict(zip(names, (first, b"two"), strict=True))
    assert get(server, "", **given) == first + between + b"two"


async def through(bed, server, *steps, **given):
    tasks = {"t0": {"uses": "s3.read", "with": options(server, "", **given), "worker": "a"}}
    sink = "file.write", {"path": (path := bed.folder / "out"), "format": "jsonl"}
    for number, (uses, own) in enumerate([*steps, sink]):
        tasks[f"t{number + 1}"] = {
            "uses": uses,
            "with": own,
            "inputs": [f"t{number}"],
            "worker": "a",
        }
    status = await bed.client.wait(await bed.submit(tasks))
    assert status.state == "succeeded", status.error
    records = [json.loads(line) for line in path.read_text().splitlines()]
    path.unlink()
    return records


@pytest.mark.slow
async def test_each_object_is_decoded_as_a_file_of_its_own(make_bed, server, store):
    bed, csv = await make_bed("a"), ("decode", {"format": "csv"})
    unpack = "decompress", {"codec": "gzip"}
    rows = [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    store.objects = {"1": b"a,b\n1,2", "2": b"\xef\xbb\xbfb,a\r\n4,3"}
    assert await through(bed, server, csv) == rows
    store.objects = {key: gzip.compress(data) for key, data in store.objects.items()}
    assert await through(bed, server, ("relay", {}), ("checksum", {}), unpack, csv) == rows

    whole = b"a,b\n1,2\n3,4\n"
    store.objects = {"1": whole[:6], "2": whole[6:]}
    assert await through(bed, server, csv, end_lines=False) == rows
    store.objects = {"1": (packed := gzip.compress(whole))[:18], "2": packed[18:]}
    assert await through(bed, server, unpack, csv) == rows


async def test_a_later_object_may_go_back_in_time(make_bed, server, store):
    lines = (b'{"t": "2026-03-01T%02d:00:00Z"}\n' % hour for hour in range(10))
    store.objects = dict.fromkeys("123", b"".join(lines))
    window = {"size": "1h", "time_field": "t", "lateness": "1s"}
    count = "aggregate", {"window": window, "values": {"n": "count()"}}
    rows = await through(await make_bed("a"), server, ("decode", {"format": "jsonl"}), count)
    assert [row["n"] for row in rows] == [3] * 10
