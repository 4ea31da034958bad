"""What passes between a relay and a worker that has a ticket, after the preamble and before TLS.

The relay sends a challenge, the worker a claim, and the relay a verdict. Each has a fixed size,
since neither side has proved the token to the other.
"""

import hmac
import struct
from typing import NamedTuple, Self

from streamgrid.errors import printable
from streamgrid.protocol.paths import Ticket
from streamgrid.protocol.preamble import PREAMBLE_SIZE, Preamble, leads_to, tag

_CLAIM = struct.Struct(f"!{PREAMBLE_SIZE}s?8s")
CHALLENGE_SIZE = 16
CLAIM_SIZE = _CLAIM.size + 32
VERDICT_SIZE = 256
GRANTED = bytes(VERDICT_SIZE)
"""Any other verdict is the cause of a refusal, as text."""

PING = b"."
"""The relay sends this on a waiting connection, and has it sent back. No preamble begins so."""
PING_EVERY = 20.0
"""Some carriers' NATs forget a connection after 30 s of silence."""
ANY = tag("")


class Claim(NamedTuple):
    preamble: Preamble
    """This is for the far end. It names the ticket's job and two workers, the claimant first."""
    waits: bool
    """The claimant will wait to be dialled, and does not dial."""
    way: bytes
    """The tag of the far end's address, or of the uplink of the end that waits, or else ANY."""

    def signed(self, secret: bytes, challenge: bytes) -> bytes:
        claim = _CLAIM.pack(self.preamble.pack(), self.waits, self.way)
        return claim + hmac.digest(secret, challenge + claim, "sha256")

    @classmethod
    def unpack(cls, signed: bytes) -> Self:
        preamble, waits, way = _CLAIM.unpack_from(signed)
        return cls(Preamble.unpack(preamble), waits, way)


def covers(ticket: Ticket, preamble: Preamble) -> bool:
    """Whether the preamble leads from one of the ticket's ends to its job at the other."""
    is_for_job = leads_to(ticket.job, preamble.route)
    return is_for_job and {preamble.origin, preamble.target} == set(map(tag, ticket.ends))


def refusal(cause: str) -> bytes:
    return cause.encode()[:VERDICT_SIZE].ljust(VERDICT_SIZE, b"\0")


def cause_in(verdict: bytes) -> str:
    return printable(" ".join(verdict.rstrip(b"\0").decode(errors="replace").split()))
