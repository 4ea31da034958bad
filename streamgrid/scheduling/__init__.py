"""Schedulers decide where tasks run and when they move, from nothing but a view of the cluster."""

from streamgrid.measurement.scheduler_views import LinkView, Usage
from streamgrid.protocol.status import Candidate
from streamgrid.scheduling.adaptive import Adaptive
from streamgrid.scheduling.paper import Paper, Static
from streamgrid.scheduling.scheduler_api import (
    Move,
    Relaying,
    Scheduler,
    Stay,
    TaskView,
    View,
    WorkerView,
)

__all__ = [
    "Adaptive",
    "Candidate",
    "LinkView",
    "Move",
    "Paper",
    "Relaying",
    "Scheduler",
    "Static",
    "Stay",
    "TaskView",
    "Usage",
    "View",
    "WorkerView",
]
