"""Forecasters by the name that a setting gives them."""

import inspect
from typing import TypeGuard

from streamgrid import plugins
from streamgrid.errors import ConfigError
from streamgrid.forecasting.interface import Forecaster

BUILTINS = {
    "battery": "streamgrid.forecasting.battery:Battery",
    "mean": "streamgrid.forecasting.mean:Mean",
    "similarity": "streamgrid.forecasting.similarity:Similarity",
}
DEFAULT = "battery"


def find(name: str) -> type[Forecaster]:
    found = plugins.load(name, BUILTINS, "forecaster", _is_forecaster, "on PYTHONPATH")
    if not _is_forecaster(found):
        raise ConfigError(
            f'"{name}" is not a forecaster; subclass streamgrid.forecasting.Forecaster'
        )
    if inspect.isabstract(found):
        missing = " and ".join(f"{method}()" for method in sorted(found.__abstractmethods__))
        raise ConfigError(f'forecaster "{name}" must define {missing}')
    if any(map(inspect.iscoroutinefunction, (found.learn, found.predict))):
        raise ConfigError(f'forecaster "{name}" must have plain methods, not `async def`')
    try:
        inspect.signature(found).bind()
    except TypeError:
        raise ConfigError(
            f'forecaster "{name}" is made with no arguments; give those of __init__ defaults'
        ) from None
    try:
        found()
    except Exception as error:
        raise ConfigError(
            f'forecaster "{name}" could not be made: {plugins.describe_failure(error)}'
        ) from None
    return found


def _is_forecaster(value: object) -> TypeGuard[type[Forecaster]]:
    return isinstance(value, type) and issubclass(value, Forecaster)
