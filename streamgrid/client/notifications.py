"""What a built-in task has to tell the command that submitted its job."""

from collections.abc import AsyncIterator

from streamgrid.client.async_client import AsyncClient, ask
from streamgrid.protocol.client_messages import GetNotifications, NotificationsReply


async def notifications(client: AsyncClient, job: str, task: str) -> AsyncIterator[bytes]:
    """Yields what the task passes to `ctx.notify`, once each and in order, until the job has ended.

    An item counts as handled only after the caller has come back for the next. If the task
    restarts, the items of its new instance follow, and those that the old one still had are gone.
    """
    request = GetNotifications(job, task)
    while not (page := await ask(client, request, NotificationsReply)).ended:
        for item in page.items:
            yield item
        request = GetNotifications(page.job, task, page.epoch, page.first + len(page.items))
