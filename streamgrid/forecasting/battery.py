"""Several simple predictors, weighted by their running error, that restart at a level shift."""

from collections import deque
from math import exp

from streamgrid.forecasting.interface import Forecaster

SPANS = (0.3, 1.5, 4.0, 10.0, 30.0)
LONG_SPAN = 120.0
LONGEST_GAP = 10.0
MEMORY = 60.0
SHARPNESS = 4.0
FADE = 8.0
PULL = 0.5
STEPS = 30
QUANTILE = 0.75
SMALLEST_SHIFT = 0.15
SHIFT_RATIO = 8.0


class Battery(Forecaster):
    def __init__(self) -> None:
        self._steps: deque[float] = deque([0.0] * 4, maxlen=STEPS)
        self._time: float | None = None

    def learn(self, time, value):
        if self._time is None or self._is_shift(value):
            self._levels = [value] * len(SPANS)
            self._errors = [0.0] * len(SPANS)
            self._near = self._far = value
            self._weight = 1.0
            self.forget_errors()
        else:
            gap = max(time - self._time, 0.1)
            step = min(gap, LONGEST_GAP)
            kept = exp(-step / MEMORY)
            self._errors = [kept * e + abs(value - v) for e, v in zip(self._errors, self._levels)]
            self._weight = self._weight * exp(-step / LONG_SPAN) + 1
            least = 1 / self._weight
            self._far += least * (value - self._far)
            self._levels = [
                v + max(least, 1 - exp(-gap / s)) * (value - v) for v, s in zip(self._levels, SPANS)
            ]
            best = min(self._errors)
            w = [(best / e) ** SHARPNESS if e else 1.0 for e in self._errors]
            self._near = sum(a * b for a, b in zip(w, self._levels)) / sum(w)
        self._time, self._value = time, value

    def _is_shift(self, value):
        step = abs(value - self._value) / (max(value, self._value) or 1)
        shift = step > SMALLEST_SHIFT and (
            step > SHIFT_RATIO * sorted(self._steps)[int(QUANTILE * (len(self._steps) - 1))]
        )
        self._steps.append(step)
        return shift

    def predict(self, now, horizon):
        age, far, d = now - self._time, self._far, self._near - self._far
        return [far + d / (1 + (age + i) / FADE) ** PULL for i in range(horizon)]
