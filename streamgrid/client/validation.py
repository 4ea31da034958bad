"""Loading pipelines with the built-in tasks and schedulers in reach."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamgrid.errors import ConfigError

if TYPE_CHECKING:
    from streamgrid.pipeline.loader import Pipeline

StrPath = str | PathLike[str]
PipelineSource = StrPath | Mapping[str, Any]
"""A pipeline's file, or a dict of what the file would hold."""


def validate(
    pipeline: PipelineSource, *, cluster: bool = False, variables: Mapping[str, str] | None = None
) -> None:
    """Raises ConfigError, with a line for each problem, unless the pipeline can be run.

    With `cluster` it must also be fit to submit: file tasks need a worker and an absolute path.
    """
    load(pipeline, local=not cluster, variables=variables)


def load(
    pipeline: PipelineSource,
    *,
    local: bool,
    scheduler: str | None = None,
    variables: Mapping[str, str] | None = None,
    text: str | None = None,
) -> "Pipeline":
    # Imported here because it takes longer than most requests do.
    from streamgrid import tasks
    from streamgrid.pipeline import loader
    from streamgrid.scheduling import registry as schedulers

    if isinstance(pipeline, Mapping) and variables:
        raise ConfigError("variables are not filled in within a dict; put their values in it")
    source = pipeline if isinstance(pipeline, Mapping) else Path(pipeline)
    registry = loader.Registry(tasks.find, schedulers.options_of, schedulers.DEFAULT)
    return loader.load(
        source, registry, local=local, scheduler=scheduler, variables=variables, text=text
    )
