"""What a task is written against. Built-in tasks also see the other modules here."""

from streamgrid.api.context import Batch, Context, Input, StopReason
from streamgrid.api.decorator import TaskDefinition, task
from streamgrid.api.options import InputPath, OutputPath
from streamgrid.errors import StartOverError, TaskError, TransientError
from streamgrid.records.keyed.timers import Timers
from streamgrid.records.windowing.event_time import EventTime

__all__ = [
    "Batch",
    "Context",
    "EventTime",
    "Input",
    "InputPath",
    "OutputPath",
    "StartOverError",
    "StopReason",
    "TaskDefinition",
    "TaskError",
    "Timers",
    "TransientError",
    "task",
]
