"""The user of the cluster, who submits one job through the real client and sees it through."""

from types import SimpleNamespace

from streamgrid.client.asynchronous import submit_loaded


class User:
    def __init__(self, client, spec):
        self.client, self.spec = client, spec
        self.job = None
        self.done = False

    async def submit(self):
        self.job = await submit_loaded(self.client, SimpleNamespace(spec=self.spec, bundle=None))

    async def outcome(self):
        async for status in self.client.watch(self.job, interval=5.0):
            self.done = status.state.ended
        return status
