"""`sync`: a folder from one place to others."""

from typing import TYPE_CHECKING, Any

import click

from streamgrid.cli.shared_options import (
    FAILED,
    Remote,
    complete,
    json_option,
    max_rate_option,
    max_time_option,
    parse_label,
    talks_to_coordinator,
)
from streamgrid.cli.ssh_options import ssh_options
from streamgrid.units import parse_duration

if TYPE_CHECKING:
    from streamgrid.client.reach import SshOptions


def _explain_rsyncs_flag(_: click.Context, __: click.Parameter, is_given: bool) -> None:
    if is_given:
        raise click.UsageError(
            "leave out rsync's flags: sync always keeps what -aHAXS does, compresses and shows its "
            "progress; mind that SOURCE always means rsync's SOURCE/, and that there is only one"
        )


@click.command()
@click.argument("source")
@click.argument("destinations", nargs=-1, required=True, metavar="DEST...")
@click.option("--delete", is_flag=True, help="Delete from DEST what SOURCE does not have.")
@click.option("--max-delete", type=int, metavar="N", help="Delete nothing if more than N would go.")
@click.option("-n", "--dry-run", is_flag=True, help="List what would happen, and change nothing.")
@click.option(
    "--exclude",
    metavar="PATTERN",
    multiple=True,
    help="Neither send nor delete these. May be repeated.",
)
@click.option("--checksum", is_flag=True, help="Compare files by their contents, not their times.")
@click.option("--watch", is_flag=True, help="Go on, and send each file once it has settled.")
@click.option(
    "--settle",
    type=parse_duration,
    metavar="DURATION",
    help="How long a file must stay the same.  [default: 10s]",
)
@click.option(
    "--remove-source", is_flag=True, help="Remove each file once every DEST has it durably."
)
@click.option("--receipts", metavar="FILE", help="Add a line of JSON here for each file stored.")
@click.option(
    "--via",
    metavar="KEY=VALUE",
    multiple=True,
    help="Also use relays with this label, whenever that is faster. May be repeated.",
)
@max_rate_option
@max_time_option
@click.option("-i", "--itemize", is_flag=True, help="List each change, as a dry run does.")
@click.option("-q", "--quiet", is_flag=True, help="Print nothing but problems.")
@click.option(
    *(f"-{letter}" for letter in "arvzPHAXS"),
    is_flag=True,
    hidden=True,
    expose_value=False,
    callback=_explain_rsyncs_flag,
)
@json_option
@ssh_options
@talks_to_coordinator
def sync(
    remote: Remote,
    source: str,
    destinations: tuple[str, ...],
    via: tuple[str, ...],
    quiet: bool,
    as_json: bool,
    ssh: "SshOptions",
    **flags: Any,
) -> None:
    """Make each DEST hold what SOURCE holds.

    Each is /path on this machine, WORKER:/path on a cluster, or ssh://[user@]host[:port]/path.
    What is in SOURCE goes directly into DEST, as with rsync's SOURCE/, with or without a slash.
    Only what differs is sent, and after any interruption the same command goes on from there.

    \b
      streamgrid sync ./photos ssh://vault/backup/photos
      streamgrid sync /data vault:/inbox --watch --remove-source
    """
    from streamgrid.cli import display
    from streamgrid.cli.sync_progress import SyncProgress
    from streamgrid.client.sync.options import SyncOptions
    from streamgrid.client.sync.transfer import Transfer

    options = SyncOptions(via=dict(map(parse_label, via)) if via else None, **flags)
    itemizes = options.itemize or options.dry_run
    progress = SyncProgress(
        has_many=len(destinations) > 1,
        keeps_changes=as_json and itemizes,
        lists_changes=itemizes,
        is_quiet=quiet,
    )
    transfer = Transfer(source, destinations, options, progress)

    def conclude() -> None:
        progress.conclude(transfer.result)
        if as_json:
            display.print_json(transfer.result)

    try:
        with progress:
            complete(
                transfer.run(ssh=ssh, **remote._asdict()),
                lambda: "the same command goes on from here",
            )
    except KeyboardInterrupt:
        conclude()
        raise
    conclude()
    if not transfer.result.ok:
        raise click.exceptions.Exit(FAILED)
