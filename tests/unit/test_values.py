import hashlib
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgrid.errors import ProtocolError
from streamgrid.protocol.values import UnencodableError, decode, encode

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters()),
    st.binary(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.uuids(),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.none() | st.just(UTC)),
    st.timedeltas(),
)
keys = st.recursive(leaves, lambda inner: st.tuples(inner, inner), max_leaves=3)
trees = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
)


@given(trees)
def test_values_come_back_exactly(value):
    assert repr(decode(encode(value))) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        frozenset({(1, "a")}),
        bytearray(b"abc"),
        Counter({"a": 2, (1, 2): 3}),
        OrderedDict(b=1, a=2),
        defaultdict(list, {1: [2]}),
        deque([1, 2], maxlen=5),
        -(10**5000),
        2**64,
        "lone \ud800 surrogate",
        Decimal("1.10"),
        1 + 2j,
        Path("/a/b"),
        datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=9), "JST")),
        random.Random(1).getstate(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_types_that_msgpack_alone_would_change(value):
    restored = decode(encode({"x": value}))["x"]
    assert (type(restored), restored) == (type(value), value)
    for detail in ("maxlen", "default_factory", "tzinfo"):
        assert repr(getattr(restored, detail, None)) == repr(getattr(value, detail, None))


@pytest.mark.parametrize(
    "value",
    [hashlib.sha256(), namedtuple("Point", "x")(1), HTTPStatus.OK, defaultdict(lambda: 1), print],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_travel_is_refused_with_its_place(value):
    with pytest.raises(UnencodableError, match=r"ctx\.state\['items'\]\[1\] is .* cannot travel"):
        encode({"items": [0, value]}, "ctx.state")


def test_a_cycle_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(UnencodableError, match="circular"):
        encode(loop)


def test_a_value_that_is_cut_short_is_an_error():
    data = encode({"a": (1, 2, 3), "b": "text"})
    for length in range(len(data)):
        with pytest.raises(ProtocolError):
            decode(data[:length])
