"""Jobs that belong to a command, and that give way to the next run of it if that command dies."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from streamgrid.client.async_client import AsyncClient, ask
from streamgrid.errors import StreamgridError
from streamgrid.protocol.client_messages import Attend, JobReply, Submit
from streamgrid.protocol.messages import Accepted

_ATTEND_EVERY = 0.5


@asynccontextmanager
async def attending(client: AsyncClient, request: Submit) -> AsyncIterator[str]:
    """Submits a job and yields its id. Leaving the block does not cancel the job.

    Within the block, another job of the same name is refused. After it, or if this process dies or
    its event loop stands still for seconds, such a job cancels this one and takes its place.
    """
    job = (await ask(client, replace(request, attended=True), JobReply)).status.id
    presence = asyncio.create_task(_attend(client, job))
    try:
        yield job
    finally:
        presence.cancel()
        await asyncio.wait([presence])


async def _attend(client: AsyncClient, job: str) -> None:
    while True:
        await asyncio.sleep(_ATTEND_EVERY)
        with suppress(StreamgridError):  # the command's own requests meet the same trouble
            await ask(client, Attend(job), Accepted)
