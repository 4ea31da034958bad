"""The history of measurements and decisions.

It has a file of its own, so that its bulk never delays a job's record on the way to the disk.
"""

from collections.abc import Iterable, Iterator

import msgspec

from streamgrid.coordinator.database import DamagedError, Database, Statement
from streamgrid.logs import log
from streamgrid.protocol.status import Decision, Sample
from streamgrid.resources.series import Quantity

_HOUR, _DAY = 3600, 86400
THINNING = ((_HOUR, 60), (_DAY, _HOUR))
"""Past each age, samples give way to their mean over that many seconds."""
MAX_AGE = 30 * _DAY
MAX_SAMPLES = 2_000_000
MAX_DECISIONS = 200_000

_LATEST = """
    SELECT time, value FROM samples WHERE kind = ? AND source = ? AND target = ? AND time <= ?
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
_CAP_DECISIONS = "DELETE FROM decisions WHERE rowid <= (SELECT max(rowid) FROM decisions) - ?"
_SAVE_DECISION = """
    INSERT INTO decisions VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET record = excluded.record
"""


class Archive(Database):
    UPGRADES = (
        """
        CREATE TABLE samples (
            kind TEXT, source TEXT, target TEXT, time REAL, value REAL NOT NULL,
            span INTEGER NOT NULL, PRIMARY KEY (kind, source, target, time)
        ) WITHOUT ROWID;
        CREATE TABLE decisions (
            job TEXT NOT NULL, at REAL NOT NULL, task TEXT NOT NULL, record BLOB NOT NULL,
            UNIQUE (job, at, task)
        );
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
        self, samples: Iterable[tuple[Quantity, Sample]], decisions: Iterable[tuple[str, Decision]]
    ) -> None:
        """A decision replaces an earlier record of itself."""
        await self._write(
            *(("REPLACE INTO samples VALUES (?, ?, ?, ?, ?, 0)", (*q, *s)) for q, s in samples),
            *(
                (_SAVE_DECISION, (job, each.at, each.task, msgspec.msgpack.encode(each)))
                for job, each in decisions
            ),
        )

    async def thin(self, now: float) -> None:
        def statements() -> Iterator[Statement]:
            for age, span in THINNING:
                before = (now - age) // span * span
                yield _AVERAGE, (span, before)
                yield "DELETE FROM samples WHERE span < ? AND time < ?", (span, before)
            yield "DELETE FROM samples WHERE time < ?", (now - MAX_AGE,)
            yield _CAP_SAMPLES, (MAX_SAMPLES,)
            yield _CAP_DECISIONS, (MAX_DECISIONS,)

        await self._write(*statements())

    async def quantities(self) -> list[Quantity]:
        """The one that was measured longest ago comes first."""
        query = "SELECT kind, source, target FROM samples GROUP BY 1, 2, 3 ORDER BY max(time)"
        return [Quantity(*row) for row in await self._rows(query)]

    async def samples(self, quantity: Quantity, until: float, limit: int = -1) -> list[Sample]:
        """The latest `limit`, oldest first."""
        return [
            Sample(*row) for row in reversed(await self._rows(_LATEST, *quantity, until, limit))
        ]

    async def decisions(self, job: str, limit: int) -> list[Decision]:
        """The latest `limit`, oldest first."""
        query = "SELECT record FROM decisions WHERE job = ? ORDER BY at DESC, rowid DESC LIMIT ?"
        return (await self._read(Decision, query, job, limit))[::-1]
