"""The exceptions streamgrid raises, and helpers that word their messages."""

import os
from collections.abc import Iterable


class StreamgridError(Exception):
    """A failure whose message is complete: it is shown without a traceback."""


class ConfigError(StreamgridError):
    """A pipeline, scenario, config file, token or address that cannot be used."""


class ConnectError(StreamgridError):
    """The other side could not be reached, or the connection to it broke."""


class RequestError(StreamgridError):
    """The coordinator refused a request, or could not carry it out."""


class RevokedError(RequestError):
    """The coordinator refused a worker for good, because its token has been revoked."""


class TaskError(StreamgridError):
    """Raised by a task to fail its job at once, with a plain message instead of a traceback."""


class TransientError(TaskError):
    """Raised by a task for trouble that should pass, such as a full disk.

    Within `ctx.retry`, the call is made again. Otherwise the task restarts from its checkpoint.
    Either goes on, at growing intervals, until the job's recovery deadline.
    """


class DeadlineError(TransientError):
    """Trouble that should have passed has outlasted the job's recovery deadline."""


class FixableError(TaskError):
    """Trouble that somebody must see to. The job fails at once, and keeps its checkpoint."""


class StartOverError(TaskError):
    """Raised by a sink that has published nothing, and has lost what it took.

    The tasks that streams join to it start again from the beginning. If one cannot, the job fails.
    """


class BadRecordError(TaskError):
    """A record that cannot be read or processed, in a task that does not skip them."""


class OptionError(TaskError):
    """An option of a built-in task that does not make sense, or not with the others."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option}: {problem}")
        self.option = option
        """The option's name, with dots if it is inside another option."""


class UnreachableError(ConnectError):
    """Not even the other side's daemon answered, so the path or the address is at fault."""


class RejectedError(ConnectError):
    """The other side is there but will not have us, and trying again will not help."""


class ProtocolError(StreamgridError):
    """A peer sent something that the protocol does not allow."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Suggests the known name nearest to a misspelt one, or else lists the choices."""
    from difflib import get_close_matches

    choices = sorted(known)
    if nearest := get_close_matches(name, choices, n=1):
        return f'did you mean "{nearest[0]}"?'
    return f"choose from {listing(choices)}" if choices else "there are none to choose from"


def printable(text: str) -> str:
    """Text from tasks and peers must not steer a terminal, or hide part of itself."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def listing(names: Iterable[str], limit: int = 12) -> str:
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def cause_of(error: BaseException) -> str:
    """Says why a system call failed, in words and without the errno."""
    if isinstance(error, OSError) and type(error).__module__ == "builtins" and error.errno:
        return os.strerror(error.errno).lower()
    if isinstance(error, TimeoutError):
        return "timed out"
    return str(getattr(error, "strerror", None) or error) or type(error).__name__
