"""Turns the blocks of followed files into whole lines or records, and sends them.

The start of a file needs care. It may arrive slowly, and a program that is not told of a rotation
writes neither a byte-order mark nor a CSV header again.
"""

import codecs
import csv
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

from streamgrid.api.record_context import RecordContext
from streamgrid.errors import BadRecordError, TaskError
from streamgrid.records.formats.csv.column_types import is_number
from streamgrid.records.formats.csv.dialect import Dialect
from streamgrid.records.formats.decoder import holds_event, is_mid_line
from streamgrid.records.formats.lines import Splitter
from streamgrid.records.formats.options import ReadOptions
from streamgrid.tasks.file.follow import rewrites
from streamgrid.tasks.file.follow.file_bytes import MARK, is_binary
from streamgrid.tasks.file.follow.open_handles import Block
from streamgrid.tasks.file.follow.positions import Position, has_more
from streamgrid.tasks.input_checks import whole_lines
from streamgrid.tasks.records.decode_encode import decoder_for, send_decoded

_ZEROS = 256 * 2**10
_WIDTHS = {"utf-16": 2, "utf-32": 4}
_MAX_OPENING = 2**20
_HEADER_WITHIN = 20


class LogFormat(TypedDict, total=False):
    """The format of a log's latest file, as its `Decoder` saved it. This is a stored format."""

    encoding: str
    layout: list[Any]
    has_numbers: bool
    """At least one column holds numbers."""


class Emitter:
    def __init__(self, ctx: RecordContext, reading: ReadOptions, is_one_log: bool) -> None:
        self._ctx, self._reading, self._is_one_log = ctx, reading, is_one_log
        self._fed_at: dict[int, float] = {}
        """When each file that holds an unfinished event of `multiline` last gave data."""

    async def pass_on(self, position: Position, block: Block) -> None:
        if not (data := block.data):
            return
        self._ctx.restrict(block.access)
        self._fed_at.pop(position["number"], None)
        if position.pop("closed", None) and position.get("mid_line"):
            self._ctx.warn(
                f"{self._ctx.worker}:{position['name']} grew long after it was rotated, so the "
                f"line at byte {position['offset']:,} was sent in two parts"
            )
        hole = 0
        if position.pop("in_hole", False) or not position["offset"]:
            data = self._after_hole(position, data)
            hole, position["in_hole"] = position["offset"] + len(block.data) - len(data), not data
        if self._reading.format == "bytes" and "raw" not in position:
            await self._check_for_binary(position, data, hole)
        if "raw" in position:
            await self._ctx.emit(data)
        elif data:
            await self._emit(position, data, caught_up=block.is_last)
            if text := data.rstrip(b"\0"):  # in UTF-16, a line's end may have a zero after it
                position["mid_line"] = not text.endswith(b"\n")
        rewrites.add_to_sum(position, position["offset"], block.data)
        position["offset"] += len(block.data)
        position["tail"] = block.tail

    async def close(self, position: Position) -> None:
        if position["decoder"] and "closed" not in position:
            await self._emit(position, b"", last=True)
        position["closed"] = position["stamp"]
        self._fed_at.pop(position["number"], None)

    def has_timed_out(self, position: Position, surveyed: float) -> bool:
        """Whether an event has waited long enough, by what a survey at that time has shown."""
        multiline, saved = self._reading.multiline, position["decoder"]
        if not (multiline and holds_event(saved)) or is_mid_line(saved) or has_more(position):
            return False
        fed_at = self._fed_at.setdefault(position["number"], time.monotonic())
        return surveyed - fed_at >= multiline.timeout

    async def flush(self, position: Position) -> None:
        """Sends the unfinished event of `multiline`."""
        self._fed_at.pop(position["number"], None)
        decoder = decoder_for(self._ctx, self._reading, position["name"], position["decoder"])
        await send_decoded(self._ctx, *decoder.flush(), _modified(position))

    def forget_all_but(self, logs: set[str]) -> None:
        formats = self._ctx.state.get("habits", {})
        for log in formats.keys() - logs:
            del formats[log]

    def _after_hole(self, position: Position, data: bytes) -> bytes:
        """Drops the zeros that a writer which does not append leaves after a truncation."""
        known = self._ctx.state.get("habits", {}).get(position["log"], {})
        encoding = codecs.lookup(known.get("encoding", self._reading.encoding)).name
        end = position["offset"] + len(data) - len(data.lstrip(b"\0"))
        end -= end % _WIDTHS.get(encoding[:6], 1)
        if end < 2 or data.startswith(codecs.BOM_UTF32_BE):
            return data
        return data[max(0, end - position["offset"]) :]

    async def _check_for_binary(self, position: Position, data: bytes, hole: int) -> None:
        """Once a file turns out not to be text, sends the bytes that were held back or dropped."""
        ctx, is_start = self._ctx, bool(hole) or position["offset"] < MARK
        if not is_binary(data, is_start=is_start):
            return
        if not self._is_one_log:
            if is_start:
                raise BadRecordError(
                    f"{ctx.worker}:{position['name']} is not text, so it would be mixed up with "
                    "the glob's other files; follow it by its own name, or narrow the glob"
                )
            return
        position.update({"raw": True, "mid_line": False})
        for start in range(0, hole, _ZEROS):
            await ctx.emit(bytes(min(_ZEROS, hole - start)))
        await ctx.emit(whole_lines(position["decoder"], b"", last=True))

    async def _emit(
        self, position: Position, data: bytes, *, caught_up: bool = False, last: bool = False
    ) -> None:
        ctx, reading, name, saved = self._ctx, self._reading, position["name"], position["decoder"]
        if reading.format == "bytes":
            lines = whole_lines(saved, data, last=last)
            if last and (lines := lines.rstrip(b"\0")):  # trailing zeros are unfilled room
                lines += b"\n"
            await ctx.emit(lines)
            return
        kinds = ctx.state.setdefault("kinds", {})
        known = ctx.state.setdefault("habits", {}).setdefault(position["log"], {})
        try:
            if is_new := not saved or "opening" in saved:
                saved["opening"] = saved.get("opening", b"") + data
                settled = _options_for_start(reading, known, name, saved, caught_up, last)
                if not settled:
                    return
                reading, data = settled, saved.pop("opening")
            decoder = decoder_for(ctx, reading, name, saved)
            batch, rejects = decoder.feed(data, last=last)
        except TaskError as error:  # a TaskError would discard the position in every log
            raise BadRecordError(str(error)) from None
        if is_new or "encoding" not in known:
            _learn_format(known, saved, kinds)
        for warning in decoder.take_warnings():
            ctx.warn(warning)
        await send_decoded(ctx, batch, rejects, _modified(position))


def _modified(position: Position) -> float | None:
    return position["stamp"][1] / 10**9 or None


def _learn_format(known: LogFormat, saved: dict[str, Any], kinds: dict[str, Any]) -> None:
    if encoding := saved["lines"].get("encoding"):
        known["encoding"] = encoding
    if layout := saved["table"].get("layout"):
        known["layout"] = layout
        known["has_numbers"] = any(kinds.get(n, "text") != "text" for n in Dialect(*layout).names)


def _options_for_start(
    reading: ReadOptions,
    known: LogFormat,
    name: str,
    saved: dict[str, Any],
    caught_up: bool,
    last: bool,
) -> ReadOptions | None:
    """How to decode `saved["opening"]`, or None if more must come first. Raises TaskError."""
    data = saved["opening"]
    if b"\0" in data and known.get("encoding", "").startswith(("utf-16", "utf-32")):
        reading = replace(reading, encoding=known["encoding"])
    if reading.format != "csv":
        return reading
    splitter = Splitter(name, reading.encoding, reading.max_record, {}, any_end=True)
    lines = [item.decode(errors="replace") for item in splitter.feed(data, last=last).items]
    filled = [line for line in lines if line.strip()]
    if len(lines) >= (reading.header_line or 0) and _lacks_header(filled[:_HEADER_WITHIN], known):
        saved["table"] = {"layout": list(Dialect(*known["layout"])._replace(skip=0))}
        return reading
    if reading.header_line:
        has_row = len(lines) > reading.header_line
    else:
        has_row = len(filled) > (not reading.columns)
    if not (last or (caught_up and has_row) or len(data) >= _MAX_OPENING):
        return None
    # The dialect is inferred from the lines at hand, since a full sample might take days to come.
    return replace(reading, sample=min(reading.sample, len(lines) or 1))


def _lacks_header(lines: Sequence[str], known: LogFormat) -> bool:
    """Whether a CSV starts with rows. A truncation may have left only part of the first."""
    if "layout" not in known:
        return False
    layout = Dialect(*known["layout"])
    width, names = len(layout.names), set(layout.names)
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=layout.spaced)
    rows = [[cell.strip() for cell in cells] for cells in reader]
    if any(2 * len(names.intersection(cells)) > width for cells in rows):
        return False
    first = next((cells for cells in rows[:2] if len(cells) >= width), None)
    if first is None or any(first[width:]):
        return False
    return not known["has_numbers"] or any(map(is_number, first)) or not all(first)
