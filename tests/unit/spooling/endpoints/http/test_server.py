"""What the clients of `http.listen` are told, and when."""

import errno
import gzip
import json
import select
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from unittest.mock import Mock

import pytest

from streamgrid.spooling.endpoints import SpoolClosedError
from streamgrid.spooling.endpoints.http import connections, server
from streamgrid.spooling.endpoints.http.server import HttpRequests
from streamgrid.spooling.protocol import SpoolOp
from streamgrid.spooling.spool import Spool
from tests.testbed.listening import PATIENCE, free_port, listening

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def listen(port, stack, tmp_path):
    def listen(options=(), **request):
        endpoint = HttpRequests("127.0.0.1", port, **dict(options))
        return stack.enter_context(listening(endpoint, tmp_path / "spool", **request))

    return listen


@pytest.fixture
def send(port, stack):
    def send(body=b"{}", path="/", method="POST", headers=()):
        client = stack.enter_context(closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)))
        client.request(method, path, body, dict(headers))
        return client

    return send


@pytest.fixture
def slow_sync(monkeypatch):
    """Once this is called, syncs wait for `go`."""

    def slow_sync():
        def sync(spool, since):
            gate.syncs += 1
            assert gate.go.wait(PATIENCE)
            return real(spool, since)

        real, gate = Spool.sync, Mock(syncs=0, go=threading.Event())
        monkeypatch.setattr(Spool, "sync", sync)
        return gate

    return slow_sync


def answer(client):
    with client.getresponse() as response:
        response.body = response.read()
        return response


def is_silent(client):
    return not select.select([client.sock], [], [], 0.05)[0]


def curl(url, *flags, data=b""):
    command = ["curl", "-sS", "--noproxy", "*", "-w", " %{http_code}", *map(str, flags), url]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout.decode()


@needs_curl
def test_curl_is_understood_however_it_is_called(listen, port):
    task, url = listen({"token": "sesame"}), f"http://127.0.0.1:{port}/"
    token, lines = ("-H", "Authorization: Bearer sesame"), b'{"a": 1}\n{"a": 2}\n'
    ways = [
        (lines, "-d", "@-"),
        (lines, "-T", "-", "--expect100-timeout", 600),
        (b'[{"a": 1}, {"a": 2}]', "--data-binary", "@-", "-H", "Content-Type: application/json"),
        (gzip.compress(lines), "--data-binary", "@-", "-H", "Content-Encoding: gzip"),
    ]
    for data, *flags in ways:
        assert curl(url + "app", *token, *flags, data=data) == '{"records": 2} 200'
    assert curl(url, *token, "--data-binary", "@-", data=lines + b"oops") == (
        '{"message": "line 3: a record must be a JSON object"} 400'
    )
    assert curl(url, "-d", "{}").endswith(" 401")
    assert curl(url, "-d", "{}", "-H", "Authorization: Bearer sésame").endswith(" 401")
    assert task.drain() == [{"a": 1}, {"a": 2}] * len(ways)
    assert [each.split(": ")[0][-3:] for each in task.warnings] == ["400", "401"]


@needs_curl
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls(listen, port, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = (
        "openssl req -x509 -nodes -newkey ed25519 -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    task = listen({"cert_file": str(cert), "key_file": str(key)})
    with pytest.raises(subprocess.CalledProcessError):
        curl(f"http://127.0.0.1:{port}", "-d", "{}")
    assert curl(f"https://127.0.0.1:{port}", "--cacert", cert, "-d", "{}").endswith(" 200")
    assert task.drain() == [{}]


def test_otlp_has_the_specified_answers(listen, send):
    task = listen()
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": {"stringValue": "a"}}]}]}]}
    taken = answer(send(json.dumps(logs), "/v1/logs"))
    assert (taken.status, taken.body) == (200, b"{}")
    assert taken.headers.get_content_type() == "application/json"
    refused = answer(send(b"\n\0", "/v1/logs", headers={"Content-Type": "application/x-protobuf"}))
    assert (refused.status, refused.body[:2]) == (415, bytes([0x12, len(refused.body) - 2]))
    assert b"OTEL_EXPORTER_OTLP_PROTOCOL=http/json" in refused.body
    assert [record["body"] for record in task.drain()] == ["a"]


def test_what_is_refused_leaves_nothing(listen, send, monkeypatch, caplog):
    task = listen()
    assert answer(send(method="GET")).status == 405
    assert answer(send(path="/v1/traces")).status == 404
    assert answer(send(headers={"Origin": "null"})).status == 403
    assert answer(send(headers={"Content-Encoding": "br"})).status == 415
    assert answer(send(headers={"Content-Length": "many"})).status == 400
    assert answer(send(headers={"Content-Length": 2**30})).status == 413
    send(b"{}\n", headers={"Content-Length": 6}).close()
    task.until(lambda: any("cut short" in each for each in task.warnings))
    monkeypatch.setattr(server, "MAX_BODY", 5)
    assert answer(send(iter([b"{}\n"] * 2))).status == 413
    monkeypatch.setattr(server, "MAX_HELD", 4)
    assert answer(send(b"{}\n{}")).status == 429
    assert answer(send(b"{  }")).status == 200  # so all the memory has been given back
    assert (task.drain(), caplog.text) == ([{}], "")


def test_no_request_is_answered_before_a_checkpoint_names_the_spool(listen, send):
    task = listen(resumed=False)
    assert is_silent(client := send())
    task.tell(SpoolOp.COMMIT)
    assert answer(client).status == 200


def test_requests_wait_for_a_sync_which_they_share_even_as_the_job_ends(
    listen, send, slow_sync, monkeypatch
):
    monkeypatch.setattr(server, "_TIME_TO_ANSWER", PATIENCE)
    task, gate = listen(), slow_sync()
    clients = [send() for _ in range(5)]
    with task.stream.changed:
        assert task.stream.changed.wait_for(lambda: len(task.stream._offers) == 5, PATIENCE)
    assert is_silent(clients[0])
    task.tell(SpoolOp.CLOSE)
    gate.go.set()
    with pytest.raises(SpoolClosedError):
        task.stream.offer(b"{}\n")
    assert [answer(client).status for client in clients] == [200] * 5
    assert (len(task.drain()), gate.syncs) == (5, 1)


def test_a_sync_that_fails_is_no_success(listen, send, monkeypatch):
    task = listen()
    monkeypatch.setattr(Spool, "sync", Mock(side_effect=OSError(errno.EIO, "")))
    assert answer(send()).status == answer(send()).status == 503
    task.until(lambda: task.failure)
    assert (task.failure, task.records) == ("cannot sync its spool: input/output error", [])


def test_a_full_spool_or_disk_pushes_back_until_there_is_room(listen, send, monkeypatch):
    task = listen(capacity=4)
    assert answer(send(b'{"n":1}')).status == 200
    refused = answer(send(b'{"n":2}'))
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    task.take(1)
    task.tell(SpoolOp.COMMIT, len(task.data))
    with monkeypatch.context() as full:
        full.setattr(Spool, "append", Mock(side_effect=OSError(errno.ENOSPC, "")))
        refused = answer(send(b'{"n":3}'))
    assert (refused.status, b"the disk" in refused.body) == (429, True)
    assert answer(send(b'{"n":4}')).status == 200
    assert task.drain() == [{"n": 1}, {"n": 4}]


def test_silent_clients_lose_their_places(listen, send, port, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(connections, "PATIENCE", 0.1)
    listen()
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as silent:
        assert silent.recv(1) == b""
    monkeypatch.setattr(connections, "PATIENCE", PATIENCE)
    monkeypatch.setattr(server, "PATIENCE", 0.1)
    stalled, waiting = send(b"", headers={"Content-Length": 9}), send(method="GET")
    assert answer(stalled).status == 408
    assert answer(waiting).status == 405


def test_a_spool_has_one_server_at_a_time_and_an_ending_job_opens_no_port(listen, send, tmp_path):
    first, later = listen(), []

    def take_over():
        endpoint = HttpRequests("127.0.0.1", 0, cert_file="/missing")
        with listening(endpoint, tmp_path / "spool", is_ending=True) as task:
            later.extend(task.drain())

    (second := threading.Thread(target=take_over)).start()
    assert answer(send()).status == answer(send()).status == 200
    first.stream.abort()
    second.join()
    assert later == [{}, {}]
