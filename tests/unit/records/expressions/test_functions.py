"""The functions that replace, hash and mask."""

import pytest

from streamgrid.records.batch import Values
from streamgrid.records.expressions.compiler import Expression

SHA_OF_ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
RFC_4231 = (
    "what do ya want for nothing?",
    "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843",
)


def value_of(text, x):
    problems = {}
    [value] = Expression(text, secret={"name": "Jefe", "none": ""}.get)(
        Values([{"x": x}]), problems
    )
    return problems.get(0, value)


@pytest.mark.parametrize(
    ("text", "x", "value"),
    [
        ('replace(x, ".", "")', "a.b.c", "abc"),
        (r'regex_replace(x, "\b(\w)\d+", r"\1N")', "/u12/v3", "/uN/vN"),
        ("hash(x)", "abc", SHA_OF_ABC),
        ('hash(x, "Jefe")', *RFC_4231),
        ('hash(x, secret="name")', *RFC_4231),
        ('hash(x) == hash("42")', 42, True),
        ("mask(x)", 4111222233334444, "************4444"),
        ("mask(x)", "1234", "****"),
        ("mask(x, keep=0)", "ab", "**"),
        ("mask_ip(x)", "203.0.113.9", "203.0.113.0"),
        ("mask_ip(x, 16)", "::ffff:203.0.113.9", "203.0.0.0"),
        ("mask_ip(x)", "2001:db8:1:2::7%eth0", "2001:db8:1::"),
        ("mask_ip(x, v6=0)", "::1", "::"),
    ],
)
def test_values(text, x, value):
    assert value_of(text, x) == value
    assert not value_of(text, None)


@pytest.mark.parametrize("x", ["example.org", 7, "203.0.113.9:80"])
def test_what_is_no_address_is_not_passed_on(x):
    assert "failed where" in value_of("mask_ip(x)", x)


def test_an_error_does_not_show_the_secret():
    assert "Jefe" not in (reason := value_of('hash(x, secret="name")', [1]))
    assert "neither text nor a number" in reason


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (r'regex_replace(x, "(a)", "\1")', "is no group"),
        (r'regex_replace(x, "a", r"\1")', "not a replacement"),
        ('regex_replace(x, "(", "")', "not a regular expression"),
        ('replace(x, "a")', "takes text, old, new"),
        ("hash(x, secret=name)", "in quotes"),
        ('hash(x, secret="none")', "is empty"),
    ],
)
def test_mistakes_are_refused_at_once(text, message):
    with pytest.raises(ValueError, match=message):
        value_of(text, "")
