"""How a chaos run went, and what it must not leave behind."""

from dataclasses import dataclass, field
from signal import SIGKILL
from typing import Any

from streamgrid import JobStatus
from tests.testbed.cluster import Bed, within
from tests.testbed.faults import send
from tests.testbed.leaks import stray_files, stray_processes

_TIME_TO_CLEAN_UP = 15


@dataclass
class Outcome:
    plan: Any
    landed: bool = False
    """The faults struck as planned, and before the job had ended."""
    restarts_before: int = 0
    status: JobStatus | None = None
    problems: list[str] = field(default_factory=list)
    log: list[dict[str, Any]] = field(default_factory=list)

    @property
    def summary(self) -> str:
        status = self.status
        return f"{status.elapsed:.1f} s, restarts {status.restarts}, moves {len(status.migrations)}"

    async def has_succeeded(self, bed: Bed) -> bool:
        """A job that has not is noted as a problem, and cancelled."""
        if (status := self.status).state != "succeeded":
            self.problems.append(f"it is {status.state}: {status.error or status.waiting_for}")
            await bed.client.cancel(status.id)
        return status.state == "succeeded"


async def check_aftermath(bed: Bed, outcome: Outcome) -> None:
    """Stray processes are ended, once they have been counted."""
    await within(
        _TIME_TO_CLEAN_UP, lambda: not (stray_files(bed) or stray_processes(bed, _log(bed)))
    )
    processes = stray_processes(bed, _log(bed))
    outcome.problems += [f"it left {each}" for each in (*stray_files(bed), *processes)]
    send(SIGKILL, processes)
    outcome.problems += [f"a daemon logged {e}" for each in bed.daemons for e in each.crashes()]
    outcome.log = _log(bed)


def _log(bed: Bed) -> list[dict[str, Any]]:
    names = {daemon: name for name, daemon in bed.workers.items()}
    names[bed.coordinator] = "coordinator"
    return [{"of": names.get(each, "killed")} | e for each in bed.daemons for e in each.events]
