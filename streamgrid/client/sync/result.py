"""What a sync has done. The fields are the keys of `sync --json`, so none may go away."""

from msgspec import Struct

MOST_PROBLEMS = 1000


class SyncProblem(Struct, frozen=True):
    path: str
    """Relative to the source. It is empty if the problem is the whole folder's."""
    message: str


class SyncChange(Struct, frozen=True):
    action: str
    path: str


class DestinationResult(Struct):
    destination: str
    ok: bool = False
    """The destination holds all that the source did, durably."""
    error: str | None = None
    """Why the sync could not go on."""
    job: str | None = None
    files: int = 0
    sent: int = 0
    sent_bytes: int = 0
    transferred: int = 0
    deleted: int = 0
    removed: int = 0
    problem_count: int = 0
    problems: list[SyncProblem] = []
    """The first 1,000."""
    changes: list[SyncChange] = []
    """These are listed in a dry run, and with `itemize`."""


class SyncResult(Struct):
    source: str
    ok: bool
    dry_run: bool
    elapsed: float
    destinations: list[DestinationResult]
