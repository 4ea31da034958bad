"""Where `aggregate` keeps its groups, and how it takes over those of other instances.

Its tables are a stored format:

groups     each group, with its count of records and a column for each accumulator. A group is a
           key, or in a window the pair of a number and a key: see records/windowing/windows.py
sessions   each key's sessions
ends       when to look at each session

A combiner has its groups in `ctx.state["tallies"]` instead, and so has a checkpoint of version 1.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from streamgrid.api.record_context import Inherited, RecordContext
from streamgrid.records.partitioning import fields_of
from streamgrid.records.windowing.accumulators import Accumulators
from streamgrid.records.windowing.watermarks import merge_watermarks
from streamgrid.records.windowing.windows import Sessions, Windows
from streamgrid.tasks.records.window_option import ENDS, SESSIONS

GROUPS = "groups"


def record_key(options: Mapping[str, Any], fields: Sequence[str]) -> Callable[[str, Any], Any]:
    by, is_windowed = options.get("by") or [], bool(options.get("window"))

    def of_entry(table: str, key: Any) -> Any:
        if table == ENDS:
            key = key[1]
        if is_windowed and table != SESSIONS:
            key = key[1]
        if [*fields] == [*by]:
            return key
        values = fields_of(key, by)
        return values[fields[0]] if len(fields) == 1 else tuple(values[name] for name in fields)

    return of_entry


def earlier_states(ctx: RecordContext) -> list[dict[str, Any]]:
    """Returns the states for `take_over`, and puts all else that they hold in `ctx.state`."""
    if ctx.inherited:
        states = [*ctx.inherited.states]
        ctx.state.update(_merged(ctx.inherited))
        ctx.inherited = None
        return states
    if "rows" not in ctx.state.get("tallies", ()):
        return []
    windows = ctx.state.get("windows", {})
    groups = {name: windows.pop(name) for name in ("keys", "sessions") if name in windows}
    return [{"tallies": ctx.state.pop("tallies"), "windows": groups}]


def take_over(
    ctx: RecordContext,
    state: dict[str, Any],
    options: Mapping[str, Any],
    accumulators: Accumulators,
    windows: Windows | None,
) -> None:
    """Adds the groups of `state` that are this instance's."""
    earlier = Accumulators(options["values"], state.get("tallies", {}))
    accumulators.allow_types_of(earlier)
    key_of, names = record_key(options, ctx.key_fields), dict[Hashable, Hashable]()

    def is_own(table: str, key: Hashable) -> bool:
        return not ctx.key_fields or ctx.owns(key_of(table, key))

    for key, sessions in state.get("windows", {}).get("sessions", {}).items():
        names |= {number: (number, key) for _, _, number in sessions}
        if isinstance(windows, Sessions) and is_own(SESSIONS, key):
            windows.adopt(key, tuple(map(tuple, sessions)))
    for group in list(earlier.rows):
        if is_own(GROUPS, name := names.get(group, group)):
            accumulators.absorb(name, earlier.take_parts(group))


def _merged(inherited: Inherited) -> dict[str, Any]:
    merged: dict[str, Any] = {"fixed": {}, "warned": set()}
    for state in inherited.states:
        merged["fixed"] |= state.get("fixed", {})
        merged["warned"] |= state.get("warned", set())
        for name in state.keys() & {"clock", "doubted"}:
            merged[name] = max(merged.get(name, 0), state[name])
        for name, value in state.get("windows", {}).items():
            if name in ("begun", "timezone"):
                windows = merged.setdefault("windows", {})
                windows[name] = max(windows.get(name, value), value)
    if any(marks := [state.get("watermark", {}) for state in inherited.states]):
        merged["watermark"] = merge_watermarks(marks, inherited.key)
    return merged
