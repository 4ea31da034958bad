"""Schedulers by the name that a pipeline gives them."""

import inspect

from streamgrid import plugins
from streamgrid.api.options import Options
from streamgrid.errors import ConfigError
from streamgrid.protocol import values
from streamgrid.protocol.spec import SchedulerSpec
from streamgrid.scheduling.interface import Scheduler

BUILTINS = {
    "paper": "streamgrid.scheduling.paper:Paper",
    "static": "streamgrid.scheduling.paper:Static",
}
DEFAULT = "paper"


def find(uses: str) -> type[Scheduler]:
    found = plugins.load(uses, BUILTINS, "scheduler")
    if not (isinstance(found, type) and issubclass(found, Scheduler)):
        raise ConfigError(f'"{uses}" is not a scheduler; subclass streamgrid.scheduling.Scheduler')
    if inspect.isabstract(found):
        raise ConfigError(f'scheduler "{uses}" must define place()')
    return found


def options_of(uses: str) -> Options:
    return Options(find(uses).__init__)


def create(spec: SchedulerSpec) -> Scheduler:
    return find(spec.uses)(**options_of(spec.uses).convert(values.decode(spec.options)))
