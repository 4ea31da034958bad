"""Puts a job's open questions to its scheduler, and holds the answers to the interface."""

from msgspec import Struct
from msgspec.structs import replace

from streamgrid.errors import StreamgridError, listing
from streamgrid.plugins import describe_failure
from streamgrid.resources.links import Link
from streamgrid.scheduling.interface import Move, Scheduler, TaskView, View


class Question(Struct, frozen=True):
    view: View
    to_place: tuple[str, ...] = ()
    """Tasks that need a worker, in the order of the view."""
    max_age: float = 60.0
    """A placement waits for a new measurement of any link whose latest is older."""


class Advice(Struct, frozen=True):
    placements: dict[str, str] = {}
    move: Move | None = None
    awaited_links: frozenset[Link] = frozenset()
    """A placement is waiting for these to be measured."""
    watched_links: frozenset[Link] = frozenset()
    error: str | None = None


class _NonsenseError(StreamgridError):
    pass


def consult(scheduler: Scheduler, question: Question) -> Advice:
    try:
        placements, awaited = _place_all(scheduler, question)
        view = question.view
        movable = [task for task in view.tasks.values() if task.movable]
        watched = frozenset(link for task in movable for link in _links(scheduler, task, view))
        return Advice(placements, _review(scheduler, view), awaited, watched)
    except _NonsenseError as error:
        return Advice(error=str(error))
    except (Exception, SystemExit) as error:
        return Advice(error=f"it raised {describe_failure(error)}")


def _place_all(scheduler: Scheduler, question: Question) -> tuple[dict[str, str], frozenset[Link]]:
    """Each choice is in the view for the next, so that consumers can follow their producers."""
    view, placements = question.view, dict[str, str]()
    for name in question.to_place:
        task = view.tasks[name]
        stale = frozenset(
            link
            for link in _links(scheduler, task, view)
            if link not in view.links or view.now - view.links[link][-1].time > question.max_age
        )
        if stale:
            return placements, stale
        worker = placements[name] = _candidate(scheduler.place(task, view), task, "place()")
        host = replace(view.workers[worker], tasks=view.workers[worker].tasks + 1)
        view = replace(
            view,
            tasks=view.tasks | {name: replace(task, worker=worker)},
            workers=view.workers | {worker: host},
        )
    return placements, frozenset()


def _review(scheduler: Scheduler, view: View) -> Move | None:
    move: object = scheduler.review(view)
    if move is None:
        return None
    if not (isinstance(move, Move) and isinstance(move.task, str) and isinstance(move.reason, str)):
        raise _NonsenseError(f"review() returned {move!r:.80}; it must return a Move or None")
    if move.task not in view.tasks or not view.tasks[move.task].movable:
        raise _NonsenseError(f"review() asked to move {move.task!r}, which is not a movable task")
    _candidate(move.worker, view.tasks[move.task], "review()")
    return move


def _candidate(worker: object, task: TaskView, method: str) -> str:
    if not isinstance(worker, str) or worker not in task.candidates:
        raise _NonsenseError(
            f'{method} chose {worker!r:.80} for task "{task.name}"; '
            f"its candidates are {listing(task.candidates)}"
        )
    return worker


def _links(scheduler: Scheduler, task: TaskView, view: View) -> list[Link]:
    """Only links that can be measured now."""
    links = list(scheduler.links_to_measure(task, view))
    for link in links:
        if not (type(link) is tuple and [type(end) for end in link] == [str, str]):
            raise _NonsenseError(f"links_to_measure() gave {link!r:.80}, not a pair of workers")
    return [(a, b) for a, b in links if a != b and a in view.workers and b in view.workers]
