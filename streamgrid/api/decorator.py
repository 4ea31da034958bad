"""The `task` decorator."""

import inspect
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args, overload

from streamgrid.api.context import Context
from streamgrid.api.options import Options
from streamgrid.api.plan_hints import NO_TRAITS, HintsFactory, Traits

TaskFunction = Callable[..., Coroutine[Any, Any, Any]]
Role = Literal["source", "transform", "sink"]


def role_of(*, has_inputs: bool, has_consumers: bool) -> Role:
    """A task that has neither is a sink, whose input ends at once."""
    return "sink" if not has_consumers else "transform" if has_inputs else "source"


@dataclass(frozen=True)
class TaskDefinition:
    """A task function, and what the runtime may do with it."""

    function: TaskFunction
    movable: bool
    checkpoint: bool
    role: Role | None
    hints_for: HintsFactory | None = None
    replayable: bool = False
    traits: Traits = NO_TRAITS
    event_time: bool = False

    def __call__(self, ctx: Context, *args: Any, **options: Any) -> Coroutine[Any, Any, Any]:
        return self.function(ctx, *args, **options)

    @cached_property
    def options(self) -> Options:
        return Options(self.function)

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n\n")[0].replace("\n", " ")


@overload
def task(function: TaskFunction, /) -> TaskDefinition: ...
@overload
def task(
    *,
    movable: bool = True,
    checkpoint: bool = True,
    role: Role | None = None,
    replayable: bool = False,
    event_time: bool = False,
) -> Callable[[TaskFunction], TaskDefinition]: ...
def task(
    function: TaskFunction | None = None,
    /,
    *,
    movable: bool = True,
    checkpoint: bool = True,
    role: Role | None = None,
    replayable: bool = False,
    event_time: bool = False,
) -> TaskDefinition | Callable[[TaskFunction], TaskDefinition]:
    """Makes `async def name(ctx, option, ...)` a task that a pipeline can use.

    Args:
        movable: False keeps the task on the worker where it starts.
        checkpoint: False says that the task cannot be saved at all, so it never moves.
        role: Lets validation refuse wrong wiring. A source takes no inputs, a transform and a
            sink need one, and a sink feeds no other task.
        replayable: True says that running the job again loses and repeats nothing: a source
            keeps its input, and a sink publishes once.
        event_time: True lets the task call `ctx.event_time()`.
    """
    if role is not None and role not in get_args(Role):
        raise ValueError(f"role must be one of {', '.join(get_args(Role))}, not {role!r}")

    def define(function: TaskFunction) -> TaskDefinition:
        if not inspect.iscoroutinefunction(function):
            raise TypeError("@task needs an `async def` that sends with ctx.emit(), not yield")
        if not inspect.signature(function).parameters:
            raise TypeError(f"task {function.__name__} must take the context as its first argument")
        return TaskDefinition(
            function,
            movable and checkpoint,
            checkpoint,
            role,
            replayable=replayable,
            event_time=event_time,
        )

    return define(function) if function else define


def with_hints(
    hints_for: HintsFactory, traits: Traits = NO_TRAITS
) -> Callable[[TaskDefinition], TaskDefinition]:
    """Gives a built-in task its hints for the loader."""
    return lambda definition: replace(definition, hints_for=hints_for, traits=traits)
