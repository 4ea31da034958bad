"""The value codec: state, records, options and results come back with the type they went in.

Plain values are plain msgpack. Any other is an array that opens with an empty extension, whose
code names the type, followed by the parts that rebuild it. Types are matched exactly, so a
subclass is refused rather than quietly turned into its base. Codes are a stored format: never
reuse one.
"""

import gc
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath
from typing import Any, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgpack
import msgspec

from streamgrid.errors import ProtocolError, StreamgridError
from streamgrid.records import number_spelling

T = TypeVar("T")

MAX_DEPTH = 100
MAX_FRACTION_BITS = 2**18
"""Building a fraction reduces it, which takes time by the square of its length."""


class UnencodableError(StreamgridError):
    """A value that cannot travel between workers."""


class _Type(NamedTuple):
    code: int
    split: Callable[[Any], Iterable[Any]]
    build: Callable[..., Any]


class _RefusedError(Exception):
    def __init__(self, what: str) -> None:
        self.what = what
        self.path: list[str] = []


_FACTORIES = {
    kind.__name__: kind for kind in (int, float, str, bytes, list, dict, set, Counter, deque)
}


def _split_defaultdict(value: defaultdict[Any, Any]) -> tuple[str, dict[Any, Any]]:
    if value.default_factory not in _FACTORIES.values():
        raise _RefusedError("a defaultdict whose factory is not a built-in type")
    return getattr(value.default_factory, "__name__", ""), dict(value)


def _build_defaultdict(factory: object, items: object) -> defaultdict[Any, Any]:
    return defaultdict(_FACTORIES[_exactly(str, factory)], _exactly(dict, items))


def _split_time(value: time | datetime) -> tuple[Any, ...]:
    return value.hour, value.minute, value.second, value.microsecond, value.tzinfo, value.fold


def _split_timezone(value: timezone) -> tuple[Any, ...]:
    offset, name = value.utcoffset(None), value.tzname(None)
    return (offset,) if name == timezone(offset).tzname(None) else (offset, name)


def _split_zone(value: ZoneInfo) -> tuple[str]:
    if not value.key:
        raise _RefusedError("a ZoneInfo without a key")
    return (value.key,)


def _split_fraction(value: Fraction) -> tuple[int, int]:
    if _too_long(*value.as_integer_ratio()):
        raise _RefusedError(f"a Fraction with a term of more than {MAX_FRACTION_BITS} bits")
    return value.as_integer_ratio()


def _build_fraction(top: object, bottom: object) -> Fraction:
    terms = _exactly(int, top), _exactly(int, bottom)
    if _too_long(*terms):
        raise ValueError(f"a Fraction has a term of more than {MAX_FRACTION_BITS} bits")
    return Fraction(*terms)


def _too_long(top: int, bottom: int) -> bool:
    return max(top.bit_length(), bottom.bit_length()) > MAX_FRACTION_BITS


def _exactly(kind: type[T], part: object) -> T:
    """Constructors take other types too, at any cost: `Fraction("1e999999999")` never returns."""
    if type(part) is not kind:
        raise TypeError(f"a part is of type {type(part).__name__}, not {kind.__name__}")
    return part


def _build_spelt(plain: object, text: object) -> number_spelling.Number:
    return number_spelling.spelt(_exactly(str, plain), _exactly(str, text))


_SPELT = _Type(21, lambda v: (v.plain, v.text), _build_spelt)
_TYPES: dict[type, _Type] = {
    tuple: _Type(1, iter, lambda *items: items),
    set: _Type(2, iter, lambda *items: set(items)),
    frozenset: _Type(3, iter, lambda *items: frozenset(items)),
    int: _Type(4, lambda v: (hex(v),), lambda digits: int(digits, 16)),
    bytearray: _Type(5, lambda v: (bytes(v),), lambda data: bytearray(memoryview(data))),
    complex: _Type(6, lambda v: (v.real, v.imag), complex),
    Decimal: _Type(7, lambda v: (str(v),), lambda text: Decimal(_exactly(str, text))),
    Fraction: _Type(8, _split_fraction, _build_fraction),
    UUID: _Type(9, lambda v: (v.hex,), UUID),
    PosixPath: _Type(10, lambda v: (str(v),), lambda text: PosixPath(_exactly(str, text))),
    date: _Type(11, lambda v: (v.year, v.month, v.day), date),
    time: _Type(12, _split_time, lambda *parts: time(*parts[:-1], fold=parts[-1])),
    datetime: _Type(
        13,
        lambda v: (v.year, v.month, v.day, *_split_time(v)),
        lambda *parts: datetime(*parts[:-1]).replace(fold=parts[-1]),
    ),
    timedelta: _Type(14, lambda v: (v.days, v.seconds, v.microseconds), timedelta),
    timezone: _Type(15, _split_timezone, timezone),
    ZoneInfo: _Type(16, _split_zone, ZoneInfo),
    deque: _Type(17, lambda v: (list(v), v.maxlen), lambda v, n: deque(_exactly(list, v), n)),
    Counter: _Type(18, lambda v: (dict(v),), lambda v: Counter(_exactly(dict, v))),
    OrderedDict: _Type(19, lambda v: (dict(v),), lambda v: OrderedDict(_exactly(dict, v))),
    defaultdict: _Type(20, _split_defaultdict, _build_defaultdict),
    **dict.fromkeys(number_spelling.BASES, _SPELT),
}
_BY_CODE = {each.code: each for each in _TYPES.values()}
_PLAIN = frozenset({type(None), bool, float, str, bytes})
_SCALARS = _PLAIN | {int, *number_spelling.BASES}
_NESTS = frozenset({dict, list})
_SPELT_HEAD = msgspec.msgpack.Ext(_SPELT.code, b"")


def _lower_spelt(value: object) -> tuple[object, ...]:
    if not isinstance(value, number_spelling.Spelt):
        raise TypeError("it is not plain")
    return _SPELT_HEAD, value.plain, value.text


encode_plain = msgspec.msgpack.Encoder(enc_hook=_lower_spelt).encode
"""This is far quicker than `encode`, and the same if the value `is_plain` and nothing raises."""


def encode(value: Any, name: str = "the value") -> bytes:
    """Raises UnencodableError, which points at the culprit within `name`."""
    try:
        data: bytes = msgpack.packb(_lower(value, MAX_DEPTH), unicode_errors="surrogatepass")
    except _RefusedError as refusal:
        path = "".join(list(reversed(refusal.path))[:8])
        raise UnencodableError(
            f"{name}{path} is {refusal.what}, which cannot travel between workers; "
            "use plain data such as numbers, text, bytes, lists and dicts"
        ) from None
    return data


def encode_quickly(value: Any) -> bytes:
    """Like `encode`, and several times as fast for a value that is plain."""
    with suppress(TypeError, ValueError, OverflowError, RecursionError):
        data = encode_plain(value)  # which comes first, since it refuses whatever is circular
        if is_plain(value):
            return data
    return encode(value)


def is_plain(value: Any) -> bool:
    """Says whether an acyclic value is only dicts, lists and scalars, all of exact types.

    The garbage collector lists a whole level's contents at once, far faster than a loop can.
    """
    level = [value]
    for _ in range(MAX_DEPTH):
        kinds = set(map(type, level))
        if not (others := kinds - _SCALARS) or not others <= _NESTS:
            return not others
        # What these refer to is no part of the value.
        if not kinds.isdisjoint(number_spelling.BASES):
            level = [each for each in level if type(each) in _NESTS]
        level = gc.get_referents(*level)
    return False


def decode(data: bytes | memoryview) -> Any:
    """Raises ProtocolError. Nesting is bounded by msgpack's own stack, of 1024 levels."""
    opened: list[_Type] = []

    def open_type(code: int, _: bytes) -> _Type:
        opened.append(known := _BY_CODE[code])
        return known

    def rebuild(items: list[Any]) -> Any:
        if items and type(items[0]) is _Type:
            opened.pop()
            return items[0].build(*items[1:])
        return items

    try:
        value = msgpack.unpackb(
            data,
            strict_map_key=False,
            unicode_errors="surrogatepass",
            max_ext_len=0,  # which also keeps out msgpack's timestamps
            ext_hook=open_type,
            list_hook=rebuild,
        )
    except msgpack.StackError:
        raise ProtocolError("cannot decode a value: it is nested too deep") from None
    except Exception as error:  # damaged parts can make any constructor raise anything
        raise ProtocolError(f"cannot decode a value: {error!r:.200}") from None
    if opened:
        raise ProtocolError("cannot decode a value: it names a type outside the head of an array")
    return value


def _lower(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _PLAIN or (kind is int and -(2**63) <= value < 2**64):
        return value
    if depth == 0:
        raise _RefusedError(f"circular, or nested more than {MAX_DEPTH} deep")
    if kind is not dict and kind is not list:
        if (known := _TYPES.get(kind)) is None:
            raise _RefusedError(f"of type {kind.__qualname__}")
        parts = (_lower(part, depth - 1) for part in known.split(value))
        return (msgpack.ExtType(known.code, b""), *parts)  # a tuple, so that it can be a key
    lowered = value.copy() if kind is list else {}
    for key, item in enumerate(value) if kind is list else value.items():
        try:
            lowered[_lower(key, depth - 1)] = _lower(item, depth - 1)
        except _RefusedError as refusal:
            refusal.path.append(_subscript(key))
            raise
    return lowered


def _subscript(key: object) -> str:
    try:
        return f"[{key!r}]"
    except (ValueError, RecursionError):  # too many digits, or too many levels, to print
        return "[...]"
