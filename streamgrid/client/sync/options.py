"""The options of `sync`, their checks, and the job that they make."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import combinations
from pathlib import PurePosixPath

from msgspec.structs import replace

from streamgrid.client.place import Place
from streamgrid.client.reach import End
from streamgrid.errors import ConfigError
from streamgrid.pipeline.job_limits import parse_max_rate, parse_max_time, with_limits
from streamgrid.protocol import value_codec
from streamgrid.protocol.job_spec import JobSpec, RecoverySpec, SchedulerSpec, TaskSpec, as_name
from streamgrid.protocol.rate_schedule import RateSchedule
from streamgrid.tasks.folder.excludes import Excludes
from streamgrid.units import parse_duration

READ, WRITE = "read", "write"
_DAY = 86400.0


@dataclass(frozen=True)
class SyncOptions:
    """Each is the flag of `streamgrid sync` that has its name."""

    delete: bool = False
    max_delete: int | None = None
    dry_run: bool = False
    exclude: Sequence[str] = ()
    checksum: bool = False
    watch: bool = False
    settle: float | str | None = None
    remove_source: bool = False
    receipts: str | os.PathLike[str] | None = None
    itemize: bool = False
    via: Mapping[str, str] | None = None
    max_rate: RateSchedule | float | str | None = None
    max_time: float | str | None = None

    @property
    def time_limit(self) -> float | None:
        return None if self.max_time is None else parse_max_time(self.max_time)

    def check(self, source: Place, destinations: Sequence[Place]) -> None:
        """Raises ConfigError."""
        for is_wrong, problem in (
            (not destinations, "name a destination"),
            (
                self.delete and self.remove_source,
                "--delete would undo what --remove-source has moved",
            ),
            (self.watch and self.dry_run, "--dry-run cannot go with --watch"),
            (self.settle is not None and not self.watch, "--settle goes with --watch"),
            (self.max_delete is not None and not self.delete, "--max-delete goes with --delete"),
            ((self.max_delete or 0) < 0, "--max-delete cannot be negative"),
        ):
            if is_wrong:
                raise ConfigError(problem)
        for one, other in combinations(destinations, 2):
            if _lies_in(one, other) or _lies_in(other, one):
                raise ConfigError(f"the destinations {one} and {other} may not overlap")
        receipts = self.receipts and Place(os.path.abspath(self.receipts))
        for place in (source, *destinations[: len(destinations) * self.delete]):
            if receipts and _lies_in(receipts, place):
                raise ConfigError(f"--receipts names a file inside {place}; put it elsewhere")
        try:
            Excludes([*map(os.fsencode, self._patterns)])
            _ = parse_duration(self.settle or 0), self.time_limit
            if isinstance(self.max_rate, str | int | float):
                parse_max_rate(self.max_rate)
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def job(self, name: str, source: End, destination: End, run: str, count: int) -> JobSpec:
        """`run` is the same for the `count` jobs of one command, which share its rate."""
        reading = {
            "exclude": self._patterns,
            "checksum": self.checksum,
            "watch": self.watch,
            "remove_source": self.remove_source,
            "itemize": self.itemize or self.dry_run,
            "_notify": "receipts" if self.receipts and not self.dry_run else "events",
            "_destinations": count,
            "_run": run,
        } | ({} if self.settle is None else {"settle": parse_duration(self.settle)})
        writing = {"delete": self.delete, "max_delete": self.max_delete, "dry_run": self.dry_run}
        write = _pinned("folder.write", destination, writing, READ)
        if self.via is not None:
            write = replace(write, via={READ: dict(self.via)})
        spec = JobSpec(
            name,
            {READ: _pinned("folder.read", source, reading), WRITE: write},
            SchedulerSpec("static" if self.via is None else "adaptive", value_codec.encode({})),
            recovery=RecoverySpec(restarts=20, deadline=3650 * _DAY if self.watch else _DAY),
        )
        spec = with_limits(spec, self.max_rate, self.max_time)
        return replace(spec, max_rate=spec.max_rate and spec.max_rate.scaled(1 / count))

    def job_name(self, source: Place, destination: Place) -> str:
        """The same command makes the same name, so that two runs of it cannot overlap."""
        here = socket.gethostname() if source.is_local or destination.is_local else ""
        text = os.fsencode(f"{here}\0{source}\0{destination}\0{self.dry_run}")
        folder = as_name(PurePosixPath(source.path).name)[:24]
        return f"sync-{folder}-{blake2b(text, digest_size=4).hexdigest()}"

    @property
    def _patterns(self) -> list[str]:
        return [self.exclude] if isinstance(self.exclude, str) else list(self.exclude)


def _pinned(uses: str, end: End, options: Mapping[str, object], *inputs: str) -> TaskSpec:
    """A sync needs no checkpoint to go on, so its job keeps none once it has ended."""
    given = {"path": end.path} | {key: value for key, value in options.items() if value is not None}
    encoded = value_codec.encode(given)
    return TaskSpec(
        uses, encoded, inputs, worker=end.worker, movable=False, resumable=False, replayable=True
    )


def _lies_in(inner: Place, outer: Place) -> bool:
    resolve = os.path.realpath if inner.is_local else os.path.normpath
    is_beneath = PurePosixPath(resolve(inner.path)).is_relative_to(resolve(outer.path))
    return inner.machine == outer.machine and is_beneath
