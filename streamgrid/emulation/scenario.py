"""Scenario files: their schema, and what the network is like at each moment. No I/O once loaded.

A scenario may replay trace files, each a link's bandwidth over time in rows `seconds,mbit_per_s`.
"""

import bisect
import copy
import csv
import glob
import math
import random
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise, product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from streamgrid.errors import ConfigError, suggest
from streamgrid.measurement.scheduler_views import Link
from streamgrid.pipeline.file_format import Name, Section
from streamgrid.pipeline.yaml.document import Document, read_text
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.status import Sample
from streamgrid.units import Duration, Rate, Share, Size

HEADER = ("seconds", "mbit_per_s")
_MBIT = 1e6 / 8
_MAX_SIZE = 64 * 2**20
_MAX_LINE = 10_000
_NUMBER = re.compile(r"(\d{1,30}([.,]\d*)?|[.,]\d+)(e[-+]?\d\d?)?", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

ANY = "*"
DEVICE = "eth0"
"""The one network device of a worker for which the scenario names none."""
KERNEL_ONLY = ("loss", "queue", "device", "state", "lock_cubic")
"""The keys that mean nothing without real packets and devices."""

Direction = Literal["out", "in"]
DeviceState = Literal["up", "disabled", "removed"]
_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list) else [str(value)])
Workers = Annotated[list[str], _ONE_OR_MORE]
_DEVICE_NAME = re.compile(r"(?!lo$)[a-z][a-z0-9_-]{0,14}")


class Trace(NamedTuple):
    """Each rate holds until the next time, and the last for a second. Then it begins again."""

    times: list[float]
    rates: list[float]
    """The rates are in bytes a second."""

    @property
    def length(self) -> float:
        return self.times[-1] + 1

    def rate_at(self, time: float) -> float:
        return self.rates[bisect.bisect_right(self.times, time % self.length) - 1]


def read_trace(path: Path) -> Trace:
    """Also reads what spreadsheets save: semicolons or tabs, and with those, decimal commas."""
    lines = enumerate(re.split("\r\n|\r|\n", read_text(path, _MAX_SIZE)), start=1)
    splits = ((each, _cells(line.lower(), each)) for _, line in lines for each in ",;\t")
    delimiter, header = next((split for split in splits if {*HEADER} <= {*split[1]}), ("", []))
    if not header:
        raise ConfigError(f"{path}: a trace needs the header {','.join(HEADER)}")
    columns, width = [header.index(name) for name in HEADER], len(header)
    rows: dict[int, list[str]] = {}
    for number, line in lines:
        if any(cells := _cells(line, delimiter)):
            texts = rows[number] = [cells[column] for column in columns if column < len(cells)]
            if len(texts) < 2 or any(cells[width:]) or not all(map(_NUMBER.fullmatch, texts)):
                raise ConfigError(
                    f"{path}:{number}: expected seconds and Mbit/s, as plain numbers of 0 or more "
                    f"with no thousands separator, not {line!r:.60}"
                )
    if not rows:
        raise ConfigError(f"{path}: the trace has no rows")
    _refuse_doubtful_marks(path, rows, delimiter)
    times, mbits = ([float(row[at].replace(",", ".")) for row in rows.values()] for at in (0, 1))
    for number, (earlier, later) in zip(list(rows)[1:], pairwise(times), strict=True):
        if later <= earlier:
            raise ConfigError(f"{path}:{number}: seconds must rise from row to row")
    return Trace([time - times[0] for time in times], [each * _MBIT for each in mbits])


def _refuse_doubtful_marks(path: Path, rows: Mapping[int, list[str]], delimiter: str) -> None:
    """A point or a comma is a decimal mark only if the rest of the file bears that out."""
    numbers = [(number, text) for number, row in rows.items() for text in row]
    points, commas = ([each for each in numbers if mark in each[1]] for mark in ".,")
    unusual = points if delimiter == ";" else commas
    if unusual and ((points and commas) or all(_GROUPED.fullmatch(text) for _, text in unusual)):
        number, text = unusual[0]
        raise ConfigError(
            f"{path}:{number}: expected one kind of decimal mark, and {text!r} may hold a "
            "thousands separator; save the file with commas between columns and decimal points"
        )


def format_trace(samples: Sequence[Sample], start: float, end: float) -> str:
    """Runs from `start` to `end`, so that traces that share those stay in step."""
    padded = [(start, samples[0].value), *samples, (end, samples[-1].value)]
    rows = {round(time - start, 3): value for time, value in padded}
    lines = (f"{seconds:.3f},{rate / _MBIT:.6f}" for seconds, rate in rows.items())
    return "\n".join([",".join(HEADER), *lines, ""])


def _cells(line: str, delimiter: str) -> list[str]:
    [cells] = csv.reader([line[:_MAX_LINE]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in cells]


class TimeSpan(Section):
    at: Duration = 0.0
    duration: Duration = Field(math.inf, alias="for")

    def holds_at(self, time: float) -> bool:
        return self.at <= time < self.at + self.duration


class Rule(TimeSpan):
    """Sets some conditions for some time. Later rules override earlier ones."""

    rate: Annotated[Rate, Field(gt=0)] | None = None
    trace: str | None = None
    traces: str | None = None
    """A file pattern. By the seed, each link draws one of its files, and a time in that file."""
    delay: Duration | None = None
    jitter: Duration | None = None
    loss: Share | None = None
    queue: Annotated[Duration, Field(gt=0)] | None = None
    down: bool = False

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        if sum(each is not None for each in (self.rate, self.trace, self.traces)) > 1:
            raise ValueError('give only one of "rate", "trace" and "traces"')
        return self

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The fields of `Conditions` that the rule sets, apart from a rate that is traced."""
        given = {key: value for key, value in self if key in Conditions._fields}
        given = {key: value for key, value in given.items() if value is not None}
        return given | {"rate": 0.0} if self.down else given

    def _require_a_change(self) -> None:
        if not self.settings and self.trace is None and self.traces is None:
            raise ValueError(
                'this rule changes nothing; give it "rate", "trace", "delay", "loss" or '
                '"down: true"'
            )


class LinkRule(Rule):
    source: Workers | None = Field(None, alias="from")
    target: Workers | None = Field(None, alias="to")
    between: tuple[Workers, Workers] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.between and (self.source or self.target):
            raise ValueError('use "between" for both directions, or "from" and "to" for one')
        self._require_a_change()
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


class UplinkRule(Rule):
    """Is about the way between a worker and the rest of the network, which its links share."""

    worker: Workers
    device: Annotated[list[str], _ONE_OR_MORE] = []
    """With none, the rule is for each device that the worker has."""
    direction: Direction | None = None
    state: DeviceState | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.device:
            if not _DEVICE_NAME.fullmatch(name):
                raise ValueError(
                    f'"{name}" cannot name a device; use up to 15 small letters and digits, '
                    'such as "lte0"'
                )
        if self.state and self.direction:
            raise ValueError('"state" holds for both directions; remove "direction"')
        if not self.state and not self.device:
            self._require_a_change()
        return self

    @property
    def ends(self) -> tuple[list[str], list[str]]:
        return self.worker, self.device or [ANY]

    def is_for(self, worker: str) -> bool:
        return ANY in self.worker or worker in self.worker

    def covers(self, worker: str, device: str) -> bool:
        return self.is_for(worker) and (not self.device or device in self.device)


class Throttler(Section):
    """As in the paper, slows the link between `worker` and one random peer, then picks again."""

    worker: str
    peers: Annotated[list[str], Field(min_length=1)]
    rate: Annotated[Rate, Field(gt=0)] = 512_000.0
    hold: tuple[Annotated[Duration, Field(gt=0)], Duration] = (60.0, 119.0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hold[0] > self.hold[1]:
            raise ValueError('"hold" is the shortest time, then the longest')
        return self


class Traits(Section):
    """What a simulation assumes of a task, since it runs none."""

    size: Size | None = None
    ratio: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    rate: Annotated[Rate, Field(gt=0)] | None = None
    cpu_rate: Annotated[Rate, Field(gt=0)] | None = None
    state: Size = 0
    keyed_state: Size = 0
    bursts: tuple[Annotated[Duration, Field(gt=0)], Duration] | None = None
    """For how long the task works, then rests, in turn."""

    def rests_at(self, time: float) -> bool:
        return self.bursts is not None and time % sum(self.bursts) >= self.bursts[0]


class Load(TimeSpan):
    """Other programs that compete for a worker's CPU in a simulation."""

    worker: str
    processes: Annotated[int, Field(gt=0)] = 1


class ScenarioModel(Section):
    seed: int = 0
    workers: dict[Name, dict[str, str] | None] = {}
    """Workers to start besides those that the pipeline calls for, each with its labels."""
    links: list[LinkRule] = []
    uplinks: list[UplinkRule] = []
    lock_cubic: bool = False
    """No program may choose another congestion control."""
    throttlers: list[Throttler] = []
    tasks: dict[str, Traits] = {}
    loads: list[Load] = []


_ORDINARY = Traits()


class Conditions(NamedTuple):
    rate: float = math.inf
    """Bytes a second, shared by all connections; 0 in an outage."""
    delay: float = 0.0
    """Seconds, in one direction."""
    loss: float = 0.0
    """The share of packets that are lost at random."""
    jitter: float = 0.0
    """Each packet is delayed by up to this many seconds more, but overtakes no other."""
    queue: float | None = None
    """Seconds of traffic that may wait. With none, a short queue that a steep fall empties."""


_Step = tuple[Rule, tuple[Trace, float] | None]
"""A rule, with its trace and the time in that trace at which to begin."""


def _play(steps: Iterable[_Step], time: float) -> Conditions:
    settings: dict[str, Any] = {}
    for rule, traced in steps:
        if rule.holds_at(time):
            if traced:
                settings["rate"] = traced[0].rate_at(time - rule.at + traced[1])
            settings |= rule.settings
    return Conditions(**settings)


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
        self.lock_cubic = model.lock_cubic
        self._rules: dict[tuple[str, int], LinkRule | UplinkRule] = {
            **{("links", index): rule for index, rule in enumerate(model.links)},
            **{("uplinks", index): rule for index, rule in enumerate(model.uplinks)},
        }
        self._traces = {place: self._read_traces(place) for place in self._rules}
        self._document.raise_problems()
        self._reseed(model.seed)

    def reseeded(self, seed: int) -> Self:
        other = copy.copy(self)
        other._reseed(seed)
        return other

    def check_names(self, workers: Collection[str]) -> None:
        """A misspelt name would otherwise leave a link untouched, and the result wrong."""
        model = self._model
        sections = {
            "links": [{*rule.ends[0], *rule.ends[1]} - {ANY} for rule in model.links],
            "uplinks": [{*rule.worker} - {ANY} for rule in model.uplinks],
            "throttlers": [{each.worker, *each.peers} for each in model.throttlers],
            "loads": [{load.worker} for load in model.loads],
        }
        for key, entries in sections.items():
            for index, names in enumerate(entries):
                for name in sorted(names.difference(workers)):
                    hint = f'list it under "workers", or {suggest(name, workers)}'
                    self._document.complain((key, index), f'there is no worker "{name}"; {hint}')
        self._document.raise_problems()

    def check_traits(self, tasks: Mapping[str, TaskSpec]) -> None:
        for name, traits in self._model.tasks.items():
            if name not in tasks:
                problem = f'the pipeline has no task "{name}"; {suggest(name, tasks)}'
                self._document.complain(("tasks", name), problem)
            elif (key := "size" if tasks[name].inputs else "ratio") in traits.model_fields_set:
                problem = (
                    f'task "{name}" is {"no" if tasks[name].inputs else "a"} source; remove "{key}"'
                )
                self._document.complain(("tasks", name, key), problem)
        self._document.raise_problems()

    def refuse(self, command: str, *keys: str) -> None:
        """Reports each use of `keys`, which `command` cannot play and must not pass over."""
        for place, section in [((), self._model), *self._rules.items()]:
            for key in keys:
                if getattr(section, key, None):
                    player = "`simulate`" if key == "loads" else "the kernel test bed"
                    problem = f'`{command}` cannot play "{key}", as only {player} can; remove it'
                    self._document.complain((*place, key), problem)
        self._document.raise_problems()

    def conditions(self, link: Link, time: float) -> Conditions:
        """`time` is in seconds since the scenario began. The uplinks at each end come on top."""
        if link not in self._steps:
            rules = enumerate(self._model.links)
            self._steps[link] = [
                self._step(("links", index), link) for index, rule in rules if rule.covers(link)
            ]
        conditions = _play(self._steps[link], time)
        for holds in self._holds:
            worker = holds.throttler.worker
            if worker in link and {worker, holds.held_at(time)} == set(link):
                conditions = conditions._replace(rate=min(conditions.rate, holds.throttler.rate))
        return conditions

    def uplink(
        self, worker: str, direction: Direction, time: float, device: str = DEVICE
    ) -> Conditions:
        """What all the traffic that leaves or enters a worker by one device has to share."""
        if (key := (worker, device, direction)) not in self._steps:
            self._steps[key] = [
                self._step(("uplinks", index), (worker, device))
                for index, rule in enumerate(self._model.uplinks)
                if rule.covers(worker, device) and rule.direction in (None, direction)
            ]
        return _play(self._steps[key], time)

    def all_uplinks(self, worker: str, direction: Direction, time: float) -> Conditions:
        """A worker's devices used together: their rates add up, and the fastest gives the rest."""
        each = [
            self.uplink(worker, direction, time, device)
            for device in self.devices(worker) or [DEVICE]
            if self.device_state(worker, device, time) == "up"
        ]
        return max(each, default=Conditions())._replace(rate=sum(one.rate for one in each))

    def devices(self, worker: str) -> list[str]:
        """The first is the one that the worker's routing prefers. Empty if no rule is for it."""
        rules = [rule for rule in self._model.uplinks if rule.is_for(worker)]
        named = dict.fromkeys(name for rule in rules for name in rule.device)
        return list(named) or ([DEVICE] if rules else [])

    def device_state(self, worker: str, device: str, time: float) -> DeviceState:
        for rule in reversed(self._model.uplinks):
            if rule.state and rule.covers(worker, device) and rule.holds_at(time):
                return rule.state
        return "up"

    def traits(self, task: str) -> Traits:
        return self._model.tasks.get(task, _ORDINARY)

    def rivals(self, worker: str, time: float) -> int:
        loads = (load for load in self._model.loads if load.worker == worker)
        return sum(load.processes for load in loads if load.holds_at(time))

    def _reseed(self, seed: int) -> None:
        self.seed = seed
        self._steps: dict[tuple[str, ...], list[_Step]] = {}
        self._holds = [_Holds(each, f"{seed}/{i}") for i, each in enumerate(self._model.throttlers)]

    def _step(self, place: tuple[str, int], subject: tuple[str, str]) -> _Step:
        """Chooses the trace of `subject`, which is a link, or a worker and its device.

        Those that a rule names draw different files, for as long as there are enough.
        """
        rule, traces = self._rules[place], self._traces[place]
        if rule.traces is None:
            return rule, (traces[0], 0.0) if traces else None
        seed = f"{self.seed}/traces/{list(self._rules).index(place)}"
        deck = random.Random(seed).sample(traces, len(traces))
        own = random.Random(f"{seed}/{subject}")
        named = list(
            product(*(sorted(self.workers) if ANY in names else names for names in rule.ends))
        )
        turn = named.index(subject) if subject in named else own.randrange(len(deck))
        trace = deck[turn % len(deck)]
        return rule, (trace, own.randrange(math.ceil(trace.length)))

    def _read_traces(self, place: tuple[str, int]) -> list[Trace]:
        """Paths start at the scenario's folder."""
        rule, folder = self._rules[place], self._document.path.parent
        names = [] if rule.trace is None else [rule.trace]
        try:
            if rule.traces is not None and not (
                names := sorted(glob.glob(rule.traces, root_dir=folder))
            ):
                raise ConfigError(f"no file matches {folder / rule.traces}")
            return [read_trace(folder / name) for name in names]
        except (ConfigError, ValueError) as error:
            self._document.complain(place, str(error))
            return []
