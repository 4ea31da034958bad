"""The two ends of a peer's copy: `meter.py receive [HOST]` and `meter.py send SECONDS [HOST]`.

With a host the data crosses Multipath TCP, and without one it crosses standard input and output.
Each end writes a line of JSON to standard error: its checksum and, at the receiver, the arrivals.
"""

import json
import os
import random
import socket
import sys
import time
import zlib
from typing import BinaryIO

_MPTCP = 262
"""IPPROTO_MPTCP, which a Python that was built with old headers lacks."""
PORT = 5300
_BLOCK = 2**15


def send(sink: BinaryIO, seconds: float) -> dict[str, object]:
    pool, checksum, ends_at = os.urandom(2 * _BLOCK), 0, time.monotonic() + seconds
    while time.monotonic() < ends_at:
        start = random.randrange(_BLOCK)
        sink.write(block := pool[start : start + _BLOCK])
        checksum = zlib.crc32(block, checksum)
    sink.flush()
    return {"checksum": checksum}


def receive(source: BinaryIO) -> dict[str, object]:
    checksum, totals = 0, [(time.time(), 0)]
    while data := source.read1(2**20):
        checksum = zlib.crc32(data, checksum)
        totals.append((time.time(), totals[-1][1] + len(data)))
    return {"checksum": checksum, "totals": totals}


def open_end(sending: bool, host: str | None = None) -> BinaryIO:
    if not host:
        return sys.stdout.buffer if sending else sys.stdin.buffer
    end = socket.socket(proto=_MPTCP)
    if sending:
        end.connect((host, PORT))
        return end.makefile("wb")
    end.bind((host, PORT))
    end.listen()
    stream = end.accept()[0].makefile("rb")
    end.detach()  # further subflows can join only while the port listens
    return stream


if __name__ == "__main__":
    if sys.argv[1] == "send":
        report = send(open_end(True, *sys.argv[3:]), float(sys.argv[2]))
    else:
        report = receive(open_end(False, *sys.argv[2:]))
    print(json.dumps(report), file=sys.stderr)
