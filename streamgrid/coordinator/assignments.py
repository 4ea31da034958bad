"""What each worker should be running, worked out from a job's record."""

from collections import defaultdict

from msgspec.structs import replace

from streamgrid.coordinator.cluster import Cluster
from streamgrid.coordinator.migration import Move, Stage
from streamgrid.coordinator.records import JobRecord, Placement
from streamgrid.protocol.orders import Order, Peer
from streamgrid.protocol.status import TaskState


def orders_by_worker(job: JobRecord, move: Move | None, cluster: Cluster) -> dict[str, list[Order]]:
    consumers = job.spec.consumers()

    def peer(name: str) -> Peer:
        task = job.tasks[name]
        if task.placement is None:
            return Peer()
        if task.state is TaskState.FINISHED:
            return Peer(epoch=task.placement.epoch, finished=True)
        worker = cluster.workers[task.placement.worker]
        return Peer(worker.name, worker.address, task.placement.epoch)

    def order(name: str, placement: Placement) -> Order:
        spec = job.spec.tasks[name]
        results = {option: job.tasks[source].result for option, source in spec.needs.items()}
        return Order(
            name,
            placement.epoch,
            spec,
            arguments={option: result for option, result in results.items() if result},
            inputs={source: peer(source) for source in spec.inputs},
            outputs={consumer: peer(consumer) for consumer in consumers[name]},
            resumes=placement.resumes,
            may_commit=job.tasks[name].may_commit,
        )

    orders = defaultdict[str, list[Order]](list)
    for name, task in job.tasks.items():
        if task.placement is None or not task.live:
            continue
        own = order(name, task.placement)
        if move and move.record.task == name and not move.record.committed:
            target = move.record.target
            orders[target.worker].append(replace(order(name, target), predecessor=peer(name)))
            if move.stage is not Stage.PREPARING:
                own = replace(own, successor=target.epoch)
        orders[task.placement.worker].append(own)
    return orders
