"""Each guide gives its result when its blocks are run in order.

The blocks that install streamgrid are left out, because they need a package index.
"""

import asyncio
import gzip
import os
import re
import shutil
import tarfile
from contextlib import suppress

import pytest

from streamgrid import ConnectError
from tests.system.docs.pages import blocks
from tests.testbed import footage
from tests.testbed.cluster import relays_used, scenario_of
from tests.testbed.files import sha256
from tests.testbed.kernel import COORDINATOR, KernelBed, why_no_delay_line
from tests.testbed.trees import contents, make, snapshot

TOKEN_OF_UP = ".local/state/streamgrid/coordinator/token"


def guide(name, under=None):
    return blocks(f"docs/guides/{name}.md", "sh", "bash", "yaml", "python", "text", under=under)


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


def lines_in(folder):
    """Those of the rolling files that have appeared, in order."""
    files = sorted(folder.glob("[!.]*/*.gz"), key=lambda file: file.name.rpartition("-")[2])
    return [line for file in files for line in gzip.decompress(file.read_bytes()).decode().split()]


@pytest.mark.slow
async def test_getting_started_copies_a_file_and_then_does_so_through_a_guest(machines):
    page = "docs/getting-started.md"
    _install, pipeline, run, coordinator, workers, submit = blocks(page, "sh", "yaml")
    (guest,) = blocks("docs/concepts/trust.md", "sh", under="Worker tokens")
    here = machines["here"]
    source, copy = here.home / "README.md", here.home / "README.copy"
    source.write_bytes(os.urandom(10**6))
    (here.home / "copy.yaml").write_text(pipeline)

    await here.run(run)
    assert not copy.exists()
    await here.run(coordinator)
    await here.run(workers)
    relay = machines.daemons[-1]
    await here.run(submit)
    assert sha256(copy) == sha256(source)

    copy.unlink()
    assert await relay.stop() == 0
    await here.run(guest)
    await here.run(submit)
    assert sha256(copy) == sha256(source)
    async with machines.client(here.home / "token") as client:
        assert (await client.status("copy")).tasks["relay"].worker == "r1"
        guests = {worker.name: worker.allow for worker in await client.workers() if worker.guest}
    assert guests == {"r1": ("relay",)}


async def test_three_sites_share_a_file_through_a_rented_relay(machines):
    _install, cluster, up, pipeline, submit = guide("three-sites")
    laptop, *_ = machines.add("laptop", "office", "lab", "home", "rented")
    (machines.folder("/srv/results") / "run-1.dat").write_bytes(data := os.urandom(10**6))
    copies = [machines.folder(each) / "run-1.dat" for each in ("/srv/incoming", "/srv/copies")]
    laptop.save(cluster, pipeline)

    assert re.findall(r"^\S+ +(up|down) ", await laptop.run(up), re.MULTILINE) == ["up"] * 4
    await laptop.run(submit)

    assert [copy.read_bytes() for copy in copies] == [data, data]
    async with machines.client(laptop.home / TOKEN_OF_UP) as client:
        assert relays_used(await client.status("share"), "to-home") == {"rented"}
        assert [worker.name for worker in await client.workers() if worker.guest] == ["rented"]


@needs("ip", "sysctl")
@pytest.mark.skipif(bool(why_no_delay_line()), reason=str(why_no_delay_line()))
@pytest.mark.slow
async def test_a_van_sends_by_two_uplinks_and_spares_the_third(machines, tmp_path):
    token, routes, settings, worker, look, pipeline, submit = guide("uplinks")
    devices = "eth0", "eth1", "wwan0"
    network = scenario_of(
        tmp_path, uplinks=[{"worker": "van", "device": each, "rate": "2MB/s"} for each in devices]
    )
    (machines.folder("/srv/camera") / "day-1.mov").write_bytes(data := os.urandom(12 * 10**6))
    copy = machines.folder("/srv/incoming") / "day-1.mov"

    async with KernelBed(tmp_path, {"van": {}, "office": {}}, network) as bed:
        await bed.workers["van"].stop()
        van, host = machines["van"], bed.links.hosts["van"]
        await host.namespace.batch("ip", [f"rule del lookup {n}" for n in (1, 2, 3)])
        await host.run("sh", "-c", "echo 1 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
        van.launcher, machines.addresses["7410"] = host.namespace.launcher, COORDINATOR
        (machines["office"].home / "token").write_text(bed.token)
        van.save(settings, pipeline)

        await van.run(token)
        await van.run(routes)
        await van.run(worker)
        listed = re.findall(r"^van +(\w+) +up ", await van.run(look), re.MULTILINE)
        shown = await van.run(submit)
        sent = [bed.traffic("van", each).sent / len(data) for each in devices]
        await machines.daemons[-1].stop()

    assert copy.read_bytes() == data
    assert listed == list(devices)
    assert set(re.findall(r"direct on (\w+)", shown)) == set(devices[:2]), shown
    assert min(sent[:2]) > 0.25 > 0.01 > sent[2]


@needs("openssl", "zstd")
@pytest.mark.slow
async def test_a_nightly_backup_is_made_and_restored(machines):
    _install, passphrase, *files, schedule, restore_script, restore = guide("backup")
    office, _ = machines.add("office", "vault")
    original, vault = machines.folder("/srv/data") / "accounts", machines.folder("/backup")
    original.write_bytes(b"yesterday's")
    office.save(*files, restore_script)
    await office.run(passphrase)
    await office.run(schedule)
    assert list(vault.iterdir())

    # By night the daemons have gone, as after a reboot.
    await office.run("streamgrid down")
    original.write_bytes(data := os.urandom(3 * 10**6))
    office.new_shell()
    nightly = (office.home / "crontab").read_text().removeprefix("30 2 * * * ")
    assert await office.run(nightly) == ""
    assert '"digest"' in (office.home / "backup.log").read_text()
    assert all(data[1000:1032] not in sealed.read_bytes() for sealed in vault.iterdir())

    await office.run(restore)
    assert (office.home / "restored/accounts").read_bytes() == data


@pytest.mark.slow
async def test_a_log_is_shipped_through_a_rotation_and_a_stop(machines, eventually):
    _install, cluster, up, pipeline, submit, change, end = guide("logs")
    stop, resume = change.splitlines()
    archive, _ = machines.add("archive", "web")
    log, shipped = machines.folder("/var/log/nginx") / "access.log", machines.folder("/srv/logs")
    log.write_text("one\n")
    archive.save(cluster, pipeline)

    async def has_taken(line):
        await eventually(lambda: any(line in staged(file) for file in shipped.rglob("*")))

    def staged(file):
        with suppress(OSError):
            return file.read_bytes()
        return b""

    await archive.run(up)
    await archive.run(submit)
    await has_taken(b"one")
    await archive.run(stop)
    log.write_text("one\ntwo\n")
    log.rename(f"{log}.1")
    log.write_text("three\n")
    await archive.run(resume)
    await has_taken(b"three")
    await archive.run(end)

    assert lines_in(shipped) == ["one", "two", "three"]


@pytest.mark.slow
async def test_a_folder_and_a_stream_are_piped(machines):
    on_office, pipes, compressed, make_token, on_relay, relayed = guide("pipe")
    office, home, relay = machines.add("office", "home", "relay")
    backup = machines.folder("/backup")
    await home.run("mkdir photos notes; head -c 1000000 /dev/urandom | tee photos/cat > notes/dog")

    await office.run(on_office)
    await home.run(pipes)

    assert sha256(backup / "photos/cat") == sha256(home.home / "photos/cat")
    with tarfile.open(backup / "notes.tar") as notes:
        assert notes.extractfile("notes/dog").read() == (home.home / "notes/dog").read_bytes()

    if shutil.which("zstd"):
        await home.run(compressed)
        assert sha256(backup / "notes/dog") == sha256(home.home / "notes/dog")

    shutil.rmtree(backup / "photos")
    await office.run(make_token)
    await relay.run(on_relay)
    await home.run(relayed)
    assert sha256(backup / "photos/cat") == sha256(home.home / "photos/cat")


@pytest.mark.slow
async def test_a_folder_is_synced_over_ssh_and_by_the_nightly_unit(machines):
    first, restore, dry_run, _, make_token, install, _ = guide("sync")
    office, vault = machines.add("office", "vault")
    backup, files = machines.folder("/backup"), {"2026": {"cat.jpg": os.urandom(10**5)}}
    make(office.home / "photos", files)
    office.env["STREAMGRID_SSH_PORTS"] = "none"

    await office.run(first + restore)
    assert snapshot(office.home / "restored") == snapshot(office.home / "photos")
    make(backup / "photos", {"old": b""})
    assert "delete old" in await office.run(dry_run)

    make(machines.folder("/srv/data"), files)
    await vault.run("streamgrid token > token")
    await vault.run(
        "streamgrid coordinator --listen vault.example:7410 --token-file token\n"
        "streamgrid worker --name vault --coordinator vault.example:7410 --token-file token"
    )
    await vault.run(make_token)
    await office.run(install.split("\n", 1)[1])
    unit = (office.home / "etc/systemd/system/streamgrid-sync.service").read_text()
    command = re.search("^ExecStart=(.*)", unit.replace("\\\n", ""), re.MULTILINE)[1]
    await office.run(command.replace("%d/token", str(vault.home / "sync.token")))
    assert contents(backup / "office") == files


async def test_records_are_counted(machines):
    make_log, pipeline, run, shown = guide("counting-records")
    here = machines["here"]
    here.save(pipeline)
    await here.run(make_log)
    assert (await here.run(run)).replace("\r\n", "\n").endswith(shown)


@pytest.mark.slow
async def test_a_task_is_written_run_and_checked(machines):
    task, pipeline, check, run = guide("writing-a-task")
    here = machines["here"]
    here.save(task, pipeline, check)
    assert re.findall(r'"id": ?(\d)', await here.run(run)) == ["1", "2", "3"]

    here.save(task.replace('ctx.state.setdefault("seen", set())', "set()"))
    with pytest.raises(AssertionError, match="differs after a move"):
        await here.run("python check_dedupe.py")


@needs("ffmpeg", "ffprobe")
@pytest.mark.slow
async def test_a_video_is_transcoded(machines):
    run, _mp4_sink = guide("video")
    here = machines["here"]
    film = footage.generate(here.home / "film.mp4", 2, "320x180", *footage.H264)
    await here.run(run)
    assert len(footage.frame_times(here.home / "small.ts")) == len(footage.frame_times(film))


@pytest.mark.slow
async def test_many_machines_are_started_given_a_new_token_and_stopped(machines):
    _install, cluster, up, down = guide("many-machines", "Over SSH")
    (rotate,) = guide("operations", "A cluster that `up` started")
    laptop, *_ = machines.add("laptop", "hub", "node-1", "node-2", "node-3")
    laptop.save(cluster)
    token, nodes = laptop.home / TOKEN_OF_UP, {f"node-{n}": "up" for n in (1, 2, 3)}

    assert re.findall(r"^(\S+) +up ", await laptop.run(up), re.MULTILINE) == list(nodes)

    old_token = shutil.copy(token, laptop.home / "old")
    await laptop.run(rotate)
    await machines.workers_become(token, **nodes)
    await assert_refused(machines, old_token)

    await laptop.run(down)
    await assert_refused(machines, token, "cannot reach")


async def assert_refused(machines, token_file, cause="token"):
    with pytest.raises(ConnectError, match=cause):
        async with machines.client(token_file) as client:
            await client.workers()


RUNNING_JOB = """# copy.yaml
tasks:
  read: {uses: file.read, with: {path: /srv/in/log, format: lines, follow: true}, worker: lab}
  relay: {uses: relay, inputs: [read], labels: {role: relay}}
  write:
    uses: file.write
    with: {path: "/srv/out/{period:%Y}/x-{seq}.gz", format: lines, roll: {period: 1s}}
    inputs: [relay]
    worker: lab
"""


@pytest.mark.slow
async def test_a_job_runs_on_through_every_routine_operation(machines, eventually):
    office, lab, rented, spare, hub = machines.add("office", "lab", "rented", "spare", "hub")
    token = office.home / "etc/streamgrid/token"
    log, out = machines.folder("/srv/in") / "log", machines.folder("/srv/out")
    sent = []

    async def job_still_flows():
        sent.append(f"line-{len(sent)}")
        with log.open("a") as file:
            print(sent[-1], file=file)
        await eventually(lambda: len(lines_in(out)) >= len(sent))
        assert lines_in(out) == sent

    _install, units, coordinator, settings, worker, shell = guide(
        "operations", "Keep the daemons running"
    )
    behind_nat = re.sub("listen: .*", "no_listen: true", settings)
    for machine in (office, lab, rented, spare, hub):
        await machine.run(units)
    await office.run(coordinator)
    rented.save(settings)
    lab.save(re.sub("(labels|allow): .*", "", behind_nat).replace("rented", "lab"))
    await asyncio.gather(rented.run(worker), lab.run(worker), office.run(shell))
    old_id = (await machines.workers_become(token, lab="up", rented="up"))["rented"].guest
    office.save(RUNNING_JOB)
    await office.run("streamgrid submit copy.yaml")
    await job_still_flows()

    (look,) = guide("operations", "See what is wrong")
    assert "job copy" in await office.run(look)

    find_id, replace_token = guide("operations", "Rotate a worker token")
    (revoke,) = guide("operations", "Revoke a worker token")
    await rented.run("cp /etc/streamgrid/token old.token")
    assert old_id in await office.run(find_id)
    await office.run(replace_token)
    await office.run(revoke.replace("w0123456789ab", old_id))
    assert (await machines.workers_become(token, rented="up"))["rented"].guest != old_id
    with pytest.raises(AssertionError, match="has been revoked"):
        await rented.run(
            "streamgrid worker --name rented --token-file old.token "
            "--coordinator office.example:7410"
        )
    await job_still_flows()

    old_token = shutil.copy(token, office.home / "old.token")
    await office.run(*guide("operations", "Rotate the cluster's token"))
    await machines.workers_become(token, lab="up", rented="up")
    await assert_refused(machines, old_token)
    await job_still_flows()

    stop, _install, start = guide("operations", "Upgrade")
    await office.run(stop)
    await office.run(start)
    await job_still_flows()

    spare.save(settings.replace("rented", "spare").replace("7411", "7412"))
    await office.run("scp -p /etc/streamgrid/token spare:/etc/streamgrid/token")
    await spare.run(worker)
    await machines.workers_become(token, spare="up")
    await office.run(*guide("operations", "Retire a worker"))
    assert "rented" not in await machines.workers_become(token, lab="up")
    await job_still_flows()

    await office.run(*guide("operations", "Move the coordinator"))
    await machines.workers_become(token, lab="up", spare="up")
    assert (hub.home / "run/streamgrid-coordinator/pid").exists()
    await job_still_flows()
