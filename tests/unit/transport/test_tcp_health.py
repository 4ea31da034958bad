from streamgrid.transport.net.tcp_health import TcpCounters, TcpMonitor

FLOOR, POLL = 0.1, 0.1


class Socket:
    def __init__(self, round_trip=FLOOR):
        self.now = 0.0
        self.counters = TcpCounters(round_trip, 10, 0, 0, 0, 0.0, False, False)
        self.monitor = TcpMonitor(self.counters)

    def run(self, seconds, round_trip=FLOOR, *, lost=0, cramped=0.0, **state):
        """Sends 100 packets between two polls, and loses `lost` of the last hundred."""
        for left in reversed(range(round(seconds / POLL))):
            before, self.now = self.counters, self.now + POLL
            self.counters = before._replace(
                round_trip=round_trip,
                packets=before.packets + 100,
                retransmitted=before.retransmitted + (0 if left else lost),
                cramped_for=before.cramped_for + cramped * POLL,
                **state,
            )
            self.monitor.observe(self.counters, self.now)
        return self.monitor


def test_loss_with_no_queue_calls_for_bbr_until_it_has_long_ceased():
    sock = Socket()
    for _ in range(3):
        assert sock.run(1, lost=1).wants_bbr
    assert sock.run(20).lossy
    assert not sock.run(20).wants_bbr


def test_a_single_stray_loss_is_soon_forgotten():
    sock = Socket()
    sock.run(1, lost=1)
    assert not sock.run(5).lossy


def test_loss_at_a_full_queue_is_congestion():
    sock = Socket()
    for _ in range(5):
        assert not sock.run(1, 2 * FLOOR, lost=1).wants_bbr


def test_a_burst_of_losses_is_a_short_queue_that_overflowed():
    assert not Socket().run(1, lost=20).wants_bbr


def test_a_timeout_is_an_outage_and_not_noise():
    assert not Socket().run(1, lost=1, timed_out=True).wants_bbr


def test_a_suspicion_is_dropped_once_the_floor_turns_out_to_have_been_a_rivals_queue():
    sock = Socket(2 * FLOOR)
    assert sock.run(0.5, 2 * FLOOR, lost=1).lossy
    assert not sock.run(0.1, 1.5 * FLOOR).lossy


def test_a_long_link_that_cubic_leaves_idle_gets_bbr_for_a_moment_once_a_minute():
    sock = Socket()
    wanted = [sock.run(POLL, unsent=10**5).wants_bbr for _ in range(600)]
    assert 15 <= sum(wanted) <= 25
    assert sock.run(3.5, unsent=10**5).wants_bbr


def test_data_that_waits_behind_a_queue_or_a_slow_start_does_not_call_for_bbr():
    assert not Socket().run(1.5, 2 * FLOOR, unsent=10**5).wants_bbr
    assert not Socket().run(1.5, unsent=10**5, in_slow_start=True).wants_bbr


def test_a_send_buffer_is_too_small_only_if_it_holds_back_much_of_the_time():
    assert not Socket().run(5, cramped=0.1).cramped
    assert Socket().run(1, cramped=0.7).cramped


def test_a_lossy_link_keeps_bbr_while_its_queue_is_far_from_full():
    sock = Socket()
    sock.run(0.5, lost=1)
    sock.run(1, 2 * FLOOR)
    for _ in range(10):
        assert sock.run(1, 1.3 * FLOOR, lost=1).wants_bbr


def test_a_link_that_was_never_lossy_gets_no_bbr_for_loss_at_a_shorter_queue():
    sock = Socket()
    sock.run(1, 2 * FLOOR)
    assert not sock.run(1, 1.3 * FLOOR, lost=1).wants_bbr


def test_a_spell_of_heavy_loss_is_forgotten_within_seconds():
    sock = Socket()
    for _ in range(20):
        sock.run(POLL, 2 * FLOOR, lost=15)
    assert sock.monitor.loss > 0.1
    assert sock.run(4).loss < 0.03
