"""Where an object is and who asks for it, from a task's options."""

import os
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, NamedTuple

from streamgrid.api import Context, TaskError
from streamgrid.child_process import RESTRICTED
from streamgrid.units import Parsed

_URL = re.compile(r"s3://([A-Za-z0-9][\w.-]*)(?:/([^\x00-\x1f\x7f]*))?", re.ASCII)
_ENDPOINT = re.compile(r"(https?)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_MAX_KEY = 1024


def split(url: object) -> tuple[str, str]:
    """The bucket and the key. The key of a prefix is empty, or ends with a slash."""
    if not (match := _URL.fullmatch(url) if isinstance(url, str) else None):
        raise ValueError(f"{url!r} is not of the form s3://BUCKET/KEY")
    key = match[2] or ""
    if key and {"", ".", ".."} & set(key.removesuffix("/").split("/")):
        raise ValueError(f'{url!r} has "//", "." or ".." in its key, on which servers disagree')
    if len(key.encode()) > _MAX_KEY:
        raise ValueError(f"its key is over the limit of {_MAX_KEY} bytes")
    return match[1], key


def is_prefix(key: str) -> bool:
    return not key or key.endswith("/")


def _url(url: object, *, of_object: bool = False) -> object:
    _, key = split(url)
    if of_object and is_prefix(key):
        raise ValueError(f"{url!r} names no object; write s3://BUCKET/KEY, with no slash last")
    return url


Url = Annotated[str, Parsed("url", _url, ("string",))]
ObjectUrl = Annotated[str, Parsed("url", partial(_url, of_object=True), ("string",))]


class S3Credentials(NamedTuple):
    access: str
    secret: str
    token: str | None


@dataclass(frozen=True)
class S3Location:
    bucket: str
    key: str
    endpoint: str | None
    region: str | None
    keys: S3Credentials | None = field(repr=False)
    profile: str | None
    anonymous: bool
    """Without keys, a profile or this, the worker's own credentials are used, if it has any."""

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.key}"


def locate(
    ctx: Context,
    url: str,
    endpoint: str | None,
    region: str | None,
    access_key: str | None,
    secret_key: str | None,
    session_token: str | None,
    profile: str | None,
    anonymous: bool,
) -> S3Location:
    if ctx.parallelism > 1:
        raise TaskError("it cannot have parallelism, since bytes are one stream")
    if ctx.state.setdefault("url", url) != url:
        raise TaskError(
            f"it was saved with url: {ctx.state['url']}, and cannot go on with {url}; "
            "change that back, or start the job afresh"
        )
    if region is not None and not re.fullmatch(r"[\w-]+", region, re.ASCII):
        raise TaskError(f"region: {region!r} is not a name such as eu-west-1")
    keys = _keys(access_key, secret_key, session_token)
    if bool(keys) + (profile is not None) + anonymous > 1:
        raise TaskError("give only one of access_key, profile and anonymous")
    if profile == "":
        raise TaskError("profile: it is empty; name one, or leave it out")
    if RESTRICTED in os.environ and not keys:
        if profile:
            raise TaskError(
                "a worker with --allow or --root lends no profile; give access_key and secret_key, "
                "each as {secret: NAME} with a file in its --secrets-dir"
            )
        anonymous = True
    endpoint = None if endpoint is None else _as_signed(endpoint)
    return S3Location(*split(url), endpoint, region, keys, profile, anonymous)


def _keys(access: str | None, secret: str | None, token: str | None) -> S3Credentials | None:
    given = {"access_key": access, "secret_key": secret, "session_token": token}
    for name, value in given.items():
        if value is not None and not re.fullmatch("[!-~]+", value):
            raise TaskError(f"{name} is empty, or has a space or a character that no key has")
    if access and secret:
        return S3Credentials(access, secret, token)
    if any(given.values()):
        raise TaskError("give both access_key and secret_key, or neither")
    return None


def _as_signed(endpoint: str) -> str:
    """The endpoint in the one form that a proxy on the way would not change."""
    match = _ENDPOINT.fullmatch(endpoint.lower())
    if not match or int(match[3] or 0) > 65535:
        raise TaskError("endpoint: write it as https://HOST or http://HOST:PORT, with no path")
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" + (
        f":{port}" if port and int(port) != _DEFAULT_PORTS[scheme] else ""
    )
