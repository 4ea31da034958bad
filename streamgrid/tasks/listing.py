"""The files that a path with wildcards stands for, and which instance reads each."""

import glob
import os
import re
import zlib
from pathlib import Path

_WILDCARD = re.compile(r"[*?[]")
_NUMBER = re.compile(r"[0-9]+")


def matching(pattern: str) -> list[str]:
    """In order of name. Whatever exists under the very name is not taken for a pattern."""
    if not _WILDCARD.search(pattern) or os.path.lexists(pattern):
        return [pattern]
    root = next(folder for folder in Path(pattern).parents if os.path.isdir(folder))
    rest = str(Path(pattern).relative_to(root))
    found = {str(root / name) for name in glob.glob(rest, root_dir=root, recursive=True)}
    return sorted(path for path in found if not os.path.isdir(path))


def reader_of(path: str, readers: int) -> int:
    """By the name alone, so that instances agree whenever each looks. Numbered files alternate."""
    numbers = sum(map(int, _NUMBER.findall(path)))
    return (numbers + zlib.crc32(os.fsencode(_NUMBER.sub("", path)))) % readers
