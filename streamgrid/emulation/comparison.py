"""Simulates a pipeline under several schedulers and seeds, beside an oracle."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

from msgspec import Struct

from streamgrid.client import validation
from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.emulation.scenario import Scenario
from streamgrid.emulation.simulator import (
    Simulation,
    SimulationOutcome,
    SimulationSetup,
    run_oracle,
)
from streamgrid.errors import ConfigError, StreamgridError
from streamgrid.logging_setup import redirected
from streamgrid.pipeline import task_types
from streamgrid.pipeline.plan.workers_for_run import plan_workers
from streamgrid.plugins import describe_failure
from streamgrid.protocol import value_codec
from streamgrid.protocol.job_spec import JobSpec, SchedulerSpec
from streamgrid.protocol.status import Decision
from streamgrid.scheduling import Scheduler, registry

ORACLE = "oracle"
_ENDLESS_RUN, _LONGEST_RUN = 600.0, 3600.0


class Result(Struct, frozen=True):
    """How one scheduler did, as means over the seeds."""

    scheduler: str
    seconds: float
    seconds_std: float
    rate: float
    of_oracle: float | None
    """Its rate as a share of the oracle's, seed by seed."""
    moves: float
    probe_share: float
    runs: list[SimulationOutcome]


def compare(
    pipeline: Path,
    network: Path,
    schedulers: Sequence[str] = (),
    *,
    seeds: int = 1,
    size: int | None = None,
    duration: float | None = None,
    config: CoordinatorConfig | None = None,
    variables: Mapping[str, str] | None = None,
    note: Callable[[str], None] = lambda _: None,
    on_decision: Callable[[str, Decision], None] = lambda *_: None,
) -> list[Result]:
    """A result for each of `schedulers`, or for the pipeline's own, then the oracle's if any.

    `on_decision` gets each scheduler's name and decisions for the first seed.
    """
    loads = [
        validation.load(pipeline, local=True, scheduler=name, variables=variables)
        for name in dict.fromkeys(schedulers) or [None]
    ]
    spec, scenario = loads[0].spec, Scenario(network, variables)
    workers = plan_workers(spec, scenario.workers)
    scenario.check_names(workers)
    scenario.check_traits(spec.tasks)
    scenario.refuse("simulate", "loss", "jitter", "lock_cubic")
    for name, task in spec.tasks.items():
        if task.uses in task_types.RESIZING and scenario.traits(name).ratio == 1:
            note(f'task "{name}" is taken to keep the size; give it a ratio in {network}')
    sizes = _sizes(spec, scenario, size)
    duration = duration or (_ENDLESS_RUN if math.inf in sizes.values() else _LONGEST_RUN)
    setups = [
        SimulationSetup(
            spec, workers, scenario.reseeded(seed), sizes, duration, config or CoordinatorConfig()
        )
        for seed in range(scenario.seed, scenario.seed + seeds)
    ]
    ideal = [outcome for setup in setups if (outcome := run_oracle(setup))]
    results = []
    for loaded in loads:
        chosen, runs = loaded.spec.scheduler, list[SimulationOutcome]()
        with (
            loaded.bundle.importable() if loaded.bundle else nullcontext(),
            _own_forecaster(loaded.folder),
        ):
            for setup in setups:
                simulation = Simulation(replace(setup, spec=loaded.spec), _create(chosen))
                runs.append(simulation.run())
                for decision in simulation.decisions.values() if setup is setups[0] else ():
                    on_decision(chosen.uses, decision)
        results.append(_summarise(chosen.uses, runs, ideal))
    return [*results, _summarise(ORACLE, ideal, ideal)] if ideal else results


@contextmanager
def _own_forecaster(folder: Path) -> Iterator[None]:
    """Finds a forecaster beside the pipeline. Its failure is fatal, lest a stand-in be scored."""
    failures: list[Mapping[str, object]] = []
    sys.path.append(str(folder))
    try:
        with redirected(failures.append):
            yield
    finally:
        sys.path.remove(str(folder))
    if failures:
        raise StreamgridError(f"the forecaster failed: {failures[0].get('cause')}")


def _create(spec: SchedulerSpec) -> Scheduler:
    try:
        return registry.create(spec)
    except Exception as error:
        raise ConfigError(
            f'scheduler "{spec.uses}" could not be created: {describe_failure(error)}'
        ) from None


def _sizes(spec: JobSpec, scenario: Scenario, default: int | None) -> dict[str, float]:
    """How much each source sends. One that feeds nothing has nothing to send."""

    def size_of(name: str) -> float:
        task, given = spec.tasks[name], scenario.traits(name).size
        if not consumers[name]:
            return 0
        if (size := default if given is None else given) is not None:
            return size
        if task.uses != task_types.FILE_READ or "path" in task.needs:
            return math.inf
        if not os.path.isfile(path := value_codec.decode(task.options)["path"]):
            raise ConfigError(
                f'task "{name}" reads {path}, which is not a file here; give its --size'
            )
        return os.path.getsize(path)

    consumers = spec.consumers()
    return {name: size_of(name) for name, task in spec.tasks.items() if not task.inputs}


def _summarise(
    scheduler: str, runs: list[SimulationOutcome], ideal: list[SimulationOutcome]
) -> Result:
    shares = [run.rate / best.rate for run, best in zip(runs, ideal, strict=False) if best.rate]
    return Result(
        scheduler,
        fmean(run.seconds for run in runs),
        stdev(run.seconds for run in runs) if len(runs) > 1 else 0.0,
        fmean(run.rate for run in runs),
        fmean(shares) if shares else None,
        fmean(run.moves for run in runs),
        sum(run.probe_bytes for run in runs) / max(sum(run.bytes for run in runs), 1),
        runs,
    )
