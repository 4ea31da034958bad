"""Where a run on this machine keeps its state, and how the next run finds it."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamgrid.errors import StreamgridError, cause_of
from streamgrid.files.staging import replace_file
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.state_dir import default_state_dir, hold_state_dir

UNREPORTED = "unreported"
"""A file in the state directory, with the id of a job that the next run has to see to."""


@contextmanager
def scratch_dir(pipeline: Path, spec: JobSpec, output: Callable[[str], None]) -> Iterator[Path]:
    """The state directory of a run that names none. It is removed unless a job is UNREPORTED.

    If the job may take data that cannot be read again, the folder has to outlast a reboot, and
    the next run of the same pipeline on the same sources is given it.
    """
    sources = [spec.tasks[name] for name in spec.sources()]
    if any(_may_be_endless(name, spec) for name in spec.sources()):
        inputs = spec.name, [(task.uses, task.options) for task in sources]
        directory = _lasting_dir(_digest(pipeline.resolve()), _digest(inputs), output)
    else:
        directory = Path(tempfile.mkdtemp(prefix="streamgrid-"))
    try:
        yield directory
    finally:
        if not (directory / UNREPORTED).exists():
            shutil.rmtree(directory, ignore_errors=True)


def mark_unreported(directory: Path, job: str) -> None:
    replace_file(directory / UNREPORTED, job.encode())


def _may_be_endless(source: str, spec: JobSpec) -> bool:
    """A command or a connection is endless only if all of its sinks publish as they go."""
    task = spec.tasks[source]
    sinks = [spec.tasks[name] for name in spec.downstream([source]).intersection(spec.sinks())]
    publish = all(sink.resumable and not sink.replayable for sink in sinks)
    return not task.replayable and (task.resumable or publish)


def _digest(identity: object) -> str:
    return hashlib.blake2b(ascii(identity).encode(), digest_size=6).hexdigest()


def _lasting_dir(file: str, inputs: str, output: Callable[[str], None]) -> Path:
    """The folder that an earlier run with these two digests left behind, or else a new one."""
    runs, prefix = default_state_dir("runs"), f"{file}-{inputs}-"
    for marker in sorted(runs.glob(f"{file}-*/{UNREPORTED}")):
        with suppress(StreamgridError), hold_state_dir(left := marker.parent):  # unless in use
            if left.name.startswith(prefix):
                return left
            output(
                "warning: an earlier run of this file, with other sources, may hold data that it "
                f"has not delivered; `--state-dir {left}` resumes it"
            )
    try:
        runs.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=prefix, dir=runs))
    except OSError as error:
        raise StreamgridError(
            f"cannot keep the job's state in {runs}: {cause_of(error)}; "
            "choose a folder with --state-dir or XDG_STATE_HOME"
        ) from None
