"""The dashboard, in the system's Chromium and before plain HTTP clients."""

import asyncio
import re
import signal
import time
from contextlib import suppress
from datetime import datetime
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import psutil
import pytest
from playwright.async_api import expect

from streamgrid import ConfigError
from streamgrid.client.async_client import ask
from streamgrid.coordinator.storage.history_store import HistoryStore
from streamgrid.protocol.client_messages import GetHistory, HistoryReply
from streamgrid.protocol.status import Decision, Quantity
from streamgrid.transport.net.addresses import Address
from tests.system.dashboard.browsing import HTML, box, button, in_a_browser
from tests.testbed.browser import dashboard, tab
from tests.testbed.cluster import PATIENCE, scrambled_stream

TOKYO = ZoneInfo("Asia/Tokyo")
CHATTER = """
import asyncio, itertools
from streamgrid import task

@task(role="source")
async def chatter(ctx):
    for number in itertools.count():
        print("line", number, flush=True)
        await ctx.emit(b"ten bytes.")
        await ctx.wait(asyncio.sleep(0.05))
"""


async def submit_chatter(bed, *sinks):
    bed.write("chatter.py", CHATTER)
    sink = {"uses": "checksum", "inputs": ["source"], "worker": "b"}
    source = {"uses": "chatter:chatter", "worker": "a"}
    return await bed.submit({"source": source} | dict.fromkeys(sinks, sink))


async def flows(bed, quantity, *, count, since=0):
    """The whole history, once it has that many samples since that time."""
    async with asyncio.timeout(PATIENCE):
        while True:
            samples = (await ask(bed.client, GetHistory(quantity), HistoryReply)).samples
            if sum(at > since for at, _ in samples) >= count:
                return samples
            await asyncio.sleep(0.1)


async def test_it_answers_only_its_own_page_on_loopback_with_the_key(no_cluster):
    async with dashboard(no_cluster) as address:
        url = urlsplit(address)

        async def ask(path, **headers):
            reader, writer = await asyncio.open_connection(url.hostname, url.port)
            given = {"host": url.netloc} | {k.replace("_", "-"): v for k, v in headers.items()}
            lines = [f"GET {path} HTTP/1.1", *(f"{k}: {v}" for k, v in given.items()), "", ""]
            writer.write("\r\n".join(lines).encode())
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            writer.close()
            return int(head.split()[1]), head

        status, head = await ask(f"/?{url.query}")
        cookie, home = re.search(
            "set-cookie: (.*?); HttpOnly; Path=(.*?); SameSite=strict", head
        ).groups()
        assert (url.hostname, status) == ("127.0.0.1", 200)
        assert "frame-ancestors 'none'" in head
        upgrade = {"upgrade": "websocket", "connection": "upgrade", "sec_websocket_version": 13}
        upgrade["sec_websocket_key"] = "AAAAAAAAAAAAAAAAAAAAAA=="
        socket_path = f"{home}/_nicegui_ws/socket.io/?EIO=4&transport=websocket"
        for path, extra, success in (
            (f"{home}/compose", {}, 200),
            (f"{home}/favicon.ico", {}, 200),
            (socket_path, upgrade, 101),
        ):
            assert (await ask(path, cookie=cookie, origin=f"http://{url.netloc}", **extra))[
                0
            ] == success
            for wrong in (
                {},
                {"cookie": cookie + "x"},
                {"cookie": cookie, "host": f"example.test:{url.port}"},
                {"cookie": cookie, "origin": "http://127.0.0.1:1"},
                {"cookie": cookie, "origin": "null"},
                {"cookie": cookie, "sec_fetch_site": "same-site"},
            ):
                assert (await ask(path, **wrong, **extra))[0] == 403, wrong
        assert (await ask("/?key=%C3%A9"))[0] == 403


@in_a_browser
async def test_a_job_is_steered(make_bed):
    bed = await make_bed(rate=2e6)
    job = await bed.submit(scrambled_stream(bed.folder / "stop"), scheduler="static")
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    await bed.client.migrate(job, "relay", "r1")
    async with dashboard(bed.env) as address, tab(address, 390) as page:
        await page.get_by_role("link", name="job", exact=True).click()
        await box(page, "relay").click()
        await button(page, "Sample its data").click()
        await expect(page.locator(".panel")).to_contain_text('{"bytes": 262144')
        await page.get_by_label("Move to").click()
        await page.get_by_role("option", name="r2").click()
        await button(page, "Migrate").click()
        await expect(box(page, "relay")).to_contain_text("on r2")
        await button(page, "Drain r2").click()
        await button(page, "Yes").click()
        await expect(box(page, "relay")).to_contain_text("on r1")
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        for action, state in (("Stop", "stopped"), ("Cancel", "cancelled")):
            await button(page, action).click()
            await button(page, "Yes").click()
            await expect(page.locator(".content .pill")).to_have_text(state)
        await bed.coordinator.stop()
        await expect(page.get_by_text("The coordinator is away")).to_be_visible()
        await bed.start_coordinator()
        await expect(page.get_by_text("The coordinator is away")).to_be_hidden()


@in_a_browser
async def test_html_is_refused_or_shown_as_typed(make_bed):
    bed = await make_bed("a")
    await bed.start_worker("odd", f"--label=role={HTML}")
    code = f"@task\nasync def it(ctx):\n    print({HTML!r})\n    raise TaskError({HTML!r})\n"
    bed.write("rude.py", f"from streamgrid import TaskError, task\n{code}")
    tasks = {"it": {"uses": "rude:it"}}
    with pytest.raises(ConfigError, match="cannot be a name"):
        await bed.client.submit(bed.write("named.yaml", {"name": "<b>x</b>", "tasks": tasks}))
    await bed.client.wait(job := await bed.submit(tasks))
    draft = bed.write("draft.yaml", {"tasks": {HTML: {"uses": HTML.replace("$", "")}}})
    async with dashboard(bed.env, draft) as address, tab(address) as page:
        for path, place, text in (
            ("/", "table", HTML),
            (f"/jobs/{job}", ".card.bad", HTML),
            (f"/jobs/{job}", ".log", f"] {HTML}"),
            ("/jobs/<b>x", ".banner", 'there is no job "<b>x"'),
            ("/resources", "table", HTML),
            ("/resources?worker=<b>x", ".history", "<b>x"),
            ("/compose", ".box", HTML),
            ("/compose", ".problems", "cannot be a name"),
        ):
            await page.goto(path)
            await expect(page.locator(place).first).to_contain_text(text)
            assert await page.locator("#app b, #app img[src=x]").count() == 0
            assert bed.token not in await page.content()


@in_a_browser
async def test_with_no_cluster_it_offers_the_demo(no_cluster, tmp_path):
    async with dashboard(no_cluster, cwd=tmp_path) as address, tab(address) as page:
        await expect(page.get_by_text("No cluster")).to_be_visible()
        assert "key" not in page.url
        await button(page, "Start an embedded cluster with the demo").click()
        await expect(page.locator(".moves")).to_contain_text("relay moved from")
        await expect(page.locator(".paths")).to_contain_text("via relay-")
        family = psutil.Process().children(recursive=True)
        workers = [each for each in family if "--stop-at-end-of-stdin" in each.cmdline()]
    assert len(workers) == 5
    assert not any(each.is_running() for each in workers)


@in_a_browser
async def test_the_demo_never_cuts_it_off_from_a_cluster(make_bed, tmp_path):
    bed, offer = await make_bed("a"), "Start an embedded cluster with the demo"
    await bed.coordinator.stop()
    async with dashboard(bed.env, cwd=tmp_path) as address, tab(address) as page:
        await button(page, offer).click()
        await expect(box(page, "relay")).to_be_visible()
        await bed.start_coordinator()
        await button(page, "End it").click()
        await button(page, "Yes").click()
        await expect(page.get_by_text("1 of 1 workers are up")).to_be_visible()
        await bed.coordinator.stop()
        await page.reload()
        await expect(page.get_by_text("The coordinator is away")).to_be_visible()
        await expect(button(page, offer)).to_be_hidden()


@in_a_browser
async def test_another_port_is_sent_no_secret(no_cluster):
    async def overhear(reader, writer):
        with suppress(asyncio.IncompleteReadError):
            heard.append((await reader.readuntil(b"\r\n\r\n")).decode().lower())
            writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nhello")
        writer.close()

    heard = []
    other = await asyncio.start_server(overhear, "127.0.0.1")
    async with other, dashboard(no_cluster) as address, tab(address) as page:
        await expect(page.get_by_text("No cluster")).to_be_visible()
        await page.goto("about:blank")
        await page.goto("/resources")  # as typed, without the key
        await expect(page.locator("nav .current")).to_have_text("Resources")
        async with page.context.expect_page() as opening:
            await page.evaluate("open()")
        neighbour = await opening.value
        await neighbour.goto(f"http://{Address.of(other.sockets[0])}/")
    assert heard
    assert not any("cookie" in request for request in heard)


@in_a_browser
async def test_a_refusal_comes_with_the_button_that_overrides_it(make_bed, tmp_path):
    bed = await make_bed("a")
    options = {"gate": tmp_path / "gate", "poison": True}
    job = await bed.submit({"t": {"uses": "usertasks:idle", "with": options, "worker": "a"}})
    await bed.until(job, lambda status: status.state == "running")
    async with dashboard(bed.env) as address, tab(address) as page:
        await page.get_by_role("link", name="job", exact=True).click()
        await box(page, "t").click()
        for action, refusal, fallback, outcome in (
            ("Drain a", "stays draining", "Undo drain", "a takes tasks again"),
            ("Stop", "cannot be saved", "Stop at once", "stopped after"),
        ):
            await button(page, action).click()
            await button(page, "Yes").click()
            dialog = page.get_by_role("dialog").filter(has_text=refusal)
            assert "--" not in await dialog.inner_text()
            await button(dialog, fallback).click()
            await expect(page.get_by_text(outcome).first).to_be_visible()


@in_a_browser
async def test_an_endless_job_that_cannot_deliver_can_be_discarded(make_bed, write, out):
    bed = await make_bed("a", "b")
    read = {"path": write("app.log", "one\n"), "format": "lines", "follow": True}
    roll = {"path": out / "{seq}.log", "format": "lines", "roll": {"period": "1h"}}
    job = await bed.submit(
        {
            "read": {"uses": "file.read", "with": read, "worker": "a"},
            "write": {"uses": "file.write", "with": roll, "inputs": ["read"], "worker": "b"},
        }
    )
    await bed.until(job, lambda status: status.endless and status.tasks["write"].bytes_in)
    await bed.workers["b"].stop(signal.SIGKILL)
    async with dashboard(bed.env) as address, tab(address) as page:
        await page.get_by_role("link", name="job", exact=True).click()
        await button(page, "Cancel").click()
        await expect(page.get_by_role("dialog")).to_contain_text("Deliver what the job has taken")
        await button(page, "Yes").click()
        await button(page, "Discard").click()
        await expect(page.locator(".content .pill").first).to_have_text("cancelled")


@pytest.mark.slow
async def test_a_flow_is_not_recorded_as_nothing_while_it_is_unknown(make_bed):
    bed = await make_bed("a", "b")
    delivered = Quantity("delivered", await submit_chatter(bed, "sink"))
    await flows(bed, delivered, count=2)
    await bed.coordinator.stop()
    stopped_at = time.time()
    await bed.start_coordinator()
    samples = await flows(bed, delivered, count=1, since=stopped_at)
    assert 0 not in [flow for at, flow in samples if at > stopped_at]


@in_a_browser
async def test_the_chart_has_each_sink_a_gap_for_an_outage_and_the_browsers_zone(make_bed):
    bed = await make_bed("a", "b")
    job = await submit_chatter(bed, "one", "two")
    await flows(bed, Quantity("delivered", job, "two"), count=2)
    await bed.coordinator.stop()
    await asyncio.sleep(3)  # the outage
    restarted_at = time.time()
    await bed.start_coordinator()
    await flows(bed, Quantity("emitted", job), count=2, since=restarted_at)
    async with (
        dashboard(bed.env | {"TZ": "UTC"}) as address,
        tab(address, timezone_id="Asia/Tokyo") as page,
    ):
        submitted = datetime.fromtimestamp((await bed.client.status(job)).submitted_at, TOKYO)
        await expect(page.locator("table")).to_contain_text(f"{submitted:%H:%M:%S} JST")
        await page.get_by_role("link", name="job", exact=True).click()
        await expect(page.locator(".log")).to_contain_text("JST [a] line")
        for text in ("Asia/Tokyo", "into one", "into two"):
            await expect(page.locator(".chart")).to_contain_text(text)
        lines = page.locator('.chart path[fill="none"][stroke="#8a94a3"]')
        assert (await lines.first.get_attribute("d")).count("M") >= 2


@in_a_browser
async def test_a_growing_log_can_be_copied(make_bed):
    bed = await make_bed("a", "b")
    job = await submit_chatter(bed, "sink")
    permissions = ["clipboard-read", "clipboard-write"]
    async with dashboard(bed.env) as address, tab(address, permissions=permissions) as page:
        await page.goto(f"/jobs/{job}")
        log = page.locator(".log")
        await expect(log).to_contain_text(re.compile(r"line ([2-9]\d|\d{3})"))
        await log.click(click_count=3)
        selected = await page.evaluate("getSelection().toString()")
        await expect(page.get_by_text("Paused while selected")).to_be_visible()
        held = await log.inner_text()
        await page.keyboard.press("Control+c")
        assert "[a] line" in selected
        assert await page.evaluate("navigator.clipboard.readText()") == selected
        await page.evaluate("getSelection().empty()")
        await expect(log).not_to_have_text(held)
        await button(page, "Copy").click()
        await expect(page.get_by_text("Copied")).to_be_visible()
        assert (await page.evaluate("navigator.clipboard.readText()")).count("[a] line") > 20


@in_a_browser
async def test_an_old_move_is_still_among_the_decisions(make_bed):
    bed = await make_bed("a")
    huge = "from streamgrid import task\n@task\nasync def it(ctx):\n    return 10**5000\n"
    bed.write("huge.py", huge)
    await bed.client.wait(job := await bed.submit({"it": {"uses": "huge:it"}}))
    await bed.coordinator.stop()
    archive = HistoryStore(bed.state_dir / "coordinator" / "history.db")
    await archive.open()
    made = (Decision(at, "stay" if at > 10 else "move", "it", "a") for at in range(10, 3600, 10))
    await archive.add([], [(job, each) for each in made])
    await archive.close()
    await bed.start_coordinator()
    async with dashboard(bed.env) as address, tab(address) as page:
        await page.goto(f"/jobs/{job}")
        await expect(page.locator(".decisions")).to_contain_text("it moves to a")
        await expect(page.locator(".decisions .stay")).to_have_count(3)
        await box(page, "it").click()
        await expect(page.locator(".panel")).to_contain_text("too long to show")


@in_a_browser
async def test_the_filter_keeps_a_workers_links(make_bed):
    bed = await make_bed("a", "b", "r1")
    await bed.client.links(measure=True)
    async with dashboard(bed.env) as address, tab(address) as page:
        await page.get_by_role("link", name="Resources").click()
        await expect(page.locator("[data-link]")).to_have_count(6)
        await page.get_by_label("Filter workers").fill("R1")
        await expect(page.locator("[data-link]")).to_have_count(4)
        await page.locator('[data-link="a>r1"]').click()
        await expect(page).to_have_url(re.compile(r"/~[^/]+/resources\?from=a&to=r1$"))
        await page.get_by_label("Filter workers").fill("nobody")
        await expect(page.get_by_text("No worker's name matches the filter")).to_have_count(2)


@in_a_browser
async def test_a_task_whose_worker_is_away_says_so_and_a_failed_sample_claims_nothing(make_bed):
    bed = await make_bed("a", "b")
    job = await submit_chatter(bed, "sink")
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    async with dashboard(bed.env) as address, tab(address) as page:
        await page.goto(f"/jobs/{job}")
        await expect(box(page, "sink")).to_contain_text("on b")
        await bed.workers["b"].stop(signal.SIGKILL)
        await expect(box(page, "sink")).to_contain_text("no contact with b")
        await expect(box(page, "source")).to_contain_text("on a")
        await box(page, "source").click()
        await expect(button(page, "Sample its data")).to_be_visible()
        await bed.coordinator.stop(signal.SIGKILL)
        await button(page, "Sample its data").click()
        await expect(page.locator(".q-notification")).to_contain_text("coordinator")
        await expect(page.locator(".panel .code")).to_be_hidden()


@pytest.mark.slow
async def test_commands_name_their_own_flags_and_the_zone(make_bed, cli):
    bed = await make_bed("a", "b")
    job = await submit_chatter(bed, "sink")
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    assert "--undo" in (await cli("drain", "a", env=bed.env)).err
    assert " JST " in (await cli("jobs", env=bed.env | {"TZ": "JST-9"})).out


@pytest.mark.slow
async def test_a_function_that_fails_a_job_leaves_its_traceback(make_bed, write, out):
    bed = await make_bed("a")
    code = "def rate(n):\n    return 1 / n\ndef it(record):\n    return {'r': rate(record['n'])}\n"
    bed.write("mine.py", code)
    read = {"path": write("in.jsonl", '{"n": 0}\n'), "format": "jsonl"}
    written = {"path": out / "rates.jsonl", "format": "jsonl"}
    tasks = {
        "read": {"uses": "file.read", "with": read, "worker": "a"},
        "map": {"uses": "map", "with": {"function": "mine:it"}, "inputs": ["read"]},
        "write": {"uses": "file.write", "with": written, "inputs": ["map"], "worker": "a"},
    }
    error = (await bed.client.wait(await bed.submit(tasks))).error
    assert re.search(r'(?s)Traceback.*"mine.py", line 4, in it.*line 2, in rate.*1 / n', error)
    assert "calling.py" not in error
