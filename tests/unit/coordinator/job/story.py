"""Plays the workers of one job, for tests of its state machine."""

import msgspec
from msgspec.structs import replace

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import JobRecord, TaskRecord, WorkerRecord
from streamgrid.coordinator.job.machine import Job, Save, Send
from streamgrid.protocol.assignments import InstanceReport, Phase, RunnerReport
from streamgrid.protocol.checkpoints import CheckpointAck, StateHandle, TaskSnapshot
from streamgrid.protocol.job_spec import JobSpec, RecoverySpec, SchedulerSpec, TaskSpec
from streamgrid.protocol.status import Counters
from streamgrid.scheduling import Move
from streamgrid.scheduling.invocation import Advice

LOOK = 0.25
CHAIN = {
    "read": TaskSpec("file.read", b"", worker="a"),
    "relay": TaskSpec("relay", b"", ("read",), labels={"role": "relay"}),
    "write": TaskSpec("file.write", b"", ("relay",), worker="b"),
}


def decisions_in(record):
    """The record, without what may wait for the next save."""
    tasks = {name: replace(task, counters=Counters()) for name, task in record.tasks.items()}
    files = {} if record.outcome else record.temporary_files
    return replace(record, tasks=tasks, temporary_files=files, path_totals={})


class Story:
    """Plays the workers. `told` is the latest assignment that each was sent."""

    def __init__(self, tasks=CHAIN, *, bundle=None, disposable=False, **recovery):
        labels = {"a": {}, "b": {}, "r1": {"role": "relay"}, "r2": {"role": "relay"}}
        self.cluster = Cluster(WorkerRecord(n, "first", labels[n], (f"{n}:1",)) for n in labels)
        for name in labels:
            self.cluster.connect(name)
        self.cluster.silences.listen(LOOK, labels, labels)
        spec = JobSpec("copy", tasks, SchedulerSpec("paper", b""), bundle, RecoverySpec(**recovery))
        record = JobRecord(
            "id", spec, 0.0, {name: TaskRecord() for name in tasks}, disposable=disposable
        )
        self.now, self.told, self.links = 0.0, {}, {}
        self.job = Job(record, self.cluster, 10.0, links=lambda _: self.links)

    def step(self, after=0.0):
        self.now += after
        instructions = self.job.step(self.now)
        if instructions:
            assert isinstance(instructions[0], Save), "nothing is sent before it is written down"
            self.saved = msgspec.msgpack.encode(self.job.record)
        saved = msgspec.msgpack.decode(self.saved, type=JobRecord)
        assert decisions_in(saved) == decisions_in(self.job.record), "every decision is saved"
        self.told |= {i.worker: i.assignment for i in instructions if isinstance(i, Send)}
        return instructions

    def order(self, worker, task):
        return next((order for order in self.told[worker].orders if order.task == task), None)

    def report(self, worker, task, phase, epoch=None, **fields):
        instance = InstanceReport(task, epoch or self.order(worker, task).epoch, phase, **fields)
        self.job.on_report(worker, RunnerReport("id", (instance,)), self.now)
        return self.step()

    def start(self):
        if "relay" in self.job.record.tasks:
            self.job.on_advice(Advice({"relay": Move("relay", "r1", "")}))
        self.step()
        for worker, assignment in list(self.told.items()):
            for order in assignment.orders:
                self.report(worker, order.task, Phase.RUNNING)
        return self

    def acknowledge(self, worker, task, volume=0, phase=Phase.RUNNING, epoch=None):
        """Answers the open round."""
        number = self.order(worker, task).round.number
        snapshot = TaskSnapshot(
            Counters(volume), StateHandle(1, volume, b"x"), committing=phase is Phase.COMMITTING
        )
        answer = {"barrier": number, "ack": CheckpointAck(number, snapshot)}
        return self.report(worker, task, phase, epoch, counters=snapshot.counters, **answer)

    def checkpoint(self, volume):
        self.step(after=1)
        for name, placement in self.job.record.live_tasks().items():
            self.acknowledge(placement.worker, name, volume)
        return self.job.checkpoints.latest

    def lose(self, worker):
        self.cluster.workers[worker].lost = "has shut down"
        self.cluster.disconnect(worker)
        self.step()

    def listen(self, seconds, deaf_to=(), **complaints):
        """The coordinator hears every task but those on some workers, who time out in the end."""
        cluster, heard = self.cluster, self.cluster.workers.keys() - set(deaf_to)
        for _ in range(round(seconds / LOOK)):
            self.now += LOOK
            cluster.silences.listen(LOOK, cluster.workers, heard)
            for name, worker in cluster.workers.items():
                if (is_out := cluster.silences.has_timed_out(name)) != worker.timed_out:
                    worker.timed_out, worker.lost = is_out, "has timed out" if is_out else None
                    (cluster.disconnect if is_out else cluster.connect)(name)
            for name, at in self.job.record.live_tasks().items():
                if at.worker in heard and (latest := self.job.report_of(name)):
                    report = RunnerReport("id", (replace(latest, **{"silent": (), **complaints}),))
                    self.job.on_report(at.worker, report, self.now)
            self.step()

    def advise(self):
        """Plays a scheduler that takes the first candidate."""
        placer = self.job.placer
        first = {name: placer.candidates(name)[0] for name in self.job.to_place(self.now)}
        self.job.on_advice(Advice({name: Move(name, at, "") for name, at in first.items()}))
        self.step()

    def where(self, task):
        placement = self.job.record.tasks[task].placement
        return placement and placement.worker

    def move_until(self, phase):
        request = self.job.migrate("relay", "r2")
        self.step()
        self.report("r2", "relay", Phase.PREPARED)
        if phase is Phase.RESTORED:
            self.report("r2", "relay", Phase.RESTORED)
        return request

    def restart_coordinator(self):
        record = msgspec.msgpack.decode(self.saved, type=JobRecord)
        self.job = Job(record, self.cluster, 10.0, self.job.checkpoints.kept)
        for worker in self.told:
            self.job.on_join(worker, holds_job=True)
        self.step()
