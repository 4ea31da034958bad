"""The ends of a live stream: `ends.py play FILE CUE RATE CHUNK [PORT]` and `ends.py record FILE`.

The player begins at the time that appears in CUE, and sends to standard output or to a UDP port on
loopback. The recorder also writes FILE.times, which has the time and the total after each read.
All namespaces share the monotonic clock.
"""

import socket
import sys
import time
from pathlib import Path

_SHORTEST_SLEEP = 0.004


def play(source: str, cue: str, rate: str, chunk: str, port: str | None = None) -> None:
    while not Path(cue).exists():
        time.sleep(0.02)
    began, sent = float(Path(cue).read_text()), 0
    with open(source, "rb") as file, socket.socket(type=socket.SOCK_DGRAM) as udp:
        while data := file.read(int(chunk)):
            sent += len(data)
            if (wait := began + sent / float(rate) - time.monotonic()) > 0:
                sys.stdout.buffer.flush()
                time.sleep(max(wait, _SHORTEST_SLEEP))
            if port:
                udp.sendto(data, ("127.0.0.1", int(port)))
            else:
                sys.stdout.buffer.write(data)


def record(copy: str) -> None:
    with open(copy, "wb") as file, open(f"{copy}.times", "w") as times:
        while data := sys.stdin.buffer.read1(2**20):
            now = time.monotonic()
            file.write(data)
            print(now, file.tell(), file=times)


if __name__ == "__main__":
    {"play": play, "record": record}[sys.argv[1]](*sys.argv[2:])
