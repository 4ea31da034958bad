"""Where a command reads or writes: on this machine, on a worker, or on a host that ssh reaches."""

import os
import re
from dataclasses import dataclass
from typing import Self

from streamgrid.errors import ConfigError
from streamgrid.protocol.job_spec import NAME, NAME_RULE
from streamgrid.temporary.ssh.login import Login

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_ON_A_HOST = re.compile(r"((?:[^/:]*@)?\[[^/\]]*\]|[^/:]*):(.*)", re.DOTALL)
"""As for scp and rsync, a colon names a host unless a slash comes before it."""


@dataclass(frozen=True)
class Place:
    path: str
    """It is absolute, but that of an ssh host may begin with `~` instead."""
    worker: str | None = None
    login: Login | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text or "\0" in text:
            raise ConfigError(f"{text!r} is not a path")
        if scheme := _SCHEME.match(text):
            if scheme[1].lower() == "ssh":
                return cls._over_ssh(text, text[scheme.end() :])
            raise ConfigError(
                f'"{text}" is not a place; write /path, WORKER:/path or ssh://host/path'
            )
        if on_a_host := _ON_A_HOST.fullmatch(text):
            return cls._on_worker(text, *on_a_host.groups())
        path = os.path.expanduser(text)
        try:
            return cls(_tidy(path if os.path.isabs(path) else f"{os.getcwd()}/{path}"))
        except FileNotFoundError:
            raise ConfigError(f'cannot find "{text}": the current folder is gone') from None

    @property
    def is_local(self) -> bool:
        return self.machine is None

    @property
    def machine(self) -> str | Login | None:
        """This is equal for places that are known to be on one machine."""
        return self.worker or self.login

    def __str__(self) -> str:
        if self.login:
            is_plain = self.path.startswith("/") and self.path.split("/")[1] != "~"
            return f"ssh://{self.login}{'' if is_plain else '/'}{self.path}"
        return f"{self.worker}:{self.path}" if self.worker else self.path

    @classmethod
    def _over_ssh(cls, text: str, rest: str) -> Self:
        authority, slash, path = rest.partition("/")
        try:
            login = Login.parse(authority)
        except ValueError as error:
            raise ConfigError(f'"{text}" {error}; write ssh://[user@]host[:port]/path') from None
        if not slash:
            raise ConfigError(f'"{text}" has no path; write {text}/path, or {text}/~/path at home')
        is_at_home = path == "~" or path.startswith("~/")
        return cls(_tidy(f"/{path}")[is_at_home:], login=login)

    @classmethod
    def _on_worker(cls, text: str, host: str, path: str) -> Self:
        if NAME.fullmatch(host) and path.startswith("/"):
            return cls(_tidy(path), worker=host)
        tail = path if path.startswith("/") else f"/~/{path.removeprefix('~').removeprefix('/')}"
        forms = f"ssh://{host}{tail} to go through ssh, or ./{text} for a path on this machine"
        if NAME.fullmatch(host):
            raise ConfigError(
                f'"{text}" has no absolute path; write {host}:/PATH for a worker, {forms}'
            )
        if "@" in host or "[" in host:
            raise ConfigError(f'"{text}" is not a place; write {forms}')
        raise ConfigError(
            f'"{host}" cannot be a worker\'s name, which has {NAME_RULE}; '
            f"write ./{text} for a path on this machine"
        )


def _tidy(path: str) -> str:
    """Leaves `..` as it is, since what comes before it may be a link."""
    return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))
