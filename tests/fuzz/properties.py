"""What holds for any bytes at all. Hypothesis and atheris both start from the samples here."""

import tempfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import cycle, permutations
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from streamgrid import tasks
from streamgrid.errors import ConfigError, ProtocolError
from streamgrid.pipeline import admission, loader
from streamgrid.protocol import messages, relaying, value_codec
from streamgrid.protocol.client_messages import Submit
from streamgrid.protocol.frames import (
    HEADER,
    MAX_PAYLOAD,
    MAX_PIECE,
    Frame,
    FrameAssembler,
    FrameParser,
    Kind,
)
from streamgrid.protocol.paths import Path as NetworkPath
from streamgrid.protocol.paths import Ticket, Uplink
from streamgrid.protocol.preamble import ANSWER_SIZE, Preamble, PreambleAnswer, route_to, tag
from streamgrid.runner.state.keyed.blocks import Block, BlockReader, Op, pack_list
from streamgrid.runner.state.keyed.changes import Capture
from streamgrid.runner.state.keyed.store import KeyedStore
from streamgrid.scheduling import registry as schedulers
from tests.fuzz.bond_script import STEP, Action, bond_holds


def frames_hold(data):
    """However a stream is cut, it gives the frames that encode it, up to the first bad header."""
    _check_framing(data, _parse, MAX_PIECE)
    _check_framing(data, _assemble, MAX_PAYLOAD)


def _check_framing(data, parse, largest):
    frames, refused = parse(data, [len(data)])
    cuts = [1 + byte * len(data) // 256 for byte in data[-4:]]
    assert parse(data, [1, HEADER.size, len(data) // 8 + 1, *cuts]) == (frames, refused)
    encoded = b"".join(frame.header + frame.payload for frame in frames)
    assert data.startswith(encoded)
    if len(rest := data[len(encoded) :]) < HEADER.size:
        assert not refused
    else:
        kind, _, length, _ = HEADER.unpack_from(rest)
        assert refused == (kind not in set(Kind) or length > largest)
        assert refused or len(rest) < HEADER.size + length


def messages_hold(data):
    """Bytes are refused, or they are a message that can travel on. A path can serve as a key."""
    try:
        message = messages.decode(data)
    except ProtocolError:
        return
    again = messages.decode(messages.encode(message))
    assert type(again) is type(message)
    if isinstance(message, messages.JoinBond):
        assert again.path in {message.path}


def relaying_holds(data):
    """Before TLS, a claim leads only where its ticket does, and a refusal is one plain line."""
    assert relaying.cause_in(data[: relaying.VERDICT_SIZE]).isprintable()
    with suppress(ProtocolError):
        answer = data[:ANSWER_SIZE].ljust(ANSWER_SIZE, b"\0")
        assert PreambleAnswer.unpack(answer).pack() == answer
    with suppress(ProtocolError):
        claim = relaying.Claim.unpack(data[: relaying.CLAIM_SIZE].ljust(relaying.CLAIM_SIZE, b"\0"))
        assert relaying.Claim.unpack(claim.signed(_TICKET.secret, b"")) == claim
        if relaying.covers(_TICKET, claim.preamble):
            origin, target, route, _ = claim.preamble
            assert (origin, target) in permutations([tag("a"), tag("b")])
            assert route[:5] == tag(_TICKET.job)[:5]  # the rest names a runner


def values_hold(data):
    """Bytes are refused, or they are a value that can travel on unchanged."""
    try:
        value = value_codec.decode(data)
    except ProtocolError:
        return
    try:
        encoded = value_codec.encode(value)
    except value_codec.UnencodableError as error:
        if "nested more than" in str(error):  # decoding allows more levels than encoding
            return
        raise
    again = value_codec.decode(encoded)
    assert type(again) is type(value)
    assert sorted(value_codec.encode(again)) == sorted(encoded)  # a set may come in another order


def blocks_hold(data):
    """However they are cut, bytes are refused or they are tables that can be saved again."""
    store = _read_blocks(data, len(data))
    assert (store is None) == (_read_blocks(data, 7) is None)
    if store is None:
        return
    with suppress(value_codec.UnencodableError):  # decoding allows more levels than encoding
        again = _read_blocks(stream := _stream_of(store), len(stream))
        assert again.tables.keys() == store.tables.keys()
        assert again.entries == store.entries


def _read_blocks(data, step):
    reader = BlockReader(store := KeyedStore())
    try:
        for at in range(0, len(data), step or 1):
            reader.feed(data[at : at + step])
        reader.finish()
    except ProtocolError:
        return None
    return store


def _stream_of(store):
    return b"".join(block for block, _ in Capture.of_all(store).blocks())


def _framed(*blocks):
    return b"".join(block.pack() for block in blocks)


def pipelines_hold(data):
    """A file is refused by name, or it is a job that a coordinator would be sent and would take."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fuzzed.yaml")
        path.write_bytes(data)
        try:
            spec = loader.load(path, _BUILT_IN, local=len(data) % 2 == 0, variables={"A": "a"}).spec
        except ConfigError as error:
            if str(error).startswith(str(path)):
                return
            raise
    admission.admit("id", spec, None)
    assert messages.decode(messages.encode(Submit("id", spec))).spec == spec
    schedulers.create(spec.scheduler)
    for task in spec.tasks.values():
        assert isinstance(value_codec.decode(task.options), dict)


def _parse(data, read_sizes):
    parser, frames, at, sizes = FrameParser(), [], 0, cycle(read_sizes)
    try:
        while at < len(data):
            buffer = parser.buffer()
            assert 0 < len(buffer) <= HEADER.size + MAX_PIECE
            piece = data[at : at + min(next(sizes), len(buffer))]
            buffer[: len(piece)] = piece
            at += len(piece)
            for frame in parser.advance(len(piece)):
                frames.append(frame)
    except ProtocolError:
        return frames, True
    return frames, False


def _assemble(data, piece_sizes):
    assembler, frames, at, sizes = FrameAssembler(), [], 0, cycle(piece_sizes)
    try:
        while piece := data[at : at + next(sizes)]:
            at += len(piece)
            for frame in assembler.feed(piece):
                frames.append(frame)
    except ProtocolError:
        return frames, True
    return frames, False


def _without_imports(find):
    """`uses: module:name` runs that module, and a fuzzer must not pick which."""

    def guarded(uses):
        if ":" in uses:
            raise ConfigError("only built-ins are fuzzed")
        return find(uses)

    return guarded


_BUILT_IN = loader.Registry(
    _without_imports(tasks.find), _without_imports(schedulers.options_of), schedulers.DEFAULT
)

_STREAMS = [
    [Frame(kind, number, b"ab" * number) for number, kind in enumerate(Kind)],
    [Frame(Kind.PING), Frame(Kind.BYTES, 1, bytes(17_000)), Frame(Kind.END, 2)],
]
_EXCHANGES = [
    [
        *((Action.CONNECT, path, 0, 0) for path in range(4)),
        (Action.WRITE, 0, 60_000, 0),
        *[(Action.WAIT, 0, 300, 0), (Action.RECEIPT, 0, 9000, 0), (Action.RECEIPT, 1, 99, 0)] * 8,
        (Action.RESET, 0, 0, 0),
        (Action.WAIT, 0, 40_000, 0),
    ],
    [
        *((Action.CONNECT, path, 1, 0) for path in range(2)),
        *((Action.PIECE, start % 2, start, 700) for start in (2001, 500, 900, 0, 1501, 0)),
        (Action.WIDTH, 0, 4, 0),
        (Action.WAIT, 0, 500, 0),
    ],
]
_UPLINK = Uplink("lte", metered=True, addresses=("b:1",))
_MESSAGES = [
    messages.JoinBond("one", "", NetworkPath("b:1", "r", Uplink("fibre"), _UPLINK)),
    messages.BondJoined("other", _UPLINK),
    messages.Refused("no"),
    messages.Attach("read", "write", 1, 2),
    messages.StoreState("job", "read", 1, 2, 3),
]
_TICKET = Ticket("job", "r", ("r:1",), {"a": (), "b": ("b:1",)}, b"secret")
_CLAIM = relaying.Claim(Preamble(tag("a"), tag("b"), route_to("job", 0)), False, relaying.ANY)
_VALUES = [
    {"a": [None, True, -1, 1.5, b"b"], (1, "c"): 2**70},
    [{1, 2}, frozenset("a"), bytearray(b"a"), 1j, Decimal("1.5"), Fraction(2**70, 3)],
    [date(2024, 2, 29), time(1, 2), datetime(2024, 1, 1, tzinfo=UTC), timedelta(1)],
    [deque([1], 2), Counter("aab"), OrderedDict(a=1), defaultdict(list, a=[])],
    [UUID(int=1), Path("/a")],
]
_CHAINS = [
    _framed(
        Block(Op.BEGIN, "state", False),
        Block(
            Op.WRITE, "state", False, pack_list(["a", 1, (2, "b")]), pack_list([1.5, None, b"c"])
        ),
        Block(Op.REMOVE, "state", False, pack_list([1])),
    ),
    _framed(
        Block(Op.BEGIN, "groups", True),
        Block(
            Op.WRITE,
            "groups",
            True,
            pack_list([(60, "a"), (120.5, "b")]),
            pack_list([1, 2]),
            {"sum": pack_list([None, 7])},
        ),
        Block(Op.REMOVE, "groups", True, pack_list([(60, "a")])),
    ),
]
_PIPELINES = [
    b"""name: copy
scheduler: {uses: paper, with: {window: 10s}}
tasks:
  read: {uses: file.read, with: {path: "/${A}/${B:-b}"}, worker: a}
  zip: &hop
    uses: compress
    inputs: [read]
    with: {codec: gzip, level: 0x3}
    labels: {role: "re\\u006cay", v: 1.10}
  again: {<<: *hop, inputs: [zip]}
  write: {uses: file.write, inputs: [again], with: {path: /out}, worker: b}
""",
    b"""%YAML 1.2
---
scheduler: adaptive
tasks:
  a: {uses: file.read, with: {path: !!str /in}, worker: !!null ''}
  ? b
  : uses: >-
      file.read
    needs: {path: a} # a comment
  c:
    uses: 'checksum'
    inputs:
    - b
""",
]


class Target(NamedTuple):
    holds: Callable[[bytes], None]
    samples: list[bytes]
    words: list[bytes]
    """Pieces that mean something to the parser, and that chance would seldom produce."""


TARGETS = {
    "frames": Target(
        frames_hold,
        [b"".join(frame.header + frame.payload for frame in stream) for stream in _STREAMS],
        [
            HEADER.pack(Kind.BYTES, 0, length, 0)
            for length in (0, MAX_PIECE, MAX_PIECE + 1, MAX_PAYLOAD, MAX_PAYLOAD + 1)
        ],
    ),
    "bond": Target(
        bond_holds,
        [b"".join(STEP.pack(*step) for step in exchange) for exchange in _EXCHANGES],
        [STEP.pack(action, 1, number, number) for action in Action for number in (0, 2**16 - 1)],
    ),
    "messages": Target(
        messages_hold,
        [messages.encode(message) for message in _MESSAGES],
        [b"\xc0", b"\x90", b"\x80", b"\xa1\xff", b"\xcf" + b"\xff" * 8, b"\xdd\xff\xff\xff\xff"],
    ),
    "relaying": Target(
        relaying_holds,
        [_CLAIM.signed(b"", b""), PreambleAnswer.PROCEED.pack(), relaying.refusal("is draining")],
        [tag("a"), tag("b"), tag("job"), b"\x1b[2J", "\u2028".encode()],
    ),
    "values": Target(
        values_hold,
        [value_codec.encode(value) for value in _VALUES],
        [b"\x91", b"\xd6\xff\0\0\0\0", *(b"\xc7\0%c" % code for code in range(1, 22))],
    ),
    "blocks": Target(
        blocks_hold,
        _CHAINS,
        [b"\xc0", b"\xc3", b"\x90", b"\x80", b"\xa0", b"\xc4\x01\x90", bytes(8), b"\xff" * 8],
    ),
    "pipelines": Target(
        pipelines_hold,
        _PIPELINES,
        rb"""!!int !!float !!bool !!map !!seq !!merge !<a> %TAG &x *x *hop <<: ${ $${ [ { ~ 0o 0b _
        .inf .nan 1e999 "\ud800" "\U00110000" "\0" --- with: needs: inputs: labels:""".split(),
    ),
}
