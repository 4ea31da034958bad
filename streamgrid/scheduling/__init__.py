"""Schedulers decide where tasks run and when they move, from nothing but a view of the cluster."""

from streamgrid.scheduling.interface import Move, Scheduler, TaskView, View, WorkerView
from streamgrid.scheduling.paper import Paper, Static

__all__ = ["Move", "Paper", "Scheduler", "Static", "TaskView", "View", "WorkerView"]
