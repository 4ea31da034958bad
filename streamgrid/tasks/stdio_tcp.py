"""The tasks `stdin`, `stdout`, `tcp.listen` and `tcp.connect`, whose I/O a spool server does.

A TCP task is a source if it has no inputs, and otherwise a sink.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import ROLE, PlanHints
from streamgrid.api.spool_context import SpoolContext
from streamgrid.errors import OptionError
from streamgrid.spooling.spool import DEFAULT_CAPACITY
from streamgrid.tasks import spool_client
from streamgrid.units import Size


def _stdio_hints(options: Mapping[str, Any], **kinds: Any) -> PlanHints:
    spool_client.check_spool(options["spool"])
    return PlanHints(**kinds, resumable=False)


@with_hints(lambda options: _stdio_hints(options, gives="bytes", deterministic=True))
@task(movable=False, role="source")
async def stdin(ctx: SpoolContext, spool: Size = DEFAULT_CAPACITY) -> None:
    """Sends the standard input of `streamgrid run`."""
    await spool_client.run_source(ctx, spool_client.EndpointSpec(spool))


@with_hints(lambda options: _stdio_hints(options, takes="bytes"))
@task(movable=False, role="sink")
async def stdout(ctx: SpoolContext, spool: Size = DEFAULT_CAPACITY) -> None:
    """Writes to the standard output of `streamgrid run`, each byte once."""
    await spool_client.run_sink(ctx, spool_client.EndpointSpec(spool))


def _tcp_hints(options: Mapping[str, Any]) -> PlanHints:
    spool_client.check_spool(options["spool"])
    spool_client.check_port(options["port"])
    if options[ROLE] == "transform":
        raise OptionError("port", "data goes one way, so a task has inputs or consumers, not both")
    if options[ROLE] == "source":
        return PlanHints(gives="bytes", resumable=options["forever"], deterministic=True)
    if options["forever"]:
        raise OptionError("forever", "it is for a source, and no task has this one as its input")
    return PlanHints(takes="bytes", resumable=False)


@with_hints(_tcp_hints)
@task(movable=False)
async def listen(
    ctx: SpoolContext, host: str, port: int, forever: bool = False, spool: Size = DEFAULT_CAPACITY
) -> None:
    """Reads or writes the first connection to a port; or `forever` reads the lines of all."""
    await _carry(ctx, forever, spool, host=host, port=port, listens=True)


@with_hints(_tcp_hints)
@task(movable=False)
async def connect(
    ctx: SpoolContext, host: str, port: int, forever: bool = False, spool: Size = DEFAULT_CAPACITY
) -> None:
    """Reads or writes one connection to a server; or `forever` reads lines, and reconnects."""
    await _carry(ctx, forever, spool, host=host, port=port, listens=False)


async def _carry(ctx: SpoolContext, forever: bool, spool: int, **options: Any) -> None:
    # The loader has not checked the options that came by `needs`.
    _tcp_hints(options | {"forever": forever, "spool": spool, ROLE: ctx.role})
    options["deadline"] = ctx.deadline
    kind = "TcpLines" if forever else "TcpStream"
    spec = spool_client.EndpointSpec(spool, f"streamgrid.spooling.endpoints.tcp:{kind}", options)
    run = spool_client.run_source if ctx.role == "source" else spool_client.run_sink
    async with spool_client.never_ending(ctx) if forever else nullcontext():
        await run(ctx, spec)
