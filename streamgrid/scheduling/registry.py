"""Schedulers by the name that a pipeline gives them."""

import inspect
from typing import TypeGuard

from streamgrid import plugins
from streamgrid.api.options import Options
from streamgrid.errors import ConfigError
from streamgrid.protocol import values
from streamgrid.protocol.spec import SchedulerSpec
from streamgrid.scheduling.interface import Scheduler

BUILTINS = {
    "adaptive": "streamgrid.scheduling.adaptive:Adaptive",
    "paper": "streamgrid.scheduling.paper:Paper",
    "static": "streamgrid.scheduling.paper:Static",
}
DEFAULT = "adaptive"


def find(uses: str) -> type[Scheduler]:
    found = plugins.load(uses, BUILTINS, "scheduler", _is_scheduler)
    if not _is_scheduler(found):
        raise ConfigError(f'"{uses}" is not a scheduler; subclass streamgrid.scheduling.Scheduler')
    if inspect.isabstract(found):
        raise ConfigError(f'scheduler "{uses}" must define place()')
    methods = found.place, found.review, found.links_to_measure, found.urgent_links
    if any(map(inspect.iscoroutinefunction, methods)):
        raise ConfigError(f'scheduler "{uses}" must have plain methods, not `async def`')
    return found


def options_of(uses: str) -> Options:
    return Options(find(uses).__init__)


def create(spec: SchedulerSpec) -> Scheduler:
    return find(spec.uses)(**options_of(spec.uses).convert(values.decode(spec.options)))


def _is_scheduler(value: object) -> TypeGuard[type[Scheduler]]:
    return isinstance(value, type) and issubclass(value, Scheduler)
