"""What a worker does to an assignment on its way to the runners.

It refuses the tasks that its `--allow` or a client's token rules out. The coordinator does too, but
the machine is not the coordinator's. It then adds to each order what only the worker knows, such as
secrets.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from streamgrid.errors import cause_of
from streamgrid.logging_setup import log
from streamgrid.pipeline import allowlist, grants
from streamgrid.pipeline.secrets import SECRET_NAME
from streamgrid.protocol.assignments import Assignment, Fault, InstanceReport, Order, Peer, Phase
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.runners import LANES


def apply_allowlist(
    assignment: Assignment, config: WorkerConfig
) -> tuple[Assignment, tuple[InstanceReport, ...]]:
    """Returns the part of the assignment that may run, and a report on each refused instance."""
    orders, refusals = [], []
    for order in assignment.orders:
        if refusal := _refusal(assignment.job, order, config):
            failure = InstanceReport(order.task, order.epoch, Phase.FAILED, fault=Fault.PERMANENT)
            refusals.append(replace(failure, error=f"the worker {refusal}"))
        else:
            orders.append(order)
    is_clients = any(order.spec.client for order in orders)
    bundle = assignment.bundle if allowlist.takes_files(config.allowed) and not is_clients else None
    return replace(assignment, orders=tuple(orders), bundle=bundle), tuple(refusals)


def _refusal(job: str, order: Order, config: WorkerConfig) -> str | None:
    if "/" in job or "/" in order.task:  # their names are those of folders in the state directory
        return "takes no job or task with a slash in its name"
    if problem := grants.refusal(order.spec):
        return f"finds that the job's client token {problem}"
    return allowlist.refusal(config.allowed, order.spec)


def complete_order(
    order: Order, config: WorkerConfig, own_address: Callable[[], str], *, is_spent: bool
) -> Order:
    """`own_address` is asked for only if one of the worker's runners has to dial another."""

    def with_address(peer: Peer) -> Peer:
        is_in_other_lane = (peer.index - order.spec.wiring.index) % LANES
        if peer.worker == config.name and is_in_other_lane:
            return replace(peer, addresses=(own_address(),), uplinks=())
        return peer

    peers = (order.inputs | order.outputs).values()
    return replace(
        order,
        inputs={name: with_address(peer) for name, peer in order.inputs.items()},
        outputs={name: with_address(peer) for name, peer in order.outputs.items()},
        secrets=look_up_secrets(order.spec.secrets, config),
        paused=is_spent and any(peer.worker not in ("", config.name) for peer in peers),
    )


def look_up_secrets(names: Iterable[str], config: WorkerConfig) -> dict[str, str]:
    """Returns the named secrets that this worker has."""
    return {name: value for name in names if (value := _look_up_secret(name, config)) is not None}


def _look_up_secret(name: str, config: WorkerConfig) -> str | None:
    """Reads the file of that name, less its last line end, or else the environment variable.

    A worker with --allow or --root gives only what was put there for jobs, and so no variable.
    """
    if not SECRET_NAME.fullmatch(name) or name == "STREAMGRID_TOKEN":
        return None
    try:
        with suppress(FileNotFoundError):
            if folder := config.secrets_dir:
                return (folder / name).read_bytes().decode().removesuffix("\n").removesuffix("\r")
    except (OSError, UnicodeDecodeError) as error:
        cause = cause_of(error) if isinstance(error, OSError) else "it is not text"
        log.warning("cannot read a secret", name=name, cause=cause)
        return None
    return os.environ.get(name) if config.allowed is None else None
