"""Whether a plan's gain beats its cost."""

import math

from streamgrid.scheduling.adaptive.model import Model
from streamgrid.scheduling.adaptive.plans import Plan

_NEARLY_DONE = 2.0
_IN_TRANSIT = 2**20
"""What is taken to be left once the sources have sent everything."""


class Stakes:
    def __init__(self, model: Model, margin: float, horizon: float) -> None:
        """`horizon` is for how long a gain can be counted on."""
        rates, limits = model.present
        left = (model.view.tasks[source].bytes_left for source in rates)
        self._bytes_left = _IN_TRANSIT + sum(math.inf if each is None else each for each in left)
        self._horizon = horizon
        self.seconds_left = self._bytes_left / max(model.present.total, 1)
        # The margin is on the source that is held back, so that one of many can be helped too.
        held_back = min(rates[source] for source in limits if limits[source] == model.limit)
        self._to_beat = model.present.total + margin * held_back + 1

    def is_faster(self, plan: Plan) -> bool:
        return plan.rate > self._to_beat

    def pays(self, plan: Plan) -> bool:
        return self.seconds_left > _NEARLY_DONE and self.net_rate(plan) > self._to_beat

    def net_rate(self, plan: Plan) -> float:
        """With its pause, up to the horizon or the end of the input."""
        seconds = min(self._horizon, plan.pause + self._bytes_left / max(plan.rate, 1))
        return plan.rate * (1 - plan.pause / seconds)
