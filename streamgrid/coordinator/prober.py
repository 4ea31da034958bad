"""Decides when links are measured.

Only links that someone asks for are, and a worker takes part in one probe at a time, since two
would each see half of what they share.
"""

from collections.abc import Callable, Iterable

from streamgrid.concurrency import Background, Signal
from streamgrid.coordinator.cluster import Cluster
from streamgrid.logs import log_crash
from streamgrid.protocol.messages import Message, Probe, Probed
from streamgrid.resources import Link, LinkHistory, Sample

_ANSWER_TIMEOUT = 20.0
_REST_FACTOR = 4
"""After a probe its workers do no routine one for this many times as long, whatever is asked."""


class Prober:
    def __init__(
        self,
        cluster: Cluster,
        send: Callable[[str, Message], None],
        clock: Callable[[], float],
        interval: float,
    ) -> None:
        self.history = LinkHistory()
        self._cluster = cluster
        self._send = send
        self._clock = clock
        self._interval = interval
        self._background = Background(log_crash)
        self._changed = Signal()
        self._queued: set[Link] = set()
        self._busy: set[str] = set()
        self._rested_at: dict[str, float] = {}
        self._answers: dict[Link, Probed] = {}

    def measure_soon(self, links: Iterable[Link]) -> None:
        for link in sorted(set(links) - self._queued):
            self._queued.add(link)
            self._background.spawn(self._measure(link))

    async def measure(self, links: list[Link]) -> None:
        self.measure_soon(links)
        await self._changed.until(lambda: self._queued.isdisjoint(links))

    def keep_measured(self, links: Iterable[Link]) -> None:
        """Starts on those that are due and whose workers are free, the longest neglected first."""
        now = self._clock()
        for link in sorted(links, key=lambda link: (-self.history.age(link, now), link)):
            engaged = {worker for queued in self._queued for worker in queued}
            free = all(end not in engaged and self._rested_at.get(end, 0) <= now for end in link)
            if free and self.history.age(link, now) >= self._interval:
                self.measure_soon([link])

    def on_probed(self, worker: str, answer: Probed) -> None:
        if (answer.source, worker) in self._queued:
            self._answers[answer.source, worker] = answer
            self._changed.notify()

    async def close(self) -> None:
        await self._background.close()

    async def _measure(self, link: Link) -> None:
        source, target = link
        await self._changed.until(lambda: self._busy.isdisjoint(link))
        self._busy.update(link)
        try:
            if not self._cluster.connected.issuperset(link):
                return
            began = self._clock()
            self._send(target, Probe(source, self._cluster.workers[source].address))
            await self._changed.within(_ANSWER_TIMEOUT, lambda: link in self._answers)
            answer = self._answers.pop(link, Probed(source, 0.0, f'"{target}" did not answer'))
            now = self._clock()
            self.history.record(link, Sample(now, answer.bandwidth, answer.error))
            if not answer.error:
                self._rested_at |= dict.fromkeys(link, now + _REST_FACTOR * (now - began))
        finally:
            self._busy.difference_update(link)
            self._queued.discard(link)
            self._changed.notify()
