"""The public Python names, and the fields of what they hand out."""

import inspect
from importlib import import_module
from typing import get_args, get_type_hints

from streamgrid import AsyncClient, Client
from streamgrid.forecasting import Forecaster
from streamgrid.scheduling import Candidate, Move, Scheduler, Stay

PACKAGES = "streamgrid", "streamgrid.forecasting", "streamgrid.scheduling", "streamgrid.testing"
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in map(import_module, PACKAGES)
    for name in package.__all__
}
MADE_BY_USERS = AsyncClient, Client, Candidate, Move, Stay, Scheduler, Forecaster


def python_names():
    for name, value in PUBLIC.items():
        yield f"python {name}"
        if inspect.isfunction(value):
            yield from parameters(f"python {name}", value)
        elif inspect.isclass(value):
            yield from members(f"python {name}", value)


def parameters(path, function):
    found = inspect.signature(function).parameters.values()
    for number, each in enumerate(p for p in found if p.name != "self"):
        place = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{number}: "
        yield f"{path}({place}{each.name}{'=' * (each.default is not each.empty)})"


def members(path, cls):
    if issubclass(cls, MADE_BY_USERS):
        yield f"{path}.__init__"
        yield from parameters(f"{path}.__init__", cls)
    if issubclass(cls, Exception):
        bases = (each for each in cls.__mro__[1:] if not is_internal(each))
        yield from (f"{path} is a {base.__name__}" for base in bases if issubclass(base, Exception))
    yield from fields(path, cls)
    for base in filter(is_ours, cls.__mro__):
        for name, member in without_private(vars(base)):
            yield f"{path}.{name}"
            if inspect.isfunction(member):
                yield from parameters(f"{path}.{name}", member)
                yield from contents(f"{path}.{name}()", get_type_hints(member).get("return"))


def fields(path, cls):
    for number, (name, hint) in enumerate(without_private(get_type_hints(cls))):
        yield f"{path}.{name}"
        if issubclass(cls, tuple):
            yield f"{path}[{number}] is {name}"
        yield from contents(f"{path}.{name}", hint)


def contents(path, hint):
    """A class that is not exported is known only by its fields, and by the way to them."""
    if inspect.isclass(hint) and is_ours(hint):
        yield from fields(path, hint) if is_internal(hint) else [f"{path} gives {hint.__name__}"]
    for inner in get_args(hint):
        yield from contents(path, inner)


def without_private(named):
    return ((name, value) for name, value in named.items() if not name.startswith("_"))


def is_ours(cls):
    return cls.__module__.startswith("streamgrid")


def is_internal(cls):
    return is_ours(cls) and cls not in PUBLIC.values()
