"""The parameters with which libpq logs in, from a task's options and from nothing else."""

import os
import ssl

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from streamgrid.child_process import RESTRICTED
from streamgrid.connectors.brokers.auth import check_tls_files, is_loopback
from streamgrid.errors import FixableError, listing

_IN_URL = (
    *("host", "port", "dbname", "user", "password"),
    *("sslmode", "channel_binding", "target_session_attrs", "connect_timeout", "options"),
)
"""Some of libpq's others name files, which a worker's --root could not guard."""
_NO_FILE = "/dev/null/none"
_DEFAULTS = {
    "connect_timeout": "10",
    "client_encoding": "UTF8",
    "gssencmode": "disable",
    "passfile": _NO_FILE,
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}


def parameters_for(
    url: str,
    password: str | None,
    tls: bool | None,
    ca_file: str | None,
    cert_file: str | None,
    key_file: str | None,
) -> dict[str, str]:
    given = _parse(url)
    check_tls_files(ca_file, cert_file, key_file, FixableError)
    if password is not None and "password" in given:
        raise FixableError("it has a password both in its url and as an option; remove one")
    given.setdefault("password", password or "")
    hosts = given["host"].split(",")
    if RESTRICTED in os.environ and any(map(_is_socket, hosts)):
        raise FixableError("url: a worker with --allow or --root lends no Unix socket; name a host")
    if "sslmode" in given:
        if tls is not None:
            raise FixableError("it has both tls and an sslmode in its url; remove one")
    elif tls or ca_file or cert_file:
        given["sslmode"] = "verify-full"
    elif tls is False:
        given["sslmode"] = "disable"
    elif given["password"] and not all(is_loopback(each) or _is_socket(each) for each in hosts):
        raise FixableError(
            f"a login at {given['host']} may show its password to the network; "
            "set tls: true, or tls: false if the network is to be trusted"
        )
    verifies = given.get("sslmode", "").startswith("verify")
    files = {
        "sslrootcert": ca_file or (verifies and _system_roots()) or _NO_FILE,
        "sslcert": cert_file or _NO_FILE,
        "sslkey": key_file or cert_file or _NO_FILE,
    }
    return _DEFAULTS | files | given


def _parse(url: str) -> dict[str, str]:
    """No error quotes any part, since a password that is not escaped can end up in any."""
    advice = "write it as postgresql://USER@HOST:PORT/DATABASE, and give the password as an option"
    try:
        given = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (ProgrammingError, UnicodeError):
        raise FixableError(f"url: it cannot be read; {advice}") from None
    is_cut = "@" in given.get("host", "") + given.get("dbname", "")
    if is_cut or given.get("port", "").strip("0123456789,"):
        raise FixableError(f"url: it cannot be read; {advice}")
    if not all(given.get("host", "").split(",")):
        raise FixableError(f"url: it names no host; {advice}")
    if given.keys() - set(_IN_URL):
        raise FixableError(f"url: its only parameters are {listing(_IN_URL)}")
    return given


def _is_socket(host: str) -> bool:
    return host.startswith(("/", "@"))


def _system_roots() -> str:
    return ssl.get_default_verify_paths().cafile or "system"
