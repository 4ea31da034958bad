import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgrid.errors import ProtocolError
from streamgrid.transport.multipath import stream
from streamgrid.transport.multipath.stream import INITIAL_CREDIT, Piece, ReceiveStream, SendStream

DATA = bytes(range(200))
sizes = st.integers(1, 60)


def piece_of(start, stop):
    return Piece(start, DATA[start:stop])


def sender_of(*writes):
    sender = SendStream()
    for data in writes:
        sender.write(data)
    return sender


def lost_in(sender):
    pieces = []
    while sender.has_lost:
        pieces.append(sender.cut_lost(len(DATA)))
    return [(piece.start, piece.stop) for piece in pieces]


@given(st.lists(st.tuples(st.integers(0, len(DATA) - 1), sizes)))
def test_any_order_overlap_and_repetition_gives_each_byte_once_and_without_delay(spans):
    receiver, taken, seen = ReceiveStream(), b"", set()
    for start, size in [*spans, (0, len(DATA))]:
        piece = piece_of(start, start + size)
        taken += b"".join(receiver.receive(piece))
        seen.update(range(piece.start, piece.stop))
        first_gap = min(set(range(len(DATA) + 1)) - seen)
        assert taken == DATA[:first_gap]
        assert (receiver.arrived, receiver.held) == (first_gap, len(seen) - first_gap)


@given(st.lists(st.binary(max_size=50)), st.randoms())
def test_what_is_written_arrives_though_pieces_are_lost_and_given_up_too_soon(writes, dice):
    sender, receiver, flying, taken = sender_of(*writes), ReceiveStream(), [], b""
    mishaps = [dice.choice(["lost", "late", None]) for _ in range(30)]
    while flying or sender.has_new or sender.has_lost:
        if (sender.has_new or sender.has_lost) and (not flying or dice.random() < 0.5):
            cut, size = sender.cut_lost if sender.has_lost else sender.cut_new, dice.randint(1, 40)
            flying.append(cut(size))
            assert 0 < len(flying[-1].data) <= size
            continue
        piece = flying.pop(dice.randrange(len(flying)))
        if mishap := mishaps and mishaps.pop():
            sender.requeue(piece)
        if mishap != "lost":
            taken += b"".join(receiver.receive(piece))
            sender.withdraw(piece)
            sender.acknowledge(receiver.arrived, receiver.limit)
    assert taken == b"".join(writes)


def test_a_sender_stops_at_its_credit_and_a_late_receipt_takes_none_back():
    sender = sender_of(bytes(INITIAL_CREDIT + 100))
    assert sender.cut_new(2 * INITIAL_CREDIT).stop == INITIAL_CREDIT
    assert not sender.has_new
    sender.acknowledge(10, INITIAL_CREDIT + 30)
    sender.acknowledge(5, INITIAL_CREDIT)
    assert sender.cut_new(1000).stop == INITIAL_CREDIT + 30
    assert (sender.has_new, sender.backlog) == (False, 70)


@pytest.mark.parametrize("start", [0, INITIAL_CREDIT - 1, 2**63])
def test_a_receiver_refuses_a_byte_beyond_its_credit(start):
    receiver = ReceiveStream()
    with pytest.raises(ProtocolError, match="credit"):
        receiver.receive(Piece(start, bytes(max(1, INITIAL_CREDIT + 1 - start))))
    assert receiver.receive(Piece(INITIAL_CREDIT - 1, b"a")) == []


def test_a_receipt_for_what_was_never_sent_is_refused():
    sender = sender_of(DATA)
    sender.cut_new(10)
    with pytest.raises(ProtocolError, match="byte 11 acknowledged, of 10 sent"):
        sender.acknowledge(11, INITIAL_CREDIT)


def test_the_earliest_bytes_go_again_first_unless_they_have_arrived():
    sender = sender_of(DATA)
    pieces = [sender.cut_new(10) for _ in range(5)]
    for piece in reversed(pieces):
        sender.requeue(piece)
    sender.acknowledge(15, INITIAL_CREDIT)
    sender.withdraw(pieces[3])
    sender.requeue(pieces[0])
    assert lost_in(sender) == [(10, 20), (20, 30), (40, 50)]


def test_a_part_that_arrives_does_not_withdraw_the_whole():
    sender = sender_of(DATA)
    sender.requeue(sender.cut_new(10))
    sender.withdraw(piece_of(0, 5))
    sender.withdraw(piece_of(7, 10))
    assert lost_in(sender) == [(0, 10)]


def test_a_large_buffer_is_not_copied_at_either_end():
    large = bytes(INITIAL_CREDIT // 2)
    sender, receiver = sender_of(b"before", large, b"after"), ReceiveStream()
    pieces = [sender.cut_new(INITIAL_CREDIT) for _ in range(3)]
    assert receiver.receive(pieces[1]) == []
    assert receiver.receive(pieces[0])[1] is large


def test_one_new_byte_does_not_keep_the_rest_of_its_piece_in_memory():
    receiver, size = ReceiveStream(), 2**17
    tracemalloc.start()
    try:
        for start in range(1, 100):
            receiver.receive(Piece(start, bytes(size)))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used < 2 * receiver.held < 3 * size


def test_only_so_many_pieces_are_held_but_the_one_that_they_wait_for_is_taken(monkeypatch):
    monkeypatch.setattr(stream, "_MAX_HELD_PIECES", 3)
    receiver = ReceiveStream()
    for start in (1, 2, 3):
        receiver.receive(piece_of(start, start + 1))
    with pytest.raises(ProtocolError, match="too many pieces"):
        receiver.receive(piece_of(4, 5))
    assert b"".join(receiver.receive(piece_of(0, 1))) == DATA[:4]
