"""Daemon logs, on stderr: readable on a terminal, one JSON object a line anywhere else."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

Sink = Callable[[Mapping[str, Any]], None]

_LEVELS = ("debug", "info", "warning", "error")
_threshold = "info"
_sink: ContextVar[Sink | None] = ContextVar("sink", default=None)


def set_level(level: str) -> None:
    global _threshold
    _threshold = level


@contextmanager
def redirected(sink: Sink) -> Iterator[None]:
    """Gives `sink` the events of this block and of the tasks that it starts."""
    earlier = _sink.set(sink)
    try:
        yield
    finally:
        _sink.reset(earlier)


def show_trouble(source: str, output: Callable[[str], None], event: Mapping[str, Any]) -> None:
    """A sink for a daemon within a command, which shows only what tasks print, and crashes."""
    if "line" in event:
        output(f"[{source}] {event['line']}")
    elif "exception" in event:
        output(f"[{source}] {event['event']}: {event['exception']}")


def log_crash(error: BaseException) -> None:
    log.error("internal error", exc_info=error)


class _Stderr:
    """A full disk or a closed pipe under the log must not stop the daemon."""

    def msg(self, line: str) -> None:
        with suppress(OSError):
            sys.stderr.write(f"{line}\n")

    debug = info = warning = error = msg


def _route(_: object, level: str, event: EventDict) -> EventDict:
    if sink := _sink.get():
        sink(event)
    if sink or _LEVELS.index(level) < _LEVELS.index(_threshold):
        raise structlog.DropEvent
    return event


def _rendering() -> list[Processor]:
    if sys.stderr.isatty():
        return [
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback),
        ]
    return [structlog.processors.TimeStamper(fmt="iso"), structlog.processors.JSONRenderer()]


# Wrapped rather than configured, since a program that embeds a cluster may use structlog itself.
log: FilteringBoundLogger = structlog.wrap_logger(
    _Stderr(),
    processors=[
        structlog.processors.add_log_level,
        structlog.processors.format_exc_info,
        _route,
        *_rendering(),
    ],
    wrapper_class=structlog.make_filtering_bound_logger("debug"),
)
