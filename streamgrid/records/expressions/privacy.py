"""The functions with which an expression hides a value. Each leaves a missing value missing."""

import hashlib
import hmac
import ipaddress
from functools import lru_cache
from typing import Any

from streamgrid.records.parsing.field_types import spelling


def digest(value: Any, key: str | None = None) -> str | None:
    """SHA-256 in hexadecimal, or its HMAC with a key. Text and the number that it spells agree."""
    if value is None:
        return None
    data = value if isinstance(value, bytes) else _encoded(value)
    if key is None:
        return hashlib.sha256(data).hexdigest()
    if not key:
        raise ValueError("the key is empty")
    return hmac.digest(_encoded(key), data, "sha256").hex()


def mask(value: Any, keep: int = 4) -> str | None:
    """A value that is no longer than `keep` is hidden altogether."""
    if value is None:
        return None
    text = spelling(value)
    shown = text[-keep:] if 0 < keep < len(text) else ""
    return shown.rjust(len(text), "*")


@lru_cache(2**14)
def mask_ip(address: str | None, v4: int = 24, v6: int = 48) -> str | None:
    """The address with only its first so many bits. IPv4 that is written as IPv6 counts as IPv4."""
    if address is None:
        return None
    whole = ipaddress.ip_address(spelling(address))
    whole = getattr(whole, "ipv4_mapped", None) or whole
    if not (0 <= v4 <= 32 and 0 <= v6 <= 128):
        raise ValueError("a prefix has up to 32 bits in IPv4, and 128 in IPv6")
    hidden = whole.max_prefixlen - (v4 if whole.version == 4 else v6)
    return str(type(whole)(int(whole) >> hidden << hidden))


def _encoded(value: Any) -> bytes:
    return spelling(value).encode(errors="surrogatepass")
