"""Parsers that know nothing of what the fields mean: a user's pattern, logfmt and JSON."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from streamgrid.records.formats import json_lines

Fields = dict[str, Any]
Parser = Callable[[str], Fields]

QUOTED = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
"""What is between double quotes, where a backslash escapes."""
_PAIR = re.compile(rf'\s*+([^\s="]++)(?:=(?:"({QUOTED})"|(?!")(\S*+)))?+(?:\s++|\Z)', re.DOTALL)
_FOREIGN_GROUP = re.compile(r"(?<!\\)\(\?<(?=[^\W\d]\w*>)")


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """A dot matches a line end too, so that `.*` does not cut a message short."""
    try:
        return re.compile(_FOREIGN_GROUP.sub("(?P<", pattern), re.DOTALL)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}") from None


class ByPattern:
    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._search = pattern.search
        fields = ", ".join(f"{name!r}: row[{at - 1}]" for name, at in pattern.groupindex.items())
        self._as_fields = eval(f"lambda rows: [{{{fields}}} for row in rows]")
        """This takes half the time that `groupdict` does."""

    def __call__(self, text: str) -> Fields:
        if found := self._search(text):
            return found.groupdict()
        raise ValueError("it does not match the pattern")

    def parse_all(self, texts: list[Any]) -> list[Fields] | None:
        """None unless each is text that matches."""
        matches: Any = map(self._search, texts)
        try:
            return list(self._as_fields(map(re.Match.groups, matches)))
        except TypeError:
            return None


def parse_logfmt(text: str) -> Fields:
    fields: Fields = {}
    if "=" not in text:
        raise ValueError("it is not logfmt, which is pairs such as level=info")
    at = 0
    while at < len(text):
        if not (pair := _PAIR.match(text, at)):
            raise ValueError(f"it is not logfmt from character {at + 1}; check its quotes")
        key, quoted, bare = pair.groups()
        fields[key] = _unescaped(quoted) if quoted is not None else True if bare is None else bare
        at = pair.end()
    return fields


def parse_json(text: str) -> Fields:
    try:
        value = json_lines.read(text.encode())
    except json_lines.UNREADABLE as error:
        raise ValueError(f"it is not valid JSON ({error!s:.100})") from None
    if not isinstance(value, dict):
        raise ValueError("it is JSON, but not an object")
    return value


def _unescaped(quoted: str) -> str:
    """A backslash that JSON would not allow, as in a Windows path, stands for itself."""
    if "\\" in quoted:
        with suppress(ValueError):
            return str(json.loads(f'"{quoted}"', strict=False))
    return quoted.replace('\\"', '"')
