"""Where a broker is, how a task proves itself to it, and what comes of a refusal.

State key "begun": the task has carried a message.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from ipaddress import ip_address

from streamgrid.api import Context, TaskError, TransientError

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)):([0-9]{1,5})")


class RefusedError(TaskError):
    """Trouble with a broker that will last until somebody sees to it."""


@dataclass(frozen=True)
class BrokerAccess:
    broker: str
    username: str | None
    password: str | None = field(repr=False)
    tls: bool | None
    """False, unlike None, allows a password to cross the network in clear."""
    ca_file: str | None
    cert_file: str | None
    key_file: str | None

    @property
    def encrypted(self) -> bool:
        return bool(self.tls or self.ca_file or self.cert_file)

    def check(self) -> None:
        if self.password is not None and self.username is None:
            raise TaskError("it has a password but no username; give both")
        check_tls_files(self.ca_file, self.cert_file, self.key_file, RefusedError)

    def guard_password(self, host: str) -> None:
        """Refuses a login at `host` that would send the password itself in clear."""
        if self.password and self.tls is None and not self.encrypted and not is_loopback(host):
            raise RefusedError(
                f"a login at {host} shows its password to the network; "
                "set tls: true, or tls: false if the network is to be trusted"
            )


def check_tls_files(
    ca_file: str | None, cert_file: str | None, key_file: str | None, missing: type[TaskError]
) -> None:
    """Raises `missing` for a file that the worker lacks."""
    if key_file and not cert_file:
        raise TaskError("it has a key_file but no cert_file; give both")
    for option, path in {"ca_file": ca_file, "cert_file": cert_file, "key_file": key_file}.items():
        if path is not None and not os.path.isabs(path):
            raise TaskError(f'{option}: "{path}" is a relative path; start it with /')
        if path is not None and not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise missing(f"{option}: its worker has no readable file {path}")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower().removesuffix(".") == "localhost"


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip())
    if not (match and 0 < int(match[3]) < 2**16):
        raise TaskError(f'broker: "{address}" is not an address; write it as HOST:PORT')
    return match[1] or match[2], int(match[3])


def topics_of(topic: str | list[str]) -> list[str]:
    if not (topics := list(dict.fromkeys([topic] if isinstance(topic, str) else topic))):
        raise TaskError("topic: the list is empty; name at least one")
    return topics


@contextmanager
def keeping_checkpoints(ctx: Context) -> Iterator[None]:
    """A TaskError discards the job's checkpoints, which is too much for a changed password."""
    try:
        yield
    except RefusedError as error:
        if ctx.state.get("begun"):
            raise TransientError(str(error)) from None
        raise
