"""How far event time has come, by lineages and their partitions."""

import math

import pytest

from streamgrid.records.batch import Values
from streamgrid.records.partitioning import Partitioner
from streamgrid.records.timestamps import SECOND
from streamgrid.records.windowing.watermarks import (
    PATIENCE,
    Expected,
    Live,
    Switch,
    Tick,
    Watermark,
    merge_watermarks,
)

NOW = 1.8e9


def test_only_its_own_ticks_make_a_lineage_idle():
    watermark = Watermark("job", 2, 0, 1.0, {})

    def tick(lineage, times, sent_at=math.inf):
        for _ in range(times):
            watermark.hear(Tick(lineage, 0.1, sent_at), 0, lambda: 90 * SECOND)
        return watermark.time / SECOND

    watermark.advance(0, [70 * SECOND], NOW)
    watermark.advance(1, [20 * SECOND], NOW)
    assert tick(1, 5) == 20
    assert tick(1, 10) == 70  # it keeps up with the active one
    assert tick(0, 15, sent_at=81) == 70
    assert tick(1, 2) == 80  # but none passes its source's clock
    assert tick(0, 1) == 90


def test_ticks_that_were_held_up_do_not_catch_up_with_the_others():
    watermark = Watermark("job", 2, 0, 1.0, {})
    watermark.advance(0, [70 * SECOND], NOW)
    watermark.advance(1, [20 * SECOND], NOW)
    for _ in range(50):
        watermark.hear(Tick(1, 0.1, sent_at=995), 1000, lambda: 0)
    assert watermark.time == 20 * SECOND
    watermark.hear(Tick(1, 0.1, sent_at=1000), 1000, lambda: 0)
    assert watermark.time == 70 * SECOND


def test_a_lineage_that_ended_says_nothing_of_one_in_a_resumed_job():
    before = Watermark("old", 2, 0, None, saved := {})
    before.hear(Tick(0, math.inf), 0, lambda: 0)
    before.advance(1, [5], NOW)
    after = Watermark("new", 2, 0, None, saved)
    after.hear(Tick(1, math.inf), 0, lambda: 0)
    assert after.time == 5


@pytest.mark.parametrize("edited", [0, 50])
def test_a_mark_keeps_the_lateness_with_which_it_was_reached(edited):
    Watermark("first", 1, 10, None, saved := {}).advance(0, [100], NOW)
    for job in ("second", "third"):
        watermark = Watermark(job, 1, edited, None, saved)
        assert (watermark.time, watermark.lateness_at(90)) == (90, 10)
    watermark.advance(0, [200], NOW)
    assert watermark.time + watermark.lateness_at(watermark.time) == 200


class Source:
    """One lineage, in seconds. Each step is heard by a watermark made anew from what was saved."""

    def __init__(self, lateness=0, idle_timeout=None):
        self._arguments = "job", 1, lateness, idle_timeout, {}

    @property
    def time(self):
        return Watermark(*self._arguments).time / SECOND

    def say(self, source_event):
        Watermark(*self._arguments).hear(Tick(0, 0.0, source_event=source_event), 0, float)

    def send(self, partition, *times):
        self.say(Switch(partition))
        Watermark(*self._arguments).advance(0, [round(each * SECOND) for each in times], NOW)

    def wait(self, seconds):
        for _ in range(round(seconds * 2)):
            Watermark(*self._arguments).hear(Tick(0, 0.5, math.inf), 0, lambda: 999 * SECOND)


def test_without_lateness_only_a_live_lineage_closes_windows():
    source = Source(lateness=None)
    source.send("", 50)
    source.wait(60)
    assert source.time == -math.inf
    source.say(Live())
    assert source.time == 50


@pytest.mark.parametrize("idle_timeout", [None, 1])
def test_a_partition_that_is_behind_is_waited_for_until_it_ends(idle_timeout):
    source = Source(idle_timeout=idle_timeout)
    source.say(Expected({"a": True, "b": True}))
    source.send("a", 10, 90)
    source.wait(100)
    assert source.time == -math.inf
    source.send("b", 20)
    assert source.time == 20
    source.say(Expected({}, ended=["b"]))
    assert source.time == 90


def test_an_empty_partition_is_waited_for_only_a_while():
    source = Source()
    source.say(Expected({"busy": False, "empty": False}))
    source.send("busy", 10)
    source.wait(PATIENCE - 1)
    source.send("busy", 20)
    assert source.time == -math.inf
    source.wait(2)
    assert source.time == 10
    source.wait(PATIENCE)
    assert source.time == 20


def test_a_flood_after_a_long_silence_is_waited_for_in_every_partition():
    source = Source()
    source.say(Expected({"a": False, "b": False}))
    source.send("a", 1)
    source.wait(100)
    source.send("a", 2, 500)
    source.wait(1)
    assert source.time == 1


def test_a_source_that_starts_again_names_its_partitions_anew():
    source = Source()
    source.say(Expected({"a": True, "b": True}))
    source.send("a", 30)
    source.say(Expected({"a": True}))
    assert source.time == 30


def test_a_source_whose_clock_is_ahead_closes_windows_as_their_time_comes():
    source = Source()
    source.send("", 5, *[NOW + 3600] * 99)
    assert source.time == 5
    source.send("", NOW + 3600)
    assert source.time == NOW


def test_times_ahead_of_the_clock_do_not_cut_a_backlog_short():
    source = Source()
    source.say(Expected({"a": True}))
    source.send("a", 5, *[7e9] * 500)
    assert source.time == 5


def rescaled(*saved):
    merged = merge_watermarks(saved, ["user"])
    return Watermark("later job", 1, 0, None, merged), merged


def at(seconds):
    return {"time": seconds * SECOND, "lateness": 0}


USERS = Values([{"user": user} for user in range(20)])


def marks_of(watermark):
    marks = watermark.floored([watermark.time] * len(USERS), lambda: USERS)
    return [mark / SECOND for mark in marks]


def owners_among(count):
    return [Partitioner(["user"], count).index_of(user) for user in range(len(USERS))]


def test_after_a_rescale_each_key_keeps_the_watermark_of_its_old_instance():
    watermark, saved = rescaled(at(10), at(50))
    assert watermark.time == 10 * SECOND
    assert marks_of(watermark) == [(10, 50)[owner] for owner in owners_among(2)]
    watermark.advance(0, [30 * SECOND], NOW)
    assert marks_of(watermark) == [(30, 50)[owner] for owner in owners_among(2)]
    watermark.advance(0, [60 * SECOND], NOW)
    assert (marks_of(watermark), "floors" in saved) == ([60] * len(USERS), False)


def test_floors_outlast_a_second_rescale():
    _, first = rescaled(at(10), at(50))
    watermark, _ = rescaled(first, first | at(20), first | at(70))
    owners = zip(owners_among(2), owners_among(3), strict=True)
    assert marks_of(watermark) == [max((10, 50)[one], (10, 20, 70)[two]) for one, two in owners]


def test_instances_that_had_come_equally_far_leave_no_floors():
    assert "floors" not in rescaled(at(10), at(10))[1]
