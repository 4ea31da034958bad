"""Decides when to move, for each group of tasks that stream to each other.

A plan pays if its gain beats its cost, by a margin that the outcomes of earlier moves adjust.

A plan that would pay opens a proposal. The proposal ends in a move once the gain has lasted and the
plan's links have been measured afresh, or in a stay as soon as no plan would pay.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from streamgrid.measurement.scheduler_views import Link, LinkView
from streamgrid.protocol.status_text import describe_cost
from streamgrid.scheduling.adaptive import probe_choice, reasons
from streamgrid.scheduling.adaptive.capacity_estimates import COARSE, ThroughputModel, is_coarse
from streamgrid.scheduling.adaptive.search import Plan, plans, tasks_near_limit
from streamgrid.scheduling.fluid_model import WorkerByTask
from streamgrid.scheduling.scheduler_api import Move, Stay, TaskView, View

_NEARLY_DONE = 2.0
_IN_TRANSIT = 2**20
"""The bytes that are taken to be left once the sources have sent everything."""
_COARSE_MARGIN = 1.0
"""Two slow links that share an uplink can measure this far apart."""
_COPY_PER_SECOND_LASTED = 10
"""No other move can be made during a copy, so a long one is not begun for a moment's advantage."""
_JUDGED_AFTER = 3.0
_MIN_REALISED_GAIN = 0.25
"""A move that brings less than this share of its predicted gain has disappointed."""
_HALF_LIFE = 120.0
_AVOIDED_FOR = 60.0
_MAX_PENALTY = 30.0
"""The penalty is at its highest after a user, who may know better, has moved a task."""

_MOST_SOURCES = 8
_ERRORS, _LEAST_FALL, _MOST_FALL = 3, 0.35, 0.9
"""An alarm is a fall by so many forecast errors, within these shares of the forecast."""
_PATIENCE = 0.35
"""A gain is taken once it has added up to this many seconds of the usual flow. So a collapse is
left at once, and a dip, or a fall that every link shares, is watched for longer."""
_LONGEST_PATIENCE = 3.0
"""It takes this long for a load to show, or for a stream to bring in its relays."""
_USUAL_HALF_LIFE, _BEST_HALF_LIFE = 10.0, 3600.0
_HOPED_FOR = 0.5
"""A link that was never measured is hoped to give this share of what the flow has been."""
_LOOK_AROUND_FOR = 1.5
_PROBE_TIMEOUT = 8.0
"""The longest that a proposal waits for its probes."""
_CREDIT_KEPT = 0.35
"""This share of the probe reserve is not spent on exploring, so that a move can be checked."""
_GAIN_WORTH_SHARING = 4
"""A plan this many times faster is taken even if another job is heading for the same worker."""


class CostBenefit:
    def __init__(self, model: ThroughputModel, margin: float, window: float, lasted: float) -> None:
        """An advantage is counted on for a `window`, or for as long again as it has `lasted`."""
        self._present = model.present
        self._margin = margin
        self._horizon = max(window, lasted)
        self._longest_copy = max(window, _COPY_PER_SECOND_LASTED * lasted)
        self._is_limited_by_link = model.limit is not None and model.limit[0] == "link"
        tasks = (model.view.tasks[name] for name in model.present.rates)
        left = (task.bytes_left for task in tasks if not task.inputs)
        self._bytes_left = _IN_TRANSIT + sum(math.inf if each is None else each for each in left)
        self.seconds_left = self._bytes_left / max(model.present.total, 1)

    def is_faster(self, plan: Plan) -> bool:
        return plan.rate > self._to_beat(plan)

    def pays(self, plan: Plan) -> bool:
        left = (self._bytes_left - plan.sent_meanwhile) / max(self._present.total, 1)
        is_timely = left > _NEARLY_DONE and plan.copy <= self._longest_copy
        return is_timely and self.net_rate(plan) > self._to_beat(plan)

    def net_rate(self, plan: Plan) -> float:
        """Returns the plan's mean rate over its copy, and then to the horizon or the input's end.

        So a copy only delays the gain, whereas a pause takes from it.
        """
        left = max(self._bytes_left - plan.sent_meanwhile, 0)
        seconds = min(self._horizon, plan.pause + left / max(plan.rate, 1))
        return (plan.sent_meanwhile + plan.rate * (seconds - plan.pause)) / (plan.copy + seconds)

    def _to_beat(self, plan: Plan) -> float:
        """The margin is on the sources that the plan speeds up, so one of many can be helped."""
        present = self._present
        helped = [rate for source, rate in present.rates.items() if plan.flows.rates[source] > rate]
        if not helped:
            return math.inf
        if not all(helped):  # worth freeing even if the others would take up the slack
            return present.total / 2
        is_rough = self._is_limited_by_link and plan.rate < COARSE
        return present.total + max(self._margin, _COARSE_MARGIN * is_rough) * sum(helped)


class _Expectation(NamedTuple):
    move: Move
    enough: float | None
    """The rate that satisfies. None if the move was a gamble, or only leads to another."""


class MoveFeedback:
    """Learns from the outcomes of earlier moves, for whatever the model gets wrong."""

    def __init__(self) -> None:
        self._expectation: _Expectation | None = None
        self._avoided_until: dict[str, float] = {}
        self._placement: WorkerByTask = {}
        self._penalty = 0.0
        self._penalised_at = 0.0

    def margin_factor(self, now: float) -> float:
        """The factor doubles with each disappointing move in a row, and then fades."""
        return 1 + self._penalty * math.pow(0.5, (now - self._penalised_at) / _HALF_LIFE)

    def preferred(self, plans: list[Plan], now: float) -> list[Plan]:
        """Leaves out workers that a move has lately failed to reach, unless there is no other."""
        avoided = {worker for worker, until in self._avoided_until.items() if until > now}
        return [plan for plan in plans if avoided.isdisjoint(plan.moves.values())] or plans

    def expect(self, move: Move, plan: Plan, model: ThroughputModel) -> None:
        before = model.present.total
        judged = len(plan.moves) == 1 and not plan.unknown
        enough = before + _MIN_REALISED_GAIN * (plan.rate - before) if judged else None
        self._expectation = _Expectation(move, enough)

    def learn(self, model: ThroughputModel) -> None:
        """Call this only while no move is under way."""
        now = model.view.now
        if self._was_overruled(model):
            self._penalty, self._penalised_at, self._expectation = _MAX_PENALTY, now, None
        self._placement = model.placement
        if self._expectation is None:
            return
        move, enough = self._expectation
        task = model.view.tasks[move.task]
        if task.worker != move.worker:
            self._avoided_until[move.worker] = now + _AVOIDED_FOR
        elif task.running and task.seconds_here < _JUDGED_AFTER:
            return
        elif enough is not None:
            self._penalty = (
                0.0 if model.flow > enough else min(2 * self.margin_factor(now) - 1, _MAX_PENALTY)
            )
            self._penalised_at = now
        self._expectation = None

    def _was_overruled(self, model: ThroughputModel) -> bool:
        """Says whether a task has left a worker where it could have stayed, without our asking."""
        asked = self._expectation and (self._expectation.move.task, self._expectation.move.worker)
        return any(
            self._placement.get(name) in model.view.tasks[name].candidates
            for name, worker in model.placement.items() - self._placement.items()
            if (name, worker) != asked
        )


class Group(NamedTuple):
    tasks: list[str]
    """Producers come before their consumers."""
    own: set[str]
    """The tasks that may be moved for the group's sake."""


def groups(view: View) -> Iterator[Group]:
    """Yields the groups of tasks that streams join, which are weighed together.

    Where many sources meet, each is weighed alone up to there, with the others as background.
    """
    order = {name: position for position, name in enumerate(view.tasks)}

    def reach(first: str, neighbours: Callable[[TaskView], Iterable[str]]) -> list[str]:
        found, reached = set[str](), [first]
        while reached:
            if (name := reached.pop()) not in found:
                found.add(name)
                reached += neighbours(view.tasks[name])
        return sorted(found, key=order.__getitem__)

    grouped: set[str] = set()
    for first in view.tasks:
        if first in grouped:
            continue
        tasks = reach(first, lambda task: (*task.inputs, *task.outputs))
        grouped.update(tasks)
        sources = [name for name in tasks if not view.tasks[name].inputs]
        streams = (
            [reach(source, lambda task: task.outputs) for source in sources]
            if len(sources) > _MOST_SOURCES
            else []
        )
        uses = Counter(name for stream in streams for name in stream)
        for stream in streams:
            yield Group(stream, {name for name in stream if uses[name] == 1})
        yield Group(tasks, {name for name in tasks if uses[name] != 1})


class _FadingPeak:
    def __init__(self, half_life: float) -> None:
        self.value = 0.0
        self._half_life = half_life
        self._at = -math.inf

    def add(self, value: float, now: float) -> None:
        faded = self.value * math.pow(0.5, max(now - self._at, 0) / self._half_life)
        self.value, self._at = max(faded, value), now


class _Proposal(NamedTuple):
    opened_at: float
    alarmed: bool


class MigrationPolicy:
    def __init__(self, group: Group, window: float, margin: float) -> None:
        self.group = group
        self.reviewed_at = -math.inf
        self.urgent: list[Link] = []
        self.routine: list[Link] = []
        self._window = window
        self._margin = margin
        self._feedback = MoveFeedback()
        self._proposal: _Proposal | None = None
        self._decided_at: float | None = None
        self._faster_since: float | None = None
        self._usual_rate = _FadingPeak(_USUAL_HALF_LIFE)
        self._best_rate = _FadingPeak(_BEST_HALF_LIFE)

    def is_urgent(self, view: View) -> bool:
        return bool(self._proposal or self.urgent) or self._is_alarmed(view)

    def review(self, view: View) -> Move | Stay | None:
        self.reviewed_at, self.urgent, self.routine = view.now, [], []
        running = [name for name in self.group.tasks if view.tasks[name].running]
        free = [name for name in running if view.tasks[name].can_move and name in self.group.own]
        if not free:
            self._proposal = None
            return None
        alarmed = bool(self._proposal and self._proposal.alarmed) or self._is_alarmed(view)
        model = ThroughputModel(running, view, alarmed=alarmed)
        self._feedback.learn(model)
        for peak in (self._usual_rate, self._best_rate):
            peak.add(min(model.flow, model.present.total), view.now)
        move_may_help = model.limit is not None and model.limit[0] != "task"
        if not (move_may_help and (tasks := tasks_near_limit(model, self.group.own))):
            self._faster_since = None
            return self._stay(free[0], "no move would change that", [], model)
        return self._weigh(tasks, model)

    def _weigh(self, tasks: list[str], model: ThroughputModel) -> Move | Stay | None:
        view, now = model.view, model.view.now
        options = list(plans(model, tasks, self.group.own))
        margin = self._margin * self._feedback.margin_factor(now)
        cost_benefit = CostBenefit(model, margin, self._window, now - (self._faster_since or now))
        faster = [plan for plan in options if cost_benefit.is_faster(plan)]
        self._faster_since = (self._faster_since or now) if faster else None
        paying = self._feedback.preferred([plan for plan in faster if cost_benefit.pays(plan)], now)
        sure = (plan for plan in paying if not plan.unknown)
        best = max(sure, key=cost_benefit.net_rate, default=None)
        unmeasured = sorted(
            (plan for plan in paying if plan.unknown),
            key=lambda plan: (len(plan.unknown), len(plan.moves), -plan.rate),
        )
        if best:
            return self._propose(
                self._worth_a_look(unmeasured, best, model) or best, options, model
            )
        if unmeasured and (model.alarmed or not model.present.total):
            return self._propose(unmeasured[0], options, model)
        low_credit = view.probe_credit <= _CREDIT_KEPT * view.probe_reserve
        first_probe = probe_choice.first_probe(unmeasured, model)
        first_probe = first_probe or probe_choice.hop_probe(options, model)
        # A job that has known far better spends its last credit on what it has never tried.
        is_poor = model.present.total < _HOPED_FOR * self._best_rate.value
        if first_probe and (view.probe_credit > 0 if is_poor else not low_credit):
            self._proposal, self.urgent = None, first_probe
            return None
        if cost_benefit.seconds_left > self._window:
            self.urgent = probe_choice.recovery_probe(options, model, low_credit=low_credit)
            self.routine = first_probe or probe_choice.routine_probe(options, model)
        if unmeasured:
            verdict = "other links cannot be probed now"
        elif faster:
            quickest = min(faster, key=lambda plan: plan.copy + plan.pause)
            cost = describe_cost(quickest.copy, quickest.pause)
            verdict = f"a faster placement would not repay {cost}"
        else:
            verdict = "no other placement is clearly faster"
        return self._stay(tasks[0], verdict, options, model)

    def _worth_a_look(
        self, unmeasured: list[Plan], best: Plan, model: ThroughputModel
    ) -> Plan | None:
        """After a fall, untried links come before one that is known to be poor, for a moment."""
        view, hope = model.view, _HOPED_FOR * self._usual_rate.value
        opened_at = self._proposal.opened_at if self._proposal else view.now
        if best.rate >= hope or view.probe_credit <= 0 or view.now > opened_at + _LOOK_AROUND_FOR:
            return None
        hopeful = (plan for plan in unmeasured if plan.rate >= hope)
        return next((plan for plan in hopeful if probe_choice.first_probe([plan], model)), None)

    def _propose(self, plan: Plan, options: list[Plan], model: ThroughputModel) -> Move | None:
        view = model.view
        if self._proposal is None or (model.alarmed and not self._proposal.alarmed):
            self._proposal = _Proposal(view.now, model.alarmed)
        opened_at = self._proposal.opened_at
        if view.probe_credit > 0 and view.now < opened_at + _PROBE_TIMEOUT:
            self.urgent = probe_choice.checks_before(plan, model, opened_at)

        def rate_after(task: str) -> float:
            return model.flows(model.after({task: plan.moves[task]})).total

        task = max(plan.moves, key=rate_after)
        if self.urgent or not view.tasks[task].can_move:
            return None
        if view.now < opened_at + self._patience(plan, model):
            return None
        # Without this, every job that saw an idle worker at the same moment would move to it.
        if (
            view.workers[plan.moves[task]].settling
            and plan.rate < _GAIN_WORTH_SHARING * model.present.total
        ):
            return None
        move = reasons.move(task, plan, options, model)
        self._feedback.expect(move, plan, model)
        self._proposal, self._faster_since, self._decided_at = None, None, view.now
        return move

    def _patience(self, plan: Plan, model: ThroughputModel) -> float:
        """Returns for how long a plan must have paid, before it is believed."""
        assert model.limit
        if model.limit[0] == "cpu" or model.limit[1:] in model.relays.offers(model.placement):
            return _LONGEST_PATIENCE
        usual = max(self._usual_rate.value, model.present.total)
        gain = plan.rate - model.present.total
        return min(_PATIENCE * max(usual / max(gain, 1), 1), _LONGEST_PATIENCE)

    def _stay(
        self, task: str, verdict: str, options: list[Plan], model: ThroughputModel
    ) -> Stay | None:
        """Staying is recorded as a decision only when a window or a proposal closes."""
        now, proposal, self._proposal = model.view.now, self._proposal, None
        self._decided_at = self._decided_at or now
        if not proposal and now < self._decided_at + self._window:
            return None
        self._decided_at = now
        return reasons.stay(task, verdict, options, model)

    def _is_alarmed(self, view: View) -> bool:
        tasks = view.tasks
        links = (
            view.link(tasks[producer].worker or "", tasks[consumer].worker or "")
            for producer in self.group.tasks
            for consumer in tasks[producer].outputs
        )
        return any(_has_fallen(link) and not is_coarse(link, view.now) for link in links)


def _has_fallen(link: LinkView) -> bool:
    """Says whether the link's latest rate is further below the forecast than errors explain."""
    if not link.instants:
        return False
    expected, error = (link.forecast.next, link.forecast.error) if link.forecast else (link.peak, 0)
    fall = min(max(_LEAST_FALL, _ERRORS * (error or 0)), _MOST_FALL)
    return link.instants[-1].value < (1 - fall) * expected
