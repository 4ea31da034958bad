"""Schedulers by the name that a pipeline gives them."""

from streamgrid import plugins
from streamgrid.api.options import Options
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
    methods = "place", "review", "links_to_measure", "urgent_links"
    return plugins.load_class(uses, BUILTINS, Scheduler, methods)


def options_of(uses: str) -> Options:
    return Options(find(uses).__init__)


def create(spec: SchedulerSpec) -> Scheduler:
    return find(spec.uses)(**options_of(spec.uses).convert(values.decode(spec.options)))
