"""Tokens. The cluster's is 32 random bytes, and any other a key with its certificates.

Anyone who sees a certificate can test guesses at the token offline, so a password will not do.
A checksum is how a generated token is told from one that somebody made up or mistyped.
"""

import base64
import hashlib
import os
import re
import secrets
from pathlib import Path

from streamgrid.errors import ConfigError, cause_of
from streamgrid.files.format_versions import NewerFormatError
from streamgrid.files.staging import replace_file
from streamgrid.state_dir import default_state_dir, hold_state_dir

_CLUSTER, _WORKER, _CLIENT = "sg", "sgw", "sgc"
_VERSIONS = {_CLUSTER: 1, _WORKER: 2, _CLIENT: 1}
"""A worker token of version 1 is one without labels or task types."""
_PREFIX = re.compile(r"(sg[wc]?)([0-9]{1,3})_")
_SECRET_SIZE, _CHECKSUM_SIZE = 32, 3
TOKEN_FILE = "token"
"""Where in its state directory a coordinator keeps a token that it made itself."""


def new_token() -> str:
    """A new cluster token."""
    return _encode(f"{_CLUSTER}{_VERSIONS[_CLUSTER]}_", secrets.token_bytes(_SECRET_SIZE))


def encode_worker_token(content: bytes) -> str:
    return _encode(f"{_WORKER}{_VERSIONS[_WORKER]}_", content)


def encode_client_token(content: bytes) -> str:
    return _encode(f"{_CLIENT}{_VERSIONS[_CLIENT]}_", content)


def is_worker_token(token: str) -> bool:
    return token.startswith(_WORKER)


def is_client_token(token: str) -> bool:
    return token.startswith(_CLIENT)


def derived_kind(token: str) -> str | None:
    """Returns "worker" or "client", or None for the cluster's token."""
    return "worker" if is_worker_token(token) else "client" if is_client_token(token) else None


def secret_of(token: str) -> bytes:
    if kind := derived_kind(token):
        raise ConfigError(f"this takes the cluster's token, and was given a {kind} token")
    return content_of(token)


def content_of(token: str, origin: str = "the token") -> bytes:
    if (marked := _PREFIX.match(token)) and int(marked[2]) > _VERSIONS[marked[1]]:
        raise ConfigError(str(NewerFormatError(origin, marked[2], _VERSIONS[marked[1]])))
    prefix = marked[0] if marked else ""
    letters = token.removeprefix(prefix)
    try:
        decoded = base64.b32decode(letters + "=" * (-len(letters) % 8), casefold=True)
    except ValueError:
        decoded = b""
    content = decoded[:-_CHECKSUM_SIZE]
    if not marked or len(content) < _SECRET_SIZE or _encode(prefix, content) != token:
        flag = f" --{kind}" if (kind := derived_kind(token)) else ""
        raise ConfigError(
            f"{origin} is not a streamgrid token, or was not copied whole; "
            f"make one with `streamgrid token{flag}`"
        )
    return content


def given_token(token_file: Path | None) -> str | None:
    """Returns the token in `token_file`, or else in STREAMGRID_TOKEN."""
    if token_file:
        try:
            token, origin = (
                token_file.read_text("utf-8-sig", "replace"),
                f"the text in {token_file}",
            )
        except OSError as error:
            raise ConfigError(
                f"cannot read the token file {token_file}: {cause_of(error)}"
            ) from None
    elif not (token := os.environ.get(origin := "STREAMGRID_TOKEN", "")):
        return None
    content_of(token.strip(), origin)
    return token.strip()


def own_token_file() -> Path:
    """Where this user's coordinator keeps its token, if it was started without flags."""
    return default_state_dir("coordinator", TOKEN_FILE)


def find_token(token_file: Path | None) -> str:
    """Returns the given token, or else the one that this user's own coordinator made."""
    own = own_token_file()
    if token := given_token(token_file) or (given_token(own) if own.exists() else None):
        return token
    raise ConfigError(
        "no token: pass the coordinator's with --token-file or STREAMGRID_TOKEN, "
        "or start one on this machine with `streamgrid coordinator`"
    )


def own_token(state_dir: Path) -> str:
    """Returns the token that a coordinator keeps in `state_dir`, made on the first call."""
    path = state_dir / TOKEN_FILE
    if not path.exists():
        with hold_state_dir(state_dir):
            replace_file(path, f"{new_token()}\n".encode())
    return find_token(path)


def _encode(prefix: str, content: bytes) -> str:
    checksum = hashlib.sha256(content).digest()[:_CHECKSUM_SIZE]
    return prefix + base64.b32encode(content + checksum).decode().lower().rstrip("=")
