"""A copy through a relay on loopback, beside a chain of three socats with TLS and 256K buffers.

Both are timed from the first byte in the output to the end, and start-up is reported apart.
The files are in memory where the system allows, so that the disk is not what is measured. Given
--dir on a disk, both outputs are synced within the time.
"""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.harness import main
from tests.testbed.cluster import RELAY, Bed, copy_through_relay, copy_via_relays
from tests.testbed.files import random_file, sha256


async def timed(output: Path, transfer: Awaitable[None]) -> tuple[float, float]:
    """Seconds until any file in the folder `output` holds a byte, and from then until the end."""
    began, running = time.monotonic(), asyncio.ensure_future(transfer)
    while not (running.done() or any(path.stat().st_size for path in output.iterdir())):
        await asyncio.sleep(0.002)
    flowing = time.monotonic()
    await running
    return flowing - began, time.monotonic() - flowing


async def with_streamgrid(bed: Bed, tasks: dict[str, Any]) -> None:
    status = await bed.client.wait(await bed.submit(tasks))
    assert status.state == "succeeded", status.error


async def with_socat(identity: Path, source: Path, copy: Path) -> None:
    tls = f"cert={identity},cafile={identity},min-version=TLS1.3"
    processes = []

    async def socat(*ends: str) -> None:
        processes.append(await asyncio.create_subprocess_exec("socat", "-u", "-b262144", *ends))

    onward = f"CREATE:{copy}"
    try:
        for _ in ("sink", "relay"):
            with socket.create_server(("127.0.0.1", 0)) as vacancy:
                port = vacancy.getsockname()[1]
            await socat(f"OPENSSL-LISTEN:{port},bind=127.0.0.1,reuseaddr,{tls}", onward)
            listener = psutil.Process(processes[-1].pid)
            while not any(each.status == "LISTEN" for each in listener.net_connections()):
                await asyncio.sleep(0.002)
            onward = f"OPENSSL:127.0.0.1:{port},commonname=bench,{tls}"
        await socat(f"OPEN:{source}", onward)
        assert await asyncio.gather(*(each.wait() for each in processes)) == [0, 0, 0]
        with copy.open("rb") as written:
            os.fsync(written)
    finally:
        for process in processes:
            if process.returncode is None:
                process.kill()


def make_identity(path: Path) -> Path:
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=bench -keyout - -out -"
    path.write_bytes(subprocess.run(request.split(), check=True, capture_output=True).stdout)
    return path


async def relay_task(options, folder, targets):
    await compare(options, folder, targets, copy_through_relay, (), 1)


async def blind_relay(options, folder, targets):
    """Neither end listens, so the relay is the only path."""
    await compare(options, folder, targets, copy_via_relays, ("a", "b"), 1.2)


async def compare(options, folder, targets, pipeline, shut_in, target):
    if not shutil.which("socat"):
        sys.exit("this benchmark needs socat; install it with your package manager")
    source = random_file(folder / "source", options.size)
    digest, identity = sha256(source), make_identity(folder / "identity.pem")
    (output := folder / "output").mkdir()
    copy = output / "copy"
    async with Bed(folder, {"a": {}, "r1": RELAY, "b": {}}, shut_in=shut_in) as bed:
        contenders = {
            "socat": lambda: with_socat(identity, source, copy),
            "streamgrid": lambda: with_streamgrid(bed, pipeline(source, copy)),
        }
        runs = {name: [] for name in contenders}
        for _ in range(options.runs):
            for name, transfer in contenders.items():
                runs[name].append(await timed(output, transfer()))
                assert sha256(copy) == digest
                copy.unlink()
    rates = {}
    for name, times in runs.items():
        each = sorted(options.size / seconds / 1e6 for _, seconds in times)
        rates[name] = median(each)
        start_up = median(start_up for start_up, _ in times)
        print(
            f"{name:>10}: median {rates[name]:.0f} MB/s ({each[0]:.0f} to {each[-1]:.0f}), "
            f"start-up {start_up:.2f} s"
        )
    ratio = rates["streamgrid"] / rates["socat"]
    targets.check(ratio >= target, f"{ratio:.2f} times socat's rate", f"at least {target}")


if __name__ == "__main__":
    memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    main([blind_relay, relay_task], __doc__, memory, size="1GiB", runs=9)
