"""`logs`, `tap` and `top` on real daemons."""

import asyncio
import json
import os
import pty
import signal
import termios

import pytest

from streamgrid import ConfigError, RequestError
from tests.testbed.cluster import PATIENCE, STREAMGRID, assert_intact, scrambled_stream

TASKS = """
import asyncio, itertools, os
from streamgrid import task

@task
async def speak(ctx, lines: list[str], until: str, password: str = "", times: int = 1):
    for number in range(times):
        for line in lines:
            print(line.format(number=number, password=password))
    for number in itertools.count():
        if os.path.exists(until):
            print("last words")
            return
        await ctx.emit([{"n": number, "login": f"me:{password}", "long": "é\\x9b" * 10**4}])
        await ctx.wait(asyncio.sleep(0.01))

@task
async def listen(ctx, crash: bool = False):
    print("listening")
    async for batch in ctx.input:
        if crash:
            raise ValueError("it broke")
"""


@pytest.fixture
async def bed(make_bed):
    bed = await make_bed("a", "b")
    bed.write("talk.py", TASKS)
    return bed


async def talk(bed, lines=(), *, crash=False, worker="a", **options):
    given = {"lines": lines, "until": bed.folder / "stop", **options}
    speak = {"uses": "talk:speak", "with": given, "worker": worker}
    listen = {"uses": "talk:listen", "with": {"crash": crash}, "inputs": ["speak"], "worker": "b"}
    return await bed.submit({"speak": speak, "listen": listen}, recovery={"restarts": 1})


async def until_logged(bed, text):
    async for line in bed.client.logs("job", follow=True):
        if text in line.text:
            return
    raise AssertionError(f"{text!r} was never logged")


async def test_logs_follow_every_worker_to_the_end(bed, cli):
    await talk(bed, ["<b>hello</b> \x1b[2J\u202e"])
    following = asyncio.create_task(cli("logs", "job", env=bed.env))
    await until_logged(bed, "listening")
    so_far = await cli("logs", "job", "--no-follow", "--json", env=bed.env)
    assert "listening" in [json.loads(line)["text"] for line in so_far.out.splitlines()]
    assert not following.done()
    (bed.folder / "stop").touch()
    code, out, _ = await following
    assert code == 0
    for line in (r"[a] <b>hello</b> \x1b[2J\u202e", "[b] listening", "[a] last words"):
        assert out.count(f" {line}\n") == 1
    assert "[coordinator] speak starts on a" in out
    assert " succeeded after " in out
    assert len([line async for line in bed.client.logs("job", tail=2)]) == 2


@pytest.mark.slow
async def test_logs_keep_tracebacks_when_every_daemon_is_gone(bed):
    await bed.client.wait(await talk(bed, crash=True))
    await bed.workers["b"].stop(signal.SIGKILL)
    await bed.coordinator.stop()
    await bed.start_coordinator()
    text = "\n".join([line.text async for line in bed.client.logs("job")])
    assert text.count('raise ValueError("it broke")') == 2
    assert "restarted from" in text


@pytest.mark.slow
async def test_a_flood_of_prints_loses_its_middle_and_says_so(bed):
    await talk(bed, ["{number}"], times=30_000)
    await until_logged(bed, "29999")
    lines = [line.text async for line in bed.client.logs("job") if line.worker == "a"]
    assert any("lines are left out" in line for line in lines)
    numbers = [int(line) for line in lines if line.isdigit()]
    assert numbers == sorted(set(numbers))
    assert (await bed.client.status("job")).restarts == 0


@pytest.mark.slow
async def test_a_secret_is_in_no_log_and_no_sample(bed):
    (secrets := bed.folder / "secrets").mkdir()
    (secrets / "pw").write_text("correct horse")
    await bed.start_worker("c", f"--secrets-dir={secrets}")
    await talk(bed, ["it is {password}"], worker="c", password={"secret": "pw"})
    await until_logged(bed, "it is <secret>")
    [record] = await bed.client.tap("job", "speak", count=1)
    assert record["login"] == "me:<secret>"


@pytest.mark.slow
async def test_tap_shortens_what_a_task_sends_or_a_sink_takes(bed, cli):
    await talk(bed)
    for task in ("speak", "listen"):
        code, out, _ = await cli("tap", "job", task, "-n", 3, env=bed.env)
        first, *_, last = records = [json.loads(line) for line in out.splitlines()]
        assert (code, len(records)) == (0, 3)
        assert first["n"] < last["n"]
        assert first["long"] == "é\x9b" * 100 + "…"
        assert "\x9b" not in out
    with pytest.raises(RequestError, match='did you mean "speak"'):
        await bed.client.tap("job", "spaek")
    with pytest.raises(ConfigError, match="1 to 1000"):
        await bed.client.tap("job", "speak", count=0)
    assert "there is no job" in (await cli("tap", "jbo", "speak", "--timeout=0", env=bed.env)).err
    await bed.client.cancel("job")
    with pytest.raises(RequestError, match="has ended"):
        await bed.client.tap("job", "speak")


@pytest.mark.slow
async def test_taps_leave_a_moving_stream_intact(make_bed):
    bed = await make_bed(rate=4e6)
    job = await bed.submit(scrambled_stream(stop := bed.folder / "stop"), scheduler="static")
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    taps = asyncio.gather(*(bed.client.tap(job, "relay", count=4, timeout=40) for _ in range(3)))
    for worker in ("r1", "r2", "r1"):
        await bed.client.migrate(job, "relay", worker)
    for sample in await taps:
        assert [chunk["bytes"] for chunk in sample] == [256 * 2**10] * 4
    stop.touch()
    assert_intact(await bed.client.wait(job))


async def test_tap_takes_a_task_with_several_instances(bed):
    speak = {"uses": "talk:speak", "with": {"lines": [], "until": "never"}, "worker": "a"}
    keep = {"uses": "filter", "with": {"where": "n % 2"}, "inputs": ["speak"]}
    listen = {"uses": "talk:listen", "inputs": ["keep"], "worker": "b"}
    keep["parallelism"] = 2
    await bed.submit({"speak": speak, "keep": keep, "listen": listen})
    assert [each["n"] % 2 for each in await bed.client.tap("job", "keep", timeout=40)] == [1] * 10


@pytest.mark.slow
async def test_top(bed, cli, eventually):
    await bed.until(await talk(bed), lambda status: any(each.flow for each in status.channels))
    once = (await cli("top", env=bed.env)).out
    assert "workers up: 2 of 2; jobs active: 1" in once
    assert "speak > listen  a > b" in once
    [job] = json.loads((await cli("top", "--json", env=bed.env)).out)["jobs"]
    assert job["name"] == "job"

    ours, its = pty.openpty()
    os.set_blocking(ours, False)
    settings, screen = termios.tcgetattr(its), bytearray()
    env = bed.env | {"TERM": "xterm"}
    top = await asyncio.create_subprocess_exec(*STREAMGRID, "top", stdin=its, stdout=its, env=env)
    asyncio.get_running_loop().add_reader(ours, lambda: screen.extend(os.read(ours, 2**16)))
    try:
        await eventually(lambda: b"speak > listen" in screen)
        await bed.client.cancel("job")
        await eventually(lambda: b"cancelled" in screen)
    finally:
        os.write(ours, b"q")
        code = await top.wait()
        asyncio.get_running_loop().remove_reader(ours)
    assert (code, termios.tcgetattr(its)) == (0, settings)
    os.close(ours)
    os.close(its)


@pytest.mark.slow
async def test_following_a_flood_goes_on_to_its_last_line(bed):
    (bed.folder / "stop").touch()
    await talk(bed, ["{number} " + "x" * 160], times=1800)
    await until_logged(bed, "last words")


async def test_top_prints_one_picture_on_a_terminal_that_cannot_redraw(bed):
    ours, its = pty.openpty()
    env = bed.env | {"TERM": "dumb"}
    top = await asyncio.create_subprocess_exec(*STREAMGRID, "top", stdin=its, stdout=its, env=env)
    try:
        assert await asyncio.wait_for(top.wait(), PATIENCE) == 0
        assert b"workers up: 2 of 2" in os.read(ours, 2**16)
    finally:
        os.write(ours, b"q")
        await top.wait()
        os.close(ours)
        os.close(its)
