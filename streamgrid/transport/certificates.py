"""Certificates issued under a key that the token determines, so nobody handles any files."""

import secrets
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from streamgrid.protocol.messages import Credentials
from streamgrid.transport.tls import Role
from streamgrid.transport.tokens import secret_of

_AUTHORITY = "streamgrid cluster"
_PEM = serialization.Encoding.PEM


def issue(token: str, role: Role) -> Credentials:
    """A fresh key, and the certificate that lets it act as `role` in the token's cluster."""
    seed = HKDF(hashes.SHA256(), 32, None, b"streamgrid authority 1").derive(secret_of(token))
    signer, key = Ed25519PrivateKey.from_private_bytes(seed), Ed25519PrivateKey.generate()
    authority = _certify(_AUTHORITY, signer.public_key(), signer)
    certificate = _certify(role.hostname, key.public_key(), signer)
    password = secrets.token_hex(32).encode()
    locked_key = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
    )
    return Credentials(authority, certificate + locked_key.decode(), password)


def _certify(subject: str, key: Ed25519PublicKey, signer: Ed25519PrivateKey) -> str:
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
        x509.CertificateBuilder(_name(_AUTHORITY), _name(subject), key, x509.random_serial_number())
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
    return builder.sign(signer, None).public_bytes(_PEM).decode()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
