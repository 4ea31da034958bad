"""Runs atheris on each property in turn, and keeps only the inputs that break one."""

import argparse
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["streamgrid", "ruamel"], enable_loader_override=False):
    from tests.fuzz.properties import TARGETS


def fuzz(name, seconds, folder):
    """Never returns: libFuzzer ends the process."""
    target, corpus, words = TARGETS[name], folder / "corpus", folder / "words"
    corpus.mkdir()
    for number, sample in enumerate(target.samples):
        (corpus / str(number)).write_bytes(sample)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.words)
    words.write_text("".join(f'"{word}"\n' for word in escaped))
    flags = {
        "max_total_time": seconds,
        "timeout": 10,
        "dict": words,
        "artifact_prefix": f"{folder}/",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, atheris.instrument_func(target.holds))
    atheris.Fuzz()


def survives(name, seconds):
    folder = Path(tempfile.mkdtemp(prefix=f"streamgrid-fuzz-{name}-"))
    process = multiprocessing.get_context("fork").Process(target=fuzz, args=(name, seconds, folder))
    process.start()
    process.join()
    if process.exitcode:
        print(f"{name}: FAILED; the input is in {folder}", flush=True)
        return False
    shutil.rmtree(folder)
    print(f"{name}: nothing found in {seconds} s", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    outcomes = [survives(name, options.seconds) for name in options.targets]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
