"""The two parties of a sync, joined in one thread with no runtime between them."""

import math
import time
from contextlib import ExitStack

from streamgrid.files.confinement import UNCONFINED
from streamgrid.runner.context import batch_framing
from streamgrid.tasks.folder.destination.opening import Destination
from streamgrid.tasks.folder.destination.receiver import Receiver
from streamgrid.tasks.folder.events import Change, Problem, Tally
from streamgrid.tasks.folder.source.removal import Ledger
from streamgrid.tasks.folder.source.report import Report
from streamgrid.tasks.folder.source.sender import Sender, Source

ALONE = Ledger(None, "run", 1)


class Conversation(ExitStack):
    def __init__(
        self,
        source,
        destination,
        *,
        delete=False,
        max_delete=None,
        dry_run=False,
        confinement=UNCONFINED,
        mount=None,
        on_receipts=None,
        **reading,
    ):
        super().__init__()
        self.tally, self.receipts = Tally(), []
        self._on_receipts = on_receipts or self.receipts.extend
        self._report = Report(self.tally, itemizes=True)
        path = str(destination)
        with ExitStack() as unless_made:
            self.sender = Sender(
                Source(str(source), UNCONFINED.open_folder, **reading), self._report
            )
            unless_made.callback(self.sender.close)
            place = Destination(path, confinement, path, delete, max_delete, dry_run, mount)
            self.receiver = Receiver(place, self.sender.hello)
            unless_made.callback(self.receiver.close)
            self.push(unless_made.pop_all())

    @property
    def changes(self):
        events = (each for each in self._report.events if isinstance(each, Change))
        return sorted(" ".join(str(each).split(maxsplit=1)) for each in events)

    @property
    def problems(self):
        return [str(each) for each in self._report.events if isinstance(each, Problem)]

    def turn(self):
        """Carries one batch, and all that is said to it."""
        sender, receiver = self.sender, self.receiver
        batch, rest = sender.speak()
        receiver.batches += [bytes(frame.payload) for frame in batch_framing.pack(batch or b"")]
        receiver.step()
        while receiver.has_work or receiver.wants_commit:
            receiver.step()
            if receiver.wants_commit:
                receiver.begin_commit().run()
                receiver.end_commit()
        is_quiet = not (batch or receiver.replies)
        while receiver.replies:
            if receipts := sender.hear(receiver.replies.popleft()):
                self._on_receipts(receipts)
            sender.acknowledge()
        if is_quiet and rest:
            assert rest < math.inf, "each party waits for the other"
            time.sleep(rest)

    def until(self, condition, seconds=30):
        give_up_at = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < give_up_at, f"it never came; the problems are {self.problems}"
            self.turn()

    def finish(self):
        self.until(lambda: self.sender.is_done)
        return self


def converse(source, destination, **options):
    with Conversation(source, destination, **options) as conversation:
        return conversation.finish()
