"""An exception, as the coordinator is told of it."""

from collections.abc import Iterable

from streamgrid.errors import (
    BadRecordError,
    DeadlineError,
    FixableError,
    StartOverError,
    StreamgridError,
    TaskError,
    TransientError,
)
from streamgrid.pipeline.secrets import redact
from streamgrid.plugins import describe_failure
from streamgrid.protocol.assignments import Fault
from streamgrid.protocol.value_codec import UnencodableError
from streamgrid.runner.state.large_state import DamagedStateError

_MAX_LENGTH = 16_000


class StrandedError(StreamgridError):
    """A successor cannot reach its predecessor's worker."""


class SickWorkerError(StreamgridError):
    """The worker cannot give a task what it needs, through no fault of the task's."""


def explain(error: BaseException, code: str | None, secrets: Iterable[str]) -> str:
    """Leaves out `code`, the folder of the job's modules, which means nothing to their author."""
    text = str(error) if isinstance(error, StreamgridError) else describe_failure(error)
    text = text.replace(f"{code}/", "") if code else text
    return redact(text, secrets)[:_MAX_LENGTH].encode(errors="backslashreplace").decode()


def classify(error: BaseException) -> Fault:
    match error:
        case DeadlineError() | FixableError():
            return Fault.OVERDUE
        case TransientError():
            return Fault.TRANSIENT
        case StartOverError():
            return Fault.START_OVER
        case BadRecordError():
            return Fault.BAD_RECORD
        case TaskError() | UnencodableError():
            return Fault.PERMANENT
        case DamagedStateError():
            return Fault.DAMAGED
        case StrandedError():
            return Fault.STRANDED
        case SickWorkerError():
            return Fault.WORKER
    return Fault.CRASH
