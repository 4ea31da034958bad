"""Finds the object that a pipeline names in `uses`, and reports failures in users' code."""

import sys
import traceback
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path

from streamgrid.errors import ConfigError, suggest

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
    home: str = "beside the pipeline",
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


def describe_failure(error: BaseException) -> str:
    """The exception on one line, then its traceback from where the user's code begins."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and report.stack[0].filename.startswith(_OWN_CODE):
        del report.stack[0]
    if not report.stack and not isinstance(error, SyntaxError):
        report = traceback.TracebackException.from_exception(error)
    headline = f"{type(error).__name__}: {error}".removesuffix(": ")
    return f"{headline}\n{''.join(report.format()).rstrip()}"
