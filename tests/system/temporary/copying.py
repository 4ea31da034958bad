"""Copies one file between any places, as `sync` copies a folder. It also runs as a program."""

import asyncio
import secrets
import sys

from streamgrid.cli.shared_options import complete, say
from streamgrid.client.async_client import ask
from streamgrid.client.place import Place
from streamgrid.client.reach import reaching
from streamgrid.errors import StreamgridError
from streamgrid.protocol import value_codec
from streamgrid.protocol.client_messages import JobReply, Submit
from streamgrid.protocol.job_spec import JobSpec, SchedulerSpec, TaskSpec


def reaching_files(*places, output=print, **options):
    parsed = [Place.parse(str(place)) for place in places]
    return reaching(parsed, output, reads=["file.read"], writes=["file.write"], **options)


def copy_between(source, target):
    def pinned(uses, end, *inputs):
        options = value_codec.encode({"path": end.path})
        return TaskSpec(uses, options, inputs, worker=end.worker, movable=False, resumable=False)

    tasks = {"read": pinned("file.read", source), "write": pinned("file.write", target, "read")}
    return JobSpec(secrets.token_hex(4), tasks, SchedulerSpec("static", value_codec.encode({})))


async def submit(client, spec, job=None):
    return (await ask(client, Submit(job or secrets.token_hex(6), spec), JobReply)).status.id


async def copy(reached, index=1):
    spec = copy_between(await reached.end(0), await reached.end(index))
    job = await submit(reached.client, spec)
    try:
        return await reached.client.wait(job)
    except asyncio.CancelledError:
        await reached.client.cancel(job)
        raise


async def main(*places):
    async def report(index):
        try:
            status = await copy(reached, index)
            say(f"{index}: {status.state} after {status.restarts} restarts {status.error or ''}")
        except StreamgridError as error:
            say(f"{index}: {error}")

    async with reaching_files(*places, output=say) as reached, asyncio.TaskGroup() as group:
        for index in range(1, len(places)):
            group.create_task(report(index))


if __name__ == "__main__":
    try:
        complete(main(*sys.argv[1:]))
    except (StreamgridError, KeyboardInterrupt) as error:
        sys.exit(str(error) or "interrupted")
