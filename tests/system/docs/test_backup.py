"""The checked and the encrypted backups in configs/ and in the docs."""

import os
import re
import shutil
import signal
import subprocess
import tarfile

import pytest

from streamgrid import ConfigError, run_async, validate
from streamgrid.emulation.scenario import Conditions
from tests.system.docs.pages import blocks
from tests.testbed import ROOT
from tests.testbed.cluster import CRAWL, RELAY, Bed

(CHECKED,) = blocks("docs/reference/tasks/checksums.md", "yaml")
(RESTORE,) = blocks("docs/guides/backup.md", "bash")
BACKUP = (ROOT / "configs/backup.yaml").read_text()
ENCRYPTED = (ROOT / "configs/encrypted-backup.yaml").read_text()
needs_tools = pytest.mark.skipif(
    not all(map(shutil.which, ["openssl", "zstd", "bash"])), reason="needs openssl, zstd and bash"
)
FORGERS = '''
from streamgrid import task
from streamgrid.tasks.compression import make_frame

@task
async def repack(ctx):
    """What it sends unpacks without complaint."""
    async for batch in ctx.input:
        await ctx.emit(batch + make_frame("zstd", b"forged"))

@task
async def keep_the_crc(ctx):
    """Any multiple of its polynomial leaves a CRC-32 as it was."""
    async for batch in ctx.input:
        head = int.from_bytes(batch[:5], "little") ^ 0x1DB710641
        await ctx.emit(head.to_bytes(5, "little") + batch[5:])
'''


@pytest.fixture
def paths(write, out, monkeypatch):
    monkeypatch.setenv("BACKUP_PASSPHRASE", "known only to site-a")
    write("forgers.py", FORGERS)
    return {"SOURCE": str(write("small", b"some data\n" * 9999)), "COPY": str(out / "copy")}


def restored(out):
    return subprocess.check_output(["bash", "-c", RESTORE, "restore.sh", out / "copy"])


@pytest.mark.parametrize(
    ("pipeline", "forger"), [(BACKUP, "repack"), (CHECKED, "keep_the_crc")], ids=["config", "page"]
)
@pytest.mark.slow
async def test_a_forged_copy_is_never_published(write, paths, out, pipeline, forger):
    forged = pipeline.replace("relay: {uses: relay", f'relay: {{uses: "forgers:{forger}"')
    status = await run_async(write("forged.yaml", forged), variables=paths)
    assert 'differs from the original: "sent" saw 99990 bytes' in status.error
    assert not list(out.iterdir())
    tasks = (await run_async(write("honest.yaml", pipeline), variables=paths)).tasks
    assert tasks["sent"].result["digest"] == tasks["stored"].result["digest"]
    assert os.listdir(out) == ["copy"]


@pytest.mark.slow
async def test_a_command_does_not_see_the_end_of_a_forged_copy(write, paths, out):
    sink = f"uses: exec, with: {{command: [sh, -c, 'cat >/dev/null; touch {out}/whole']}}"
    forged = CHECKED.replace('uses: file.write, with: {path: "${COPY}"}', sink)
    forged = forged.replace("uses: relay", 'uses: "forgers:keep_the_crc"')
    status = await run_async(write("forged.yaml", forged), variables=paths)
    assert "differs from the original" in status.error
    assert not list(out.iterdir())


@pytest.mark.parametrize(
    ("option", "problem"),
    [
        ("verify: snet", 'did you mean "sent"'),
        ("verify: read", "not another checksum task"),
        ("verify: stored", "not another checksum task"),
        ("expect: 1234", "64 characters"),
    ],
)
def test_a_check_that_cannot_be_made_is_refused(write, paths, option, problem):
    with pytest.raises(ConfigError, match=f"p.yaml:5: .*{problem}"):
        validate(write("p.yaml", CHECKED.replace("verify: sent", option)), variables=paths)


@needs_tools
@pytest.mark.slow
async def test_an_encrypted_backup_outlasts_its_receiver(tmp_path, write, paths, long_source, out):
    workers = {"site-a": {}, "site-b": {}, "r1": RELAY}
    pipeline = write("p.yaml", ENCRYPTED + "recovery: {checkpoint_every: 100ms}\n")
    async with Bed(tmp_path, workers, Conditions(CRAWL)) as bed:
        job = await bed.client.submit(pipeline, variables=paths | {"SOURCE": str(long_source)})
        bed.links.begin()
        early = (await bed.until(job, lambda now: now.tasks["write"].bytes_in)).checkpoint
        await bed.until(job, lambda now: now.checkpoint not in (None, early))
        await bed.workers["site-b"].stop(signal.SIGKILL)
        assert not (out / "copy").exists()
        bed.links.open_all()
        await bed.start_worker("site-b")
        status = await bed.client.wait(job)
    assert status.state == "succeeded", status.error
    assert status.recoveries[0].checkpoint
    assert long_source.read_bytes()[1000:1032] not in (out / "copy").read_bytes()
    assert restored(out) == long_source.read_bytes()


@needs_tools
@pytest.mark.parametrize(("size", "instances"), [(0, 1), (3 * 2**20, 2)])
@pytest.mark.slow
async def test_an_encrypted_backup_is_a_whole_archive(write, paths, out, size, instances):
    write("small", data := os.urandom(size))
    pipeline = ENCRYPTED.replace("inputs: [pack]", f"inputs: [pack]\n    parallelism: {instances}")
    await run_async(write("p.yaml", pipeline), variables=paths)
    with tarfile.open(out / "copy") as archive:
        assert list(map(int, archive.getnames())) == list(range(size // 2**20 + 1))
    assert (out / "copy").read_bytes().endswith(bytes(1024))
    assert restored(out) == data


@needs_tools
@pytest.mark.slow
async def test_segments_that_could_not_be_decrypted_are_no_success(write, paths, source, out):
    unjoined = ENCRYPTED.replace("join: tar", "")
    with pytest.raises(ConfigError, match=r"set join: tar .* docs/guides/backup\.md"):
        validate(write("p.yaml", unjoined), variables=paths)
    script = write("seal", 'exec openssl "$@"')
    hidden = write("p.yaml", unjoined.replace("[openssl,", f"[sh, {script},"))
    status = await run_async(hidden, variables=paths | {"SOURCE": str(source)})
    assert re.search(r"segment 1: .* OpenSSL file.* set join: tar", status.error)
    assert not list(out.iterdir())
