"""The workers at the ends of a transfer in a standing cluster: this machine's, and named ones."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from streamgrid.client.async_client import AsyncClient, session_of
from streamgrid.errors import RequestError, listing, suggest

if TYPE_CHECKING:
    from streamgrid.worker.temporary import TemporaryWorker

_JOIN_WITHIN = 30.0
_LOOK_EVERY = 0.25


@asynccontextmanager
async def own_worker(
    client: AsyncClient, allow: Sequence[str], output: Callable[[str], None]
) -> AsyncIterator["TemporaryWorker"]:
    """Yields a worker that has joined, and takes only what `client` submits within the block."""
    from streamgrid.temporary.visit import visiting

    session = session_of(client)
    with session.noting_submissions() as submitted:
        async with visiting(session.address, session.token, allow, submitted, output) as worker:
            await client.workers()  # the worker would try for ever, but a client knows when not to
            await worker.joined()
            yield worker


async def await_worker(client: AsyncClient, name: str, output: Callable[[str], None]) -> None:
    """A name that the coordinator does not know may be misspelt, or its worker may be starting."""
    from streamgrid.transport.security.certificates import client_in

    token = client_in(session_of(client).token)
    if token and all(grant.worker != name for grant in token.grants):
        granted = listing(map(str, token.grants))
        raise RequestError(f'{token.title} grants nothing on worker "{name}", but only {granted}')
    give_up_at, has_said = time.monotonic() + _JOIN_WITHIN, False
    while name not in (names := [worker.name for worker in await client.workers()]):
        if time.monotonic() >= give_up_at:
            raise RequestError(f'there is no worker "{name}"; {suggest(name, names)}')
        if not has_said:
            hint = f"; {suggest(name, names)}" if names else ""
            output(f'waiting for worker "{name}", which has never joined{hint}')
            has_said = True
        await asyncio.sleep(_LOOK_EVERY)
