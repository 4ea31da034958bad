"""Who can read a worker's secrets."""

import pytest

from streamgrid import RequestError
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Guest

PASSWORD = "correct horse battery staple"
TASKS = """
import asyncio
from streamgrid import task

@task
async def length(ctx, text: str):
    return len(text)

@task
async def source(ctx, password: str):
    while True:
        await ctx.emit([{"url": f"db://me:{password}@host", "long": "x" * 190 + password}])
        await ctx.wait(asyncio.sleep(0.02))
"""


def leaking(bed, worker):
    bed.write("mine.py", TASKS)
    return {
        "source": {
            "uses": "mine:source",
            "with": {"password": {"secret": "PW"}},
            "worker": worker,
        },
        "relay": {"uses": "relay", "inputs": ["source"], "worker": "b"},
        "sink": {"uses": "filter", "with": {"where": "url"}, "inputs": ["relay"], "worker": "b"},
    }


@pytest.fixture
def secrets_dir(write):
    return write("secrets/PW", f"{PASSWORD}\n").parent


async def test_a_worker_with_allow_gives_its_files_but_not_its_variables(
    make_bed, secrets_dir, monkeypatch
):
    monkeypatch.setenv("PRIVATE", "hunter22")
    bed = await make_bed("a")
    await bed.start_worker("b", "--allow=mine:*", f"--secrets-dir={secrets_dir}")
    bed.write("mine.py", TASKS)

    async def outcome(secret):
        task = {"uses": "mine:length", "with": {"text": {"secret": secret}}, "worker": "b"}
        return await bed.client.wait(await bed.submit({"it": task}, secret))

    assert (await outcome("PW")).tasks["it"].result == len(PASSWORD)
    assert "--allow or --root reads no environment variable" in (await outcome("PRIVATE")).error


@pytest.mark.slow
async def test_a_tap_hides_a_secret_that_came_as_data_from_another_worker(make_bed, secrets_dir):
    bed = await make_bed("b")
    await bed.start_worker("a", f"--secrets-dir={secrets_dir}")
    job = await bed.submit(leaking(bed, "a"))
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    (secrets_dir / "PW").write_text("the next password")
    for name in ("relay", "sink"):
        records = await bed.client.tap(job, name, count=2)
        assert records == [{"url": "db://me:<secret>@host", "long": "x" * 190 + "…"}] * 2


@pytest.mark.slow
async def test_a_guest_is_not_shown_records_to_hide_its_secret_in(make_bed, secrets_dir):
    bed = await make_bed("b")
    token = bed.write("r1.token", certificates.worker_token(bed.token, Guest("one", "r1")))
    await bed.start_worker("r1", f"--secrets-dir={secrets_dir}", f"--token-file={token}")
    job = await bed.submit(leaking(bed, "r1"))
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    with pytest.raises(RequestError, match='may hold a secret of task "source"'):
        await bed.client.tap(job, "relay", count=1)
    assert (await bed.client.tap(job, "source", count=1))[0]["url"] == "db://me:<secret>@host"
