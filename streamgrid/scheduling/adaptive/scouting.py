"""Which link is most worth a probe. A plan can only get better where it is weakest."""

from streamgrid.resources.views import Link
from streamgrid.scheduling.adaptive.model import Model
from streamgrid.scheduling.adaptive.plans import Plan

_RECHECK = 10.0
_FALLEN = 2.0
_STEADY = 0.15
_LEAST_PROMISE, _MOST_PROMISE = 0.25, 1.5


def first_look(hope: Plan, model: Model) -> list[Link]:
    """One link is often enough to rule a plan out: the one that would replace the limit."""
    _, source, target = model.limit or ("", "", "")
    return [max(hope.unknown, key=lambda link: link[0] == source or link[1] == target)]


def way_back(options: list[Plan], model: Model) -> list[Link]:
    """Of the links that have been far better than the one that now limits, the longest unchecked.

    Among unsteady links that is true of all, and says nothing.
    """
    view = model.view
    if not model.limit or model.limit[0] != "link":
        return []
    present = view.link(*model.limit[1:]).forecast
    if not present or ((present.error or 0) > _STEADY and present.next):
        return []
    fallen = [
        link
        for plan in options
        if (link := _weakest(plan))
        and view.link(*link).peak > _FALLEN * max(present.mean, model.capacity(("link", *link)))
        and view.needs_measuring(link, since=view.now - _RECHECK)
    ]
    return sorted(fallen, key=lambda link: view.link(*link).measured_at)[:1]


def routine(options: list[Plan], model: Model) -> list[Link]:
    """The longest unmeasured, with time counting for more where a plan is nearly good enough."""
    view, interest = model.view, dict[Link, float]()
    for plan in options:
        if (link := _weakest(plan)) and view.needs_measuring(link, since=view.now):
            promise = min(
                max(plan.rate / max(model.present.total, 1), _LEAST_PROMISE), _MOST_PROMISE
            )
            age = view.now - view.link(*link).measured_at
            interest[link] = max(interest.get(link, 0), age * promise)
    return sorted(interest, key=interest.__getitem__)[-1:]


def _weakest(plan: Plan) -> Link | None:
    """A link that was never measured matters only if none of the others rules the plan out."""
    limits = (limit[1:] for limit in plan.flows.limits.values() if limit[0] == "link")
    return next((link for link in (*limits, *plan.unknown) if link in plan.links), None)
