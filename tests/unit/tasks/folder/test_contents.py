"""What travels of a file, and that none is published torn."""

import errno
import os
from hashlib import sha256
from random import Random

import msgspec
import pytest

from streamgrid.runner.context import batch_framing
from streamgrid.tasks.folder import compression, delta
from streamgrid.tasks.folder.compression import LevelControl, Packer, Unpacker
from streamgrid.tasks.folder.source import sender, wants
from tests.testbed.conversation import Conversation, converse
from tests.testbed.trees import contents, make, snapshot

SIZE = 4 * 2**20
NOISE = Random(0).randbytes(SIZE)
DIGITS = b"".join(b"%d,%d\n" % (n, n * n % 9973) for n in range(SIZE // 10))[:SIZE]
KINDS = {"noise": NOISE, "digits": DIGITS, "utf-16": DIGITS[: SIZE // 2].decode().encode("utf-16")}
EDITS = {
    "insertion": lambda data: data[:1_000_001] + b"inserted" + data[1_000_001:],
    "deletion": lambda data: data[:1_000_001] + data[2_500_000:],
    "overwrite": lambda data: data[:1_000_001] + b"over" + data[1_000_005:],
    "move": lambda data: data[3_000_001:] + data[:3_000_001],
    "append": lambda data: data + b"more",
}


def reader(data):
    return lambda length, offset: data[offset : offset + length]


def signature_of(data):
    signing = delta.sign(reader(data), len(data))
    try:
        while True:
            next(signing)
    except StopIteration as end:
        return end.value


def part_size(folder):
    return sum(each.stat().st_size for each in folder.glob(".streamgrid-*.part"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("edit", EDITS)
def test_only_the_blocks_around_an_edit_are_new(kind, edit):
    old, new = KINDS[kind], EDITS[edit](KINDS[kind])
    pieces = [*delta.matches(reader(new), 0, signature := signature_of(old))]
    assert b"".join(data if at is None else old[at : at + len(data)] for data, at in pieces) == new
    assert sum(len(data) for data, at in pieces if at is None) <= 4 * signature.block


def test_old_blocks_are_found_soon_after_much_that_is_new():
    new = Random(1).randbytes(SIZE + 1) + NOISE
    pieces = delta.matches(reader(new), 0, signature_of(NOISE))
    assert sum(len(data) for data, at in pieces if at is None) < 1.1 * SIZE


def test_an_insertion_costs_a_small_part_of_the_file(source, copy):
    converse(make(source, {"big": NOISE}), copy)
    (source / "big").write_bytes(EDITS["insertion"](NOISE))
    assert converse(source, copy).tally.transferred < SIZE / 100
    assert snapshot(copy) == snapshot(source)


def test_a_false_match_is_caught_by_the_hash_and_the_file_is_sent_whole(source, copy, monkeypatch):
    converse(make(source, {"big": NOISE}), copy)
    (source / "big").write_bytes(NOISE[::-1])
    monkeypatch.setattr(delta, "block_hash", lambda *_: 1)
    assert not converse(source, copy).problems
    assert snapshot(copy) == snapshot(source)


def test_holes_stay_holes_and_do_not_travel(source, copy):
    with (make(source, {}) / "disk").open("wb") as file:
        for offset in 5_000_000, 30_000_000:
            os.pwrite(file.fileno(), b"data", offset)
        file.truncate(50_000_000)
    assert converse(source, copy).tally.transferred < 10_000
    assert (copy / "disk").stat().st_blocks <= (source / "disk").stat().st_blocks
    assert snapshot(copy) == snapshot(source)


@pytest.mark.parametrize("damage", [b"", bytes(1000)])
def test_the_next_run_goes_on_from_within_the_file(source, copy, damage):
    with Conversation(make(source, {"big": NOISE}), copy) as first:
        first.until(lambda: part_size(copy) > 0.7 * SIZE)
    (part,) = copy.iterdir()
    assert part.name.startswith(".")
    assert part.stat().st_mode & 0o77 == 0
    with part.open("ab") as file:
        file.write(damage)
    assert converse(source, copy).tally.transferred < 0.32 * SIZE
    assert snapshot(copy) == snapshot(source)


def test_what_is_left_of_a_file_that_the_source_no_longer_has_is_cleared(source, copy):
    with Conversation(make(source, {"big": NOISE}), copy) as first:
        first.until(lambda: part_size(copy))
    (source / "big").unlink()
    converse(source, copy)
    assert contents(copy) == {}


def test_another_sync_s_unfinished_files_are_not_sent_on(source, copy, tmp_path):
    with Conversation(make(source, {"big": NOISE}), copy) as first:
        first.until(lambda: part_size(copy))
        converse(copy, tmp_path / "third")
    assert contents(tmp_path / "third") == {}


def test_a_file_that_changes_while_it_is_read_is_sent_again(source, copy):
    with Conversation(make(source, {"big": NOISE}), copy) as conversation:
        conversation.until(lambda: part_size(copy))
        before = (source / "big").stat()
        (source / "big").write_bytes(NOISE[::-1])
        os.utime(source / "big", ns=(before.st_atime_ns, before.st_mtime_ns))
        conversation.until(lambda: (copy / "big").exists())
        assert (copy / "big").read_bytes() == NOISE[::-1]
        assert not conversation.finish().problems


def test_a_file_that_never_stops_changing_is_named(source, copy, monkeypatch):
    monkeypatch.setattr(wants, "_PAUSES", (0, 0))
    pread = os.pread

    def read_while_written(file, length, offset):
        if os.path.samestat(os.fstat(file), (source / "log").stat()):
            with (source / "log").open("ab") as log:
                log.write(b"more")
        return pread(file, length, offset)

    monkeypatch.setattr(os, "pread", read_while_written)
    done = converse(make(source, {"log": b"line", "other": b"fine"}), copy)
    assert done.problems == ['"log" keeps changing, so it was not sent']
    assert contents(copy) == {"other": b"fine"}


def test_a_file_that_vanishes_is_named_and_the_rest_go_on(source, copy):
    with Conversation(make(source, {"a": b"1", "b": b"2"}), copy) as conversation:
        conversation.until(lambda: conversation.tally.wanted)
        (source / "a").unlink()
        assert conversation.finish().problems == ['"a" has vanished']
    assert contents(copy) == {"b": b"2"}


def test_a_write_that_found_the_disk_full_goes_on_where_it_was(source, copy, monkeypatch):
    pwrite, calls = os.pwrite, []

    def now_and_then_full(file, data, offset):
        calls.append(offset)
        if len(calls) % 5 == 0:
            raise OSError(errno.ENOSPC, "full")
        return pwrite(file, data[:100_000], offset)

    monkeypatch.setattr(os, "pwrite", now_and_then_full)
    with Conversation(make(source, {"big": NOISE}), copy) as conversation:
        while not conversation.sender.is_done:
            try:
                conversation.finish()
            except OSError as error:
                assert error.errno == errno.ENOSPC  # noqa: PT017
    assert conversation.tally.transferred < 1.01 * SIZE
    assert snapshot(copy) == snapshot(source)


def test_a_file_published_just_before_a_crash_gets_its_receipt_from_the_next_run(source, copy):
    def crash(_):
        raise KeyboardInterrupt

    make(source, {"in": {"a": b"data"}, "link": "in"})
    with pytest.raises(KeyboardInterrupt):
        converse(source, copy, has_receipts=True, on_receipts=crash)
    assert (copy / "in/a").exists()
    (receipt,) = converse(source, copy, has_receipts=True).receipts
    assert (receipt.path, receipt.size, receipt.sha256) == (b"in/a", 4, sha256(b"data").digest())
    assert snapshot(copy) == snapshot(source)
    assert not converse(source, copy, has_receipts=True).receipts


def test_the_sender_waits_while_too_many_files_have_yet_to_be_stored(source, copy, monkeypatch):
    monkeypatch.setattr(sender, "_MOST_IN_FLIGHT", 3)
    make(source, files := {str(number): b"" for number in range(10)})
    with Conversation(source, copy) as conversation:
        conversation.until(lambda: conversation.tally.sent)
        assert conversation.tally.sent == 3
        conversation.finish()
    assert contents(copy) == files


@pytest.mark.parametrize("level", [0, 3])
def test_a_batch_that_the_channel_cuts_into_pieces_is_put_together(level):
    packer, unpacker = Packer(), Unpacker(msgspec.msgpack.Decoder(list[bytes]), "a test")
    batches = [packer.pack([message], level) for message in (b"first", NOISE, b"last")]
    pieces = [bytes(frame.payload) for each in batches for frame in batch_framing.pack(each)]
    assert len(pieces) > len(batches)
    assert [each for piece in pieces for each in unpacker.unpack(piece)] == [
        b"first",
        NOISE,
        b"last",
    ]


@pytest.mark.parametrize(
    ("link_rate", "receiver_load", "level"),
    [(1e6, 0.1, 9), (12e6, 0.1, 6), (2e9, 0.1, 0), (1e6, 0.95, 3)],
)
def test_compression_takes_the_time_that_the_link_leaves(
    link_rate, receiver_load, level, monkeypatch
):
    speeds, now = {0: 1e10, 1: 400e6, 3: 200e6, 6: 80e6, 9: 30e6}, 1.0
    monkeypatch.setattr(compression.time, "monotonic", lambda: now)
    control, levels = LevelControl(), []
    control.receiver_load = receiver_load
    while now < 10:
        size = 2**18 / (3 if control.level else 1)
        packing = 2**18 / speeds[control.level] + 1e-4
        control.note_batch(size, packing)
        now += packing + (waiting := max(size / link_rate - packing, 0))
        control.note_wait(waiting)
        levels.append(control.level)
    assert set(levels[-len(levels) // 4 :]) == {level}
