"""The options with which formats are read."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from streamgrid.errors import OptionError
from streamgrid.units import Duration

Format = Literal["lines", "jsonl", "csv"]
FileFormat = Literal["bytes", Format, "parquet"]
ReadFormat = Literal[Format, "json"]
ReadFileFormat = Literal[FileFormat, "json"]
DecimalMark = Literal[".", ","]
CellType = Literal["text", "int", "float"]
Types = Literal["text"] | dict[str, CellType]

MAX_RECORD = 4 * 2**20
LARGEST_MAX_RECORD = 15 * 2**20
SAMPLE = 1000


@dataclass(frozen=True)
class Multiline:
    __pydantic_config__: ClassVar = {"extra": "forbid"}

    start: str
    timeout: Duration = 2.0

    def check(self) -> None:
        """Raises OptionError."""
        try:
            starts_always = re.search(self.start, "") and re.search(self.start, "\t.")
        except (re.error, OverflowError, RecursionError) as error:
            raise OptionError("multiline.start", f"it is no regular expression: {error}") from None
        if starts_always:
            raise OptionError("multiline.start", r"it matches every line; try one like ^\d{4}-")
        if self.timeout <= 0:
            raise OptionError("multiline.timeout", "it must be more than 0")


@dataclass(frozen=True)
class ReadOptions:
    """How records are read. Raises OptionError."""

    format: str
    encoding: str = "utf-8"
    max_record: int = MAX_RECORD
    delimiter: str | None = None
    decimal: DecimalMark | None = None
    header_line: int | None = None
    columns: Sequence[str] | None = None
    types: Types | None = None
    sample: int = SAMPLE
    multiline: Multiline | None = None

    def __post_init__(self) -> None:
        csv_only = ("delimiter", "decimal", "header_line", "columns", "types", "sample")
        of_text = ("encoding", "max_record", *csv_only)
        unused = {"csv": (), "bytes": of_text, "parquet": of_text}
        refuse_unused(self, self.format, unused.get(self.format, csv_only))
        if self.multiline:
            if self.format != "lines":
                raise OptionError("multiline", "it joins lines of text; set format: lines")
            self.multiline.check()
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except (LookupError, ValueError):
            message = f'"{self.encoding}" is not an encoding; try utf-8, utf-16 or cp1252'
            raise OptionError("encoding", message) from None
        if not 0 < self.max_record <= LARGEST_MAX_RECORD:
            raise OptionError("max_record", "it must be from 1 B to 15 MiB")
        for name in ("header_line", "sample"):
            if (number := getattr(self, name)) is not None and number < 1:
                raise OptionError(name, "it must be 1 or more")
        check_table(self.delimiter, self.columns)


def refuse_unused(options: object, format: str, names: Sequence[str]) -> None:
    """These fields of a dataclass must have their defaults."""
    for name in names:
        if getattr(options, name) != getattr(type(options), name):
            raise OptionError(name, f"format: {format} has no use for it; remove it, or set format")


def check_table(delimiter: str | None, columns: Sequence[str] | None) -> None:
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise OptionError("delimiter", 'it must be one character; a tab is "\\t", in double quotes')
    if columns is not None and not 0 < len(set(columns)) == len(columns):
        raise OptionError("columns", "it must name at least one, and none twice")
