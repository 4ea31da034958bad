"""What `map` saves, and how it takes over from other instances. These keys are a stored format.

left        the rest of a batch on which a slow function is at work
inherited   more such rests, from the instances that the task had before it was rescaled
returned    the function has returned a record
dropped     how many records it has dropped, until then
nested      the fields with dots of which the task has warned
"""

from typing import Any

from streamgrid.api.record_context import RecordContext
from streamgrid.records.batch import JsonLines, Records, Values
from streamgrid.records.partitioning import keys_of


def leave(ctx: RecordContext, batch: Records) -> None:
    ctx.state["left"] = _saved(batch, ctx.lineage)


def take_left(ctx: RecordContext) -> Records | None:
    """Takes the next rest out of the state, and turns to its lineage."""
    if "left" in ctx.state:
        left = ctx.state.pop("left")
    elif ctx.state.get("inherited"):
        left = ctx.state["inherited"].pop(0)
    else:
        return None
    ctx.lineage = left["trail"]
    return _restored(left)


def is_last(ctx: RecordContext) -> bool:
    """Whether the input comes next, after the batch at hand."""
    return not ctx.state.get("inherited")


def take_over(ctx: RecordContext) -> None:
    """Records go to the instance that has their key, or else each rest to one instance."""
    inherited, ctx.inherited = ctx.inherited, None
    if not inherited:
        return
    states = inherited.states
    rests = [
        _restored(left)
        for state in states
        for left in filter(None, (state.get("left"), *state.get("inherited", ())))
    ]
    if ctx.key_fields:
        rests = [each.select([*map(ctx.owns, keys_of(each, ctx.key_fields)[0])]) for each in rests]
    else:
        rests = rests[ctx.index :: ctx.parallelism]
    # Lineages are numbered anew, so these records move no watermark.
    ctx.state["inherited"] = [_saved(each, None) for each in rests if each]
    ctx.state["nested"] = sorted({name for state in states for name in state.get("nested", ())})
    if any("returned" in state for state in states):
        ctx.state["returned"] = True
    elif ctx.index == 0 and (dropped := sum(state.get("dropped", 0) for state in states)):
        ctx.state["dropped"] = dropped


def _saved(batch: Records, lineage: int | None) -> dict[str, Any]:
    return {
        "json": isinstance(batch, JsonLines),
        "items": batch.items,
        "source": batch.source,
        "lines": list(batch.lines),
        "modified": batch.modified,
        "trail": lineage,
    }


def _restored(left: dict[str, Any]) -> Records:
    kind = JsonLines if left["json"] else Values
    return kind(left["items"], left["source"], left["lines"], (), left.get("modified"))
