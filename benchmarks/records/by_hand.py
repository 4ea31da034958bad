"""The two jobs on blocks of Structs, as fast as we can make them. Run, it is the plain loop."""

import sys
from collections import defaultdict
from pathlib import Path

import msgspec

BLOCK = 2**20


class Request(msgspec.Struct, gc=False):
    ts: float
    host: str
    level: str
    status: int
    bytes: int
    path: str
    kb: float = 0.0


class Transfer(msgspec.Struct, gc=False):
    host: str
    bytes: int


_requests = msgspec.json.Decoder(Request).decode_lines
_transfers = msgspec.json.Decoder(Transfer).decode_lines
encode_lines = msgspec.json.Encoder().encode_lines


def blocks(path):
    with open(path, "rb") as file:
        while block := file.read(BLOCK):
            yield block + file.readline()


def add_kb(request):
    request.kb = request.bytes / 1024
    return request


def errors(block):
    return encode_lines([add_kb(each) for each in _requests(block) if each.status >= 400])


def errors_in(some_blocks):
    return [each for block in some_blocks for each in _requests(block) if each.status >= 400]


def transfers_in(some_blocks):
    return [(each.host, each.bytes) for block in some_blocks for each in _transfers(block)]


def totals(some_blocks):
    sums = defaultdict(int)
    for block in some_blocks:
        for each in _transfers(block):
            sums[each.host] += each.bytes
    return sums


def as_line(total):
    return encode_lines([Transfer(*total)])


if __name__ == "__main__":
    job, source, output = sys.argv[1:]
    every = (block for path in Path(source).iterdir() for block in blocks(path))
    with open(f"{output}/out.jsonl", "wb") as out:
        out.writelines(map(errors, every) if job == "A" else map(as_line, totals(every).items()))
