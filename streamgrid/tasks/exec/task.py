"""`exec`. What it does with its command follows from its place in the pipeline."""

import os
from collections.abc import Mapping
from typing import Any

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import ROLE, PlanHints, Segmenting
from streamgrid.api.spool_context import SpoolContext
from streamgrid.child_process import FILES
from streamgrid.errors import OptionError
from streamgrid.spooling.spool import DEFAULT_CAPACITY
from streamgrid.tasks import spool_client
from streamgrid.tasks.exec.process import pipe_through
from streamgrid.tasks.exec.segments import joiner, per_segment
from streamgrid.tasks.exec.segments.cutter import CutAt, check_size
from streamgrid.tasks.exec.segments.joiner import Join
from streamgrid.tasks.input_checks import expect_bytes
from streamgrid.units import Size
from streamgrid.user_commands import Program

_ENDPOINT = "streamgrid.spooling.endpoints.command:Command"


def _hints(options: Mapping[str, Any]) -> PlanHints:
    role, segment, cut_at = options[ROLE], options["segment"], options["cut_at"]
    _check(role, options["command"], segment, cut_at, options["join"])
    spool_client.check_spool(options["spool"])
    if role == "source":
        return PlanHints(gives="bytes", resumable=False, deterministic=True)
    if role == "sink":
        return PlanHints(takes="bytes", resumable=False)
    if segment is None:
        return PlanHints(
            "bytes",
            "bytes",
            could_segment=True,
            checkpoint=False,
            unsaveable_while="its command runs",
        )
    cutting = {"segment": segment, "cut_at": cut_at}
    segmenting = Segmenting("exec.cut", cutting, "exec.join", {"join": options["join"]})
    return PlanHints("bytes", "bytes", begins_lineage=True, segmenting=segmenting)


def _check(
    role: str, command: list[str], segment: int | None, cut_at: CutAt, join: Join | None
) -> None:
    if not command:
        raise OptionError("command", "it is empty; list the program and its arguments")
    if segment is None:
        for option, is_set in {"cut_at": cut_at != "bytes", "join": join is not None}.items():
            if is_set:
                raise OptionError(
                    option, "nothing is cut; also set segment, to a size such as 4MiB"
                )
        return
    check_size(segment)
    if role != "transform":
        problem = f"it is for a command between two tasks, and this is a {role}; remove it"
        raise OptionError("segment", problem)
    if join is None:
        joiner.check_command(command, cut_at)


@with_hints(_hints)
@task(movable=False)
async def execute(
    ctx: SpoolContext,
    command: list[str],
    cwd: str | None = None,
    env: dict[str, str] | None = None,
    spool: Size = DEFAULT_CAPACITY,
    segment: Size | None = None,
    cut_at: CutAt = "bytes",
    join: Join | None = None,
) -> str | None:
    """Runs a command as a source, a filter or a sink. A sink returns what its command printed.

    With `segment`, a filter's command is run once for each part of its input, and can move.
    With `join: tar` the outputs are the members of an archive, as an encrypting command needs.
    """
    _check(ctx.role, command, segment, cut_at, join)  # the loader has not seen what came by `needs`
    if FILES in os.environ:  # a spool server does not inherit this variable
        env = {FILES: os.environ[FILES], **(env or {})}
    program = Program(command, cwd, env or {})
    spec = spool_client.EndpointSpec(spool, _ENDPOINT, program._asdict())
    if ctx.role == "source":
        await spool_client.run_source(ctx, spec)
    elif ctx.role == "sink":
        return (await spool_client.run_sink(ctx, spec)).decode(errors="surrogateescape") or None
    elif segment is not None:
        await per_segment.run_each(ctx, program, segment, cut_at, join)
    else:
        with ctx.unsaveable():
            chunks = (expect_bytes(ctx, batch) async for batch in ctx.input)
            await pipe_through(program, chunks, ctx.emit, ctx.note_silence)
    return None
