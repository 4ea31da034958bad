"""The age of what a followed log has yet to send."""

from streamgrid.tasks.file.follow.unread import Unread


def file(offset, size, name="log", **keys):
    return {"number": 1, "name": name, "offset": offset, "stamp": [size, 0], "live": True, **keys}


def test_bytes_are_as_old_as_their_first_sighting_also_once_rotated():
    unread = Unread()
    unread.adopt([log := file(0, 100)], 1.0)
    unread.see(log, 200, 2.0)
    assert unread.since == 1.0
    unread.adopt([rotated := file(100, 300, "log.1", live=False)], 9.0)
    assert (unread.since, unread.growing) == (2.0, [])
    rotated["offset"] = 200
    assert unread.since == 9.0
    rotated["offset"] = 300
    assert unread.since is None


def test_zeros_that_are_written_over_later_are_not_old():
    unread = Unread()
    unread.adopt([log := file(0, 100)], 1.0)
    unread.see(log, 1000, 2.0)
    unread.adopt([file(100, 1000, end=150)], 9.0)
    assert unread.since == 9.0


def test_a_compressed_file_waits_until_its_end_has_been_read():
    unread = Unread()
    unread.adopt([packed := file(5000, 100, "log.1.gz")], 1.0)
    assert unread.since == 1.0
    unread.reach_end(packed)
    assert unread.since is None
