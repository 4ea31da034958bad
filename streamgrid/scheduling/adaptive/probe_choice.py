"""Which link is most worth a probe. A plan can only get better where it is weakest."""

import math
from collections.abc import Collection
from heapq import nlargest
from itertools import pairwise

from streamgrid.measurement.scheduler_views import Link, recent_mean
from streamgrid.scheduling.adaptive.capacity_estimates import COARSE, ThroughputModel
from streamgrid.scheduling.adaptive.search import Plan
from streamgrid.scheduling.scheduler_api import View

_MAX_SAMPLE_AGE = 5.0
_BRIEF_MOVE = 2.0
_AMPLE = 2.0
_RECHECK_EVERY = 10.0
_FALLEN = 2.0
_DEAD_BANDWIDTH = 16_000.0
_STEADY = 0.15
_SWINGS, _FEWEST_SWINGS = 30, 4
"""A link is unsteady if, of so many samples, so many differ much from the one before."""
_LEAST_PROMISE, _MOST_PROMISE = 0.25, 1.5
_DUE_AFTER = 6.0
"""The seconds between routine probes of a link that is about as good as the present one."""
_USUAL_OVER = 300.0
_SLOW_PROBE_EVERY = 60.0


def checks_before(plan: Plan, model: ThroughputModel, proposed_at: float) -> list[Link]:
    """Returns the links of a plan that have yet to be measured afresh.

    When a steady link falls, others may have fallen with it. Among unsteady links a fall is no
    news and moves are many, so a brief move leaves it to the flow to check links with ample room.
    """
    view, unsteady = model.view, _is_unsteady(model)
    since = proposed_at if model.alarmed and not unsteady else proposed_at - _MAX_SAMPLE_AGE
    links = [link for link in plan.links if view.needs_measuring(link, since)]
    if not unsteady or plan.copy + plan.pause > _BRIEF_MOVE:
        return links
    return [
        link
        for link in links
        if link in plan.unknown or model.capacity(("link", *link)) < _AMPLE * plan.rate
    ]


def first_probe(unmeasured: list[Plan], model: ThroughputModel) -> list[Link]:
    """One link is often enough to rule a plan out: the one that would replace the limit."""
    _, source, target = model.limit or ("", "", "")
    for plan in unmeasured:
        if links := [link for link in plan.unknown if model.view.needs_measuring(link, since=0)]:
            return [max(links, key=lambda link: link[0] == source or link[1] == target)]
    return []


def hop_probe(options: list[Plan], model: ThroughputModel) -> list[Link]:
    """Picks a hop that keeps a relay from counting, in the fastest plan that has one."""
    by_rate = sorted(options, key=lambda plan: -plan.rate)
    return [hop for plan in by_rate for hop in plan.slow_hops if model.relays.is_in_doubt(hop)][:1]


def recovery_probe(options: list[Plan], model: ThroughputModel, *, low_credit: bool) -> list[Link]:
    """Picks the longest unchecked of the links that may have recovered.

    Those links have been far better than the limiting link, unless that is so unsteady that all
    have. If the limiting link is as good as dead, any link may be picked, whatever it costs.
    """
    view = model.view
    if not model.limit or model.limit[0] != "link":
        return []
    present, bandwidth = view.link(*model.limit[1:]).forecast, model.offer(model.limit[1:])
    is_dead = bandwidth < _DEAD_BANDWIDTH
    if not is_dead and (low_credit or not present or (present.error or 0) > _STEADY):
        return []

    def has_fallen(link: Link) -> bool:
        return view.link(*link).peak > _FALLEN * max(bandwidth, model.capacity(("link", *link)))

    due = [
        link
        for link in _affordable([link for plan in options for link in _weakest(plan)], view)
        if (is_dead or has_fallen(link)) and view.needs_measuring(link, view.now - _RECHECK_EVERY)
    ]
    return sorted(due, key=lambda link: view.link(*link).measured_at)[:1]


def routine_probe(options: list[Plan], model: ThroughputModel) -> list[Link]:
    """Picks the link that is most overdue. Time counts for more if it is nearly good enough.

    So probes are few while the flow itself shows that the present link is hard to beat. One bad
    probe does not write a link off, since its earlier ones count too.
    """
    assert model.limit
    view, rates = model.view, dict[Link, float]()
    for plan in options:
        for link in _weakest(plan):
            rates[link] = max(rates.get(link, 0), plan.rate)
    limiting = model.offer(model.limit[1:]) if model.limit[0] == "link" else math.inf

    def interest(link: Link) -> float:
        known = view.link(*link)
        usual = recent_mean(known.samples, view.now, _USUAL_OVER)
        promise = max(rates[link] / max(model.present.total, 1), usual / max(limiting, 1))
        return (view.now - known.measured_at) * min(max(promise, _LEAST_PROMISE), _MOST_PROMISE)

    idle = (link for link in _affordable(rates, view) if view.needs_measuring(link, since=view.now))
    return nlargest(1, (link for link in idle if interest(link) >= _DUE_AFTER), key=interest)


def _affordable(links: Collection[Link], view: View) -> list[Link]:
    """A probe of a slow link takes seconds, and takes them from the flow if they share an uplink.

    So the links that work, but have never been seen to be fast, take turns at long intervals.
    """

    def is_slow(link: Link) -> bool:
        rates = [sample.value for sample in view.link(*link).samples]
        return bool(rates and rates[-1]) and max(rates) < COARSE and not view.link(*link).in_use

    slow = set(filter(is_slow, links))
    is_due = all(view.link(*link).measured_at < view.now - _SLOW_PROBE_EVERY for link in slow)
    return [link for link in links if is_due or link not in slow]


def _is_unsteady(model: ThroughputModel) -> bool:
    """Says whether the limit is a link whose rate keeps changing."""
    samples = model.view.link(*model.limit[1:]).samples[-_SWINGS:] if model.limit else ()
    swings = [abs(a.value - b.value) / max(a.value, b.value, 1) for a, b in pairwise(samples)]
    return sum(swing > _STEADY for swing in swings) >= _FEWEST_SWINGS


def _weakest(plan: Plan) -> list[Link]:
    """A link that was never measured matters only if none of the others rules the plan out."""
    limits = (limit[1:] for limit in plan.flows.limits.values() if limit[0] == "link")
    weakest = [link for link in (*limits, *plan.unknown) if link in plan.links][:1]
    return [*weakest, *plan.slow_hops]
