"""A temporary worker is known by its name, which no other worker could have."""

import re

from streamgrid.protocol.job_spec import NAME, as_name

_TEMPORARY = re.compile(rf"{NAME.pattern}~[0-9a-f]{{12,32}}")
_LONGEST_HOST = 20


def temporary_name(host: str, unique: str) -> str:
    """`unique` is from 12 to 32 hexadecimal digits."""
    return f"{as_name(host)[:_LONGEST_HOST] or '_'}~{unique}"


def is_temporary(name: str) -> bool:
    """Whether the worker is part of one command, and is forgotten once that has ended."""
    return "~" in name and bool(_TEMPORARY.fullmatch(name))
