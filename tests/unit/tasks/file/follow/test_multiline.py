"""Events of several lines, in a log that grows and is rotated."""

import pytest

from streamgrid.records.formats.options import Multiline
from tests.unit.tasks.file.follow.logs import ROTATIONS, add

PATIENT, HASTY = Multiline(r"^\d", 100), Multiline(r"^\d", 0.001)


async def test_an_event_waits_for_the_next_even_across_a_restart(follow, log, meanwhile):
    add(log, "1 a\n b\n")
    tail = await follow(multiline=PATIENT)
    await meanwhile(tail)
    add(log, " c\n2 d\n")
    await tail.look()
    assert tail.lines == ["1 a\n b\n c"]


async def test_a_quiet_log_gives_up_its_last_event_but_not_in_the_middle_of_a_line(follow, log):
    add(log, "1 a\n b")
    tail = await follow(multiline=HASTY)
    await tail.look()
    assert tail.lines == []
    add(log, "c\n")
    await tail.until(lambda: tail.lines)
    await tail.kill()
    add(log, " late\n")
    await tail.until(lambda: len(tail.lines) > 1)
    assert tail.lines == ["1 a\n bc", " late"]


async def test_what_came_while_it_was_down_is_read_before_any_timeout(follow, log):
    add(log, "1 a\n")
    tail = await follow(multiline=PATIENT)
    await tail.kill()
    add(log, " b\n")
    tail.options["multiline"] = HASTY
    await tail.until(lambda: tail.lines)
    assert tail.lines == ["1 a\n b"]


@pytest.mark.parametrize("rotate", ROTATIONS)
async def test_events_stay_whole_and_in_order_through_rotation(follow, log, rotate, meanwhile):
    add(log, "1 the first event of the log\n")
    tail = await follow(multiline=PATIENT)
    await meanwhile(tail)
    add(log, " more\n")
    rotate(log)
    add(log, "2 b\n more\n3 c\n")
    await tail.until(lambda: len(tail.lines) > 1)
    assert tail.lines == ["1 the first event of the log\n more", "2 b\n more"]
