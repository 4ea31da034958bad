"""A job's status as boxes and edges. No I/O."""

from collections import defaultdict
from collections.abc import Mapping

from streamgrid.dashboard.components.graph import Box, Caption, Edge
from streamgrid.errors import listing
from streamgrid.protocol import path_text, status_text
from streamgrid.protocol.status import (
    ChannelStatus,
    JobStatus,
    Limit,
    TaskOutline,
    TaskState,
)
from streamgrid.units import format_rate

_MAX_INSTANCES = 4
"""A task with more instances is drawn as one box."""
_BY_INTEREST = (TaskState.FAILED, TaskState.RUNNING, *TaskState)


def members_of(outline: Mapping[str, TaskOutline]) -> dict[str, list[str]]:
    """The instances in each box."""
    groups = defaultdict(list)
    for name, task in outline.items():
        groups[task.group].append(name)
    boxes: dict[str, list[str]] = {}
    for group, names in groups.items():
        boxes |= {group: names} if len(names) > _MAX_INSTANCES else {n: [n] for n in names}
    return boxes


def graph_of(
    status: JobStatus, outline: Mapping[str, TaskOutline], limit: Limit | None, selected: str | None
) -> tuple[dict[str, Box], dict[Edge, Caption]]:
    members = members_of(outline)
    box_of = {name: box for box, names in members.items() for name in names}

    def box(names: list[str]) -> Box:
        tasks = [status.tasks[name] for name in names]
        state = min((task.state for task in tasks), key=_BY_INTEREST.index)
        workers = listing(dict.fromkeys(task.worker for task in tasks if task.worker), 2)
        is_limit = limit and limit.kind != "link" and limit.task in names
        style = state + " limit" * bool(is_limit) + " selected" * (selected in names)
        uses = outline[names[0]].uses + f", {len(names)} instances" * (len(names) > 1)
        if lags := [task.lag for task in tasks if task.lag is not None]:
            uses += f", lag {status_text.format_lag(max(lags))}"
        place = f"on {workers}" if state is TaskState.RUNNING else f"{state} on {workers}"
        if copy := next((task.copy for task in tasks if task.copy), None):
            copied = copy.done / max(copy.total, 1) if copy.passes == 1 else 1
            place += f", {copied:.0%} copied"
        if away := {task.worker or "" for task in tasks if task.worker_away}:
            return Box(uses, f"no contact with {listing(sorted(away), 2)}", f"{style} away")
        return Box(uses, place if workers else state, style)

    def caption(channels: list[ChannelStatus]) -> Caption:
        if not any(each.connected or is_running(each.consumer) for each in channels):
            return Caption("")
        if any(not each.connected and is_running(each.producer) for each in channels):
            return Caption("no connection", "broken")
        is_limit = limit and any(
            (each.consumer, status.tasks[each.producer].worker) == (limit.task, limit.source)
            for each in channels
        )
        rate = format_rate(sum(each.flow for each in channels))
        paths = max(map(path_text.in_use, channels))
        return Caption(rate + f" on {paths} paths" * (paths > 1), "limit" * bool(is_limit))

    def is_running(name: str) -> bool:
        return status.tasks[name].state is TaskState.RUNNING

    streams: dict[Edge, list[ChannelStatus]] = {
        Edge(box_of[producer], box_of[name]): []
        for name, task in outline.items()
        for producer in task.inputs
    }
    for channel in status.channels:
        streams[Edge(box_of[channel.producer], box_of[channel.consumer])].append(channel)
    values = {
        Edge(box_of[producer], box_of[name], option): Caption(option)
        for name, task in outline.items()
        for option, producer in task.needs.items()
    }
    boxes = {name: box(names) for name, names in members.items()}
    return boxes, {edge: caption(channels) for edge, channels in streams.items()} | values
