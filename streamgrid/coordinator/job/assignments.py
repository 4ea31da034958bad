"""What each worker should be running, worked out from a job's record."""

from collections import defaultdict

from msgspec.structs import replace

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.checkpoints import Checkpoints
from streamgrid.coordinator.job.endless_jobs import (
    carriers_of,
    sources_to_end,
)
from streamgrid.coordinator.job.job_record import JobRecord, Placement
from streamgrid.coordinator.job.migration import Migrator
from streamgrid.coordinator.job.relays import Relays
from streamgrid.pipeline.task_types import BACKLOG, LIVE
from streamgrid.protocol.assignments import HANDOVER, Assignment, Order, Peer
from streamgrid.protocol.status import TaskState


def final_assignment(job: JobRecord, worker: str) -> Assignment:
    """Tells a worker that the job has ended, and which temporary files to remove."""
    is_kept = job.resumable or job.keeps_files
    discard = () if is_kept else tuple(job.temporary_files.get(worker, ()))
    resumable, grants = is_kept or bool(job.resumed_as), job.spec.grants_on(worker)
    return Assignment(job.id, over=True, resumable=resumable, discard=discard, grants=grants)


def orders_by_worker(
    job: JobRecord, migrator: Migrator, checkpoints: Checkpoints, relays: Relays, cluster: Cluster
) -> dict[str, list[Order]]:
    consumers, live = job.spec.consumers(), job.live_tasks()
    carriers, repeatable = carriers_of(job), job.spec.with_repeatable_input()
    types = {name: task.uses for name, task in job.spec.tasks.items()}
    live_branches = job.spec.downstream(name for name in types if types[name] == LIVE)
    ending = sources_to_end(job) if job.drain else ()

    def peer(name: str) -> Peer:
        task = job.tasks[name]
        if task.state is TaskState.FINISHED:
            return Peer(epoch=task.placement.epoch if task.placement else 0, finished=True)
        if task.placement is None:
            return Peer()
        return instance(name, task.placement)

    def instance(name: str, placement: Placement) -> Peer:
        worker, index = cluster.workers[placement.worker], job.spec.tasks[name].wiring.index
        return Peer(
            worker.name,
            worker.addresses,
            placement.epoch,
            index=index,
            listens=worker.listens,
            guest=worker.guest,
            uplinks=worker.uplinks,
        )

    def relays_of(name: str, here: str) -> dict[str, tuple[str, ...]]:
        inputs = (each for each in job.spec.tasks[name].inputs if each in live)
        outputs = (each for each in consumers[name] if each in live)
        found = {each: relays.of(each, name, live[each].worker, here) for each in inputs}
        found |= {each: relays.of(name, each, here, live[each].worker) for each in outputs}
        if (move := job.migration) and move.task == name:
            found[HANDOVER] = relays.of_handover()
        return {each: chosen for each, chosen in found.items() if chosen}

    def arriving_beside(name: str) -> dict[str, Peer]:
        move, neighbours = job.migration, (*job.spec.tasks[name].inputs, *consumers[name])
        if move and not move.committed and move.task in neighbours:
            return {move.task: instance(move.task, move.target)}
        return {}

    def is_duplex(producer: str, consumer: str) -> bool:
        """No hand-over carries replies, and each reply has only one place to come from or go to."""
        sender, taker = job.spec.tasks[producer], job.spec.tasks[consumer]
        if sender.movable or taker.movable or len(taker.inputs) > 1:
            return False
        return [each for each in consumers[producer] if each != sender.wiring.rejects] == [consumer]

    def order(name: str, placement: Placement) -> Order:
        spec, task = job.spec.tasks[name], job.tasks[name]
        return Order(
            name,
            placement.epoch,
            spec,
            arguments={},
            inputs={source: peer(source) for source in spec.inputs},
            outputs={consumer: peer(consumer) for consumer in consumers[name]},
            relays=relays_of(name, placement.worker) if job.relays else {},
            arriving=arriving_beside(name),
            resumes=task.state is not TaskState.PENDING,
            may_commit=task.may_commit,
            round=checkpoints.region_of[name].round,
            stable_round=job.stable_rounds.get(name, 0),
            drain=name in ending,
            has_only_copy=name in carriers,
            is_ending=job.drain is not None,
            deadline=job.spec.recovery.deadline,
            repeatable=name in repeatable,
            live=name in live_branches or spec.uses == BACKLOG,
            duplex=(
                *(source for source in spec.inputs if is_duplex(source, name)),
                *(consumer for consumer in consumers[name] if is_duplex(name, consumer)),
            ),
        )

    def first_order(name: str, placement: Placement) -> Order:
        needs = job.spec.tasks[name].needs
        arguments = {option: job.released[source] for option, source in needs.items()}
        return replace(order(name, placement), arguments=arguments)

    def give(placement: Placement, order: Order) -> None:
        """Passes over a worker that has restarted, where the order would make a second instance."""
        if cluster.incarnation(placement.worker) == placement.incarnation:
            orders[placement.worker].append(order)

    orders = defaultdict[str, list[Order]](list)
    for name, task in job.tasks.items():
        if task.placement is None or not task.live:
            continue
        if task.state is TaskState.PENDING:
            own = replace(
                first_order(name, task.placement), restore=checkpoints.snapshots.get(name)
            )
        else:
            own = order(name, task.placement)
        if (move := job.migration) and move.task == name and not move.committed:
            target = move.target
            give(target, replace(first_order(name, target), predecessor=peer(name)))
            if migrator.is_preparing:
                own = replace(own, successor=instance(name, target))
            else:
                own = replace(own, park_for=target.epoch)
        give(task.placement, own)
    for name, placement in checkpoints.stragglers().items():
        give(placement, replace(order(name, placement), superseded=True))
    return orders
