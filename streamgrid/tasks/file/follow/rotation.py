"""Works out what has become of each file since the last survey, and which files are new.

A file is the same while it has its inode and its marks. Only once it is gone or truncated may
another with those marks stand in for it, so two files with the same content are both read. A new
file under its name also stands in for it, if that begins with all that the old file had, or with
all but its first lines.

A survey changes no saved position, and counts only if nothing was renamed while it was made.
"""

import errno
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import count
from operator import itemgetter

from streamgrid.tasks import compression
from streamgrid.tasks.file.follow import loss_warnings, rewrites, rotated_copies, rotation_order
from streamgrid.tasks.file.follow.discovery import Discovery
from streamgrid.tasks.file.follow.file_bytes import (
    MARK,
    MovedError,
    OpenFile,
    is_distinctive,
    is_noise,
    mark_of,
    text_end,
)
from streamgrid.tasks.file.follow.open_handles import Handles
from streamgrid.tasks.file.follow.positions import Entry, Position, end_of, is_closed, marks_of
from streamgrid.tasks.file.follow.rotation_order import age, oldest_first, was_rotated_before

COPY_PATIENCE = 10.0
_SLOWEST_SYNC = 5e6
"""In bytes a second. logrotate syncs a copy before it truncates the original."""
REWRITE_PATIENCE, _LONGEST_REWRITE = 2.0, 60.0
"""The seconds for which a file that is being rewritten may pause, and may take in all."""
HELD_UP = 10.0
"""After so many seconds without a survey, a file may have come and gone unseen."""

_FirstSeen = dict[tuple[int, ...], float]


class Survey:
    """Matches the files on disk with the positions from `before`. Raises MovedError."""

    def __init__(
        self,
        discover: Callable[[Sequence[Position]], Discovery],
        handles: Handles,
        before: Sequence[Position],
        last: "Survey | None",
    ) -> None:
        self.made = time.monotonic()
        self.lost: list[Position] = []
        self.gaps: list[str] = []
        self.unreadable: set[str] = set()
        """The paths that the worker has not been allowed to read for some time."""
        self.possible_gaps: set[str] = set()
        """Warnings that later surveys may repeat."""
        self.repeats: set[str] = set()
        """The new files that may be trimmed old ones, whose lines would then be sent twice."""
        self.is_waiting = False
        """A copy or a rewrite has yet to be finished."""
        self.seen: _FirstSeen = {}
        self.entries: dict[int, Entry] = {}
        """The file of each position, by the position's number."""
        self._seen_before: _FirstSeen = last.seen if last else {}
        self._was_held_up = bool(last and self.made - last.made > HELD_UP)
        self._handles = handles
        self._before = {position["number"]: position for position in before}
        self._positions: dict[int, Position] = {}
        self._found = self._discover(discover)
        self._free = {entry.name: entry for entry in sorted(self._found.values(), key=age)}
        """The files that no position has claimed yet, oldest first."""
        orphans = list(self._claim_inodes(before))
        self._free = {name: entry for name, entry in self._free.items() if self._is_usable(entry)}
        has_changed = bool(orphans or self._free)
        strays = {number: entry for number, entry in self.entries.items() if entry.stray}
        orphans.sort(key=lambda each: not each["head"][1])  # an empty file fits any copy
        for position in [each for each in orphans if not self._find_copy(each)]:
            self._do_without_copy(position)
        for number, entry in strays.items():
            if self._before[number]["live"] and os.access(entry.name, os.R_OK):
                with entry.open() as backup:  # an editor may have renamed the log to this
                    if not self._carry_on(self._before[number], backup):
                        self._note_repeats(self._before[number], backup)
        for position in orphans:
            now = self._positions.get(position["number"])
            if now and "gone" in now and "heir" not in now and (held := handles.get(position)):
                self._note_repeats(position, held)
        self._admit_new()
        if has_changed or any(self._positions[n] != old for n, old in self._before.items()):
            self._confirm(self._discover(discover))
        found = self._found.values()
        for log in self._logs_with_unseen_files() - {position["log"] for position in self.lost}:
            self.gaps += loss_warnings.between_files(log, self._before, self._positions, found)
        self.positions = self._in_reading_order()
        for entry in self.entries.values():
            self.quiet_for(entry)
        handles.keep(self.positions)

    def quiet_for(self, entry: Entry) -> float:
        """The seconds for which surveys have seen the file neither written to nor rotated.

        A file's times are no guide to that, since the clock that set them may be wrong or jump.
        """
        return self._seen_for(entry.status.st_ino, *entry.stamp, entry.live)

    def _seen_for(self, *key: int) -> float:
        """The seconds from the first of an unbroken run of surveys that met `key` to this one."""
        since = self.seen.setdefault(key, self._seen_before.get(key, time.monotonic()))
        return max(0.0, self.made - since)

    def _discover(self, discover: Callable[[Sequence[Position]], Discovery]) -> dict[str, Entry]:
        """Files that are merely out of sight must not be forgotten, or they would be read again."""
        found = discover(positions := list(self._before.values()))
        for path in found.denied:
            if any(f"{position['name']}/".startswith(f"{path}/") for position in positions):
                raise OSError(errno.EACCES, "", path)
        self.unreadable |= found.denied
        self.possible_gaps |= found.possible_gaps
        return found.entries

    def _claim_inodes(self, positions: Sequence[Position]) -> Iterator[Position]:
        """Gives each position the file that has its inode. Yields those that are left without."""
        by_inode: dict[int, list[Entry]] = {}
        for entry in self._free.values():
            by_inode.setdefault(entry.status.st_ino, []).append(entry)
        for position in positions:
            alike = [e for e in by_inode.get(position["identity"][0], ()) if e.name in self._free]
            if any(_may_be_copied_over(position, entry) for entry in alike):
                continue
            if not any(self._keeps(position, entry) for entry in alike):
                yield position

    def _keeps(self, position: Position, entry: Entry, held: OpenFile | None = None) -> bool:
        """Gives the position this file if its marks are intact. Returns whether it did."""
        now = position.copy()
        # Writing to memory that is mapped to a file need not change its stamp.
        may_be_mapped = "end" in position and not is_closed(position)
        may_differ = may_be_mapped or entry.stamp != position["stamp"]
        if may_differ and (held or os.access(entry.name, os.R_OK)):
            with nullcontext(held) if held else entry.open() as file:
                if not _is_intact(file, position, entry):
                    return False
                _measure(now, file, entry)
        is_relinked = entry.link and list(entry.link) != position.get("link") and may_differ
        if (entry.live or is_relinked) and now.pop("skipped", False):  # it is in use again
            now.pop("spare", None)
        if held:
            now["gone"] = True
        elif now.pop("gone", False):
            now.pop("closed", None)
        self._place(now, entry)
        return True

    def _find_copy(self, position: Position) -> bool:
        """Looks for the copy of a file that has left its place. An open file may have more."""
        if held := self._handles.get(position):
            name, log, confinement = position["name"], position["log"], self._handles.confinement
            nameless = Entry(name, log, held.status(), confinement, stray=True)
            if self._keeps(position, nameless, held):
                return not nameless.status.st_nlink and self._find_copy_of_held(position, held)
        if not (
            copy := rotated_copies.find_copy(position, self._free) or self._take_spare(position)
        ):
            return False
        if not (_is_empty(copy) and self._carry_on(position, None)):  # an empty copy is no proof
            self._continue_in(position, copy)["is_copy"] = True
        return True

    def _find_copy_of_held(self, position: Position, held: OpenFile) -> bool:
        if "heir" not in position and (
            longer := rotated_copies.find_longer(position, held, self._free)
        ):
            self._continue_in(position, longer)
            return True
        self._reserve_copy(position, held)
        return "heir" in self._positions[position["number"]]

    def _do_without_copy(self, position: Position) -> None:
        held = self._handles.get(position) if position["number"] in self._positions else None
        if self._carry_on(position, held) or self._carry_on_trimmed(position, held):
            return
        if held:
            if self._was_held_up and position["live"]:
                self.gaps.append(loss_warnings.LEFT_UNWATCHED.format(**position))
            return
        if not is_closed(position) or (position["live"] and "gone" not in position):
            self.gaps.append(loss_warnings.vanished(position, self._found.get(position["name"])))
            self.lost.append(position)
        if not self._found:  # keep the position, since the disk may not be mounted yet
            absent: Position = position | {"gone": True, "closed": position["stamp"]}
            self._positions[position["number"]] = absent

    def _reserve_copy(self, old: Position, held: OpenFile) -> None:
        now = self._positions[old["number"]]
        known = (e for e in self._free.values() if [e.status.st_ino, *e.stamp] == old.get("heir"))
        copy = next(((entry, old["copied"]) for entry in known), None)
        if copy := copy or rotated_copies.find_copy_of_held(old, held, self._free):
            entry, now["copied"] = copy
            now["heir"] = [entry.status.st_ino, *entry.stamp]
            del self._free[entry.name]

    def _take_spare(self, position: Position) -> Entry | None:
        spares = {e.name: n for n, e in self.entries.items() if "spare" in self._positions[n]}
        candidates = {name: self.entries[number] for name, number in spares.items()}
        if copy := rotated_copies.find_copy(position, candidates):
            del self._positions[spares[copy.name]], self.entries[spares[copy.name]]
            self._free[copy.name] = copy
        return copy

    def _replacement(self, position: Position) -> Entry | None:
        """The new file under the position's name, unless there is a sign of a rotation."""
        entry = self._free.get(position["name"])
        rotated = (e for e in self._free.values() if e.log == position["log"] and not e.live)
        return entry if entry and entry.live and all(map(_is_empty, rotated)) else None

    def _carry_on(self, position: Position, old: OpenFile | None) -> bool:
        """Goes on in the file's replacement, if that is the same log rewritten or may yet be."""
        if not (entry := self._replacement(position)):
            return False
        extent, marks = (
            rotated_copies.whole_of(old) if old else (end_of(position), marks_of(position))
        )
        head, tail = marks
        with entry.open() as file:
            end = text_end(file, entry.status.st_size)
            if end < extent:
                return self._awaits_rest(position, entry, file, end)
            # An earlier difference, such as a count in a header, is left to the OverwriteCheck.
            ends_alike = file.has(tail) and is_distinctive(file, sum(tail[:2]))
            if not (extent and (ends_alike or file.has(head, tail))):
                return False
            if not is_distinctive(file, extent):
                if end == extent or (old and old.status().st_nlink):
                    return False
                self.gaps += [] if old else [loss_warnings.REPLACED.format(**position)]
        self._continue_in(position, entry)
        return True

    def _carry_on_trimmed(self, position: Position, old: OpenFile | None) -> bool:
        """Goes on in the file's replacement, if that is the same log without its first lines."""
        is_moved = not position["live"] or (old and old.status().st_nlink)
        if is_moved or not (entry := self._replacement(position)):
            return False
        with entry.open() as file:
            if not (trim := rewrites.find_trim(position, file, old)):
                return False
            now = rewrites.shifted(position, file, trim.start)
        if old:
            number, now["number"] = position["number"], self._next_number()
            self._positions[number] = rewrites.remnant(self._positions[number], old, trim.end)
        if self._continue_in(now, entry)["tail"][1:] != position["tail"][1:]:
            raise MovedError
        return True

    def _note_repeats(self, position: Position, old: OpenFile) -> None:
        if not old.codec and (entry := self._replacement(position)):
            with entry.open() as file:
                if rewrites.may_repeat(position, file, old):
                    self.repeats.add(entry.name)

    def _next_number(self) -> int:
        return max((*self._before, *self._positions), default=0) + 1

    def _awaits_rest(self, position: Position, entry: Entry, file: OpenFile, end: int) -> bool:
        """Whether to wait for a short replacement, because it may be a rewrite in progress."""
        number = position["number"]
        has_head = file.has(position["head"]) or rewrites.is_half_written(position, file)
        may_be_start = has_head or end < sum(position["head"][:2])
        if not (may_be_start and (position["live"] or number in self.entries)):
            return False
        patience = _LONGEST_REWRITE if has_head else REWRITE_PATIENCE
        if self.quiet_for(entry) >= REWRITE_PATIENCE or self._seen_for(number) >= patience:
            return False
        self._positions.setdefault(number, position)
        del self._free[entry.name]
        self.is_waiting = True
        return True

    def _continue_in(self, position: Position, entry: Entry) -> Position:
        """Moves a position to another file that has the same content."""
        with entry.open() as file:
            entry = entry._replace(status=file.status())  # it may have grown since it was listed
            size = entry.status.st_size
            now: Position = position | {"identity": file.identity, "head": mark_of(0, b"")}
            _measure(now, file, entry)
            if not file.codec:
                self.gaps += loss_warnings.uncopied(position, entry)
                now["offset"] = min(size, position["offset"])
                now["tail"] = file.mark_before(now["offset"])
        if now["offset"] != position["offset"]:
            now.pop("sum", None)
        now.pop("gone", None)
        now.pop("heir", None)
        self._place(now, entry)
        return now

    def _admit_new(self) -> None:
        numbers = count(self._next_number())
        # Originals come first, so that their copies can be recognised.
        fresh = sorted(self._free.values(), key=lambda e: (not e.live, bool(e.unpacked_name)))
        for entry in fresh:
            with entry.open() as file:
                if not entry.live and self._is_being_copied(entry, file):
                    continue
                position = Position(
                    number=next(numbers),
                    name=entry.name,
                    log=entry.log,
                    identity=file.identity,
                    stamp=entry.stamp,
                    head=mark_of(0, b""),
                    tail=mark_of(0, b""),
                    offset=0,
                    decoder={},
                    live=entry.live,
                )
                _measure(position, file, entry)
                if not entry.live and self._is_shredded(entry, file):
                    continue
                if not entry.live and self._is_history(entry):
                    position["skipped"] = True
                elif not entry.live and self._is_spare(entry, file):
                    position.update({"skipped": True, "spare": True})
                self._place(position, entry)

    def _is_shredded(self, entry: Entry, file: OpenFile) -> bool:
        """logrotate may overwrite a file before it removes it. If the file stays, that is a gap."""
        if not is_noise(file):
            return False
        known = [p for p in self._before.values() if p["log"] == entry.log]
        if not any(p["offset"] for p in known) or any("raw" in p for p in known):
            return False
        if self.quiet_for(entry) >= COPY_PATIENCE:
            self.possible_gaps.add(loss_warnings.NOISE.format(entry.name))
        return True

    def _is_history(self, entry: Entry) -> bool:
        since, name = entry.since, entry.name
        if compression.codec_of(name) in ("xz", "bzip2") or rotation_order.has_inner_number(name):
            # Release 0.1 saved no position for such files, even if it had read or skipped them.
            old = (p for p in self._before.values() if p["log"] == entry.log and "sum" not in p)
            since = max([since, *(position["stamp"][1] for position in old)])
        return entry.status.st_mtime_ns < since

    def _is_spare(self, entry: Entry, file: OpenFile) -> bool:
        return any(
            rotated_copies.is_spare(entry, file, self.entries[number])
            for number, old in self._before.items()
            if old["live"] and old["log"] == entry.log and number in self.entries
            if "gone" not in self._positions[number]
        )

    def _is_being_copied(self, entry: Entry, file: OpenFile) -> bool:
        """Whether the file is a copy whose original has yet to be truncated or removed."""
        plain = entry.unpacked_name
        is_recent = self.quiet_for(entry) < COPY_PATIENCE + entry.status.st_size / _SLOWEST_SYNC
        for number, original in self.entries.items():
            may_be_truncated = is_recent and original.live and original.log == entry.log
            if may_be_truncated or (original.name == plain and plain in self._found):
                if not rotated_copies.is_start_of(entry, file, original):
                    continue
                old = self._before.get(number)
                sure = old.get("copied", marks_of(old)) if old else [mark_of(0, b"")]
                self._positions[number]["copied"] = sure
                self.is_waiting |= is_recent
                return True
        return False

    def _place(self, position: Position, entry: Entry) -> None:
        position.update({"name": entry.name, "live": entry.live})
        if not entry.stray:
            position["log"] = entry.log
            position.pop("link", None)
        if entry.link:
            position["link"] = list(entry.link)
        position.setdefault("sum", [position["offset"], 0])
        position.pop("copied", None)
        if not position.get("gone"):
            del self._free[entry.name]
        self._positions[position["number"]], self.entries[position["number"]] = position, entry

    def _is_usable(self, entry: Entry) -> bool:
        if entry.stray or os.access(entry.name, os.R_OK):
            return not entry.stray
        if self.quiet_for(entry) > 1 or entry.status.st_size:
            self.unreadable.add(entry.name)
        return False

    def _in_reading_order(self) -> list[Position]:
        """Known files keep their order, and new ones follow by age.

        But a log that was empty may since have been filled, copied and truncated, with no sign.
        Once it is rotated itself, it goes behind those copies.
        """
        known = [number for number in self._before if number in self._positions]
        unseen = {n: entry for n, entry in self.entries.items() if n not in self._before}
        anchors = (
            self.entries[n] for n in known if n in self.entries and self._before[n]["offset"]
        )
        new = oldest_first(unseen, anchors)
        order = known + new
        for number in filter(self._has_left_since_empty, known):
            entry = self._entry_or_copy(number)
            if earlier := [each for each in new if was_rotated_before(self.entries[each], entry)]:
                order.remove(number)
                order.insert(order.index(earlier[-1]) + 1, number)
        return sorted((self._positions[number] for number in order), key=itemgetter("live"))

    def _has_left_since_empty(self, number: int) -> bool:
        old, entry = self._before[number], self.entries.get(number)
        return bool(old["live"] and not old["head"][1] and entry and not entry.live)

    def _entry_or_copy(self, number: int) -> Entry:
        inode, *_ = self._positions[number].get("heir", [None])
        candidates = (entry for entry in self._found.values() if entry.status.st_ino == inode)
        return next(candidates, self.entries[number])

    def _logs_with_unseen_files(self) -> set[str]:
        known = {number for number, position in self._before.items() if position["head"][1]}
        rotated = (
            position
            for position in self._positions.values()
            if position["head"][1] and not (position["live"] or "skipped" in position)
        )
        return {position["log"] for position in rotated if position["number"] not in known}

    def _confirm(self, again: dict[str, Entry]) -> None:
        """Raises MovedError if a second listing shows that files moved during the survey."""
        inodes = {name: entry.status.st_ino for name, entry in self._found.items()}
        later = {n: e.status.st_ino for n, e in again.items() if n in inodes or not e.live}
        if inodes != later:
            raise MovedError
        # A copy looks like a new file if its original was truncated between the two checks.
        grown = {
            p["log"] for n, p in self._positions.items() if n not in self._before and not p["live"]
        }
        for number, entry in self.entries.items():
            if entry.live and entry.log in grown and os.access(entry.name, os.R_OK):
                with entry.open() as file:
                    if not file.has(*marks_of(self._positions[number])):
                        raise MovedError


def _may_be_copied_over(position: Position, entry: Entry) -> bool:
    """Whether an empty rotated file has been filled, as by `cp app.log app.log.old`. It is new."""
    was_empty = not (position["live"] or position["stamp"][0] or entry.stray or entry.unpacked_name)
    return was_empty and entry.status.st_size > 0


def _is_empty(entry: Entry) -> bool:
    with entry.open() as file:
        return not file.read(0, 1)


def _is_intact(file: OpenFile, position: Position, entry: Entry) -> bool:
    marks = [position["head"]] if file.codec else marks_of(position)
    is_same = file.identity == position["identity"] and entry.status.st_size >= end_of(position)
    return is_same and file.has(*marks)


def _measure(position: Position, file: OpenFile, entry: Entry) -> None:
    size, old_end = entry.status.st_size, position.pop("end", None)
    if "raw" in position:
        end = size
    elif old_end and entry.stamp == position["stamp"] and not any(file.read(old_end, MARK)):
        end = old_end
    else:
        end = text_end(file, size, position["offset"])
    if end < size:
        position["end"] = end
    if position["head"][1] < MARK:
        position["head"] = file.head(end)
    position["stamp"] = entry.stamp
