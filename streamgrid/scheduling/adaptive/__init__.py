"""The default scheduler: it finds what limits a job, and moves tasks when that would pay."""

from streamgrid.scheduling.adaptive.scheduler import Adaptive

__all__ = ["Adaptive"]
