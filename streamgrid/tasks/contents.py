"""What `file.write` puts in a file of records, compressed as its name says."""

import csv
import io
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from streamgrid.errors import TaskError
from streamgrid.records.formats.encoding import Encoder, Writing
from streamgrid.records.formats.layout import work_out
from streamgrid.records.formats.options import SAMPLE, Reading
from streamgrid.tasks import codecs

_FRAME = 128 * 2**10
_HEAD = 2**20
_WIDE_MARKS = (b"\xff\xfe", b"\xfe\xff")
_ROWS_AT_ONCE = 2000


class Contents:
    """The keys of `saved` are a stored format.

    encoder   its state
    loose     text that is not yet enough for a compressed frame
    framed    there has been a frame
    """

    def __init__(self, path: str, writing: Writing, saved: dict[str, Any]) -> None:
        self.encoder = Encoder(writing, saved.setdefault("encoder", {}), elastic=True)
        self._path, self._writing, self._saved = path, writing, saved
        self._codec = codecs.codec_of(path)

    def pack(self, text: bytes, *, last: bool = False) -> bytes:
        if self._codec is None:
            return text
        loose = self._saved.pop("loose", b"") + text
        if len(loose) >= _FRAME or (last and (loose or "framed" not in self._saved)):
            self._saved["framed"] = True
            return codecs.make_frame(self._codec, loose)
        self._saved["loose"] = loose
        return b""

    def follow_on(self) -> bytes:
        """Blocks. Learns the columns of the file to be appended to, and ends its last line."""
        try:
            with open(self._path, "rb") as file:
                content = codecs.unpacked(self._codec if file.peek(1) else None, file)
                tail = head = content.read(_HEAD)
                if self._codec is None and head:
                    file.seek(-1, os.SEEK_END)
                while block := content.read(_HEAD):
                    tail = block
        except FileNotFoundError:
            return b""
        except codecs.DAMAGE as error:
            raise self._refusal(
                f"it is cut short, damaged, or not {self._codec} ({error})"
            ) from None
        if head.startswith(_WIDE_MARKS):
            raise self._refusal("it is in UTF-16, and records are written in UTF-8")
        if head and self._writing.format == "csv":
            self._continue_table(head)
        return self.pack(b"\n") if tail and not tail.endswith(b"\n") else b""

    def widened(self, draft: Path) -> Iterator[bytes]:
        """Blocks. A CSV once more, under a header that has the columns which appeared later."""
        with draft.open("rb") as file:
            text = io.TextIOWrapper(codecs.unpacked(self._codec, file), "utf-8", newline="")
            rows = islice(csv.reader(text, delimiter=self._writing.delimiter), 1, None)
            yield self.pack(self.encoder.header(again=True))
            while some := list(islice(rows, _ROWS_AT_ONCE)):
                yield self.pack(self.encoder.lay_out(some))
        yield self.pack(b"", last=True)

    def _continue_table(self, head: bytes) -> None:
        lines = io.StringIO(head.decode("utf-8-sig", "replace"), newline="").readlines()
        delimiter = None if self._writing.delimiter == "," else self._writing.delimiter
        reading = Reading("csv", delimiter=delimiter, types="text")
        if not (layout := work_out(lines[:SAMPLE], reading, self._path)):
            raise self._refusal("it has no header")
        if self._writing.columns and list(self._writing.columns) != list(layout.names):
            raise self._refusal(f"its columns are {', '.join(layout.names)}")
        self.encoder.continue_table(layout.delimiter, layout.names)

    def _refusal(self, cause: str) -> TaskError:
        return TaskError(f"cannot append to {self._path}: {cause}; write a new file")
