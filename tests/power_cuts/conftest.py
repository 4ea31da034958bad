import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.power_cuts.disk import Disk


@pytest.fixture
def disk():
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with (
        TemporaryDirectory(dir=in_memory) as folder,
        Disk(Path(folder, "disk").resolve()).installed() as disk,
    ):
        yield disk
