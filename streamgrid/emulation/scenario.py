"""Scenario files: what each link is like at each moment. No I/O once loaded."""

import bisect
import math
import random
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from streamgrid.errors import suggest
from streamgrid.pipeline.document import Document
from streamgrid.pipeline.model import Name, Section
from streamgrid.resources import Link
from streamgrid.units import Duration, Rate

ANY = "*"
Workers = Annotated[
    list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [str(value)])
]


class Conditions(NamedTuple):
    rate: float = math.inf
    """Bytes a second, shared by all connections; 0 in an outage."""
    delay: float = 0.0
    """One way."""


class Rule(Section):
    """Sets some conditions on some links for some time. Later rules override earlier ones."""

    source: Workers | None = Field(None, alias="from")
    target: Workers | None = Field(None, alias="to")
    between: tuple[Workers, Workers] | None = None
    at: Duration = 0.0
    duration: Duration = Field(math.inf, alias="for")
    rate: Annotated[Rate, Field(gt=0)] | None = None
    delay: Duration | None = None
    down: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.between and (self.source or self.target):
            raise ValueError('use "between" for both directions, or "from" and "to" for one')
        if self.rate is None and self.delay is None and not self.down:
            raise ValueError('this rule changes nothing; give it "rate", "delay" or "down: true"')
        return self

    @property
    def ends(self) -> tuple[list[str], list[str]]:
        return self.between or (self.source or [ANY], self.target or [ANY])

    def covers(self, link: Link) -> bool:
        ways = (link, link[::-1]) if self.between else (link,)
        return any(
            all(ANY in names or end in names for end, names in zip(way, self.ends, strict=True))
            for way in ways
        )


class Throttler(Section):
    """The paper's: holds the link between `worker` and one random peer, then picks again."""

    worker: str
    peers: Annotated[list[str], Field(min_length=1)]
    rate: Annotated[Rate, Field(gt=0)] = 512_000.0
    hold: tuple[Annotated[Duration, Field(gt=0)], Duration] = (60.0, 119.0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hold[0] > self.hold[1]:
            raise ValueError('"hold" is the shortest time, then the longest')
        return self


class ScenarioModel(Section):
    seed: int = 0
    workers: dict[Name, dict[str, str] | None] = {}
    """Workers to start besides those that the pipeline calls for, each with its labels."""
    links: list[Rule] = []
    throttlers: list[Throttler] = []


class _Holds:
    """One throttler's choices, drawn as far ahead as anyone has asked."""

    def __init__(self, throttler: Throttler, seed: str) -> None:
        self.throttler = throttler
        self._random = random.Random(seed)
        # The throttler was running before the job began, so the first hold is partly over.
        self._ends = [self._random.uniform(*throttler.hold) * self._random.random()]
        self._peers = [self._random.choice(throttler.peers)]

    def held_at(self, time: float) -> str:
        while self._ends[-1] <= time:
            self._ends.append(self._ends[-1] + self._random.uniform(*self.throttler.hold))
            self._peers.append(self._random.choice(self.throttler.peers))
        return self._peers[bisect.bisect_right(self._ends, time)]


class Scenario:
    def __init__(self, path: Path, variables: Mapping[str, str] | None = None) -> None:
        self._document = Document(path, variables)
        self._model = model = self._document.parse(ScenarioModel)
        self.workers = {name: labels or {} for name, labels in model.workers.items()}
        self._rules: dict[Link, list[Rule]] = {}
        self._holds = [_Holds(each, f"{model.seed}/{i}") for i, each in enumerate(model.throttlers)]

    def check_names(self, workers: Collection[str]) -> None:
        """A misspelt name would otherwise leave a link untouched, and the result wrong."""
        named = {
            ("links", index): {*rule.ends[0], *rule.ends[1]} - {ANY}
            for index, rule in enumerate(self._model.links)
        } | {
            ("throttlers", index): {throttler.worker, *throttler.peers}
            for index, throttler in enumerate(self._model.throttlers)
        }
        for place, names in named.items():
            for name in sorted(names.difference(workers)):
                hint = f'list it under "workers", or {suggest(name, workers)}'
                self._document.complain(place, f'there is no worker "{name}"; {hint}')
        self._document.raise_problems()

    def conditions(self, link: Link, time: float) -> Conditions:
        """`time` is in seconds since the scenario began."""
        if link not in self._rules:
            self._rules[link] = [rule for rule in self._model.links if rule.covers(link)]
        rate, delay = Conditions()
        for rule in self._rules[link]:
            if rule.at <= time < rule.at + rule.duration:
                rate = 0.0 if rule.down else rule.rate or rate
                delay = delay if rule.delay is None else rule.delay
        for holds in self._holds:
            if {holds.throttler.worker, holds.held_at(time)} == set(link):
                rate = min(rate, holds.throttler.rate)
        return Conditions(rate, delay)
