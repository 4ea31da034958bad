"""The traffic of a worker and of each of its uplinks this month, which outlasts its daemon.

The file is a stored format: JSON, with `version`, `month`, `sent` and `received`. Version 2 adds
`uplinks`, which has the bytes sent and received by each device.
"""

import time
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamgrid.errors import StreamgridError, cause_of
from streamgrid.files.format_versions import read_versioned
from streamgrid.files.staging import replace_file
from streamgrid.logging_setup import log
from streamgrid.measurement.displayed_rate import Throughput
from streamgrid.protocol.paths import WHOLE_WORKER, Usage
from streamgrid.protocol.status import Traffic
from streamgrid.worker.config import WorkerConfig

_VERSION = 2
_BELIEVED_AFTER = 86_400.0
"""For how long a clock must stay behind the count's month, before that month is taken as wrong."""


class _Stored(Struct, frozen=True):
    version: int
    month: str = ""
    sent: int = 0
    received: int = 0
    uplinks: Usage = {}

    @property
    def usage(self) -> Usage:
        return {WHOLE_WORKER: (self.sent, self.received), **self.uplinks}


class TrafficCount:
    def __init__(self, file: Path | None, config: WorkerConfig) -> None:
        self._file = file
        self._saved = self._total = self._read()
        self._limits = {WHOLE_WORKER: (config.max_rate, config.monthly_budget)} | {
            each.device: (each.max_rate, each.monthly_budget) for each in config.uplinks
        }
        self._uncounted: Usage = {}
        self._rates = defaultdict[str, tuple[Throughput, Throughput]](
            lambda: (Throughput(), Throughput())
        )
        self._rated_at = self._agreed_at = time.monotonic()

    @property
    def traffic(self) -> Traffic:
        return self.of(WHOLE_WORKER)

    def of(self, device: str) -> Traffic:
        total, (sending, receiving) = self._this_month(), self._rates[device]
        used = total.usage.get(device, (0, 0))
        return Traffic(total.month, *used, sending.rate, receiving.rate, *self._limits[device])

    def add(self, usage: Usage) -> None:
        if usage:
            total = self._this_month()
            uplinks = _sum(total.usage, usage)
            self._total = _Stored(_VERSION, total.month, *uplinks.pop(WHOLE_WORKER), uplinks)
            self._uncounted = _sum(self._uncounted, usage)

    def update_rates(self) -> None:
        now = time.monotonic()
        for device in self._limits:
            sizes = self._uncounted.get(device, (0, 0))
            for rate, size in zip(self._rates[device], sizes, strict=True):
                rate.add(now - self._rated_at, size)
        self._uncounted, self._rated_at = {}, now

    def save(self) -> None:
        """This call blocks. No job depends on the file, so a failing disk costs only the count."""
        if (total := self._total) is self._saved or not self._file:
            return
        try:
            replace_file(self._file, msgspec.json.encode(total))
        except OSError as error:
            log.warning("cannot save the count of traffic", cause=cause_of(error))
        self._saved = total

    def _this_month(self) -> _Stored:
        """A clock that is set back starts no new month, nor does one that was ahead stop them."""
        month = f"{datetime.fromtimestamp(time.time(), UTC):%Y-%m}"
        if month >= self._total.month:
            self._agreed_at = time.monotonic()
        elif time.monotonic() > self._agreed_at + _BELIEVED_AFTER:
            self._total = replace(self._total, month=month)
        return self._total if month <= self._total.month else _Stored(_VERSION, month)

    def _read(self) -> _Stored:
        try:
            with suppress(FileNotFoundError):
                if self._file:
                    return read_versioned(self._file, _Stored, _VERSION)
        except (OSError, msgspec.DecodeError) as error:
            raise StreamgridError(
                f"cannot read {self._file}: {cause_of(error)}; remove it to count from 0"
            ) from None
        return _Stored(_VERSION)


def _sum(earlier: Usage, more: Usage) -> Usage:
    total = dict(earlier)
    for device, (sent, received) in more.items():
        before = total.get(device, (0, 0))
        total[device] = before[0] + sent, before[1] + received
    return total
