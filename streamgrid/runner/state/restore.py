"""Gives a task the state of its snapshot, or its share of what other instances had."""

import asyncio
from collections.abc import Callable
from typing import Any

from streamgrid.protocol.checkpoints import Inheritance, TaskSnapshot
from streamgrid.records.keyed.tables import MANY
from streamgrid.runner.context.keyed_context import RunningKeyedContext
from streamgrid.runner.state.checkpoint_client import CheckpointClient
from streamgrid.runner.state.keyed import blocks
from streamgrid.runner.state.keyed.chain import Chain, load
from streamgrid.runner.state.keyed.store import KeyedStore

_AT_ONCE = 4096


async def restore(
    ctx: RunningKeyedContext,
    snapshot: TaskSnapshot,
    client: CheckpointClient,
    chain: Chain,
    is_own: Callable[[str, Any], bool] | None,
) -> None:
    """`is_own` says whether a key of a table is this instance's. Raises DamagedStateError."""
    state = await client.fetch(ctx.name, snapshot.state) if snapshot.state else {}
    ctx.restore(state, snapshot.counters)
    if snapshot.keyed:
        await chain.restore(snapshot.keyed)
    if snapshot.inherited:
        await _inherit(ctx, snapshot.inherited, client, is_own)


async def _inherit(
    ctx: RunningKeyedContext,
    inheritance: Inheritance,
    client: CheckpointClient,
    is_own: Callable[[str, Any], bool] | None,
) -> None:
    states = []
    for share in inheritance.shares:
        states.append(await client.fetch(ctx.name, share.state) if share.state else {})
        if share.keyed:
            await load(part := KeyedStore(), client, ctx.name, share.keyed, is_own)
            await _merge(part, ctx.keyed_store)
    ctx.inherit(states, inheritance.key)


async def _merge(part: KeyedStore, into: KeyedStore) -> None:
    """The tables are loaded apart, since a chain may empty one and begin it again."""
    for name, table in part.tables.items():
        own = into.table(name, type(table))
        keys = [*table.rows]
        for at in range(0, len(keys), _AT_ONCE):
            some = keys[at : at + _AT_ONCE]
            columns = {each: [*map(column.get, some)] for each, column in table.columns.items()}
            blocks.write(own, some, [*map(table.rows.get, some)], columns)
            await asyncio.sleep(0)
        if len(own.rows) > MANY:
            blocks.spare_the_collector()
    await part.dispose()
