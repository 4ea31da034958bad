"""`http.write`, against a server on loopback."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import pytest

from streamgrid import ConfigError, TaskError, TransientError, validate
from streamgrid.dashboard.composer import checker
from streamgrid.dashboard.composer.schema_fields import fields_of
from streamgrid.tasks import find
from streamgrid.testing import instance, run_task_async
from tests.compatibility import states
from tests.system.connectors.brokers.servers import privately_certified
from tests.testbed import ROOT

web = pytest.importorskip("aiohttp.web", reason='needs the "http" extra')
from streamgrid.connectors.http.endpoint import Endpoint, retry_after, tls_context  # noqa: E402

RECORDS = [{"n": n} for n in range(8)]


class Server:
    """`answer` takes the records of a request, and returns a status or a response."""

    def __init__(self, answer):
        self.answer, self.requests, self.accepted = answer, [], []

    async def handle(self, request):
        body = await request.read()
        is_array = request.content_type == "application/json"
        records = json.loads(body) if is_array else [*map(json.loads, body.splitlines())]
        self.requests.append((request.headers, body))
        if (answer := self.answer(records)) == "break":
            request.transport.abort()
        elif answer == "hang":
            await asyncio.Event().wait()
        elif answer == 200:
            self.accepted.append(records)
        return web.Response(status=answer) if isinstance(answer, int) else answer

    @property
    def first_arrivals(self):
        return list({str(each): each for batch in self.accepted for each in batch}.values())

    async def write(self, *batches, **options):
        options = {"url": self.url} | options
        return await run_task_async("http.write", batches, options=options, compare=False)


@asynccontextmanager
async def serving(answer=lambda _: 200, tls=None):
    server = Server(answer)
    runner = web.ServerRunner(web.Server(server.handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    server.url = f"http{'s' if tls else ''}://127.0.0.1:{runner.addresses[0][1]}/hunter2"
    try:
        yield server
    finally:
        await runner.cleanup()


@pytest.fixture(autouse=True)
def one_context(monkeypatch):
    """The harness starts the task often, and the system's authorities take long to load."""
    monkeypatch.setenv("SSL_CERT_FILE", "/dev/null")


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({"batch": 2}, b'{"n":0}\n{"n":1}\n'),
        ({"batch": {"size": 25, "time": "1h"}, "format": "json"}, b'[{"n":0},{"n":1},{"n":2}]'),
    ],
)
async def test_batches_and_headers(options, first):
    async with serving() as server:
        await server.write(RECORDS[:3], RECORDS[3:], headers={"X-Token": "t"}, **options)
    assert server.first_arrivals == RECORDS
    headers, body = server.requests[0]
    assert (headers["X-Token"], body) == ("t", first)


async def test_records_that_are_refused_or_too_large_are_found():
    def answer(records):
        return 413 if len(str(records)) > 50 else 422 if {"n": 5} in records else 200

    huge = {"n": "x" * 50}
    async with serving(answer) as server:
        outcome = await server.write([*RECORDS, huge], on_error="skip")
        with pytest.raises(TaskError, match="answered 422"):
            await server.write(RECORDS)
    assert server.first_arrivals == RECORDS[:5] + RECORDS[6:]
    assert [each["record"] for each in outcome.rejects] == [{"n": 5}, huge]


@pytest.mark.slow
async def test_trouble_that_passes_is_waited_out(monkeypatch):
    monkeypatch.setattr(instance, "DEADLINE", 30)
    troubles = [503, 408, 429, "break", "hang"]
    async with serving(lambda _: troubles.pop() if troubles else 200) as server:
        await server.write(RECORDS[:4], RECORDS[4:], batch=2, timeout="300ms")
    assert (server.first_arrivals, troubles) == (RECORDS, [])


@pytest.mark.parametrize("status", [401, 403, 404, 307])
async def test_a_mistake_fails_the_job_and_shows_no_credentials(status):
    def answer(_):
        return web.Response(status=status, headers={"Location": other.url}, text="not sesame")

    async with serving() as other, serving(answer) as server:
        with pytest.raises(TaskError, match=f"answered {status} .*not <secret>") as caught:
            await server.write(RECORDS, headers={"Authorization": "Bearer sesame"}, on_error="skip")
    assert not isinstance(caught.value, TransientError)
    assert ("hunter2" in str(caught.value), other.requests) == (False, [])


async def test_nothing_is_sent_before_retry_after_has_passed():
    async with (
        serving(lambda _: web.Response(status=429, headers={"Retry-After": "3600"})) as server,
        Endpoint(server.url, {}, "jsonl", 10, tls_context(None, None, None)) as endpoint,
    ):
        for _ in range(2):
            with pytest.raises(TransientError, match=r"429 .* a pause of 1 h"):
                await endpoint.post([b"1"])
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("value", "date", "seconds"),
    [
        ("120", "", 120),
        ("Thu, 01 Jan 1970 00:01:00 GMT", "", 50),
        ("Thu Jan  1 00:01:00 1970", "Thursday, 01-Jan-70 00:00:55 GMT", 5),
        ("Thu, 01 Jan 1970 00:00:01 GMT", "", 0),
        ("-1", "", 0),
        ("soon", "", 0),
    ],
)
def test_the_forms_of_retry_after(value, date, seconds):
    assert retry_after({"Retry-After": value, "Date": date}, now=10) == seconds


@pytest.mark.slow
async def test_tls_is_verified(tmp_path):
    async with serving(tls=privately_certified(tmp_path)) as server:
        for options in ({}, {"ca_file": str(tmp_path / "other")}):
            with pytest.raises(TaskError, match="cannot trust the certificate"):
                await server.write(RECORDS, **options)
        assert not server.requests
        await server.write(RECORDS, ca_file=str(tmp_path / "ca"))
    assert server.first_arrivals == RECORDS


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        ("http://me:pw@logs.example", {}),
        ("http://logs.example?api_key=1", {}),
        ("http://logs.example", {"Authorization": "x"}),
    ],
)
def test_credentials_do_not_go_in_clear_unasked(url, headers):
    endpoint = Endpoint(url, headers, "jsonl", 1, None)  # which connects to nothing
    with pytest.raises(TaskError, match="shows its credentials"):
        endpoint.check_privacy(None)
    endpoint.check_privacy(False)


async def test_bad_options():
    async with serving() as server:
        with pytest.raises(TaskError, match="value of X has a line break"):
            await server.write(headers={"X": "a\r\nY: b"})
        with pytest.raises(ConfigError, match="count must be 1 or more"):
            await server.write(batch=0)
        with pytest.raises(TaskError, match="put a decode task before it"):
            await server.write(b"bytes")


def test_the_page_and_the_form(write, tmp_path):
    page = (ROOT / "docs/reference/tasks/http-write.md").read_text()
    validate(write("example.yaml", re.findall("```yaml\n(.*?)```", page, re.DOTALL)[0]))
    assert not [each for each in find("http.write").options.defaults if f"`{each}`" not in page]
    fields = {
        each.label: each for each in fields_of(checker.options_of("http.write", tmp_path), ())
    }
    assert fields["batch.time"].read("5s") == "5s"
    assert fields["headers"].read("X-Key: {secret: key}") == {"X-Key": {"secret": "key"}}


async def test_a_released_state_goes_on():
    async with serving() as server:
        await states.go_on("http.write", states.http_write(), {"url": server.url}, [RECORDS[4:]])
    assert server.first_arrivals == RECORDS
