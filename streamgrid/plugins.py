"""Finds the object that a pipeline names in `uses`, and reports failures in users' code."""

import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from streamgrid.errors import ConfigError, suggest

_BESIDE_THE_PIPELINE = "beside the pipeline"
_OWN_CODE = (
    str(Path(__file__).parent),
    "<frozen importlib",
    str(Path(traceback.__file__).parent / "importlib"),
)


def load(
    reference: str,
    builtins: Mapping[str, str],
    kind: str,
    fits: Callable[[object], bool],
    home: str = _BESIDE_THE_PIPELINE,
) -> object:
    """Imports `module:name`, or the built-in `kind` that `reference` is short for.

    `fits` picks out what is worth suggesting if the name is misspelt, and `home` is where a user's
    module belongs.
    """
    module_name, colon, name = builtins.get(reference, reference).partition(":")
    if not colon:
        raise ConfigError(
            f'unknown {kind} "{reference}" (your own is written module:name); '
            + suggest(reference, builtins)
        )
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise ConfigError(f'"{reference}" is not of the form module:name')
    if module_name.endswith(".py"):
        raise ConfigError(f'leave out the .py: write "{module_name[:-3]}:{name}"')
    try:
        module = import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(
            f"{error.name}."
        ):
            raise ConfigError(
                f'there is no module "{module_name}"; '
                f"put {module_name.replace('.', '/')}.py {home}, or install it"
            ) from None
        raise ConfigError(f'importing "{module_name}" failed: {describe_failure(error)}') from None
    if hasattr(module, name):
        return getattr(module, name)
    if module_name.partition(".")[0] in sys.stdlib_module_names:
        raise ConfigError(f'"{module_name}" is a module of Python itself; give yours another name')
    public = (candidate for candidate, value in vars(module).items() if fits(value))
    raise ConfigError(f'module "{module_name}" has no "{name}"; {suggest(name, public)}')


def load_class(
    reference: str,
    builtins: Mapping[str, str],
    base: type,
    methods: Sequence[str],
    home: str = _BESIDE_THE_PIPELINE,
) -> type[Any]:
    """Like `load`, for a complete subclass of `base` whose `methods` are plain functions."""
    kind = base.__name__.lower()

    def fits(value: object) -> bool:
        return isinstance(value, type) and issubclass(value, base)

    found = load(reference, builtins, kind, fits, home)
    if not (isinstance(found, type) and fits(found)):
        package = base.__module__.rpartition(".")[0]
        raise ConfigError(f'"{reference}" is not a {kind}; subclass {package}.{base.__name__}')
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        calls = " and ".join(f"{method}()" for method in missing)
        raise ConfigError(f'{kind} "{reference}" must define {calls}')
    if any(inspect.iscoroutinefunction(getattr(found, method)) for method in methods):
        raise ConfigError(f'{kind} "{reference}" must have plain methods, not `async def`')
    return found


def describe_failure(error: BaseException) -> str:
    """The exception on one line, then its traceback from where the user's code begins."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and report.stack[0].filename.startswith(_OWN_CODE):
        del report.stack[0]
    if not report.stack and not isinstance(error, SyntaxError):
        report = traceback.TracebackException.from_exception(error)
    headline = f"{type(error).__name__}: {error}".removesuffix(": ")
    return f"{headline}\n{''.join(report.format()).rstrip()}"
