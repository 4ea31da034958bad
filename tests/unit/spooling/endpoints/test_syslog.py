"""What `syslog.listen` makes of real senders, and of awkward messages."""

import shutil
import socket
import subprocess
import sys
import time
from datetime import datetime

import pytest

from streamgrid.spooling.endpoints import syslog
from streamgrid.spooling.endpoints.syslog import SyslogMessages
from tests.testbed.listening import free_port, listening

RSYSLOGD = shutil.which("rsyslogd") or shutil.which("/usr/sbin/rsyslogd")
FORWARDING = """
global(workDirectory="{folder}")
module(load="imfile")
input(type="imfile" file="{folder}/app.log" tag="app:" ruleset="out")
ruleset(name="out") {{
  action(type="omfwd" target="127.0.0.1" port="{port}" protocol="udp")
  action(type="omfwd" target="127.0.0.1" port="{port}" protocol="tcp")
  action(type="omfwd" target="127.0.0.1" port="{port}" protocol="tcp"
         TCP_Framing="octet-counted" template="RSYSLOG_SyslogProtocol23Format")
}}
"""


@pytest.fixture
def address():
    return "127.0.0.1", free_port()


@pytest.fixture
def task(address, tmp_path, monkeypatch):
    monkeypatch.setattr(syslog, "_COUNT_EVERY", 0.02)
    with listening(SyslogMessages(*address, "both"), tmp_path / "spool") as task:
        yield task


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("logger"), reason="needs logger")
@pytest.mark.parametrize("way", ["--udp", "--tcp", "--tcp --octet-count"])
@pytest.mark.parametrize(("rfc", "start"), [("--rfc3164", "<155>"), ("--rfc5424", "<155>1 ")])
def test_logger(task, address, way, rfc, start):
    flags = f"-n {address[0]} -P {address[1]} {way} {rfc} -p local3.err -t app"
    began = time.time()
    subprocess.run(["logger", *flags.split()], input="one\ntwö\n".encode(), check=True)
    for record, text in zip(task.take(2), (" one", " twö"), strict=True):
        assert record["line"].startswith(start)
        assert record["line"].endswith(text)
        assert record["sender"] == "127.0.0.1"
        assert began <= datetime.fromisoformat(record["received_at"]).timestamp() <= time.time()


@pytest.mark.skipif(not RSYSLOGD, reason="needs rsyslogd")
def test_rsyslog(task, address, write, tmp_path):
    write("app.log", "".join(f"message {number}\n" for number in range(20)))
    config = write("rsyslog.conf", FORWARDING.format(folder=tmp_path, port=address[1]))
    with subprocess.Popen([RSYSLOGD, "-n", "-f", config, "-i", tmp_path / "pid"]) as daemon:
        try:
            records = task.take(60)
        finally:
            daemon.kill()
    numbers = [int(record["line"].rpartition(" message ")[2]) for record in records]
    assert sorted(numbers) == sorted([*range(20)] * 3)


def test_a_datagram_is_one_record_whatever_it_holds(task, address):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for message in (b"<1>a\nb\r\n", b"", b"<1>caf\xe9\0", b"x" * 9000):
            sender.sendto(message, address)
    assert [each["line"] for each in task.take(3)] == ["<1>a#012b", "<1>caf\\xe9", "x" * 9000]


def test_an_oversized_message_is_left_out_with_a_warning(task, address):
    with socket.create_connection(address) as sender:
        sender.sendall(b"2000003 <1>" + b"x" * 2_000_000 + b"7 <1>next")
        assert [each["line"] for each in task.take(1)] == ["<1>next"]
    assert "left out a line of over" in task.warnings[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts them")
def test_every_datagram_is_either_taken_or_counted(address, tmp_path, monkeypatch):
    def accounted_for():
        counts = [int(each.split()[4]) for each in task.warnings if "dropped" in each]
        return counts and counts[-1] + task.data.count(b"\n") == 900

    monkeypatch.setattr(syslog, "_RECEIVE_BUFFER", 4096)
    monkeypatch.setattr(syslog, "_COUNT_EVERY", 0.02)
    with (
        listening(SyslogMessages(*address, "udp"), tmp_path / "spool") as task,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
    ):
        with task.stream.changed:  # which holds up the spool
            for _ in range(900):
                sender.sendto(b"<1>message", address)
        task.until(accounted_for)
        assert 0 < len(task.records) < 900


def test_a_port_that_is_taken_is_named(address, tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as holder:
        holder.bind(address)
        with listening(SyslogMessages(*address, "both"), tmp_path / "spool") as task:
            task.until(lambda: task.failure)
    assert task.failure.endswith(f":{address[1]} for UDP: address already in use")
