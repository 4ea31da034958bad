"""Mutual TLS 1.3, the only way that any two processes talk over a network."""

import json
import secrets
import ssl
import tempfile
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, Self

from streamgrid.protocol.grants import Grant
from streamgrid.protocol.messages import Credentials

HANDSHAKE_TIMEOUT = 10.0


class Role(StrEnum):
    COORDINATOR = "coordinator"
    WORKER = "worker"
    CLIENT = "client"

    @property
    def hostname(self) -> str:
        """The name in this role's certificates. Real host names play no part."""
        return f"{self}.streamgrid.invalid"


class Guest(NamedTuple):
    """A peer that has only a worker or client token, and is trusted with no more than that says."""

    id: str
    """The id of the guest's token."""
    name: str = ""
    """The only name that the guest may join under, if the token has one."""
    labels: Mapping[str, str] = {}
    """The labels that the token vouches for, whatever the worker says."""
    allow: tuple[str, ...] | None = None
    """The only task types that the guest may be given."""
    grants: tuple[Grant, ...] = ()
    """Only a client token has these, and it has at least one."""

    @classmethod
    def new(
        cls, name: str = "", labels: Mapping[str, str] = {}, allow: Sequence[str] | None = None
    ) -> Self:
        return cls(f"w{secrets.token_hex(6)}", name, labels, tuple(allow) if allow else None)

    @classmethod
    def new_client(cls, grants: Sequence[Grant]) -> Self:
        return cls(f"c{secrets.token_hex(6)}", grants=tuple(grants))

    @classmethod
    def from_terms(cls, id: str, name: str, text: str) -> Self:
        terms = json.loads(text)
        allow = tuple(terms["allow"]) if terms.get("allow") else None
        grants = tuple(map(Grant._make, terms.get("grants", ())))
        return cls(id, name, terms.get("labels", {}), allow, grants)

    @property
    def title(self) -> str:
        return f"{'client' if self.grants else 'worker'} token {self.id}"

    @property
    def terms(self) -> str:
        """The guest's grants, or its labels and task types, as its certificate has them."""
        if self.grants:
            return json.dumps({"grants": self.grants})
        return json.dumps({"labels": dict(self.labels), "allow": self.allow})


def guest_in(certificate: Mapping[str, Any] | None) -> Guest | None:
    """Takes what `getpeercert` returns."""
    subject = dict(pair for part in (certificate or {}).get("subject", ()) for pair in part)
    if "userId" not in subject:
        return None
    name, terms = subject.get("pseudonym", ""), subject.get("description", "{}")
    return Guest.from_terms(subject["userId"], name, terms)


class Tls:
    """The contexts with which one process dials and accepts."""

    def __init__(self, credentials: Credentials) -> None:
        self.dialling = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.accepting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.accepting.num_tickets = 0
        with tempfile.NamedTemporaryFile("w") as chain:  # the ssl module loads keys from files only
            chain.write(credentials.chain)
            chain.flush()
            for context in (self.dialling, self.accepting):
                context.minimum_version = ssl.TLSVersion.TLSv1_3
                context.verify_mode = ssl.CERT_REQUIRED
                context.verify_flags |= ssl.VERIFY_X509_STRICT
                context.load_verify_locations(cadata=credentials.authority)
                context.load_cert_chain(chain.name, password=credentials.password)
