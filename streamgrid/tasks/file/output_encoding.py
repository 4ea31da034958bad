"""Encodes the records of one output file, and compresses them as the file's name says.

The methods that read a file block. These keys of the saved state are a stored format.

encoder   the state of the `Encoder`
loose     text that is not yet enough for a compressed frame
framed    a frame has been written
"""

import io
import os
from codecs import getincrementaldecoder
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from streamgrid.errors import TaskError
from streamgrid.files.confinement import unfollowed
from streamgrid.records.formats.csv.dialect import infer_dialect
from streamgrid.records.formats.encoder import Encoder, WriteOptions
from streamgrid.records.formats.options import SAMPLE, ReadOptions
from streamgrid.tasks import compression
from streamgrid.tasks.file.parquet.staging import ParquetOptions, RowStager

_FRAME = 128 * 2**10
_BLOCK = 2**20


def encoder_for(writing: WriteOptions, saved: dict[str, Any]) -> Encoder:
    if isinstance(writing, ParquetOptions):
        return RowStager(writing, saved)
    return Encoder(writing, saved, elastic=True)


class FileEncoder:
    def __init__(self, path: str, writing: WriteOptions, saved: dict[str, Any]) -> None:
        self.records = encoder_for(writing, saved.setdefault("encoder", {}))
        self._path, self._writing, self._saved = path, writing, saved
        self._codec = compression.codec_of(path)

    def pack(self, text: bytes, *, last: bool = False) -> bytes:
        """Compresses text, which it may hold back until there is enough for a frame."""
        if self._codec is None:
            return text
        loose = self._saved.pop("loose", b"") + text
        if len(loose) >= _FRAME or (last and (loose or "framed" not in self._saved)):
            self._saved["framed"] = True
            return compression.make_frame(self._codec, loose)
        self._saved["loose"] = loose
        return b""

    def continue_file(self, original: Path) -> bytes:
        """Reads the file to append to, for its columns. Returns the newline that it may lack."""
        if self._writing.format == "parquet":
            from streamgrid.tasks.file.parquet.files import ParquetFile

            with ParquetFile() as parquet:
                parquet.check(original)
            return b""
        try:
            with open(original, "rb", opener=unfollowed) as file:
                content = compression.unpacked(self._codec if file.peek(1) else None, file)
                tail = head = content.read(_BLOCK)
                if self._codec is None and head:
                    file.seek(-1, os.SEEK_END)
                while block := content.read(_BLOCK):
                    tail = block
        except FileNotFoundError:
            return b""
        except compression.DamageError as error:
            raise self._refusal(
                f"it is cut short, damaged, or not {self._codec} ({error})"
            ) from None
        try:
            text = getincrementaldecoder("utf-8-sig")().decode(head)
        except UnicodeDecodeError:
            raise self._refusal("it is not in UTF-8, in which records are written") from None
        if head and self._writing.format == "csv":
            self._continue_table(text)
        return self.pack(b"\n") if tail and not tail.endswith(b"\n") else b""

    def rewritten(self, staged: Path, *, is_compressed: bool) -> Iterator[bytes]:
        """Reads a complete staging file, and yields it as it is to be published.

        A CSV gets a new header if columns have appeared since its first one was written.
        """
        with open(staged, "rb", opener=unfollowed) as file:
            content = compression.unpacked(self._codec if is_compressed else None, file)
            if self.records.has_outgrown_header:
                with io.TextIOWrapper(content, "utf-8", newline="") as text:
                    yield from map(self.pack, self.records.widened(text))
            else:
                while block := content.read(_BLOCK):
                    yield self.pack(block)
        yield self.pack(b"", last=True)

    def _continue_table(self, head: str) -> None:
        lines = io.StringIO(head, newline="").readlines()[:SAMPLE]
        delimiter = None if self._writing.delimiter == "," else self._writing.delimiter
        try:
            layout = infer_dialect(lines, ReadOptions("csv", delimiter=delimiter), self._path, {})
        except TaskError:  # if in doubt, assume the dialect that this task would write
            own = ReadOptions("csv", delimiter=self._writing.delimiter, header_line=1)
            layout = infer_dialect(lines, own, self._path, {})
        if not layout:
            raise self._refusal("it has no header")
        if self._writing.columns and list(self._writing.columns) != list(layout.names):
            raise self._refusal(f"its columns are {', '.join(layout.names)}")
        decimal = "," if any(cells.mark == "," for cells in layout.cells) else "."
        self.records.continue_table(layout.delimiter, decimal, layout.names)

    def _refusal(self, cause: str) -> TaskError:
        return TaskError(f"cannot append to {self._path}: {cause}; write a new file")
