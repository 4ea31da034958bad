"""Which workers there are, and what each may run. No I/O."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from streamgrid.coordinator.cluster.silences import Silences
from streamgrid.coordinator.job.job_record import Placement, WorkerRecord
from streamgrid.errors import listing, suggest
from streamgrid.pipeline import allowlist, requirements
from streamgrid.pipeline.requirements import Versions
from streamgrid.pipeline.task_types import RELAY
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.paths import Uplink
from streamgrid.protocol.status import Fit, Traffic, UplinkState, UplinkStatus, WorkerState
from streamgrid.protocol.status_text import describe_outage
from streamgrid.protocol.worker_names import is_temporary
from streamgrid.transport.security.tls import Guest


class Cluster:
    def __init__(self, workers: Iterable[WorkerRecord] = (), ticket_key: bytes = b"") -> None:
        self.workers = {worker.name: worker for worker in workers}
        self.ticket_key = ticket_key
        """The secrets of tickets are derived from this, which no guest may know."""
        self.connected: set[str] = set()
        """A worker that is not connected keeps its tasks until it is lost, but gets no new ones."""
        self.shared: set[str] = set()
        """The connected workers that are there for any job, as temporary ones are not."""
        self.silences = Silences()
        self.round_trips: dict[str, float] = {}
        """The seconds to each worker and back, when it last joined."""
        self.address_errors: dict[str, str] = {}
        """Why a worker is not reached where its owner has said that it is."""
        self.guests: dict[str, Guest] = {}
        """What the token of each guest says, once it has joined this coordinator."""
        self.revoked: set[str] = set()
        """The ids of the worker tokens that may no longer join."""
        self.traffic: dict[str, Traffic] = {}
        self.uplinks: dict[str, tuple[UplinkStatus, ...]] = {}
        self.packages: dict[str, Versions] = {}
        """For each worker, the versions of the packages that it has been asked about."""
        self.all_listen = True
        """Whether every worker listens, as of the last time that one connected."""
        self.revision = 0
        """Counts the changes to which workers there are, where they are and what they may do."""
        self._candidates: dict[object, tuple[str, ...]] = {}

    def connect(self, name: str) -> None:
        self.connected.add(name)
        if not is_temporary(name):
            self.shared.add(name)
        self.all_listen = all(worker.listens for worker in self.workers.values())
        self._note_change()

    def disconnect(self, name: str) -> None:
        self.connected.discard(name)
        self.shared.discard(name)
        self.address_errors.pop(name, None)
        if traffic := self.traffic.get(name):
            self.traffic[name] = _at_rest(traffic)
            self.uplinks[name] = tuple(
                replace(each, traffic=_at_rest(each.traffic), control=False)
                for each in self.uplinks.get(name, ())
            )
        self._note_change()

    def revoke(self, token: str) -> list[str]:
        """Ends the incarnations of a token's workers, so that no job waits for them. Names them."""
        self.revoked.add(token)
        holders = [worker for worker in self.workers.values() if worker.guest == token]
        for worker in holders:
            worker.incarnation, worker.lost = "", "has had its token revoked"
        self._note_change()
        return sorted(worker.name for worker in holders)

    def forget(self, name: str) -> WorkerRecord:
        """The worker must not be connected."""
        for known in (self.guests, self.traffic, self.uplinks, self.packages, self.round_trips):
            known.pop(name, None)
        self._note_change()
        return self.workers.pop(name)

    def set_draining(self, name: str, draining: bool) -> None:
        self.workers[name].draining = draining
        self._note_change()

    def note_addresses(
        self, name: str, addresses: tuple[str, ...], uplinks: tuple[Uplink, ...]
    ) -> None:
        self.workers[name].addresses, self.workers[name].uplinks = addresses, uplinks
        self._note_change()

    def note_traffic(self, name: str, traffic: Traffic) -> None:
        if traffic.is_spent != self.is_spent(name):
            self._note_change()
        self.traffic[name] = traffic

    def note_packages(self, name: str, versions: Versions) -> None:
        if not versions.items() <= (known := self.packages.get(name, {})).items():
            self.packages[name] = {**known, **versions}
            self._note_change()

    def is_spent(self, name: str) -> bool:
        return name in self.traffic and self.traffic[name].is_spent

    def listens(self, name: str) -> bool:
        return name not in self.workers or self.workers[name].listens

    def is_missed(self, name: str) -> bool:
        """Whether the worker is silent for longer than the loss of one uplink would explain."""
        if name in self.workers and len(self.workers[name].uplinks) > 1:
            return self.silences.has_failed_to_turn(name, self.round_trips.get(name, 0.0))
        return self.silences.is_quiet(name)

    def condition(self, name: str) -> str:
        """Why a worker that is not up takes no tasks."""
        is_spent = name in self.connected and self.is_spent(name)
        return f'worker "{name}" ' + (
            "has used its monthly budget" if is_spent else f"is {self.state(name)}"
        )

    def last_outages(self, name: str) -> list[str]:
        """What a worker last said of its uplinks, if that may be why it is away. Budgets first."""
        uplinks = self.uplinks.get(name, ())
        outages = [each for each in uplinks if each.state is UplinkState.SPENT]
        if not any(each.state is UplinkState.UP and not each.error for each in uplinks):
            outages += (each for each in uplinks if each.state is UplinkState.DOWN)
            outages += (each for each in uplinks if each.state is UplinkState.MISSING)
        return [describe_outage(name, each) for each in outages]

    def ever_fit(self, task: TaskSpec) -> set[str]:
        """The workers that could run the task, whether or not they are up."""
        chosen = (name for name in self.workers if self._is_chosen(task, name))
        return {name for name in chosen if not self._refusal(task, name)}

    def state(self, name: str) -> WorkerState:
        if name not in self.connected:
            return WorkerState.DOWN
        is_draining = self.workers[name].draining or self.is_spent(name)
        return WorkerState.DRAINING if is_draining else WorkerState.UP

    def incarnation(self, name: str) -> str | None:
        return worker.incarnation if (worker := self.workers.get(name)) else None

    def fate(self, placement: Placement) -> str | None:
        """Why the instance at `placement` no longer exists, if it does not."""
        worker = self.workers.get(placement.worker)
        if worker and worker.incarnation in (placement.incarnation, ""):
            return worker.lost and f'worker "{worker.name}" {worker.lost}'
        return f'worker "{placement.worker}" has restarted'

    def candidates(self, task: TaskSpec) -> tuple[str, ...]:
        owner = task.client and task.client.token
        key = task.worker, task.uses, task.requires, owner, *task.labels.items()
        if key not in self._candidates:
            self._candidates[key] = tuple(
                name for name in self._chosen_and_up(task) if not self.inability(task, name)
            )
        return self._candidates[key]

    def relays(self, labels: Mapping[str, str]) -> tuple[str, ...]:
        """The workers that could begin to relay a stream with these `via` labels."""
        return tuple(filter(self.listens, self.candidates(_relaying(labels))))

    def ever_relays(self, labels: Mapping[str, str]) -> list[str]:
        return [name for name in sorted(self.workers) if self.may_relay(labels, name)]

    def may_relay(self, labels: Mapping[str, str], name: str) -> bool:
        """Whether the worker suits a stream with these `via` labels, whether or not it is up."""
        is_chosen = name in self.workers and self._is_chosen(_relaying(labels), name)
        return is_chosen and not self.inability_to_relay(labels, name)

    def inability_to_relay(self, labels: Mapping[str, str], name: str) -> str | None:
        """Why a worker that has these labels cannot relay, as a phrase to follow its name."""
        worker = self.workers[name]
        if worker.guest and not worker.incarnation:
            return worker.lost
        if not worker.listens:
            return "runs with --no-listen, and a relay must listen"
        if worker.guest and not labels:
            return "is a guest, and the stream has no `via` labels"
        return self._refusal(_relaying(labels), name)

    def fit(self, name: str, task: TaskSpec) -> Fit:
        able = self.candidates(task)
        return Fit(able, self._unable(task), None if able else self.shortage(name, task))

    def objection(self, task: TaskSpec, name: str) -> str | None:
        """Why a task that is not pinned may not go to worker `name`."""
        if name not in self.workers or (is_temporary(name) and task.worker != name):
            return f'there is no worker "{name}"; {suggest(name, self.shared)}'
        if self.state(name) is not WorkerState.UP:
            return self.condition(name)
        if not task.labels.items() <= self.workers[name].labels.items():
            return f'worker "{name}" lacks the labels {format_labels(task.labels)}'
        inability = self.inability(task, name)
        return inability and f'worker "{name}" {inability}'

    def inability(self, task: TaskSpec, name: str) -> str | None:
        refusal = self._refusal(task, name)
        return refusal or requirements.lack(task.requires, self.packages.get(name, {}))

    def distrust(self, task: TaskSpec, name: str) -> str | None:
        """Why a guest may not be given a task.

        The pipeline must have chosen it, by name or by labels. What a guest says of itself is
        believed only for a relay.
        """
        worker = self.workers[name]
        if worker.guest is None:
            return None
        if is_temporary(name):
            is_own = task.client and (task.client.token, task.worker) == (worker.guest, name)
            return None if is_own else "runs only the tasks of its own client token"
        token, is_relay = self.guests.get(name, Guest(worker.guest)), task.uses == RELAY
        labels = worker.labels if is_relay else token.labels
        if not (token.name or is_relay):
            return "is a guest that only relays, since its token was made without --name"
        if refusal := allowlist.refusal(token.allow, task):
            return f"has a token that {refusal}"
        if not task.labels.items() <= labels.items():
            return f"is a guest whose token was made without --label {format_labels(task.labels)}"
        if task.worker == name or (task.labels and not task.worker):
            return None
        return "is a guest, and the task has neither its name nor labels from its token"

    def shortage(self, name: str, task: TaskSpec) -> str:
        """What a task that has no candidates is waiting for."""
        if problems := [f'"{worker}" {each}' for worker, each in self._unable(task).items()]:
            return f'a worker that can run task "{name}": {"; ".join(problems[:3])}'
        if task.worker is None:
            labelled = f" with the labels {format_labels(task.labels)}" if task.labels else ""
            return f'a worker{labelled} to join, for task "{name}"'
        if self.state(task.worker) is WorkerState.DOWN:
            known = self.workers.get(task.worker)
            how = " with a new token" if known and known.guest in self.revoked else ""
            return f'worker "{task.worker}" to join{how}, for task "{name}"'
        return f'a worker for task "{name}": {self.objection(task, task.worker)}'

    def describe_workers_up(self) -> str:
        up = [worker for worker in sorted(self.shared) if self.state(worker) is WorkerState.UP]
        return f"workers up: {listing(up) or 'none'}"

    def _note_change(self) -> None:
        self.revision += 1
        self._candidates.clear()

    def _refusal(self, task: TaskSpec, name: str) -> str | None:
        return self.distrust(task, name) or allowlist.refusal(self.workers[name].allow, task)

    def _is_chosen(self, task: TaskSpec, name: str) -> bool:
        labels = self.workers[name].labels
        is_meant = task.worker == name or not (task.worker or is_temporary(name))
        return is_meant and task.labels.items() <= labels.items()

    def _chosen_and_up(self, task: TaskSpec) -> Iterator[str]:
        for name in [task.worker] if task.worker else sorted(self.shared):
            if self.state(name) is WorkerState.UP and self._is_chosen(task, name):
                yield name

    def _unable(self, task: TaskSpec) -> dict[str, str]:
        found = ((name, self.inability(task, name)) for name in self._chosen_and_up(task))
        return {name: inability for name, inability in found if inability}


def _at_rest(traffic: Traffic) -> Traffic:
    return replace(traffic, sending=0.0, receiving=0.0)


def _relaying(labels: Mapping[str, str]) -> TaskSpec:
    """A worker may relay a stream if it could be given a `relay` task with the stream's labels."""
    return TaskSpec(RELAY, b"", labels=dict(labels))


def format_labels(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items())
