"""`coordinator` and `worker`: running a daemon in the foreground."""

import gc
import os
import shlex
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from streamgrid.cli.shared_options import (
    FILE,
    check_task_types,
    connection_options,
    parse_label,
    say,
    split_task_types,
    stop_signals,
)
from streamgrid.errors import ConfigError
from streamgrid.units import parse_rate, parse_size

if TYPE_CHECKING:
    import asyncio

    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")


def _daemon_options(command: Callable[..., None]) -> Callable[..., None]:
    levels = click.Choice(["debug", "info", "warning", "error"])
    for option in (
        click.option("--stop-at-end-of-stdin", is_flag=True, hidden=True),
        click.option(
            "--log-level",
            type=levels,
            default="info",
            show_default=True,
            help="The least that it logs.",
        ),
        click.option("--metrics", metavar="HOST:PORT", help="Serve /metrics and /health there."),
        click.option("--config", type=FILE, metavar="FILE", help="Settings; flags override them."),
        click.option("--state-dir", type=FILE, metavar="DIR", help="Where it keeps its files."),
    ):
        command = option(command)
    return command


@click.command()
@click.option("--listen", metavar="HOST:PORT", help="By default, the coordinator's address.")
@connection_options
@_daemon_options
def coordinator(
    listen: str | None,
    coordinator: str | None,
    stop_at_end_of_stdin: bool,
    config: Path | None,
    log_level: str,
    **flags: Any,
) -> None:
    """Run the coordinator.

    Given no token, it makes one, keeps it in its state directory, and prints how to join.
    """
    from streamgrid.coordinator.config import CoordinatorConfig
    from streamgrid.coordinator.daemon import Coordinator
    from streamgrid.logging_setup import log
    from streamgrid.state_dir import default_state_dir
    from streamgrid.transport.security import tokens

    settings = _settings(CoordinatorConfig, config, "listen", listen=listen or coordinator, **flags)
    state_dir = settings.state_dir or default_state_dir("coordinator")
    given = tokens.given_token(settings.token_file)
    token = given or tokens.own_token(state_dir)

    async def serve(stop: "asyncio.Event") -> None:
        async with Coordinator.serving(settings, state_dir, token) as daemon:
            log.info("listening", address=str(daemon.address), state_dir=str(state_dir))
            if not given:
                _say_how_to_join(*daemon.address, state_dir.absolute() / tokens.TOKEN_FILE)
            await stop.wait()
        log.info("stopped")

    _serve(serve, log_level, stop_at_end_of_stdin)


@click.command()
@click.option("--name", help="What pipelines call it. One of a kind in the cluster.")
@click.option("--listen", metavar="HOST:PORT", help="Its one inbound port. [default: any free one]")
@click.option(
    "--advertise",
    metavar="HOST:PORT",
    multiple=True,
    help="Where other workers reach that port. May be repeated.",
)
@click.option("--no-listen", is_flag=True, default=None, help="Open no port, and only dial out.")
@click.option(
    "--uplink",
    "uplinks",
    metavar="DEVICE",
    multiple=True,
    help="A network device to use. May be repeated.",
)
@click.option("--label", "labels", metavar="KEY=VALUE", multiple=True, help="May be repeated.")
@click.option(
    "--allow", metavar="TYPE", multiple=True, help="Run only these task types. May be repeated."
)
@click.option(
    "--root",
    "roots",
    type=FILE,
    metavar="FOLDER",
    multiple=True,
    help="Keep built-in tasks within it, and run no code unless --allow says so. May be repeated.",
)
@click.option("--max-rate", type=parse_rate, metavar="RATE", help="Of its data, in each direction.")
@click.option(
    "--monthly-budget", type=parse_size, metavar="SIZE", help="Of its data, sent plus received."
)
@click.option("--secrets-dir", type=FILE, metavar="DIR", help="Has a file for each {secret: NAME}.")
@connection_options
@_daemon_options
def worker(
    labels: tuple[str, ...],
    allow: tuple[str, ...],
    roots: tuple[Path, ...],
    advertise: tuple[str, ...],
    uplinks: tuple[str, ...],
    stop_at_end_of_stdin: bool,
    config: Path | None,
    log_level: str,
    **flags: Any,
) -> None:
    """Run a worker. It waits for the coordinator if that is not up yet.

    SIGTERM, SIGHUP or Ctrl-C first moves away the tasks that can move. A further SIGTERM or Ctrl-C
    stops it at once.
    """
    import asyncio

    from streamgrid.protocol.job_spec import NAME, NAME_RULE
    from streamgrid.transport.net.addresses import DEFAULT_COORDINATOR
    from streamgrid.transport.security.tokens import find_token, given_token
    from streamgrid.worker.config import WorkerConfig
    from streamgrid.worker.daemon import Worker

    settings = _settings(
        WorkerConfig,
        config,
        "coordinator",
        allow=split_task_types(allow),
        roots=roots or None,
        advertise=advertise or None,
        **flags,
    )
    settings = replace(settings, labels=settings.labels | dict(map(parse_label, labels)))
    if stop_at_end_of_stdin:  # its parent has drained it, or is stopping the whole cluster
        settings = replace(settings, drain_timeout=0)
    if not NAME.fullmatch(settings.name):
        raise ConfigError(f"a worker needs a --name of {NAME_RULE}")
    if settings.allow:
        check_task_types(settings.allow)
    if uplinks:
        try:
            settings = settings.with_uplinks(uplinks)
        except ValueError as error:
            raise ConfigError(str(error)) from None

    async def serve(stop: asyncio.Event) -> None:
        if settings.coordinator == DEFAULT_COORDINATOR and not given_token(settings.token_file):
            await _await_own_token(stop)
        if not stop.is_set():
            await Worker(settings, find_token(settings.token_file)).run(stop)

    _serve(serve, log_level, stop_at_end_of_stdin)


def _settings(kind: type[Config], file: Path | None, address_key: str, **flags: Any) -> Config:
    """Flags beat the config file, which beats the environment. Its paths start at its folder."""
    from streamgrid.transport.net.addresses import given_coordinator

    settings, stated = kind(), dict[str, Any]()
    if file:
        from streamgrid.pipeline.yaml.document import Document

        document = Document(file)
        settings, stated = document.parse(kind), document.value
        settings = replace(
            settings, **{key: _from(file.parent, value) for key, value in vars(settings).items()}
        )
    if address_key not in stated:
        flags[address_key] = given_coordinator(flags[address_key])
    try:
        return replace(settings, **{key: flag for key, flag in flags.items() if flag is not None})
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _from(folder: Path, setting: Any) -> Any:
    if type(setting) is tuple:
        return tuple(_from(folder, each) for each in setting)
    return folder / setting.expanduser() if isinstance(setting, Path) else setting


async def _await_own_token(stop: "asyncio.Event") -> None:
    """With no flags at all, the token is the one that the coordinator will make when it starts."""
    import asyncio

    from streamgrid.logging_setup import log
    from streamgrid.transport.security.tokens import own_token_file

    if not (path := own_token_file()).exists():
        log.warning("no token given; waiting for a coordinator here to make one", file=str(path))
    while not (path.exists() or stop.is_set()):
        await asyncio.sleep(0.1)


def _signal_at_end_of_stdin() -> None:
    """Ties a daemon's life to that of the process that holds the pipe."""
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(
    daemon: "Callable[[asyncio.Event], Awaitable[None]]", log_level: str, stop_at_end_of_stdin: bool
) -> None:
    """Runs `daemon` with an event that each stop signal sets."""
    import asyncio

    import uvloop

    from streamgrid import logging_setup

    async def main() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        is_stopping = False

        def on_signal(number: signal.Signals) -> None:
            nonlocal is_stopping
            if is_stopping and number is signal.SIGHUP:
                return  # a terminal that closes sends two, which is not to cut a drain short
            is_stopping = True
            logging_setup.log.info("stopping", signal=number.name)
            stop.set()

        for number in stop_signals():
            loop.add_signal_handler(number, on_signal, number)
        if stop_at_end_of_stdin:
            threading.Thread(target=_signal_at_end_of_stdin, daemon=True).start()
        await daemon(stop)

    logging_setup.set_level(log_level)
    gc.freeze()  # or each full collection would stop everything to walk the imported modules
    uvloop.run(main())


def _say_how_to_join(host: str, port: int, token_file: Path) -> None:
    import socket

    from streamgrid.logging_setup import log
    from streamgrid.transport.net.addresses import Address

    address = Address(socket.gethostname() if Address(host, port).is_wildcard else host, port)
    flags = ["--coordinator", str(address), "--token-file", str(token_file)]
    command = shlex.join(["streamgrid", "worker", "--name", "NAME", *flags])
    if sys.stderr.isatty():
        say(f"\nTo join, copy {token_file} to the machine and run:\n\n  {command}\n")
    else:
        log.info("to join, copy the token file to the machine and run the command", command=command)
