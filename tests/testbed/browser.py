"""A dashboard's process, and the system's Chromium to look at it."""

import asyncio
import shutil
import subprocess
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.testbed.cluster import PATIENCE, STREAMGRID

_PROGRAMS = "chromium-headless-shell", "chromium", "chromium-browser"
"""The first is the cheapest, because the others draw their own toolbars even when headless."""
CHROMIUM = next(filter(None, map(shutil.which, _PROGRAMS)), None)
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@asynccontextmanager
async def dashboard(env, *arguments, cwd=None):
    """Starts a dashboard, and yields its address with the key."""
    process = await asyncio.create_subprocess_exec(
        *STREAMGRID,
        *("dashboard", "--port=0", *map(str, arguments)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=env,
        cwd=cwd,
    )
    complaints = asyncio.create_task(process.stderr.read())
    try:
        address = await process.stdout.readline()
        assert address, await complaints
        yield address.decode().strip()
    finally:
        if process.returncode is None:
            process.terminate()
        await process.stdout.read()  # the pipe is closed only once its end has been read
        await process.wait()
    assert b"Traceback" not in await complaints, complaints.result().decode()


@asynccontextmanager
async def tab(address, width=1360, height=900, **settings):
    """Yields a page at `address`. Fails if its scripts did, or if it fetched from elsewhere."""
    home, faults = address.partition("/?")[0], []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)
        try:
            page = await browser.new_page(
                base_url=home, viewport={"width": width, "height": height}, **settings
            )
            page.set_default_timeout(PATIENCE * 1000)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", lambda r: r.url.startswith(home) or faults.append(r.url))
            await page.goto(address)
            yield page
        finally:
            await browser.close()
    assert not faults, faults
