"""The speed, bytes and memory of `sync`, beside rsync and rclone over ssh on the kernel bed."""

import sys
from pathlib import Path

from benchmarks.harness import main
from benchmarks.sync.again import changes, killed
from benchmarks.sync.loopback import large_files, million, small_files, tiny
from benchmarks.sync.real_tree import clean, lossy, three_paths
from tests.testbed.kernel import why_no_delay_line
from tests.testbed.namespaces import tool

CASES = clean, lossy, three_paths, small_files, large_files, million, tiny, changes, killed

if __name__ == "__main__":
    if missing := [name for name in ("rsync", "rclone", "sshd") if not tool(name)]:
        sys.exit(f"this benchmark needs {' and '.join(missing)}")
    if reason := why_no_delay_line():
        sys.exit(reason)
    main(
        CASES,
        __doc__,
        tree={"type": Path, "default": "/usr/share", "help": "a real tree; default: /usr/share"},
        files=100_000,
        size="1GB",
        runs=1,
    )
