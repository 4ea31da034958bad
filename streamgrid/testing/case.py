"""A task with its input and options, checked as in a pipeline."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec
from pydantic import ValidationError

from streamgrid import tasks
from streamgrid.api import Batch, TaskDefinition
from streamgrid.api.options import PathUse, complaint
from streamgrid.errors import ConfigError, suggest
from streamgrid.protocol import value_codec
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.job_spec import Wiring
from streamgrid.records.batch import Records
from streamgrid.records.partitioning import keys_of
from streamgrid.runner.context import batch_framing

Stream = Iterable[Batch | timedelta]
Inputs = Stream | Mapping[str, Stream]


class Delivery(NamedTuple):
    """A frame on its way to the task."""

    origin: str
    frame: Frame


class Case:
    def __init__(
        self,
        task: TaskDefinition | str,
        inputs: Inputs | None,
        options: Mapping[str, Any],
        key: str | Sequence[str] = (),
    ) -> None:
        self.definition = tasks.find(task) if isinstance(task, str) else task
        if not isinstance(self.definition, TaskDefinition):
            raise ConfigError(f"{task!r} is not a task; decorate it with @streamgrid.task")
        self.name = task if isinstance(task, str) else task.function.__name__
        if not isinstance(inputs, Mapping):
            inputs = {} if inputs is None else {"input": inputs}
        self.origins = list(inputs)
        self._check_role()
        turns = zip_longest(*(_items(origin, each) for origin, each in inputs.items()))
        self.deliveries: list[Delivery] = []
        """The inputs take turns, in the same order in every run."""
        self.times = [time.time()]
        """The task's wall clock, by the number of deliveries that it has taken."""
        for origin, item in (each for turn in turns for each in turn if each):
            self._add(origin, item)
        self.ends = {delivery.origin: at for at, delivery in enumerate(self.deliveries)}
        """Where in the deliveries each input ends."""
        resolved = {name: self._resolve(name, value) for name, value in options.items()}
        skips = self._skips(resolved)
        fields = (key,) if isinstance(key, str) else tuple(key)
        self.wiring = Wiring(
            key=fields, rejects="rejects", only_late=not skips, lineages=dict.fromkeys(inputs, 1)
        )
        self.keys = {*self._keys(fields)} if fields else set()
        """The key of each record of the inputs."""
        self._options = value_codec.encode(resolved, "options")
        self.output_paths = [
            os.path.realpath(path)
            for name, path in (self.definition.options.defaults | self.arguments()).items()
            if self.definition.options.path_use(name) is PathUse.WRITE and isinstance(path, str)
        ]

    def arguments(self) -> dict[str, Any]:
        """New objects each time, so that none can smuggle state past a move."""
        options = self.definition.options
        try:
            return options.convert(value_codec.decode(self._options))
        except ValidationError as invalid:
            error = invalid.errors()[-1]  # a misspelt option comes after the one it leaves missing
        option = str(error["loc"][0])
        if not options.accepts(option):
            problem = f'has no option "{option}"; {suggest(option, options.defaults)}'
        elif error["type"] == "missing" and len(error["loc"]) == 1:
            problem = f'lacks the option "{option}"; add it to options='
        else:
            problem = f'got {error["input"]!r:.80} for option "{option}": {complaint(error)}'
        raise ConfigError(f'task "{self.name}" {problem}')

    def _add(self, origin: str, item: Frame | timedelta) -> None:
        """A silence comes as two ticks, since it takes a second one to move an idle watermark."""
        now = self.times[-1]
        if isinstance(item, Frame):
            self.deliveries.append(Delivery(origin, item))
            self.times.append(now)
            return
        seconds = item.total_seconds()
        for idle in seconds, 0.0:
            tick = msgspec.msgpack.encode((idle, now + seconds, None))
            self.deliveries.append(Delivery(origin, Frame(Kind.TICK, payload=tick)))
            self.times.append(now + seconds)

    def _keys(self, fields: Sequence[str]) -> Iterator[Any]:
        for origin, frame in self.deliveries:
            if frame.kind in (Kind.TICK, Kind.END):
                continue
            if not isinstance(batch := batch_framing.unpack(frame), Records):
                raise ConfigError(f'"{origin}" has bytes, which have no key; remove key=')
            keys, unfit = keys_of(batch, fields)
            yield from (key for row, key in enumerate(keys) if row not in unfit)

    def _skips(self, options: dict[str, Any]) -> bool:
        """Takes `on_error` out of the options, unless it is the task's own."""
        if "on_error" in self.definition.options.defaults:
            return False
        if (policy := options.pop("on_error", "fail")) not in ("fail", "skip"):
            raise ConfigError(f"on_error is fail or skip, not {policy!r}")
        return bool(policy == "skip")

    def _resolve(self, option: str, value: Any) -> Any:
        if self.definition.options.path_use(option) and isinstance(value, str | os.PathLike):
            return os.path.join(os.getcwd(), os.path.expanduser(value))
        return value

    def _check_role(self) -> None:
        if self.definition.role == "source" and self.origins:
            raise ConfigError(f'task "{self.name}" is a source; remove its inputs')
        if self.definition.role in ("transform", "sink") and not self.origins:
            raise ConfigError(f'task "{self.name}" has nothing to read; add inputs=[BATCH, ...]')


def _items(origin: str, stream: Stream) -> Iterator[tuple[str, Frame | timedelta]]:
    for batch in stream:
        if isinstance(batch, timedelta):
            if batch < timedelta():
                raise ConfigError(f'"{origin}" has a negative timedelta; time cannot go back')
            yield origin, batch
            continue
        if not isinstance(batch, bytes | bytearray | memoryview | list | Records):
            raise ConfigError(
                f'"{origin}" has {batch!r:.80} for a batch; an input is a list of batches, '
                'as in [b"some", b"bytes"] or [[record, record], [record]]'
            )
        yield from ((origin, frame) for frame in batch_framing.pack(batch_framing.accept(batch)))
    yield origin, Frame(Kind.END)
