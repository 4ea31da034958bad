"""Certificates issued under a key that the token determines, so nobody handles any files."""

import secrets
import zlib
from datetime import UTC, datetime
from ssl import DER_cert_to_PEM_cert
from typing import NamedTuple

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from streamgrid.errors import ConfigError
from streamgrid.protocol.messages import Credentials
from streamgrid.transport.security.tls import Guest, Role
from streamgrid.transport.security.tokens import (
    content_of,
    derived_kind,
    encode_client_token,
    encode_worker_token,
    is_client_token,
    secret_of,
)

_AUTHORITY = "streamgrid cluster"
_DESCRIPTION = x509.ObjectIdentifier("2.5.4.13")
_MAX_TERMS = 8192
"""The most characters of a token's terms. A handshake refuses a far larger certificate."""


class _Identity(NamedTuple):
    """What a worker or client token holds: a key's seed, and two certificates as DER."""

    seed: bytes
    certificate: bytes
    authority: bytes


def issue(token: str, role: Role) -> Credentials:
    """Returns a key, and the certificate that lets it act as `role` in the token's cluster.

    A worker or client token can only give its own, which says what its holder may do.
    """
    is_ready_made = derived_kind(token) and role is not Role.COORDINATOR
    identity = _unpack(token) if is_ready_made else _new_identity(token, role)
    password = secrets.token_hex(32).encode()
    locked_key = Ed25519PrivateKey.from_private_bytes(identity.seed).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    chain = DER_cert_to_PEM_cert(identity.certificate) + locked_key.decode()
    return Credentials(DER_cert_to_PEM_cert(identity.authority), chain, password)


def worker_token(token: str, guest: Guest) -> str:
    if len(guest.terms) > _MAX_TERMS:
        raise ConfigError(f"a token holds up to {_MAX_TERMS} characters of labels and task types")
    return encode_worker_token(_pack(token, guest))


def client_token(token: str, guest: Guest) -> str:
    """It has a worker's certificate, since its holder's commands start temporary workers."""
    if len(guest.terms) > _MAX_TERMS:
        raise ConfigError(f"a token holds up to {_MAX_TERMS} characters of grants")
    return encode_client_token(_pack(token, guest))


def client_in(token: str) -> Guest | None:
    """Returns what a client token says, or None for any other token."""
    if not is_client_token(token):
        return None
    subject = x509.load_der_x509_certificate(_unpack(token).certificate).subject
    parts = {each.oid: str(each.value) for each in subject}
    return Guest.from_terms(parts[x509.NameOID.USER_ID], "", parts[_DESCRIPTION])


def ticket_key(token: str) -> bytes:
    """Returns the key for the secrets of tickets. A worker token does not give it away."""
    return HKDF(hashes.SHA256(), 32, None, b"streamgrid tickets 1").derive(secret_of(token))


def _pack(token: str, guest: Guest) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(_new_identity(token, Role.WORKER, guest)))


def _unpack(token: str) -> _Identity:
    try:
        return msgspec.msgpack.decode(zlib.decompress(content_of(token)), type=_Identity)
    except (zlib.error, msgspec.DecodeError):
        kind = derived_kind(token)
        raise ConfigError(f"the {kind} token was not made by `streamgrid token --{kind}`") from None


def _new_identity(token: str, role: Role, guest: Guest | None = None) -> _Identity:
    derivation = HKDF(hashes.SHA256(), 32, None, b"streamgrid authority 1")
    signer = Ed25519PrivateKey.from_private_bytes(derivation.derive(secret_of(token)))
    key = Ed25519PrivateKey.generate()
    return _Identity(
        key.private_bytes_raw(),
        _certify(role.hostname, key.public_key(), signer, guest),
        _certify(_AUTHORITY, signer.public_key(), signer),
    )


def _certify(
    subject: str, key: Ed25519PublicKey, signer: Ed25519PrivateKey, guest: Guest | None = None
) -> bytes:
    is_authority = subject == _AUTHORITY
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder(
            _name(_AUTHORITY), _name(subject, guest), key, x509.random_serial_number()
        )
        # Valid for all time, so that clocks need not agree.
        .not_valid_before(datetime(1960, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if not is_authority:
        names = x509.SubjectAlternativeName([x509.DNSName(subject)])
        builder = builder.add_extension(names, critical=False)
    return builder.sign(signer, None).public_bytes(serialization.Encoding.DER)


def _name(text: str, guest: Guest | None = None) -> x509.Name:
    parts = {x509.NameOID.COMMON_NAME: text}
    if guest:
        parts |= {
            x509.NameOID.USER_ID: guest.id,
            x509.NameOID.PSEUDONYM: guest.name,
            _DESCRIPTION: guest.terms,
        }
    return x509.Name(x509.NameAttribute(kind, value) for kind, value in parts.items() if value)
