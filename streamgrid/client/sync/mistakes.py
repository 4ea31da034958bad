"""Catches the habit of cp and rsync, which take several sources where `sync` takes destinations.

In `sync a/* vault:/b`, all but the first of `a/*` would be overwritten. So a local destination that
is not the last must be new, be empty, look like a copy of the source, or have passed before.
"""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from itertools import islice
from pathlib import Path

from streamgrid.client.place import Place
from streamgrid.errors import ConfigError
from streamgrid.state_dir import default_state_dir

_COMPARED = 1000


def refuse_several_sources(source: Place, destinations: Sequence[Place]) -> None:
    """Raises ConfigError."""
    if not source.is_local or len(destinations) < 2:
        return
    for place in (each for each in destinations[:-1] if each.is_local):
        if not _stamp(source, place).exists() and _holds_other_data(place.path, source.path):
            raise ConfigError(
                f"{place} would be overwritten with {source}, since sync takes one source and then "
                "its destinations; to send several things, sync the folder that holds them, or "
                "each by itself; if it is meant as a destination, name it last once"
            )


def remember(source: Place, destinations: Sequence[Place]) -> None:
    """These destinations will pass from now on, whatever they come to hold."""
    for place in destinations if source.is_local and len(destinations) > 1 else ():
        if place.is_local:
            with suppress(OSError):
                (stamp := _stamp(source, place)).parent.mkdir(0o700, parents=True, exist_ok=True)
                stamp.touch()


def _stamp(source: Place, destination: Place) -> Path:
    pair = os.fsencode(f"{source.path}\0{destination.path}")
    return default_state_dir("destinations", blake2b(pair, digest_size=16).hexdigest())


def _holds_other_data(path: str, source: str) -> bool:
    with suppress(OSError):
        if not stat.S_ISDIR(os.stat(path).st_mode):
            return True
        with os.scandir(path) as entries:
            names = [each.name for each in islice(entries, _COMPARED) if each.name != "lost+found"]
        is_file = os.path.isfile(source)
        pairs = ((f"{path}/{name}", source if is_file else f"{source}/{name}") for name in names)
        return bool(names) and not any(_looks_copied(*each) for each in pairs)
    return False


def _looks_copied(copy: str, original: str) -> bool:
    with suppress(OSError):
        ours, theirs = os.lstat(copy), os.lstat(original)
        has_size = stat.S_ISDIR(ours.st_mode) or ours.st_size == theirs.st_size
        return has_size and ours.st_mtime_ns == theirs.st_mtime_ns
    return False
