"""`revoke` and `forget`: putting a token, or a worker's name, out of the cluster for good."""

import re
from dataclasses import dataclass

from streamgrid.coordinator.cluster.membership import Membership
from streamgrid.coordinator.job.job_record import JobRecord
from streamgrid.coordinator.job_driver import Services
from streamgrid.coordinator.job_manager import JobManager
from streamgrid.coordinator.storage.checkpoint_server import CheckpointServer
from streamgrid.coordinator.storage.sqlite import StoreError
from streamgrid.errors import RequestError, RevokedError, listing, suggest
from streamgrid.logging_setup import log
from streamgrid.protocol.grants import CLIENT_ID
from streamgrid.protocol.status import ForgottenWorker, Revocation
from streamgrid.transport.security.tls import Guest

_TOKEN_ID = re.compile(r"[wc][0-9a-f]{12}")
_LISTED = 3


@dataclass
class Removals:
    _membership: Membership
    _checkpoint_server: CheckpointServer
    _jobs: JobManager
    _services: Services

    async def revoke(self, id_or_name: str) -> Revocation:
        """The token's holders are cut off first, so that not even a full disk can keep them in."""
        token = self._token_of(id_or_name)
        workers = self._membership.revoke(token)
        self._checkpoint_server.cut_off(token)
        self.end_revoked_jobs()
        kind = "client" if CLIENT_ID.fullmatch(token) else "worker"
        log.warning(f"{kind} token revoked", token=token, workers=workers)
        try:
            await self._services.store.save_revocation(token)
        except StoreError as error:
            raise RequestError(
                f"{kind} token {token} is revoked only until the coordinator restarts, so revoke "
                f"it again once this is mended: {error}"
            ) from None
        return Revocation(token, workers)

    def refuse_revoked(self, token: Guest) -> None:
        if token.id in self._services.cluster.revoked:
            raise RevokedError(f"{token.title} has been revoked")

    def end_revoked_jobs(self) -> None:
        for driver in self._jobs.active.values():
            if driver.job.record.spec.owner in self._services.cluster.revoked:
                driver.job.cancel(discard=True)
                driver.poke()

    async def forget(self, name: str) -> ForgottenWorker:
        services, cluster = self._services, self._services.cluster
        async with self._jobs.cleanup.lock:
            ended = await services.store.jobs_to_clean_up()
            records = [*ended, *(job.record for job in self._jobs.active_jobs().values())]
            self._check_retired(name, records)
            worker = cluster.forget(name)
            # Or whoever takes the name next would be told to remove these.
            files = {path for record in records for path in record.temporary_files.get(name, ())}
            changed = [record for record in ended if name in record.temporary_files]
            for record in records:
                record.forget_files(name, files)
            try:
                await services.store.forget_worker(name, *changed)
            except StoreError:
                cluster.workers.setdefault(name, worker)  # so that it can be asked for again
                raise
        await services.history.forget_worker(name)
        log.info("worker forgotten", worker=name)
        token = None if worker.guest in cluster.revoked else worker.guest
        return ForgottenWorker(name, token, sorted(files))

    def _token_of(self, id_or_name: str) -> str:
        """An id comes first, or a guest could save its token by taking that id as its name."""
        workers = self._services.cluster.workers
        guests = {name: worker.guest for name, worker in workers.items() if worker.guest}
        if _TOKEN_ID.fullmatch(id_or_name) or id_or_name in guests.values():
            return id_or_name
        if id_or_name in guests:
            return guests[id_or_name]
        if id_or_name in workers:
            raise RequestError(
                f'worker "{id_or_name}" joined with the cluster\'s token, which cannot be revoked; '
                "give the whole cluster a new one"
            )
        hint = suggest(id_or_name, [*guests, *guests.values()])
        raise RequestError(f'there is no worker token or guest "{id_or_name}"; {hint}')

    def _check_retired(self, name: str, records: list[JobRecord]) -> None:
        cluster = self._services.cluster
        if name not in cluster.workers:
            raise RequestError(f'there is no worker "{name}"; {suggest(name, cluster.workers)}')
        if name in cluster.connected:
            raise RequestError(f'worker "{name}" is still connected; drain it and stop it first')
        ties = (_tie(record, name) for record in records)
        if reasons := [*dict.fromkeys(filter(None, ties))]:
            heading = f'worker "{name}" is still needed; bring it back, or cancel these jobs:'
            raise RequestError("\n  ".join([heading, *reasons]))


def _tie(record: JobRecord, worker: str) -> str | None:
    """What a job has on a worker, and could not do without."""
    job = f"job {record.spec.name} ({record.id})"
    tasks = {name for name, task in record.tasks.items() if task.live and task.home == worker}
    if (move := record.migration) and worker in (move.source.worker, move.target.worker):
        tasks.add(move.task)
    if tasks:
        return f"{job} has tasks there: {listing(sorted(tasks), _LISTED)}"
    if (record.resumable or record.keeps_files) and (files := record.temporary_files.get(worker)):
        return f"{job} keeps unfinished files there: {listing(files, _LISTED)}"
    return None
