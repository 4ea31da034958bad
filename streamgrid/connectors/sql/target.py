"""The options that say where rows go. No error here quotes a URL, which may hold a password."""

import re
from typing import Annotated, Literal, NamedTuple

from streamgrid.files import sqlite_url
from streamgrid.units import Parsed

NewFields = Literal["add", "ignore", "reject"]

_NAME = r'(?:"((?:[^"\0]|"")+)"|([^".\0][^.\0]*))'
_TABLE = re.compile(rf"(?:{_NAME}\.)?{_NAME}")


class Target(NamedTuple):
    schema: str | None
    table: str
    key: tuple[str, ...]
    """The columns by which to upsert, if any."""
    new_fields: NewFields

    def in_schema(self, table: str) -> str:
        return f"{quoted(self.schema)}.{quoted(table)}" if self.schema else quoted(table)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def split_table(text: object) -> tuple[str | None, str]:
    """The schema, if one is named, and the table."""
    if not (match := isinstance(text, str) and text.isprintable() and _TABLE.fullmatch(text)):
        raise ValueError(
            f"{text!r:.80} is not TABLE or SCHEMA.TABLE; put double quotes around a name with a dot"
        )
    schema, table = ((match[at] or "").replace('""', '"') or match[at + 1] for at in (1, 3))
    return schema, table


def _table(text: object) -> object:
    split_table(text)
    return text


def _url(url: object) -> object:
    schemes = "postgresql://", "postgres://", sqlite_url.PREFIX, "<secret "
    if not (isinstance(url, str) and url.startswith(schemes)):
        raise ValueError("write it as postgresql://USER@HOST/DATABASE or sqlite:///PATH")
    if sqlite_url.path_in(url) in ("", ":memory:"):
        raise ValueError("name a file, as in sqlite:///logs.db or sqlite:////var/lib/logs.db")
    return url


DatabaseUrl = Annotated[str, Parsed("url", _url, ("string",))]
TableName = Annotated[str, Parsed("table", _table, ("string",))]
