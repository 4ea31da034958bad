"""Puts the simulated operating system under the real code, for the length of one schedule."""

import asyncio
import errno
import os
import random
import secrets
import socket
import sqlite3
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import psutil

from streamgrid import child_process, state_dir
from streamgrid.coordinator import job_driver
from streamgrid.coordinator.scheduling import loop
from streamgrid.coordinator.storage import checkpoint_store
from streamgrid.errors import ConnectError
from streamgrid.protocol.messages import Credentials
from streamgrid.runner import __main__ as runner_main
from streamgrid.runner import cpu, reconciler
from streamgrid.runner.context import task_context
from streamgrid.runner.state import checkpoint_client
from streamgrid.scheduling import registry
from streamgrid.transport.channel import flow_control
from streamgrid.transport.net import addresses, devices
from streamgrid.transport.relay import forwarder
from streamgrid.transport.security import certificates, tls
from streamgrid.worker import cpu_load, pidfiles
from streamgrid.worker.uplinks import availability, control
from tests.simulation import sockets
from tests.simulation.ioloop import Thread
from tests.simulation.loop import here
from tests.simulation.network import LOOPBACK, Port
from tests.simulation.world import this_world

OVERDRAFT = 2**12

_SCALED = [
    # Buffers so small that a few records fill them.
    (flow_control, "MIN_WINDOW", 2**10),
    (task_context, "OVERDRAFT", OVERDRAFT),
    # Routine rounds are most of the work in a quiet second. Every timeout is the real one.
    (reconciler, "REPORT_EVERY", 0.8),
    (job_driver, "TICK", 1.0),
    (loop, "TICK", 1.0),
    (forwarder, "_TICK", 1.0),
    (availability, "_LOOK_EVERY", 1.0),
    (control, "TICKS", 4),
]


def install(world, patch):
    for module, name, value in _SCALED:
        patch.setattr(module, name, value)
    for original, stand_in in _stand_ins(world):
        for module, name in _importers(original):
            patch.setattr(module, name, stand_in)
    patch.setattr(
        checkpoint_client,
        "INLINE",
        world.random.choice([0, 200, checkpoint_client.INLINE, checkpoint_client.INLINE]),
    )
    patch.setattr(sqlite3, "connect", lambda path: world.disks[here().host].connect(path))
    patch.setattr(
        checkpoint_store, "sync_file", lambda _: world.disks[here().host].commit("a file")
    )
    patch.setattr(checkpoint_store, "sync_folder", checkpoint_store.sync_file)
    patch.setattr(pidfiles, "os", _but(os, killpg=lambda pid, _: world.processes[pid].kill()))
    patch.setattr(Path, "iterdir", lambda path: (path / name for name in sorted(os.listdir(path))))
    patch.setattr(certificates, "issue", lambda *_: Credentials("", "", b""))
    patch.setattr(certificates, "ticket_key", lambda _: b"")
    patch.setattr(cpu_load, "report", lambda _: asyncio.sleep(0))
    patch.setitem(registry.BUILTINS, "fickle", "tests.simulation.graphs:Fickle")
    patch.setattr(forwarder, "os", None)  # it then copies, as on a system that has no splice
    patch.setattr(forwarder._Pair, "__hash__", lambda _: 0)  # so that a set keeps one order
    _install_devices(world.network, patch)


def _install_devices(network, patch):
    def find_devices():
        now = network.loop.now
        return {
            device: availability.Device(1, now >= link.unplugged_until, (f"{host}.{device}",))
            for (host, device), link in network.uplinks.items()
            if host == here().host
        }

    def listen_beside(port, device):
        return sockets.Socket(network, Port(network, port.resource.address, device))

    def is_this_host(host):
        return host == LOOPBACK or host.partition(".")[0] == here().host

    for stand_in in (listen_beside, is_this_host):
        for module, name in _importers(getattr(devices, stand_in.__name__)):
            patch.setattr(module, name, stand_in)
    patch.setattr(availability, "find_devices", find_devices)
    patch.setattr(devices, "why_unbindable", lambda: None)
    patch.setattr(devices, "obstacle", lambda *_: None)
    patch.setattr(devices, "others_to", lambda _: [])
    patch.setattr(addresses, "_resolved", {})


def _stand_ins(world):
    loop, dice = world.loop, world.random
    clock = SimpleNamespace(
        time=lambda: 1.8e9 + loop.now + world.clock_errors[here() and here().host],
        monotonic=lambda: 1000 + loop.now,
        monotonic_ns=lambda: round((1000 + loop.now) * 1e9),
        process_time=lambda: 0.0,
    )

    def complain(error):
        loop.call_exception_handler({"message": "a runner's internal error", "exception": error})

    return [
        (time, clock),
        (random, dice),
        (
            secrets,
            SimpleNamespace(
                token_bytes=dice.randbytes, token_hex=lambda size: dice.randbytes(size).hex()
            ),
        ),
        (socket, sockets.Sockets(world.network)),
        (tls.Tls, sockets.Tls),
        (ThreadPoolExecutor, lambda *_, **__: Thread(loop)),
        (child_process.Child, Child),
        (state_dir.hold_state_dir, _hold),
        (cpu.CpuClock, lambda: SimpleNamespace(read=lambda: 0.0, queued=lambda: 0.0)),
        (psutil, _but(psutil, Process=lambda pid: _ProcessStatus(world.processes[pid]))),
        (traceback, _but(traceback, print_exception=complain)),
    ]


def _but(module, **replacements):
    return SimpleNamespace(**vars(module) | replacements)


@cache
def _importers(original):
    """Each global of the product that names `original`."""
    return [
        (module, name)
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("streamgrid.")
        for name, value in vars(module).items()
        if value is original
    ]


@contextmanager
def _hold(directory, *_):
    """Without the lock, which a simulated death would not release."""
    directory.mkdir(exist_ok=True)
    yield


class _ProcessStatus:
    def __init__(self, process):
        self._process = process

    def status(self):
        if not self._process.alive:
            return psutil.STATUS_ZOMBIE
        return psutil.STATUS_STOPPED if self._process.stopped else psutil.STATUS_RUNNING

    def create_time(self):
        return 0.0


async def _forward(*descriptors):
    with suppress(ConnectError):  # its daemon has gone
        await forwarder.serve(*descriptors)


_CHILDREN = {
    "streamgrid.runner": ("runner", runner_main.serve),
    forwarder.__name__: ("forwarder", _forward),
}


class Child:
    """A runner or a forwarder. Like the real one, it outlives its daemon by GRACE at most."""

    def __init__(self, name, serve, descriptors):
        world, daemon = this_world(), here()
        self._ended = asyncio.Event()

        async def main():
            await asyncio.sleep(world.random.uniform(0.01, 0.3))
            await serve(*inherited)

        self.pid = len(world.processes)
        self._process = process = world.start(daemon.host, name, main)
        inherited = [sock.dup(owner=process) for sock in descriptors]
        for sock in descriptors:
            sock.close()
        process.at_exit.append(self._ended.set)
        daemon.at_exit.append(
            lambda: world.loop.call_later(
                child_process.GRACE, process.kill, context=world.loop.kernel
            )
        )

    @classmethod
    async def start(cls, module, descriptors):
        if this_world().disks[here().host].is_full:  # a real one cannot unpack the job's files
            for sock in descriptors:
                sock.close()
            raise OSError(errno.ENOSPC, "no space left on device")
        return cls(*_CHILDREN[module], descriptors)

    async def read_output(self, on_line):
        await self._ended.wait()

    async def ended(self):
        await self._ended.wait()
        return "was killed by signal 9 (Killed)"

    async def kill(self):
        self._process.kill()
        await asyncio.sleep(0.001)
