"""Random jobs, and a scheduler that places and moves their tasks at random."""

from msgspec.structs import replace

from streamgrid.pipeline import graph
from streamgrid.protocol import value_codec
from streamgrid.protocol.job_spec import (
    JobSpec,
    OutputRoute,
    RecoverySpec,
    SchedulerSpec,
    TaskSpec,
    Wiring,
)
from streamgrid.scheduling import Move, Scheduler
from tests.simulation.network import LABELS, RELAY_LABELS
from tests.simulation.world import this_world

UNLIMITED = 10**6


def random_job(random, cluster, restarts):
    """Any job that validation would let through: one that cannot deadlock on its `needs`."""
    while True:
        tasks = _random_tasks(random, cluster)
        if graph.can_finish(tasks) == tasks.keys():
            break
    options = value_codec.encode({"restlessness": random.choice([0.0, 0.2, 0.8])}, "options")
    recovery = RecoverySpec(checkpoint_every=random.choice([0.5, 2.0, 5.0]), restarts=restarts)
    return JobSpec("simulated", tasks, SchedulerSpec("fickle", options), recovery=recovery)


def made_endless(spec):
    """Its first source never ends, so no task can wait for another's result."""
    tasks = {name: replace(task, needs={}) for name, task in spec.tasks.items()}
    name, source = next(iter(tasks.items()))
    options = value_codec.encode(value_codec.decode(source.options) | {"endless": True}, "options")
    return replace(spec, tasks=tasks | {name: replace(source, options=options)})


def made_unsaveable(spec):
    """Its first source cannot be saved, so a restart would fail the job once that has committed."""
    name, source = next(iter(spec.tasks.items()))
    return replace(
        spec, tasks=spec.tasks | {name: replace(source, checkpoint=False, movable=False)}
    )


def made_keyed(spec):
    """Its tasks have keyed state, and it has the time and the checkpoints to make chains of it."""

    def keyed(task):
        if not task.movable or task.wiring.key:
            return task
        options = value_codec.decode(task.options) | {"keyed": True}
        if not task.inputs:
            options |= {"count": max(options["count"], 10), "pace": 0.6}
        return replace(task, options=value_codec.encode(options, "options"))

    tasks = {name: keyed(task) for name, task in spec.tasks.items()}
    return replace(spec, tasks=tasks, recovery=replace(spec.recovery, checkpoint_every=0.5))


def describe(name, spec):
    wiring = {"inputs": spec.inputs, "needs": spec.needs.get("after"), "worker": spec.worker}
    wiring |= {"via": spec.via, "unsaveable": not spec.checkpoint}
    facts = value_codec.decode(spec.options) | {
        key: value for key, value in wiring.items() if value
    }
    return " ".join([name, *(f"{key}={value}" for key, value in facts.items())])


def _random_tasks(random, cluster):
    tasks, producers, unread = {}, [], []
    via = RELAY_LABELS if cluster.relays else random.choice([None, LABELS])

    def add(kind, inputs=(), wiring=Wiring(), **options):  # noqa: B008
        name = f"{kind}{len(tasks)}"
        needs = {"after": random.choice(list(tasks))} if tasks and random.random() < 0.2 else {}
        tasks[name] = TaskSpec(
            f"tests.simulation.tasks:{kind}",
            value_codec.encode(options, "options"),
            tuple(inputs),
            needs,
            worker=random.choice(cluster.workers) if random.random() < 0.25 else None,
            labels=LABELS,
            movable=kind != "sink",
            wiring=wiring,
            via={producer: via for producer in inputs if via and random.random() < 0.7},
        )
        unread[:] = [each for each in unread if each not in inputs]
        if kind != "sink":
            producers.append(name)
            unread.append(name)
        return name

    def some_inputs():
        return random.sample(producers, min(len(producers), random.choice([1, 1, 2])))

    def pace():
        return random.choice([0.0, 0.02, 0.3])

    def add_source(**more):
        count = random.choice([0, 3, 10, 20, 20])
        return add("source", count=count, pace=random.choice([0.0, 0.3, 0.6]), **more)

    def add_parallel_region(width):
        """Records are shared out by key among instances, each in a runner of its own."""
        names = tuple(f"transform{len(tasks) + 1 + index}" for index in range(width))
        source = add_source(wiring=Wiring(routes=(OutputRoute(names, ("key",)),)), keys=4)
        for index in range(width):
            wiring = Wiring("transform", index, width, ("key",), shares={source: 1 / width})
            add("transform", [source], wiring, limit=UNLIMITED, pace=pace())
        add("sink", names, pace=pace(), eager=random.random() < 0.3)

    second_region = random.choice([None, None, None, None, "plain", "parallel"])
    for _ in range(random.choice([1, 1, 2])):
        add_source()
    for _ in range(random.choice([0, 1] if second_region else [0, 1, 1, 2, 2, 3])):
        limit = random.randrange(8) if random.random() < 0.15 else UNLIMITED
        add("transform", some_inputs(), limit=limit, pace=pace())
    if random.random() < 0.3:
        add("sink", some_inputs(), pace=pace(), eager=random.random() < 0.3)
    if unread:
        add("sink", list(unread), pace=pace(), eager=random.random() < 0.3)
    if second_region == "plain":
        add("sink", [add_source()], pace=pace(), eager=random.random() < 0.3)
    elif second_region == "parallel":
        add_parallel_region(random.choice([2, 3]))
    return tasks


class Fickle(Scheduler):
    def __init__(self, restlessness: float):
        self._restlessness = restlessness
        self._moves_left = 6

    def place(self, task, view):
        elsewhere = [worker for worker in task.candidates if worker != task.worker]
        return this_world().random.choice(elsewhere or task.candidates)

    def links_to_measure(self, task, view):
        return ()

    def review(self, view):
        random = this_world().random
        free = [task for task in view.tasks.values() if task.can_move and task.candidates]
        if not (free and self._moves_left and random.random() < self._restlessness):
            return None
        self._moves_left -= 1
        task = random.choice(free)
        return Move(task.name, self.place(task, view), "on a whim")
