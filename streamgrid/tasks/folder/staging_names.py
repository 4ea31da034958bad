"""The hidden names that a receiver uses. They are a stored format, since a later run finds them.

Each has the mark of its source, so that several sources can be merged into one destination.
"""

import re
from hashlib import blake2b

PREFIX = b".streamgrid-"
_HIDDEN = re.compile(rb"\.streamgrid-[0-9a-f]{8}-[0-9a-f]{24}\.(part|journal1)")


def is_hidden(name: bytes) -> bool:
    return name.startswith(PREFIX) and _HIDDEN.fullmatch(name) is not None


class StagingNames:
    def __init__(self, source: bytes) -> None:
        self.mark = int.from_bytes(blake2b(source, digest_size=4).digest())
        self._prefix = b"%s%08x-" % (PREFIX, self.mark)

    def part(self, name: bytes) -> bytes:
        """What a file is called until it is whole."""
        return b"%s%s.part" % (self._prefix, blake2b(name, digest_size=12).hexdigest().encode())

    def journal(self, number: int) -> bytes:
        return b"%s%024x.journal1" % (self._prefix, number)

    def is_own(self, name: bytes) -> bool:
        return name.startswith(self._prefix) and is_hidden(name)

    def is_journal(self, name: bytes) -> bool:
        return self.is_own(name) and name.endswith(b".journal1")
