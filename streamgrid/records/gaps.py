"""What `max_lag` drops from a stream."""

import re
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct, field

from streamgrid.units import format_size

LiveCut = Literal["lines", "keyframes"]
"""Where a gap in a stream of bytes may end."""
GAP_LINE = re.compile(r"\S+\.live\S* dropped \S+ \S+ that came on \S+ from \S+ to \S+ UTC")
"""What a live task prints for each gap."""


class Gap(Struct, frozen=True):
    began: float = field(name="from")
    ended: float = field(name="to")
    """When its first data and its last came into the job, in Unix time by the source's clock."""
    size: int = field(name="bytes")

    def __str__(self) -> str:
        began, ended = (datetime.fromtimestamp(each, UTC) for each in (self.began, self.ended))
        times = (f"{each:%H:%M:%S}.{each.microsecond // 1000:03}" for each in (began, ended))
        return f"{format_size(self.size)} that came on {began:%F} from {' to '.join(times)} UTC"
