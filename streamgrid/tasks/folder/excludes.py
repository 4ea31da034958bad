"""The paths that are neither sent nor deleted."""

import os
from collections.abc import Sequence


class Excludes:
    """A pattern means what it does to rsync: unless it begins with /, it matches at any depth."""

    def __init__(self, patterns: Sequence[bytes]) -> None:
        """Raises ValueError."""
        self.patterns = list(patterns)
        self._spec = None
        if patterns:
            from pathspec import GitIgnoreSpec

            self._spec = GitIgnoreSpec.from_lines(map(_anchored, patterns))

    def cover(self, path: bytes, *, is_folder: bool = False) -> bool:
        return self._spec is not None and self._spec.match_file(_text(path) + "/" * is_folder)


def _anchored(pattern: bytes) -> str:
    """With a prefix, a first # or ! is part of a name."""
    text = _text(pattern)
    if not text.strip("/. "):
        raise ValueError(f"{os.fsdecode(pattern)!r} is not a pattern of names, such as *.tmp")
    return text.removeprefix(".") if text.startswith(("/", "./")) else f"**/{text}"


def _text(path: bytes) -> str:
    """A wildcard does not match a line break, so another character that no name has stands in."""
    return path.decode(errors="surrogateescape").replace("\n", "\0")
