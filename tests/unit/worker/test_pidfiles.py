"""Which processes a worker ends as it starts."""

import subprocess
import sys

import pytest

from streamgrid.worker.pidfiles import Pidfiles


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a start time shift")
@pytest.mark.parametrize(
    ("is_shifted", "content", "is_ended"),
    [(True, None, True), (False, "", True), (True, "", False), (False, "other-boot 1.00", False)],
    ids=["the clock was set", "an empty file", "the id was reused", "the host has rebooted"],
)
async def test_a_survivor_is_told_from_a_stranger(tmp_path, is_shifted, content, is_ended):
    pidfiles = Pidfiles(folder := tmp_path / "runners")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as process:
        with pidfiles.recording(process.pid):
            (entry,) = folder.iterdir()
            if content is not None:
                entry.write_text(content)
            if is_shifted:
                entry.rename(folder / f"{process.pid}-3600.00")
            await pidfiles.end_survivors()
        assert (process.poll() is not None) == is_ended
