from streamgrid.coordinator.outage_log import OutageLog
from tests.unit.coordinator.job.story import Story


def told(*spells):
    story, lines = Story().start(), []
    log = OutageLog(story.job)
    for seconds, trouble in spells:
        for _ in range(seconds):
            story.listen(1, **trouble)
            lines += log.lines(story.now)
    return lines


def test_an_outage_is_told_once_as_it_begins_and_once_as_it_ends():
    assert told((20, {"deaf_to": ["b"]}), (1, {})) == [
        'waiting for worker "b": the coordinator does not hear it',
        'no longer waiting for worker "b", after 19 s',
    ]


def test_a_hiccup_is_not_told():
    assert told((3, {"deaf_to": ["b"]}), (1, {})) == []
