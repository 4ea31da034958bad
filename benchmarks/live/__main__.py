"""The delay beside socat, the lag on a link that is too slow, and video beside SRT."""

import sys
from pathlib import Path

from benchmarks.harness import PARALLEL, main
from benchmarks.live.camera import camera
from benchmarks.live.lines import delay, outage, overload, recording
from benchmarks.traces import JUDGED
from tests.testbed.kernel import why_no_delay_line

if __name__ == "__main__":
    if reason := why_no_delay_line():
        sys.exit(reason)
    main(
        [delay, overload, outage, recording, camera],
        __doc__,
        seconds={"type": int, "help": "of each feed; each case has its own default"},
        outages={"type": float, "nargs": "+", "default": (6, 15), "help": "default: 6 and 15 s"},
        video={"type": Path, "help": "for camera: footage, which is looped"},
        traces={"type": Path, "help": f"for camera: holds the folder of traces {JUDGED}"},
        draws={"type": int, "help": "of traces; default: 6"},
        seed=1,
        parallel=PARALLEL,
    )
