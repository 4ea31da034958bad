"""`decode` and `encode`: bytes to records, and back.

With `multiline`, `decode` has these keys in its state too, which are a stored format:

lineages   the lineage of each input's latest bytes
live       the lineages whose sources have no end
"""

from collections.abc import Mapping
from typing import Any

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import PlanHints
from streamgrid.api.record_context import FileBoundary, InputEnded, RecordContext
from streamgrid.records.batch import Problems, Records, Reject
from streamgrid.records.formats.csv.column_types import TypeInference
from streamgrid.records.formats.decoder import Decoder, holds_event, is_mid_line
from streamgrid.records.formats.encoder import Encoder, WriteOptions
from streamgrid.records.formats.options import (
    MAX_RECORD,
    SAMPLE,
    DecimalMark,
    Format,
    Multiline,
    ReadFormat,
    ReadOptions,
    Types,
)
from streamgrid.records.windowing.watermarks import Tick
from streamgrid.tasks.input_checks import expect_bytes, gather, keep_fixed, record_batches
from streamgrid.tasks.records.silences import Silences
from streamgrid.units import Size


def _decode_hints(options: Mapping[str, Any]) -> PlanHints:
    needs_ticks = bool(gather(ReadOptions, options).multiline)
    return PlanHints("bytes", "records", event_time=needs_ticks)


@with_hints(_decode_hints)
@task(role="transform")
async def decode(
    ctx: RecordContext,
    format: ReadFormat,
    encoding: str = "utf-8",
    max_record: Size = MAX_RECORD,
    delimiter: str | None = None,
    decimal: DecimalMark | None = None,
    header_line: int | None = None,
    columns: list[str] | None = None,
    types: Types | None = None,
    sample: int = SAMPLE,
    multiline: Multiline | None = None,
) -> None:
    """Turns the bytes of each input into records."""
    options = ReadOptions(
        format,
        encoding,
        max_record,
        delimiter,
        decimal,
        header_line,
        columns,
        types,
        sample,
        multiline,
    )
    keep_fixed(ctx, format=format, multiline=bool(multiline))
    inputs: dict[str, dict[str, Any]] = ctx.state.setdefault("inputs", {})
    lineages: dict[str, int | None] = ctx.state.setdefault("lineages", {}) if multiline else {}
    silences = Silences(ctx.state.setdefault("live", set()) if multiline else set())

    def decoder_of(origin: str) -> Decoder:
        return decoder_for(ctx, options, f"<{origin}>", inputs.setdefault(origin, {}))

    async def finish(origin: str) -> None:
        await emit_decoded(ctx, decoder_of(origin), b"", last=True)
        del inputs[origin]

    async def flush_silent(timeout: float) -> None:
        for origin, saved in inputs.items():
            is_waiting = holds_event(saved) and not is_mid_line(saved)
            if is_waiting and silences.has_lasted(lineages[origin], timeout):
                ctx.lineage = lineages[origin]
                await send_decoded(ctx, *decoder_of(origin).flush())

    async for event in ctx.events:
        if isinstance(event, bytes | Records):
            lineages[ctx.input.instance] = ctx.lineage
            silences.end(ctx.lineage)
            await emit_decoded(ctx, decoder_of(ctx.input.instance), expect_bytes(ctx, event))
        elif isinstance(event, Tick) and multiline:
            silences.hear(event)
            await flush_silent(multiline.timeout)
        elif isinstance(event, InputEnded):
            await finish(event.origin)
        elif isinstance(event, FileBoundary):
            await finish(ctx.input.instance)
    for origin in list(inputs):
        await finish(origin)


def _encode_hints(options: Mapping[str, Any]) -> PlanHints:
    return PlanHints(
        "records", "bytes", writes_json=gather(WriteOptions, options).format == "jsonl"
    )


@with_hints(_encode_hints)
@task(role="transform")
async def encode(
    ctx: RecordContext,
    format: Format,
    delimiter: str = ",",
    columns: list[str] | None = None,
    escape_formulas: bool = True,
) -> None:
    """Turns records into one stream of bytes, in UTF-8."""
    keep_fixed(ctx, format=format, delimiter=delimiter, columns=columns)
    options = WriteOptions(format, delimiter, columns, escape_formulas)
    encoder = Encoder(options, ctx.state.setdefault("encoder", {}))
    async for batch in record_batches(ctx):
        await ctx.emit(await encoded(ctx, encoder, batch))
    await ctx.emit(encoder.header())


def decoder_for(
    ctx: RecordContext, options: ReadOptions, source: str, saved: dict[str, Any]
) -> Decoder:
    """The decoder shares the state keys "kinds" and "census" with the task's other decoders."""
    prior = TypeInference(ctx.state.get("census", {}), is_shared=ctx.parallelism > 1)
    kinds = ctx.state.setdefault("kinds", {})
    return Decoder(options, source, saved, kinds, ctx.wanted_fields, prior)


async def emit_decoded(
    ctx: RecordContext,
    decoder: Decoder,
    data: bytes,
    *,
    last: bool = False,
    modified: float | None = None,
) -> None:
    batch, rejects = decoder.feed(data, last=last)
    for warning in decoder.take_warnings():
        ctx.warn(warning)
    await send_decoded(ctx, batch, rejects, modified)


async def send_decoded(
    ctx: RecordContext, batch: Records, rejects: list[Reject], modified: float | None = None
) -> None:
    batch.modified = modified
    await ctx.reject_all(rejects)
    await ctx.emit(batch)


async def encoded(ctx: RecordContext, encoder: Encoder, batch: Records) -> bytes:
    problems: Problems = {}
    ctx.look_for(encoder.options.columns or (), batch)
    data = encoder.encode(batch, problems)
    ctx.count_guarded(encoder.guarded)
    await ctx.reject_all(batch.rejects(problems))
    return data
