"""Makes, counts and compares the folders that are copied."""

import os
import random
import subprocess
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Extent(NamedTuple):
    files: int
    size: int

    def __str__(self) -> str:
        return f"{self.files:,} files, {self.size / 1e6:,.0f} MB"


def extent(tree: Path) -> Extent:
    """Counts regular files."""
    sizes = subprocess.check_output(["find", tree, "-type", "f", "-printf", r"%s\n"]).split()
    return Extent(len(sizes), sum(map(int, sizes)))


def warm(*trees: Path) -> None:
    """Reads those that exist into the page cache, so that every contender starts alike."""
    read = "find", *filter(Path.exists, trees), "-type", "f", "-exec", "cat", "{}", "+"
    subprocess.run(read, stdout=subprocess.DEVNULL, check=True)


def differences(source: Path, copy: Path) -> list[bytes]:
    compare = "rsync", "-aHAXcni", "--delete", f"{source}/", copy
    return subprocess.check_output(compare).splitlines()


@cache
def text() -> bytes:
    """A few MB of source code."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return b"".join(module.read_bytes() for module in modules)


def small_tree(tree: Path, count: int, largest: int = 8000, each: int = 100) -> Path:
    """Files of text of any size up to `largest`, with `each` in a folder."""
    draw = random.Random(count).randrange
    for number in range(count):
        if not number % each:
            os.makedirs(folder := f"{tree}/{number // each // 100}/{number // each}")
        at = draw(len(text()) - largest)
        with open(f"{folder}/file-{number}.txt", "wb", buffering=0) as file:
            file.write(text()[at : at + draw(largest + 1)])
    return tree


def text_file(path: Path, size: int) -> Path:
    """It repeats itself only at a greater distance than a fast compressor looks back."""
    with path.open("wb") as file:
        file.writelines(text()[: size - at] for at in range(0, size, len(text())))
    return path
