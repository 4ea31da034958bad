"""`workers` and `links`: what a cluster is made of."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamgrid.cli.shared_options import FILE, Remote, json_option, say, talks_to_coordinator
from streamgrid.units import format_duration, format_rate, parse_duration

if TYPE_CHECKING:
    from streamgrid.client import AsyncClient


@click.command()
@json_option
@talks_to_coordinator
def workers(remote: Remote, as_json: bool) -> None:
    """List the workers, their uplinks and their traffic."""
    from streamgrid.cli import display
    from streamgrid.protocol import status_text

    found = remote.ask(lambda client: client.workers())
    if as_json:
        display.print_json(found)
        return
    rows = (
        (
            worker.name,
            "revoked" if worker.revoked else worker.state,
            worker.address or "dials out",
            status_text.describe_load(worker),
            *status_text.describe_traffic(worker.traffic),
            ",".join(map("=".join, worker.labels.items())),
            " ".join(status_text.duties(worker)),
        )
        for worker in found
    )
    traffic = "SENDING", "RECEIVING", "THIS MONTH"
    display.print_table(
        ("NAME", "STATE", "ADDRESS", "BUSY CORES", *traffic, "LABELS", "TASKS"), rows
    )
    if uplinks := [*status_text.uplink_rows(found)]:
        click.echo()
        display.print_table(("WORKER", "UPLINK", "STATE", *traffic, ""), uplinks)
    for worker in found:
        if worker.address_error:
            say(f"warning: {worker.address_error}")


@click.command()
@click.option("--measure", is_flag=True, help="First probe every link that no job is using.")
@click.option(
    "--export",
    "folder",
    type=FILE,
    metavar="FOLDER",
    help="Write their history there, as a scenario that replays it.",
)
@click.option("--last", type=parse_duration, metavar="DURATION", help="Export no more than this.")
@json_option
@talks_to_coordinator
def links(
    remote: Remote, measure: bool, folder: Path | None, last: float | None, as_json: bool
) -> None:
    """List the measured links between workers."""
    from streamgrid.cli import display
    from streamgrid.cli.display import if_known

    if last is not None and not folder:
        raise click.UsageError("--last goes with --export")
    found = remote.ask(lambda client: client.links(measure=measure))
    if folder:
        scenario = remote.ask(lambda client: _export(client, folder, last))
        say(f"wrote {scenario}; `run` and `simulate` replay it with --network")
    if as_json:
        display.print_json(found)
        return
    rows = (
        (
            link.source,
            link.target,
            if_known(link.bandwidth, format_rate),
            if_known(link.age, format_duration),
            if_known(link.predicted, format_rate),
            if_known(link.prediction_error, "{:.0%}".format),
            if_known(link.round_trip, lambda seconds: f"{seconds * 1000:.1f} ms"),
            if_known(link.flow or None, format_rate),
            link.error or "",
        )
        for link in found
    )
    headings = "FROM", "TO", "LATEST", "AGE", "FORECAST", "ERROR", "ROUND TRIP", "CARRYING", ""
    display.print_table(headings, rows)
    if not found and not measure:
        say("no link has been used or probed yet; --measure probes them all")


async def _export(client: "AsyncClient", folder: Path, last: float | None) -> Path:
    from streamgrid.client.async_client import ask
    from streamgrid.emulation.history_export import export
    from streamgrid.protocol.client_messages import GetHistory, HistoryReply
    from streamgrid.protocol.status import Quantity

    history = {}
    for link in await client.links():
        request = GetHistory(Quantity("bandwidth", link.source, link.target), last)
        history[link] = (await ask(client, request, HistoryReply)).samples
    return export(folder, await client.workers(), history)
