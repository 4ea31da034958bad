"""A worker's uplinks: their settings, their states, their limits, and the choice for control."""

import asyncio
import sys
from unittest.mock import Mock

import pytest

from streamgrid.errors import ConfigError, ConnectError
from streamgrid.pipeline.yaml.document import Document
from streamgrid.protocol.paths import WHOLE_WORKER, Uplink
from streamgrid.transport.net import devices, rate_limit
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.worker.config import UplinkConfig, WorkerConfig
from streamgrid.worker.monthly_traffic import TrafficCount
from streamgrid.worker.uplinks import availability, line_checks
from streamgrid.worker.uplinks.availability import Device, Uplinks
from streamgrid.worker.uplinks.control import TICKS, Plan, Watch

FIBRE, DISH, LTE = Uplink("fibre"), Uplink("dish"), Uplink("lte", backup=True)


def parse(folder, text):
    (folder / "worker.yaml").write_text(text)
    return Document(folder / "worker.yaml").parse(WorkerConfig)


def test_settings(tmp_path):
    config = parse(tmp_path, "advertise: a:1\nuplinks: [eth0, {device: lte, monthly_budget: 1KB}]")
    lte = UplinkConfig(device="lte", monthly_budget=1000)
    assert (config.advertise, config.uplinks) == (("a:1",), (UplinkConfig(device="eth0"), lte))
    assert config.with_uplinks(["lte", "eth1"]).uplinks == (lte, UplinkConfig(device="eth1"))
    assert parse(tmp_path, "advertise: [a:1, b:2]").advertise == ("a:1", "b:2")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("uplinks: [eth0, eth0]", 'uplink "eth0" is named twice'),
        ("uplinks: [../eth0]", "cannot be a device's name"),
        ("uplinks: [{device: eth0, backp: true}]", 'did you mean "backup"'),
        ("uplinks: [{device: eth0, max_rate: 1}]", "at least 8KB/s"),
        ("advertise: [a:1, '0.0.0.0:1']", "no one can dial 0.0.0.0:1"),
        ("advertise: a", '"a" is not an address'),
    ],
)
def test_bad_settings(tmp_path, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse(tmp_path, text)


def test_a_platform_that_cannot_bind_says_so(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "only Linux" in devices.why_unbindable()


class Site:
    def __init__(self, folder, monkeypatch, text, port="0.0.0.0:7"):
        self.devices = {
            "eth0": Device(2, True, ("192.0.2.1", "2001:db8::1")),
            "wwan0": Device(3, True, ("198.51.100.1",)),
        }
        monkeypatch.setattr(availability, "find_devices", self.devices.copy)
        config = parse(folder, text)
        for each in (WHOLE_WORKER, *(uplink.device for uplink in config.uplinks)):
            rate_limit.reset(folder / "pace", None, each)
        self.count = TrafficCount(folder / "traffic.json", config)
        self.uplinks = Uplinks(config, self.count, RateLimiter(folder / "pace"), lambda: None)
        self.uplinks.start(Address.parse(port))

    def look(self):
        self.uplinks._look()
        return [each.device for each in self.uplinks.usable]


def test_each_change_is_logged_once(tmp_path, monkeypatch):
    monkeypatch.setattr(availability, "log", log := Mock())
    site = Site(tmp_path, monkeypatch, "uplinks: [{device: eth0, monthly_budget: 9}, wwan1]")
    assert site.look() == ["eth0"]
    site.devices["wwan1"] = Device(4, True, ())
    assert site.look() == site.look() == ["eth0"]
    site.devices["wwan1"] = Device(4, True, ("203.0.113.1",))
    assert site.look() == ["wwan1", "eth0"]
    site.count.add({"eth0": (4, 5)})
    assert site.look() == ["wwan1"]
    del site.devices["wwan1"]
    assert site.look() == site.look() == []
    assert [(*call.args, call.kwargs.get("cause")) for call in log.mock_calls] == [
        ("uplink up", None),
        (
            "uplink missing",
            'there is no device "wwan1"; this host has eth0, wwan0; did you mean "wwan0"?',
        ),
        ("uplink down", "it has no address"),
        ("uplink up", None),
        ("uplink spent", "it has used its monthly budget"),
        ("uplink missing", "the device has gone"),
    ]


@pytest.mark.parametrize(
    ("port", "stated", "of_eth0", "at_first", "without_eth0"),
    [
        ("0.0.0.0:7", "", "", ["192.0.2.1:7", "198.51.100.1:7"], ["198.51.100.1:7"]),
        (
            "[::]:7",
            "",
            "",
            ["192.0.2.1:7", "[2001:db8::1]:7", "198.51.100.1:7"],
            ["198.51.100.1:7"],
        ),
        ("0.0.0.0:7", "", "nat:9", ["nat:9", "198.51.100.1:7"], ["198.51.100.1:7"]),
        ("0.0.0.0:7", "192.0.2.1:9, nat:9", "", ["192.0.2.1:9", "nat:9"], ["nat:9"]),
        ("192.0.2.1:7", "", "", ["192.0.2.1:7"], []),
    ],
)
def test_advertised_addresses(tmp_path, monkeypatch, port, stated, of_eth0, at_first, without_eth0):
    uplinks = f"[{{device: wwan0, backup: true}}, {{device: eth0, advertise: [{of_eth0}]}}]"
    site = Site(tmp_path, monkeypatch, f"advertise: [{stated}]\nuplinks: {uplinks}", port)
    assert list(site.uplinks.addresses) == at_first
    del site.devices["eth0"]
    site.look()
    assert list(site.uplinks.addresses) == without_eth0


async def test_lines_are_checked_seldom_where_they_cost_and_a_dead_one_is_logged_once(
    tmp_path, monkeypatch
):
    site = Site(tmp_path, monkeypatch, "uplinks: [eth0, {device: wwan0, backup: true}]")
    checks = line_checks.LineChecks(Address("coordinator", 1), site.uplinks)
    now, dead, dialled = 0, set(), []

    async def connect(address, patience, device):
        dialled.append(device)
        if device in dead:
            raise TimeoutError
        return Mock()

    async def checked_in(seconds, control):
        nonlocal now
        dialled.clear()
        for _ in range(seconds):
            now += 1
            checks.tick(control, 6)
            await asyncio.sleep(0)
        return dialled

    monkeypatch.setattr(line_checks, "connect", connect)
    monkeypatch.setattr(line_checks, "time", Mock(time=lambda: now, monotonic=lambda: now))
    monkeypatch.setattr(availability, "log", log := Mock())
    assert await checked_in(1200, "eth0") == ["wwan0"] * 2
    dead.add("eth0")
    assert await checked_in(20, "wwan0") == ["eth0"] * 4
    assert site.uplinks.statuses(None)[0].error.startswith("no answer from the coordinator by eth0")
    assert await checked_in(1, "eth0") == ["wwan0"]
    assert [(call[0], *call.args) for call in log.mock_calls] == [
        ("warning", "uplink cannot reach the coordinator"),
        ("info", "uplink up"),
    ]


def test_an_uplinks_limits_hold_over_all_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(rate_limit, "device_of", lambda sock: sock)
    monkeypatch.setattr(rate_limit.time, "monotonic", lambda: 100.0)
    for device, rate in ((WHOLE_WORKER, None), ("fibre", None), ("lte", 10_000)):
        rate_limit.reset(tmp_path / "pace", rate, device)
    daemon, one, other = (RateLimiter(tmp_path / "pace") for _ in range(3))
    stream, checkpoint = one.of("lte"), other.for_coordinator().of("lte")
    assert stream.note_sent(10_000) == pytest.approx(1, abs=0.1)
    assert checkpoint.note_sent(10_000) == pytest.approx(2, abs=0.1)
    assert one.take_usage() == {WHOLE_WORKER: (10_000, 0), "lte": (10_000, 0)}
    assert (other.take_usage(), other.take_usage()) == ({"lte": (10_000, 0)}, {})

    daemon.set_spent("lte", True)
    for use in (lambda: stream.note_received(1), lambda: other.of("lte")):
        with pytest.raises(OSError, match="uplink lte has used its monthly budget"):
            use()
    assert one.of("fibre").note_sent(10**9) == 0


@pytest.mark.parametrize("silent", ["outward", "inward"])
def test_control_leaves_an_uplink_that_is_silent_either_way(silent):
    watch, usable = Watch("fibre"), [FIBRE, DISH, LTE]
    plans = [watch.tick((n, 0) if silent == "inward" else (0, n), usable) for n in range(3 * TICKS)]
    assert plans[TICKS] == Plan((), is_urgent=False)
    assert plans[round(1.5 * TICKS)].is_urgent == (silent == "outward")
    assert plans[-1] == Plan((("dish",), ("lte",), ("fibre",)), is_urgent=True)
    assert watch.tick((100, 100), usable) == Plan((), is_urgent=False)


def test_control_returns_to_a_cheaper_uplink_and_never_stays_on_a_spent_one():
    watch = Watch("lte")
    assert watch.tick((1, 1), [FIBRE, DISH, LTE]) == Plan((("fibre", "dish"),), is_urgent=False)
    assert watch.tick((2, 2), [DISH]) == Plan((("dish",),), is_urgent=True)
    with pytest.raises(ConnectError, match="lte can no longer be used"):
        [watch.tick((n, n), []) for n in range(3 * TICKS)]
