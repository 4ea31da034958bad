"""What a sink has yet to deliver, as numbered blocks, each of which is uploaded only once.

The keyed state "held" has the blocks by number. These keys of the task's state are a stored format.

taken      how many blocks there have been
delivered  how many of those are done with
"""

import time

from streamgrid.api import Context, TaskError


class HeldBlocks:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._saved = ctx.keyed("held", per_instance=True)
        self._blocks: dict[int, bytes] = dict(self._saved)
        """The same blocks, which a subtask may read even while the task is being moved."""
        self._since = dict.fromkeys(self._blocks, time.monotonic())
        self.size = sum(map(len, self._blocks.values()))
        self.taken: int = ctx.state.setdefault("taken", 0)
        self.delivered: int = ctx.state.setdefault("delivered", 0)

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, number: int) -> bytes:
        return self._blocks[number]

    @property
    def since(self) -> float | None:
        """When the oldest block came into the job."""
        return self._since.get(self.delivered)

    def add(self, block: bytes, since: float) -> None:
        self._saved[self.taken] = self._blocks[self.taken] = block
        self._since[self.taken] = since
        self.size += len(block)
        self.taken = self._ctx.state["taken"] = self.taken + 1

    def pop(self) -> bytes:
        """Removes the oldest block."""
        del self._saved[self.delivered], self._since[self.delivered]
        self.size -= len(block := self._blocks.pop(self.delivered))
        self.delivered = self._ctx.state["delivered"] = self.delivered + 1
        return block


def expect_records(ctx: Context, batch: object) -> None:
    if isinstance(batch, bytes):
        raise TaskError(
            f'it takes records, but "{ctx.input.origin}" sends bytes; put a decode task before it'
        )
