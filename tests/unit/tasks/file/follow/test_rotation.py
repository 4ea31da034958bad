"""`file.read` with `follow`, on real files, through every way in which a log is rotated."""

import gzip
import lzma
import os
import random
import shutil
import time
from copy import deepcopy
from pathlib import Path
from unittest.mock import Mock

import pytest

from streamgrid.tasks.file.follow import follower, open_handles, rotation
from streamgrid.tasks.file.follow.file_bytes import OpenFile
from streamgrid.tasks.file.follow.positions import Entry
from tests.unit.tasks.file.follow.logs import (
    ROTATIONS,
    add,
    compress,
    copytruncate,
    copytruncate_and_compress,
    rename,
    write,
)


@pytest.mark.parametrize("rotate", ROTATIONS)
@pytest.mark.parametrize("path", ["app.log", "app.log*", "*.log", "**"])
async def test_rotations_while_it_is_down_give_each_line_once_in_order(follow, log, rotate, path):
    add(log, "header\n0\n")
    tail = await follow(log.parent / path)
    await tail.kill()
    add(log, "rest\n")
    for number in "123":
        rotate(log)
        add(log, f"header\n{number}, which is longer than all before\n")
    await tail.look()
    later = [line for n in "123" for line in ("header", f"{n}, which is longer than all before")]
    assert (tail.lines, tail.warnings) == (["header", "0", "rest", *later], [])


@pytest.mark.parametrize("second", ROTATIONS)
@pytest.mark.parametrize("first", ROTATIONS)
async def test_a_log_that_was_empty_when_last_seen_keeps_its_order(follow, log, first, second):
    add(log, "0\n")
    tail = await follow()
    rename(log)
    await tail.look()
    await tail.kill()
    for number, rotate in enumerate((first, second), 1):
        add(log, f"{number}\n")
        rotate(log)
    add(log, "3\n")
    await tail.look()
    assert (tail.lines, tail.warnings) == (["0", "1", "2", "3"], [])


@pytest.mark.parametrize(
    ("path", "first", "second"),
    [
        ("app.log", "app.log.2", "app.log.1"),
        ("app.log", "app.log-20260301", "app.log-20260302"),
        ("app-*.log", "app-2026-03-01.log", "app-2026-03-02.log"),
    ],
)
async def test_a_late_write_does_not_cost_a_once_empty_file_its_place(
    follow, log, path, first, second
):
    first, second = log.with_name(first), log.with_name(second)
    (empty := first if "*" in path else log).touch()
    tail = await follow(log.with_name(path))
    await tail.kill()
    add(empty.rename(first), "1\n")
    add(second, "2\n")
    os.utime(second, (0, 0))
    await tail.look()
    assert tail.lines == ["1", "2"]


@pytest.mark.parametrize("stem", ["app.log", "app.log.2026-03-01"])
async def test_a_once_empty_log_keeps_its_place_under_rising_numbers(follow, log, stem):
    log.touch()
    tail = await follow()
    await tail.kill()
    for number in (1, 2):
        add(log, f"{number}\n")
        os.utime(log.rename(log.with_name(f"{stem}.{number}")), (number, number))
    add(log, "3\n")
    await tail.look()
    assert (tail.lines, tail.warnings) == (["1", "2", "3"], [])


async def test_a_number_in_the_logs_own_name_is_no_sign_of_a_gap(follow, log):
    add(log := log.with_name("app.log.8080"), "0\n")
    tail = await follow(log)
    await tail.kill()
    log.rename(f"{log}.2")
    add(log.with_name(f"{log.name}.1"), "1\n")
    add(log, "2\n")
    await tail.look()
    assert (tail.lines, tail.warnings) == (["0", "1", "2"], [])


async def test_a_copy_is_found_while_the_log_itself_is_missing(follow, log):
    add(log, "0\n")
    tail = await follow(log.with_name("app.log*"))
    await tail.kill()
    copytruncate(log)
    add(log, "1\n")
    rename(log)
    log.unlink()
    await tail.look()
    assert (tail.lines, tail.warnings) == (["0", "1"], [])


def not_appending():
    """It goes on from where it was, even once the file is truncated."""
    position, inode = 0, None

    def write(log, text):
        nonlocal position, inode
        with OpenFile(str(log), log.stat().st_ino) as file:
            position, inode = position if file.identity == inode else 0, file.identity
        with log.open("r+b") as file:
            file.seek(position)
            position += file.write(text.encode())

    return write


@pytest.mark.parametrize("writer", [lambda: add, not_appending], ids=["appends", "seeks"])
@pytest.mark.parametrize("seed", [*range(6), 12, 28, 36, 111, 112, 382])
async def test_any_history_of_rotations_and_crashes(follow, log, seed, writer):
    dice, written, add = random.Random(seed), [], writer()
    log.touch()
    tail = await follow(log.parent / dice.choice(["app.log", "app.log*"]))
    checkpoint = deepcopy(tail.state), 0
    for _ in range(60):
        roll = dice.random()
        if roll < 0.4:
            lines = [f"{len(written) + n:>{dice.choice([1, 700])}}" for n in range(3)]
            add(log, "".join(f"{line}\n" for line in lines))
            written += lines
        elif roll < 0.65:
            dice.choice(ROTATIONS)(log)
        elif roll < 0.85:
            await tail.look()
            checkpoint = (deepcopy(tail.state), len(tail.sent)) if roll < 0.75 else checkpoint
        else:
            await tail.kill()
            tail.state = deepcopy(checkpoint[0])
            del tail.sent[checkpoint[1] :]
    await tail.look()
    assert (tail.lines, tail.warnings) == (written, [])


@pytest.mark.parametrize("rotate", ROTATIONS)
async def test_files_with_the_same_content_are_all_read(follow, log, rotate, monkeypatch):
    monkeypatch.setattr(rotation, "COPY_PATIENCE", -1)
    add(log, "same\n")
    tail = await follow()
    await tail.kill()
    for _ in range(3):
        rotate(log)
        add(log, "same\n")
    await tail.look()
    assert tail.lines == ["same"] * 4


@pytest.mark.parametrize("destroy", [os.unlink, lambda log: os.truncate(log, 0)])
async def test_what_cannot_be_found_is_a_gap(follow, log, destroy):
    add(log, "old\n")
    tail = await follow()
    await tail.kill()
    add(log, "lost\n")
    destroy(log)
    add(log, "new, and past the old offset\n")
    await tail.look()
    assert tail.lines == ["old", "new, and past the old offset"]
    [warning] = tail.warnings
    assert warning.startswith(f"gap: a:{log} was ")
    assert "when 4 bytes of it had been read" in warning


@pytest.mark.parametrize("rotate", ROTATIONS)
@pytest.mark.parametrize(("removed", "left"), [("[34]", "023"), ("2", "013")])
async def test_files_that_came_and_went_unseen_are_a_gap(follow, log, rotate, removed, left):
    add(log, "0\n")
    tail = await follow()
    rotate(log)
    await tail.look()
    await tail.kill()
    for line in "123":
        add(log, f"{line}\n")
        rotate(log)
    for path in log.parent.glob(f"app.log.{removed}*"):
        path.unlink()
    await tail.look()
    assert tail.lines == list(left)
    assert tail.warnings
    assert all(warning.startswith(f"gap: a:{log}") for warning in tail.warnings)


async def test_a_new_file_with_the_old_inode_and_content_is_read(follow, log):
    add(log, "same\n")
    tail = await follow()
    await tail.kill()
    log.unlink()
    add(log, "same\n")
    with OpenFile(str(log), log.stat().st_ino) as file:
        if not file.identity[1]:
            pytest.skip("this file system does not tell one use of an inode from the next")
    tail.state["files"][0]["identity"][0] = log.stat().st_ino
    os.utime(log, (1, 1))
    await tail.look()
    assert tail.lines == ["same", "same"]


@pytest.mark.parametrize("remove", [os.unlink, compress])
async def test_a_writer_may_linger_on_a_file_that_is_removed(follow, log, grace_passes, remove):
    with log.open("wb", 0) as writer:
        tail = await follow()
        rename(log)
        add(log, "new\n")
        await tail.look()
        writer.write(b"late\n")
        await tail.look()
        remove(f"{log}.1")
        writer.write(b"later\n")
        await tail.look()
    grace_passes()
    while any("gone" in position for position in tail.state["files"]):
        await tail.look()
    await tail.look()
    assert (tail.lines, tail.warnings) == (["new", "late", "later"], [])


@pytest.mark.parametrize("crash", [False, True])
async def test_lines_read_between_the_copy_and_the_truncation_are_kept(follow, log, crash):
    add(log, "1\n")
    tail = await follow()
    add(f"{log}.1", "")
    await tail.look()
    add(log, "2\n")
    shutil.copy(log, f"{log}.1")
    add(log, "not in the copy\n")
    await tail.look()
    if crash:
        await tail.kill()
    os.truncate(log, 0)
    add(log, "3\n")
    await tail.look()
    assert (tail.lines, tail.warnings) == (["1", "2", "not in the copy", "3"], [])


async def test_a_file_that_is_being_compressed_is_not_read_twice(follow, log):
    add(log, "1\n" * 999)
    tail = await follow(f"{log}*")
    rename(log)
    packed = gzip.compress(b"1\n" * 999)
    for end in (0, 5, len(packed) - 9, len(packed)):
        log.with_name("app.log.1.gz").write_bytes(packed[:end])
        await tail.look()
    os.unlink(f"{log}.1")
    await tail.look()
    assert (len(tail.lines), tail.warnings) == (999, [])


async def test_a_damaged_rotated_file_is_a_gap(follow, log, grace_passes):
    grace_passes()
    add(log, "1\n")
    tail = await follow()
    log.with_name("app.log.1.gz").write_bytes(gzip.compress(b"kept\n")[:-4])
    while not tail.warnings:
        await tail.look()
    assert tail.lines == ["1", "kept"]
    assert "app.log.1.gz is cut short or damaged" in tail.warnings[0]


async def test_a_disk_that_is_mounted_late_is_not_read_again(follow, log, tmp_path):
    add(log, "1\n")
    tail = await follow()
    await tail.kill()
    add(log, "2\n")
    log.parent.rename(tmp_path / "away")
    await tail.look()
    (tmp_path / "away").rename(log.parent)
    await tail.look()
    assert tail.lines == ["1", "2"]


@pytest.mark.parametrize(("path", "history"), [("app.log", []), ("app.log*", ["older", "old"])])
async def test_earlier_files_are_read_only_if_the_path_names_them(follow, log, path, history):
    for line in ("older", "old"):
        add(log, f"{line}\n")
        rename(log)
    add(log, "1\n")
    tail = await follow(log.parent / path)
    compress(f"{log}.2")
    rename(log)
    add(log, "2\n")
    await tail.kill()
    tail.state, tail.sent = {}, []  # there was no checkpoint yet
    await tail.look()
    assert (tail.lines, tail.warnings) == ([*history, "1", "2"], [])


async def test_state_and_open_files_do_not_grow(follow, log, grace_passes):
    grace_passes()
    log.touch()
    tail = await follow()
    before = len(os.listdir("/dev/fd"))
    for number in range(60):
        add(log, f"{number}\n")
        ROTATIONS[number % 4](log)
        for old in log.parent.glob("app.log.4*"):
            old.unlink()
        await tail.look()
    assert (tail.lines, tail.warnings) == ([*map(str, range(60))], [])
    assert len(tail.state["files"]) <= 5
    assert len(os.listdir("/dev/fd")) <= before + 4


async def test_more_logs_than_it_holds_open(follow, log, monkeypatch):
    monkeypatch.setattr(open_handles, "MAX_HELD", 2)
    for name in "abcd":
        add(log.with_name(f"{name}.log"), "same\n")
    tail = await follow(log.parent / "*.log")
    assert tail.lines == ["same"] * 4
    assert sorted(tail.partitions) == [str(log.with_name(f"{name}.log")) for name in "abcd"]


async def test_resumed_without_follow_it_sends_the_rest_and_ends(follow, log):
    add(log, "1\n")
    tail = await follow()
    await tail.kill()
    add(log, "2\n")
    rename(log)
    add(log, "3")
    tail.options["follow"] = False
    await tail.look()
    assert (tail.task.done(), tail.lines) == (True, ["1", "2", "3"])


@pytest.mark.parametrize("rotate", ROTATIONS)
async def test_files_that_came_and_went_while_it_was_held_up_are_a_gap(follow, log, rotate):
    add(log, "0\n")
    tail = await follow()
    for line in "123":  # without an await, so it cannot look
        rotate(log)
        add(log, f"{line}\n")
    for path in log.parent.glob("app.log.[23]*"):
        path.unlink()
    await tail.look()
    assert tail.lines == ["0", "2", "3"]
    assert [warning[:4] for warning in tail.warnings] == ["gap:"]


@pytest.mark.parametrize("path", ["app.log", "app.log*"])
async def test_a_copy_over_an_empty_rotated_file(follow, log, monkeypatch, path):
    monkeypatch.setattr(rotation, "COPY_PATIENCE", -1)
    add(f"{log}.old", "")
    add(log, "0\n")
    tail = await follow(log.parent / path)
    await tail.kill()
    add(log, "1\n")
    shutil.copy(log, f"{log}.old")
    os.truncate(log, 0)
    await tail.look()
    assert (tail.lines, tail.warnings) == (["0", "1"], [])


async def test_files_written_under_their_dates_are_read_in_order(follow, log, monkeypatch):
    monkeypatch.setattr(open_handles, "_BLOCK", 2)
    for day in "12":
        add(log.with_name(f"app-2026-03-0{day}.log"), f"{day}\n" * 40)
    tail = await follow(log.with_name("app-*.log"))
    assert tail.lines == ["1"] * 40 + ["2"] * 40


async def test_old_files_make_way_for_the_latest_to_be_held_open(follow, log, monkeypatch):
    monkeypatch.setattr(open_handles, "MAX_HELD", 2)
    tail = await follow(log.with_name("app-*.log"))
    for day in (1, 2, 3):
        add(latest := log.with_name(f"app-2026-03-0{day}.log"), f"{day}\n")
        os.utime(latest, (day, day))
        await tail.look()
    with latest.open("ab", 0) as writer:
        latest.unlink()
        writer.write(b"4\n")
    await tail.look()
    assert tail.lines == ["1", "2", "3", "4"]


async def test_the_copy_of_a_dated_file_is_found_without_a_search(follow, log, monkeypatch):
    days = [log.with_name(f"app.log-202603{day:02}") for day in range(1, 31)]
    for path in (*days, log):
        add(path, f"{path.name}\n")
    tail = await follow(f"{log}*")
    await tail.kill()
    for path in days:
        compress(path)
    opened, open_entry = [], Entry.open
    monkeypatch.setattr(Entry, "open", lambda entry: opened.append(entry) or open_entry(entry))
    for age, path in enumerate(reversed(days)):
        os.utime(f"{path}.gz", (age, age))
    await tail.look()
    assert (len(tail.lines), tail.warnings) == (31, [])
    assert len(opened) < 4 * len(days)


async def test_nothing_is_kept_of_a_log_that_is_gone(follow, log, grace_passes):
    grace_passes()
    add(log, "1\n")
    add(other := log.with_name("other.log"), "2\n")
    tail = await follow(log.with_name("*.log"))
    other.unlink()
    while len(tail.state["files"]) > 1:
        await tail.look()
    assert [*tail.state["habits"]] == [str(log)]


@pytest.mark.parametrize("older", ["app.log.2.xz", "app.2.log"])
async def test_what_the_first_release_kept_no_track_of_is_not_read_again(follow, log, older):
    add(log, "1\n")
    tail = await follow()
    await tail.kill()
    del tail.state["files"][0]["sum"]
    log.with_name(older).write_bytes(lzma.compress(b"0\n") if "xz" in older else b"0\n")
    os.utime(log.with_name(older), (1, 1))
    add(log, "2\n")
    compress(log.rename(f"{log}.1"), "xz")
    add(log, "3\n")
    await tail.look()
    assert (tail.lines, tail.warnings) == (["1", "2", "3"], [])


@pytest.mark.parametrize(
    "names", [["3", "2", "1"], ["1", "2", "3"], [f"2026030{n}" for n in "123"]]
)
async def test_names_put_files_in_order_when_their_times_do_not(follow, log, names):
    add(log, "0\n")
    tail = await follow()
    await tail.kill()
    log.rename(f"{log}.{names[0]}")
    write(log.with_name(f"app.log.{names[1]}"), "1\n", mtime=2)
    write(log.with_name(f"app.log.{names[2]}"), "2\n", mtime=1)
    await tail.look()
    assert tail.lines == ["0", "1", "2"]


async def test_the_last_line_of_a_past_day_is_sent(follow, log, grace_passes):
    grace_passes()
    write(log.with_name("app-2026-03-01.log"), "1")
    tail = await follow(log.with_name("app-*.log"))
    assert tail.lines == []
    write(log.with_name("app-2026-03-02.log"), "2\n")
    await tail.until(lambda: len(tail.sent) == 2)
    assert sorted(tail.lines) == ["1", "2"]


@pytest.mark.parametrize("pack", [lambda _: None, compress])
async def test_a_copy_that_is_only_kept_is_not_read(follow, log, monkeypatch, meanwhile, pack):
    monkeypatch.setattr(rotation, "COPY_PATIENCE", -1)
    add(log, "1\n2\n")
    tail = await follow()
    await meanwhile(tail)
    pack(shutil.copy(log, f"{log}.old"))
    add(log, "3\n")
    await tail.look()
    log.rename(f"{log}.1")
    add(log, "4\n")
    await tail.look()
    assert (tail.lines, tail.warnings) == (list("1234"), [])


async def test_a_copy_is_found_however_late_the_truncation(follow, log, monkeypatch):
    monkeypatch.setattr(rotation, "COPY_PATIENCE", -1)
    add(log, "1\n2\n")
    tail = await follow()
    shutil.copy(log, f"{log}.old")
    await tail.look()
    await tail.kill()
    add(log, "3\n")
    shutil.copy(log, f"{log}.old")
    log.write_text("4\n")
    await tail.look()
    assert (tail.lines, tail.warnings) == (list("1234"), [])


async def test_a_log_that_left_while_the_task_was_held_up_is_a_gap(follow, log, monkeypatch):
    monkeypatch.setattr(rotation, "HELD_UP", 0)
    add(log, "0\n")
    tail = await follow()
    for line in "12":
        log.rename(log.parent.with_name(line))
        add(log, f"{line}\n")
    await tail.look()
    [warning] = tail.warnings
    assert tail.lines == ["0", "2"]
    assert warning.startswith(f"gap: a:{log} was removed or moved away while")


async def test_files_that_begin_with_long_holes_are_told_apart(follow, log, meanwhile):
    lines = [f"{number:02000}" for number in range(5)]
    with log.open("wb", 0) as writer:
        tail = await follow()
        for number, line in enumerate(lines):
            writer.write(f"{line}\n".encode())
            if number < 2:
                await tail.look()
                await meanwhile(tail)
            if number < 4:
                copytruncate_and_compress(log)
    await tail.look()
    assert (tail.lines, tail.warnings) == (lines, [])


@pytest.mark.parametrize("rotate", [rename, copytruncate])
@pytest.mark.parametrize("format", ["lines", "bytes"])
async def test_a_file_that_is_being_shredded_is_not_read(follow, log, monkeypatch, rotate, format):
    add(log, "1\n")
    tail = await follow(format=format)
    add(log, "2\n")
    rotate(log)
    plain = Path(f"{log}.1")
    Path(f"{plain}.gz").write_bytes(gzip.compress(plain.read_bytes()))
    add(log, "3\n")
    for seed in range(2):
        plain.write_bytes(random.Random(seed).randbytes(4096))
        await tail.look()
    sent = tail.lines if format == "lines" else b"".join(tail.sent).decode().split()
    assert (sent, tail.warnings) == (list("123"), [])
    monkeypatch.setattr(rotation, "COPY_PATIENCE", 0)
    await tail.look()
    [warning] = tail.warnings
    assert warning.startswith(f"gap: a:{plain} holds random bytes")


@pytest.fixture(params=[3600, -3600], ids=["ahead", "behind"])
def wrong_clock(request, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + request.param)


async def test_a_wrong_clock_neither_cuts_nor_holds_a_line(follow, log, wrong_clock, grace_passes):
    add(log, "be")
    tail = await follow()
    with log.open("a") as writer:
        rename(log)
        await tail.look()
        writer.write("gun\nlast")
    await tail.look()
    assert tail.lines == ["begun"]
    grace_passes()
    await tail.until(lambda: len(tail.lines) == 2)
    assert (tail.lines, tail.warnings) == (["begun", "last"], [])


async def test_a_wrong_clock_does_not_make_a_copy_a_new_file(follow, log, wrong_clock):
    add(log, "one\n")
    tail = await follow()
    shutil.copy(log, f"{log}.1")
    await tail.look()
    os.truncate(log, 0)
    add(log, "and two\n")
    await tail.look()
    assert (tail.lines, tail.warnings) == (["one", "and two"], [])


async def test_time_in_which_it_is_held_up_is_not_quiet(follow, log, monkeypatch):
    monkeypatch.setattr(follower, "GRACE", 5)
    tail = await follow()
    emit, real = tail.emit, time.monotonic

    async def emit_slowly(batch):
        tail.emit = emit
        add(f"{log}.1", "gun\n")
        monkeypatch.setattr(rotation, "time", Mock(monotonic=lambda: real() + 6))
        await emit(batch)

    add(log, "zero\n")
    await tail.look()
    await tail.kill()
    tail.emit = emit_slowly
    add(log, "one\nbe")
    rename(log)
    await tail.look()
    assert tail.lines == ["zero", "one", "begun"]
