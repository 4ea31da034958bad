"""Blocks. Works out what has become of each file since the last look, and which are new.

A file is the same while it has its inode and its marks. Only once it is gone or truncated may
another with those marks stand in for it, so two files with the same content are both read.
A survey changes no track, and counts only if nothing was renamed while it was made.
"""

import errno
import os
import time
from collections.abc import Iterator, Sequence
from itertools import count
from operator import itemgetter

from streamgrid.tasks.following import gaps
from streamgrid.tasks.following.copies import find_copy, find_copy_of_held, is_start_of
from streamgrid.tasks.following.finding import Entry, Finder, age, was_rotated_before
from streamgrid.tasks.following.handles import Handles
from streamgrid.tasks.following.tracks import (
    MARK,
    Mark,
    MovedError,
    Opened,
    Track,
    is_closed,
    mark_of,
)

COPY_PATIENCE = 10.0
_SLOWEST_SYNC = 5e6
"""Bytes a second. A copy is synced before its original is truncated."""

_Seen = dict[tuple[int, ...], float]


class Survey:
    """Raises MovedError. `seen` is that of the last survey."""

    def __init__(
        self, finder: Finder, handles: Handles, before: Sequence[Track], seen: _Seen
    ) -> None:
        self.lost: list[Track] = []
        self.gaps: list[str] = []
        self.unreadable: set[str] = set()
        """Those that have been so for some time."""
        self.awaits_copy = False
        self.seen: _Seen = {}
        self.entries: dict[int, Entry] = {}
        """By the number of their track."""
        self._seen_before, self._handles = seen, handles
        self._before = {track["number"]: track for track in before}
        self._tracks: dict[int, Track] = {}
        self._found = self._look(finder)
        self._free = {entry.name: entry for entry in sorted(self._found.values(), key=age)}
        orphans = list(self._claim_inodes(before))
        self._free = {name: entry for name, entry in self._free.items() if self._is_usable(entry)}
        has_news = bool(orphans or self._free)
        for track in sorted(orphans, key=lambda each: not each["head"][1]):  # an empty one fits any
            self._trace(track)
        self._admit_new()
        if has_news or any(self._tracks[n] != old for n, old in self._before.items()):
            self._confirm(self._look(finder))
        for log in self._logs_with_unseen_files() - {track["log"] for track in self.lost}:
            self.gaps += gaps.between_files(log, self._before, self._tracks, self._found.values())
        self.tracks = self._in_reading_order()
        for entry in self.entries.values():
            self.quiet_for(entry)
        handles.keep(self.tracks)

    def quiet_for(self, entry: Entry) -> float:
        """Seconds since it was last written to, or rotated."""
        key, now = (entry.status.st_ino, *entry.stamp, entry.live), time.monotonic()
        since = self.seen[key] = self._seen_before.get(key, self.seen.get(key, now))
        return max(now - since, time.time() - entry.status.st_ctime)

    def _look(self, finder: Finder) -> dict[str, Entry]:
        """Files that are merely out of sight must not be forgotten, or they would be read again."""
        tracks, denied = self._before.values(), set[str]()
        found = finder.look({track["identity"][0] for track in tracks}, denied)
        for path in denied:
            if any(f"{track['name']}/".startswith(f"{path}/") for track in tracks):
                raise OSError(errno.EACCES, "", path)
        self.unreadable |= denied
        return found

    def _claim_inodes(self, tracks: Sequence[Track]) -> Iterator[Track]:
        """Yields those that are left without a file."""
        by_inode: dict[int, list[Entry]] = {}
        for entry in self._free.values():
            by_inode.setdefault(entry.status.st_ino, []).append(entry)
        for track in tracks:
            alike = [e for e in by_inode.get(track["identity"][0], ()) if e.name in self._free]
            if any(_may_be_copied_over(track, entry) for entry in alike):
                continue
            if not any(self._keeps(track, entry) for entry in alike):
                yield track

    def _keeps(self, track: Track, entry: Entry, held: Opened | None = None) -> bool:
        now = track.copy()
        if entry.stamp != track["stamp"] and (held or os.access(entry.name, os.R_OK)):
            if held:
                head = _head_if_intact(held, track, entry)
            else:
                with entry.open() as file:
                    head = _head_if_intact(file, track, entry)
            if not head:
                return False
            now.update({"head": head, "stamp": entry.stamp})
        if held:
            now["gone"] = True
        elif now.pop("gone", False):
            now.pop("closed", None)
        self._place(now, entry)
        return True

    def _trace(self, track: Track) -> None:
        """For a file that has left its place. What is held open may have more than any copy."""
        if held := self._handles.get(track):
            nameless = Entry(track["name"], track["log"], held.status())
            if self._keeps(track, nameless, held):
                if not nameless.status.st_nlink:
                    self._reserve_copy(track, held)
                return
        if copy := find_copy(track, self._free):
            self._inherit(track, copy)
            return
        if not is_closed(track):
            self.gaps.append(gaps.vanished(track, self._found.get(track["name"])))
            self.lost.append(track)
        if not self._found:  # its disk may be yet to mount
            self._tracks[track["number"]] = track | {"gone": True, "closed": track["stamp"]}

    def _reserve_copy(self, old: Track, held: Opened) -> None:
        now = self._tracks[old["number"]]
        known = (e for e in self._free.values() if [e.status.st_ino, *e.stamp] == old.get("heir"))
        copy = next(((entry, old["copied"]) for entry in known), None)
        if copy := copy or find_copy_of_held(old, held, self._free):
            entry, now["copied"] = copy
            now["heir"] = [entry.status.st_ino, *entry.stamp]
            del self._free[entry.name]

    def _inherit(self, track: Track, entry: Entry) -> None:
        with entry.open() as file:
            entry = entry._replace(status=file.status())  # it may have been listed half made
            size = entry.status.st_size
            now = track | {"identity": file.identity, "stamp": entry.stamp, "head": file.head(size)}
            if not file.codec:
                self.gaps += gaps.uncopied(track, entry)
                now["offset"] = min(size, track["offset"])
                now["tail"] = file.mark_before(now["offset"])
        now["is_copy"] = True
        now.pop("gone", None)
        now.pop("heir", None)
        self._place(now, entry)

    def _admit_new(self) -> None:
        numbers = count(max(self._before, default=0) + 1)
        # Originals first, so that their copies can be told.
        fresh = sorted(self._free.values(), key=lambda e: (not e.live, bool(e.unpacked_name)))
        for entry in fresh:
            with entry.open() as file:
                if not entry.live and self._is_being_copied(entry, file):
                    continue
                track = Track(
                    number=next(numbers),
                    name=entry.name,
                    log=entry.log,
                    identity=file.identity,
                    stamp=entry.stamp,
                    head=file.head(entry.status.st_size),
                    tail=mark_of(0, b""),
                    offset=0,
                    decoder={},
                    live=entry.live,
                )
                self._place(track, entry)

    def _is_being_copied(self, entry: Entry, file: Opened) -> bool:
        """Whether it is a copy whose original is still there, for now."""
        plain = entry.unpacked_name
        is_recent = self.quiet_for(entry) < COPY_PATIENCE + entry.status.st_size / _SLOWEST_SYNC
        for number, original in self.entries.items():
            may_be_truncated = is_recent and original.live and original.log == entry.log
            if may_be_truncated or (original.name == plain and plain in self._found):
                if not is_start_of(entry, file, original):
                    continue
                old = self._before.get(number)
                sure = old.get("copied", [old["head"], old["tail"]]) if old else [mark_of(0, b"")]
                self._tracks[number]["copied"] = sure
                self.awaits_copy |= is_recent
                return True
        return False

    def _place(self, track: Track, entry: Entry) -> None:
        track.update({"name": entry.name, "live": entry.live})
        if not entry.stray:
            track["log"] = entry.log
        track.pop("copied", None)
        if not track.get("gone"):
            del self._free[entry.name]
        self._tracks[track["number"]], self.entries[track["number"]] = track, entry

    def _is_usable(self, entry: Entry) -> bool:
        if entry.stray or os.access(entry.name, os.R_OK):
            return not entry.stray
        if self.quiet_for(entry) > 1 or entry.status.st_size:
            self.unreadable.add(entry.name)
        return False

    def _in_reading_order(self) -> list[Track]:
        """Known files keep their order, and new ones follow by age.

        But a log that was empty may since have been filled, copied and truncated, with no sign.
        Once it is rotated itself, it goes behind those copies.
        """
        known = [number for number in self._before if number in self._tracks]
        new = sorted(self._tracks.keys() - known, key=lambda number: age(self.entries[number]))
        order = known + new
        for number in filter(self._has_left_since_empty, known):
            entry = self._entry_or_heir(number)
            if copies := [each for each in new if was_rotated_before(self.entries[each], entry)]:
                order.remove(number)
                order.insert(order.index(copies[-1]) + 1, number)
        return sorted((self._tracks[number] for number in order), key=itemgetter("live"))

    def _has_left_since_empty(self, number: int) -> bool:
        old, entry = self._before[number], self.entries.get(number)
        return bool(old["live"] and not old["head"][1] and entry and not entry.live)

    def _entry_or_heir(self, number: int) -> Entry:
        inode, *_ = self._tracks[number].get("heir", [None])
        heirs = (entry for entry in self._found.values() if entry.status.st_ino == inode)
        return next(heirs, self.entries[number])

    def _logs_with_unseen_files(self) -> set[str]:
        known = {number for number, track in self._before.items() if track["head"][1]}
        rotated = (
            track for track in self._tracks.values() if track["head"][1] and not track["live"]
        )
        return {track["log"] for track in rotated if track["number"] not in known}

    def _confirm(self, again: dict[str, Entry]) -> None:
        inodes = {name: entry.status.st_ino for name, entry in self._found.items()}
        later = {n: e.status.st_ino for n, e in again.items() if n in inodes or not e.live}
        if inodes != later:
            raise MovedError
        # A copy passes for a new file if its original was truncated between the looks at them.
        grown = {
            t["log"] for n, t in self._tracks.items() if n not in self._before and not t["live"]
        }
        for number, entry in self.entries.items():
            if entry.live and entry.log in grown and os.access(entry.name, os.R_OK):
                with entry.open() as file:
                    if not file.has(self._tracks[number]["head"], self._tracks[number]["tail"]):
                        raise MovedError


def _may_be_copied_over(track: Track, entry: Entry) -> bool:
    """As by `cp app.log app.log.old`. An empty file has no marks to tell by, so it is new."""
    was_empty = not (track["live"] or track["stamp"][0] or entry.stray or entry.unpacked_name)
    return was_empty and entry.status.st_size > 0


def _head_if_intact(file: Opened, track: Track, entry: Entry) -> Mark | None:
    size = entry.status.st_size
    head = track["head"] if track["head"][1] == MARK else file.head(size)
    marks = [track["head"]] if file.codec else [track["head"], track["tail"]]
    is_same = file.identity == track["identity"] and size >= track["stamp"][0]
    return head if is_same and file.has(*marks) else None
