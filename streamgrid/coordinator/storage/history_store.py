"""The history of measurements and decisions, and the logs of jobs.

`History` gathers them in memory, and saves them to the `HistoryStore` every few seconds. The store
has a file of its own, so that its bulk never delays a job's record on the way to the disk.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from streamgrid.coordinator.storage.sqlite import DamagedError, Database, Statement, StoreError
from streamgrid.logging_setup import log
from streamgrid.measurement.links_and_loads import MeasurementService
from streamgrid.protocol.client_messages import LOG_PAGE, HistoryReply
from streamgrid.protocol.messages import MAX_LINE
from streamgrid.protocol.status import THINNING, Decision, LogLine, Quantity, Sample

MAX_AGE = 30 * 86400
MAX_SAMPLES = 2_000_000
MAX_DECISIONS = 200_000
"""Decisions to stay are capped apart from the others, or a steady job would crowd out its moves."""
MAX_LINES, MAX_LINES_OF_A_JOB = 200_000, 10_000

_LATEST = """
    SELECT time, value FROM samples
    WHERE kind = ? AND source = ? AND target = ? AND time BETWEEN ? AND ?
    ORDER BY time DESC LIMIT ?
"""
_AVERAGE = """
    REPLACE INTO samples
    SELECT kind, source, target, min(time), avg(value), ?1 FROM samples
    WHERE span < ?1 AND time < ?2
    GROUP BY kind, source, target, CAST(time / ?1 AS INTEGER)
"""
_CAP_SAMPLES = """
    DELETE FROM samples WHERE time <= (SELECT time FROM samples ORDER BY time DESC LIMIT 1 OFFSET ?)
"""
_CAP_DECISIONS = """
    DELETE FROM decisions WHERE is_stay = ?1 AND rowid <= (
        SELECT rowid FROM decisions WHERE is_stay = ?1 ORDER BY rowid DESC LIMIT 1 OFFSET ?2
    )
"""
_FORGET_WORKER = """
    DELETE FROM samples WHERE kind IN ('bandwidth', 'round_trip', 'load') AND ? IN (source, target)
"""
_SAVE_DECISION = """
    INSERT INTO decisions VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET record = excluded.record
"""
_LATEST_DECISIONS = """
    SELECT record FROM decisions WHERE rowid IN (
        SELECT * FROM (
            SELECT rowid FROM decisions WHERE job = ?1 AND is_stay = 0
            ORDER BY at DESC, rowid DESC LIMIT ?2
        ) UNION ALL SELECT * FROM (
            SELECT rowid FROM decisions WHERE job = ?1 AND is_stay = 1
            ORDER BY at DESC, rowid DESC LIMIT ?3
        )
    ) ORDER BY at DESC, rowid DESC LIMIT ?2
"""
_SAVE_LINE = "INSERT INTO lines VALUES (NULL, ?, ?, ?, ?)"
_LINES = "SELECT id, time, worker, text FROM lines WHERE job = ? AND id > ? ORDER BY id LIMIT ?"
_LINE_BEFORE_TAIL = "SELECT id FROM lines WHERE job = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2"
_CAP_LINES_OF_A_JOB = f"DELETE FROM lines WHERE job = ?1 AND id <= ({_LINE_BEFORE_TAIL})"
_CAP_LINES = (
    "DELETE FROM lines WHERE id <= (SELECT id FROM lines ORDER BY id DESC LIMIT 1 OFFSET ?)"
)
_SAVE_EVERY = 5.0
_THIN_EVERY = 600.0
_RESTORED = {"bandwidth": 60, "round_trip": 1}
_MAX_UNSAVED = 100_000


class HistoryStore(Database):
    FIRST_VERSION = 2
    STEPS = (
        """
        CREATE TABLE samples (
            kind TEXT, source TEXT, target TEXT, time REAL, value REAL NOT NULL,
            span INTEGER NOT NULL, PRIMARY KEY (kind, source, target, time)
        ) WITHOUT ROWID;
        CREATE TABLE decisions (
            job TEXT NOT NULL, at REAL NOT NULL, task TEXT NOT NULL, record BLOB NOT NULL,
            UNIQUE (job, at, task)
        );
        CREATE TABLE lines (
            id INTEGER PRIMARY KEY AUTOINCREMENT, job TEXT NOT NULL, time REAL NOT NULL,
            worker TEXT, text TEXT NOT NULL
        );
        CREATE INDEX lines_by_job ON lines (job)
        """,
        # The bytes are the msgpack of "action" and "stay".
        """
        ALTER TABLE decisions ADD COLUMN is_stay INTEGER NOT NULL DEFAULT 0;
        UPDATE decisions SET is_stay = instr(record, x'a6616374696f6ea473746179') > 0;
        CREATE INDEX decisions_by_kind ON decisions (job, is_stay, at)
        """,
    )
    SYNCHRONOUS = "NORMAL"

    async def open(self) -> None:
        """A damaged file is set aside, since running jobs are waiting to be adopted."""
        try:
            await super().open()
        except DamagedError as error:
            await self._call(self._db.close)
            aside = await self._call(lambda: self._path.replace(f"{self._path}.damaged"))
            log.error("starting a new history", cause=str(error), kept_as=str(aside))
            await super().open()

    async def add(
        self,
        samples: Iterable[tuple[Quantity, Sample]],
        decisions: Iterable[tuple[str, Decision]],
        lines: Sequence[tuple[str, LogLine]] = (),
    ) -> None:
        """A decision replaces an earlier record of itself."""
        await self._write(
            *(("REPLACE INTO samples VALUES (?, ?, ?, ?, ?, 0)", (*q, *s)) for q, s in samples),
            *((_SAVE_DECISION, (job, *_columns(each))) for job, each in decisions),
            *((_SAVE_LINE, (job, each.time, each.worker, each.text)) for job, each in lines),
            *((_CAP_LINES_OF_A_JOB, (job, MAX_LINES_OF_A_JOB)) for job in dict(lines)),
        )

    async def thin(self, now: float) -> None:
        def statements() -> Iterator[Statement]:
            for age, span in THINNING:
                before = (now - age) // span * span
                yield _AVERAGE, (span, before)
                yield "DELETE FROM samples WHERE span < ? AND time < ?", (span, before)
            yield "DELETE FROM samples WHERE time < ?", (now - MAX_AGE,)
            yield _CAP_SAMPLES, (MAX_SAMPLES,)
            yield from ((_CAP_DECISIONS, (is_stay, MAX_DECISIONS)) for is_stay in (False, True))
            yield _CAP_LINES, (MAX_LINES,)

        await self._write(*statements())

    async def forget_worker(self, name: str) -> None:
        await self._write((_FORGET_WORKER, (name,)))

    async def quantities(self) -> dict[Quantity, float]:
        """When each quantity was last measured, the longest ago first."""
        query = "SELECT kind, source, target, max(time) FROM samples GROUP BY 1, 2, 3 ORDER BY 4"
        return {Quantity(*row[:3]): row[3] for row in await self._rows(query)}

    async def samples(
        self, quantity: Quantity, until: float, limit: int = -1, since: float = 0.0
    ) -> list[Sample]:
        """Returns the latest `limit` samples, oldest first."""
        rows = await self._rows(_LATEST, *quantity, since, until, limit)
        return [Sample(*row) for row in reversed(rows)]

    async def decisions(self, job: str, limit: int, stays: int | None = None) -> list[Decision]:
        """Returns the latest `limit` decisions, oldest first, with at most `stays` to stay."""
        stays = limit if stays is None else stays
        return (await self._read(Decision, _LATEST_DECISIONS, job, limit, stays))[::-1]

    async def before_tail(self, job: str, tail: int) -> int:
        """The cursor after which the job's log has `tail` lines."""
        return int(next(iter(await self._column(_LINE_BEFORE_TAIL, job, tail)), 0))

    async def lines(self, job: str, after: int, limit: int) -> tuple[list[LogLine], int]:
        """Returns the next `limit` lines, and the cursor after them."""
        rows = await self._rows(_LINES, job, after, limit)
        return [LogLine(*row[1:]) for row in rows], rows[-1][0] if rows else after


def _columns(decision: Decision) -> tuple[float, str, bytes, bool]:
    return decision.at, decision.task, msgspec.msgpack.encode(decision), decision.action == "stay"


class History:
    def __init__(
        self, store: HistoryStore, measurements: MeasurementService, clock: Callable[[], float]
    ) -> None:
        self.events = Counter[str]()
        """How often each kind of event has happened since the coordinator started."""
        self._store = store
        self._measurements = measurements
        self._clock = clock
        self._decisions: deque[tuple[str, Decision]] = deque(maxlen=_MAX_UNSAVED)
        self._lines: deque[tuple[str, LogLine]] = deque(maxlen=_MAX_UNSAVED)

    # Writing.

    def record(self, job: str, decisions: Iterable[Decision]) -> None:
        self._decisions.extend((job, decision) for decision in decisions)

    def note(self, quantity: Quantity, sample: Sample) -> None:
        self._measurements.unsaved.append((quantity, sample))

    def add_lines(self, job: str, lines: Iterable[LogLine]) -> None:
        self._lines.extend((job, line) for line in lines)

    def say(self, job: str, text: str) -> None:
        now = self._clock()
        self.add_lines(job, (LogLine(now, None, line[:MAX_LINE]) for line in text.split("\n")))

    async def forget_worker(self, name: str) -> None:
        """Drops all that was measured of a worker and of its links."""
        self._measurements.forget_links(name)
        await self.save()
        try:
            await self._store.forget_worker(name)
        except StoreError as error:
            log.error("cannot save the history", cause=str(error))

    # Reading.

    async def decisions(self, job: str, limit: int, stays: int | None = None) -> list[Decision]:
        await self.save()
        return await self._store.decisions(job, limit, stays)

    async def of(self, quantity: Quantity, last: float | None) -> HistoryReply:
        await self.save()
        now = self._clock()
        since = 0.0 if last is None else now - last
        samples = await self._store.samples(quantity, now, since=since)
        if (series := self._measurements.series(quantity)) is None:
            return HistoryReply(samples, now)
        if quantity.kind == "load":  # which is saved less often than it is measured
            recent = [each for each in series.samples if each.time >= since]
            samples = [each for each in samples if each.time < series.samples[0].time] + recent
        forecast = series.forecast(now)
        return HistoryReply(samples, now, forecast.course, forecast.error)

    async def log_of(
        self, job: str, after: int | None, tail: int | None
    ) -> tuple[list[LogLine], int]:
        await self.save()
        if after is None:
            after = 0 if tail is None else await self._store.before_tail(job, tail)
        return await self._store.lines(job, after, LOG_PAGE)

    # The disk.

    async def restore(self) -> float:
        """Returns the time of the latest sample. Any that are from the future are left out."""
        now, measured_at = self._clock(), dict[Quantity, float]()
        await self.save(thin=True)
        try:
            measured_at = await self._store.quantities()
            for quantity in measured_at:
                if count := _RESTORED.get(quantity.kind):
                    for sample in await self._store.samples(quantity, now, count):
                        self._measurements.restore(quantity, sample)
        except StoreError as error:
            log.error("cannot read the history", cause=str(error))
        return max(measured_at.values(), default=0.0)

    async def keep(self) -> None:
        thinned_at = time.monotonic()
        while True:
            await asyncio.sleep(_SAVE_EVERY)
            thin = time.monotonic() > thinned_at + _THIN_EVERY
            thinned_at = time.monotonic() if thin else thinned_at
            await self.save(thin=thin)

    async def save(self, *, thin: bool = False) -> None:
        """Jobs do not depend on the history, so a disk that fails costs only a gap in it."""
        unsaved = self._measurements.unsaved
        news = list(unsaved), list(self._decisions), list(self._lines)
        for queue in (unsaved, self._decisions, self._lines):
            queue.clear()
        try:
            if any(news):
                await self._store.add(*news)
            if thin:
                await self._store.thin(self._clock())
        except StoreError as error:
            log.error("cannot save the history", cause=str(error))
