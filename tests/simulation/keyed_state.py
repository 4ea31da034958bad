"""Keyed state in miniature, and what must hold of its files on the coordinator.

That a task gets back the state that it had is checked by the task, in ledger.py.
"""

from collections import Counter

from streamgrid.coordinator.job_driver import JobDriver
from streamgrid.protocol.checkpoints import keyed_file, origin_of
from streamgrid.runner.state import checkpoint_client
from streamgrid.runner.state.keyed import blocks, chain, changes, copy_ahead, mapping
from tests.simulation.checks import observed
from tests.simulation.cluster import HUB
from tests.simulation.ledger import reading_in
from tests.simulation.loop import here

_MOST_SPARE_COPIES = 4
"""A task's base, its next base and its newest upload; and one that a restart leaves in doubt."""


def install(world, patch):
    """Scales keyed state so that a few entries make several blocks, passes, logs and bases."""
    choice = world.random.choice
    small = choice([0, 0, 0, 400])
    for module, name, value in [
        (changes, "_AT_ONCE", choice([4, 16])),
        (changes, "_FEW", choice([6, 1000, 1000])),
        (chain, "SMALL", small),
        (chain, "INLINE", min(small, checkpoint_client.INLINE)),
        (chain, "SLACK_ENTRIES", choice([-20, 0])),
        (chain, "_DISCOUNT", 0.01),
        (chain, "_MOST_FILES", 3),
        (chain, "_MOST_UNSAVED", choice([8, 1000, 1000])),
        (copy_ahead, "WORTHWHILE", small),
        (copy_ahead, "_REMAINDER", choice([0.001, 0.02])),
        (copy_ahead, "_BETWEEN_PASSES", choice([0.02, 0.2])),
        (mapping, "MOST_OPEN", 2),
    ]:
        patch.setattr(module, name, value)


class KeyedChecks:
    def __init__(self, world, patch):
        self._world = world
        self._whole_copies = set()
        for cls, method, observer in [
            (blocks.Block, "pack", lambda _: world.wake(reading_in(here()))),
            (checkpoint_client.CheckpointClient, "store_keyed", self._on_upload),
            (checkpoint_client.StateGoneError, "__init__", self._counter("chain found broken")),
            (chain.Chain, "restore", self._on_restore),
            (chain.Chain, "_review", self._on_review),
            (chain.Chain, "position", self._on_hand_over),
            (copy_ahead.CopyAhead, "_catch_up", self._on_pass),
            (copy_ahead.CopyAhead, "last_pass", self._on_last_pass),
        ]:
            patch.setattr(cls, method, observed(getattr(cls, method), observer))
        patch.setattr(JobDriver, "_prune", self._audited(JobDriver._prune))

    def _audited(self, prune):
        async def audited(driver):
            rounds = driver._open_rounds
            await prune(driver)
            if rounds - driver._open_rounds and not driver.job.record.state.ended:
                self._audit(driver.job)

        return audited

    def _audit(self, job):
        world, kept = self._world, job.checkpoints.kept
        paths = (world.folder / HUB).glob(f"*/{job.record.checkpoint_folder}/*")
        sizes = {path.name: path.stat().st_size for path in paths}
        for snapshot in (each for checkpoint in kept for each in checkpoint.snapshots.values()):
            for handle in snapshot.handles:
                world.require(
                    handle.file in (None, *world.damaged)
                    or sizes.get(handle.file, 0) >= handle.size,
                    f"no loss: a checkpoint names {handle}, and the folder has {sizes}",
                )
        spare = (sizes.keys() & self._whole_copies) - job.checkpoints.files_in_use()
        copies = Counter(origin_of(name)[0] for name in spare)
        world.require(
            max(copies.values(), default=0) <= _MOST_SPARE_COPIES,
            f"bounded: no checkpoint names {sorted(spare)}",
        )

    # For the trace, and for faults to aim at.

    def _counter(self, event):
        return lambda *_: self._world.count(event)

    def _on_upload(self, _, request, *__):
        kind = "base" if request.is_base else "log"
        name = keyed_file(request.task, request.round, request.epoch, kind)
        if request.log:
            self._world.note("chain appended to", request.log.file)
        elif request.builds_on:
            self._world.note("chain given a log", name)
        else:
            self._whole_copies.add(name)
            self._world.note("chain compacting" if request.is_base else "chain begun", name)

    def _on_restore(self, _, handle):
        event = "chain restored with changes" if len(handle.files) > 1 else "chain restored"
        self._world.note(event, " ".join(str(each.file) for each in handle.files))

    def _on_review(self, _, base):
        self._world.tally["chain given a new base"] += bool(base.stored)

    def _on_hand_over(self, own):
        self._world.tally["chain moved while unsaved"] += bool(own._unsaved)
        self._world.tally["chain moved while compacting"] += bool(own._next_base)

    def _on_pass(self, copy):
        self._world.count("copy pass" if copy.progress else "copy begun")
        self._world.tally["copy pass with changes"] += bool(copy.progress and copy._tracker.count)
        self._world.tally["copy pass with the task slowed"] += copy._slows_task

    def _on_last_pass(self, copy):
        self._world.tally["copy ended by parking"] += bool(copy.progress)
        self._world.tally["copy ended within a pass"] += bool(copy._unsent)
