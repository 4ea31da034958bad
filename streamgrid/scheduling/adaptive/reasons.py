"""Decisions in words and figures, for the record."""

from streamgrid.protocol.status import Candidate
from streamgrid.scheduling.adaptive.capacity_estimates import ThroughputModel
from streamgrid.scheduling.adaptive.search import Plan
from streamgrid.scheduling.fluid_model import Resource
from streamgrid.scheduling.scheduler_api import Move, Stay
from streamgrid.units import format_rate

MAX_CANDIDATES = 8


def move(task: str, plan: Plan, options: list[Plan], model: ThroughputModel) -> Move:
    before, after = (model.fluid.intake(task, flows) for flows in (model.present, plan.flows))
    outlook = (
        "the new links could not be probed" if plan.unknown else f"{format_rate(after)} is expected"
    )
    rest = "".join(f", once {name} is on {to}" for name, to in plan.moves.items() if name != task)
    reason = f"{_name(model.limit, model)} held it to {format_rate(before)}; {outlook}{rest}"
    gain = None if plan.unknown else after - before
    return Move(task, plan.moves[task], reason, _candidates(task, options, model), gain)


def stay(task: str, verdict: str, options: list[Plan], model: ThroughputModel) -> Stay:
    reason = f"the limit is {_name(model.limit, model)}; {verdict}"
    return Stay(task, reason, _candidates(task, options, model) if model.limit else ())


def _candidates(task: str, options: list[Plan], model: ThroughputModel) -> tuple[Candidate, ...]:
    """Lists staying first, and then the fastest of the other plans."""

    def candidate(plan: Plan) -> Candidate:
        flow = round(model.fluid.intake(task, plan.flows), 0)
        limit = next(iter(plan.flows.limits.values()), None)
        if plan.unknown:
            bound = f"at most {format_rate(flow)}; " if limit and limit[0] == "link" else ""
            unknown = _name(("link", *plan.unknown[0]), model)
            return Candidate(plan.moves, None, limit=f"{bound}{unknown} is not measured")
        pause, copy = round(plan.pause, 3), round(plan.copy, 3)
        return Candidate(plan.moves, flow, pause, _name(limit, model), copy)

    staying, *others = map(candidate, [Plan({}, model.present, 0, [], []), *options])
    others.sort(key=lambda other: (-(other.flow or 0), other.copy + other.pause))
    return staying, *others[:MAX_CANDIDATES]


def _name(resource: Resource | None, model: ThroughputModel) -> str:
    match resource:
        case ("link", source, target):
            return f"the link from {source} to {target}"
        case ("cpu", worker, _):
            return f"the CPU of {worker}"
        case ("task", name, _) if model.view.tasks[name].throttled:
            return "the job's --max-rate"
        case ("task", name, _):
            task = model.view.tasks[name]
            role = "source" if not task.inputs else "task" if task.outputs else "sink"
            return f'the pace of {role} "{name}"'
    return "nothing that has been measured"
