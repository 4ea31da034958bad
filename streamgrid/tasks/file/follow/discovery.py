"""Lists the files of a followed log: under its own name, rotated, and behind its links."""

import math
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from glob import escape
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from streamgrid.files.confinement import Confinement
from streamgrid.files.durability import ignoring
from streamgrid.files.rotated_names import origins
from streamgrid.tasks import compression
from streamgrid.tasks.file import glob
from streamgrid.tasks.file.follow import loss_warnings, rotation_order
from streamgrid.tasks.file.follow.file_bytes import MovedError
from streamgrid.tasks.file.follow.positions import Entry, Position, Symlink, is_closed

_UNREADABLE = (".lz4", ".lz", ".lzma", ".lzo", ".br", ".7z", ".zip", ".Z")


class _Folder(NamedTuple):
    inodes: dict[str, int]
    earlier: dict[str, list[str]]
    """For each file, the names that it may have had before it was rotated, latest first."""
    families: dict[str, list[str]]
    """For each name, the files that have it or may have had it."""


class Discovery:
    """One listing, which finds each file once however many names it has. Raises MovedError."""

    def __init__(
        self,
        path: str,
        rotated: str | None,
        confinement: Confinement,
        positions: Sequence[Position],
    ) -> None:
        self._confinement = confinement
        self.denied: set[str] = set()
        self.possible_gaps: set[str] = set()
        """Warnings that each listing repeats for as long as their cause is on disk."""
        self._guesses_names, self._positions = not rotated, positions
        self._by_inode = {position["identity"][0]: position for position in positions}
        self._own_names = {path} | {each["log"] for each in positions if _shows_own_name(each)}
        self._folders: dict[str, _Folder] = {}
        self._files: dict[tuple[int, int], Entry] = {}
        top, self._pattern = os.path.split(path)
        if self._pattern == "**":
            top, self._pattern = path, "*"
        folders = self._paths(glob.folders(top, confinement))
        present = [link for each in folders for link in self._scan(each)]
        for name in self._paths(glob.files(rotated, confinement)) if rotated else ():
            self._add(self._entries([name], path))
        self._follow_links(present)
        self._add(list(self._strays()))
        if self._guesses_names:
            self._add(list(self._named_alike()))
        self.entries = {entry.name: entry for entry in self._files.values()}
        for stray, position in self._known_strays():
            if position["live"]:
                self._note_similar_names(stray, position)

    def _scan(self, folder: str) -> list[tuple[Symlink, str]]:
        """Adds the folder's files. Returns the links that led to them, each with its log."""
        link = _link_at(os.path.join(folder, ""))
        present = [(link, "")] if link else []
        for entry in self._matching(folder):
            own = _link_at(entry.name) if entry.named and os.path.islink(entry.name) else None
            present += [(own, entry.log)] if own else []
            self._add([entry._replace(link=own or link) if own or link else entry])
        return present

    def _matching(self, folder: str) -> list[Entry]:
        listed, pattern, found = self._list(folder), self._pattern, []
        for name, earlier in listed.earlier.items():
            earlier = [] if name == pattern else earlier
            named = glob.fits(name, pattern)
            if not (named or any(glob.fits(each, pattern) for each in earlier)):
                continue
            log = os.path.join(folder, pattern if pattern in earlier else [name, *earlier][-1])
            is_rotated = compression.codec_of(name) or any(self._is_log(folder, e) for e in earlier)
            for entry in self._entries([os.path.join(folder, name)], log):
                found.append(entry._replace(named=named, live=named and not is_rotated))
        return _with_past_days_rotated(found)

    def _follow_links(self, present: Sequence[tuple[Symlink, str]]) -> None:
        """What was written to a target while the link led elsewhere is not part of the log."""
        known: dict[str, list[tuple[Symlink, Position]]] = {}
        for position in self._positions:
            if "link" in position:
                link = Symlink(*position["link"])
                known.setdefault(link.name, []).append((link, position))
        for link, log in present:
            if not link.is_folder:
                self._add(self._behind(link, log))
        routes = {link.route for link, _ in present}
        former = {link.route: (link, p["log"]) for each in known.values() for link, p in each}
        unsettled = {link.route for each in known.values() for link, p in each if _is_open(p)}
        for route in former.keys() - routes:
            since = 0 if route in unsettled else math.inf
            self._add(entry._replace(since=since) for entry in self._behind(*former[route]))
        for link, log in present:
            if seen := known.get(link.name):
                last, _ = max(seen, key=lambda each: (each[0].made, each[1]["live"]))
                if last != link:
                    since = _latest_write(position for _, position in seen)
                    self._retrace(last, link, log, since)
                    self._pass_over_history(link.name, {each.target for each, _ in seen}, since)

    def _retrace(self, last: Symlink, now: Symlink, log: str, since: int) -> None:
        """Looks for the targets that a link may have had between its `last` one and its present."""
        unsure = []
        for link in _links_alike(last, now, self._confinement):
            unseen = [
                entry
                for entry in self._behind(link, log)
                if entry.status.st_size and entry.key not in self._files
            ]
            changed = [entry for entry in unseen if entry.status.st_mtime_ns >= since]
            if not _is_between(last, link, now):
                unsure += [entry for entry in changed if entry.status.st_mtime_ns >= last.made]
            elif changed:
                self._add(unseen)
            else:
                unsure += unseen
        if unsure:
            self.possible_gaps.add(
                loss_warnings.repointed(now.name, [entry.name for entry in unsure])
            )

    def _pass_over_history(self, name: str, targets: set[str], since: int) -> None:
        """A new target's rotated files may be from before the link led there."""
        for key, entry in self._files.items():
            link = entry.link
            if link and link.name == name and link.target not in targets and not entry.named:
                self._files[key] = entry._replace(since=since)

    def _behind(self, link: Symlink, log: str) -> Iterator[Entry]:
        """The files at a link's target, and the files that they are rotated to."""
        if link.is_folder:
            for entry in self._matching(link.target):
                log = os.path.join(link.name, os.path.basename(entry.log))
                yield Entry(entry.name, log, entry.status, self._confinement, link=link)
            return
        folder, name = os.path.split(link.target)
        family = (os.path.join(folder, each) for each in self._list(folder).families.get(name, ()))
        yield from (entry._replace(link=link) for entry in self._entries(family, log))

    def _strays(self) -> Iterator[Entry]:
        """The known files that have been renamed to something that no pattern matches."""
        found = {inode for _, inode in self._files}
        for folder, listed in self._folders.items():
            for name, inode in listed.inodes.items():
                if inode not in found and (position := self._by_inode.get(inode)):
                    entries = self._entries([os.path.join(folder, name)], position["log"])
                    yield from (entry._replace(stray=True) for entry in entries)

    def _known_strays(self) -> list[tuple[Entry, Position]]:
        strays = (entry for entry in self._files.values() if entry.stray)
        pairs = ((entry, self._by_inode.get(entry.status.st_ino)) for entry in strays)
        return [(entry, position) for entry, position in pairs if position]

    def _named_alike(self) -> Iterator[Entry]:
        """Finds more rotated files, once a log has been seen to be rotated to an unusual name."""
        samples = [(each["name"], each) for each in self._positions if not each["live"]]
        known = {_style(*each) for each in samples}
        samples += [(stray.name, position) for stray, position in self._known_strays()]
        for style, position in {_style(*each): each[1] for each in samples}.items():
            if style is None or style[0] not in self._folders:
                continue
            folder, log, *_ = style
            paths = (os.path.join(folder, name) for name in self._folders[folder].inodes)
            since = _latest_write(each for each in self._positions if each["log"] == log)
            for entry in self._entries((p for p in paths if _style(p, position) == style), log):
                if entry.key not in self._files:
                    yield entry._replace(since=0 if style in known else since)

    def _note_similar_names(self, stray: Entry, position: Position) -> None:
        """Warns of files that are named like a rotated log, but may be another program's."""
        folder, name = os.path.split(stray.name)
        alike = (
            each for each in self._folders[folder].inodes if rotation_order.may_follow(each, name)
        )
        unsure = sorted(
            entry.name
            for entry in self._entries((os.path.join(folder, each) for each in alike), stray.log)
            if entry.key not in self._files and entry.status.st_size
            if entry.status.st_mtime_ns >= _latest_write([position])
        )
        if unsure:
            self.possible_gaps.add(loss_warnings.renamed(position["name"], stray.name, unsure))

    def _add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            first = self._files.setdefault(entry.key, entry)
            if first is not entry and _rank(entry) < _rank(first):
                self._files[entry.key] = entry

    def _is_log(self, folder: str, name: str) -> bool:
        return name in self._folders[folder].inodes or os.path.join(folder, name) in self._own_names

    def _list(self, folder: str) -> _Folder:
        if listed := self._folders.get(folder):
            return listed
        listed = self._folders[folder] = _Folder({}, {}, {})
        with self._if_reachable(folder), self._confinement.scanning(folder) as found:
            listed.inodes.update((each.name, each.inode()) for each in found)
        for name in listed.inodes:
            plain = name.rpartition(".")[0] if name.endswith(_UNREADABLE) else name
            earlier = [*[plain] * (plain != name), *origins(plain)] if self._guesses_names else []
            # 10.0.0.1.log is not a rotated file, unless there is a 10.0.0.log.
            is_numbered = earlier and rotation_order.has_inner_number([name, *earlier][-2])
            if is_numbered and not self._is_log(folder, earlier[-1]):
                earlier.pop()
            listed.earlier[name] = earlier
            for each in (name, *earlier):
                listed.families.setdefault(each, []).append(name)
        return listed

    def _entries(self, paths: Iterable[str], log: str) -> Iterator[Entry]:
        """Yields an entry for each path that is a regular file in a format that can be read."""
        for path in paths:
            status = None
            with self._if_reachable(path):
                status = self._confinement.status(path)
            if status and path.endswith(_UNREADABLE):
                self.possible_gaps.add(
                    loss_warnings.UNREADABLE.format(log, os.path.splitext(path)[1])
                )
            elif status and stat.S_ISREG(status.st_mode):
                yield Entry(path, log, status, self._confinement)

    def _paths(self, found: glob.Listing) -> list[str]:
        for path, error in found.unlisted.items():
            with self._if_reachable(path):
                raise error
        return found.paths

    @contextmanager
    def _if_reachable(self, path: str) -> Iterator[None]:
        try:
            with ignoring(*glob.LEADS_NOWHERE):
                yield
        except PermissionError:
            self.denied.add(path)


def _rank(entry: Entry) -> tuple[object, ...]:
    is_link = bool(entry.link and entry.link.name == entry.name)
    return not entry.live, entry.since, is_link, entry.name


def _is_open(position: Position) -> bool:
    return position["live"] or not is_closed(position)


def _latest_write(positions: Iterable[Position]) -> int:
    """Anything that has been written since the last listing has at least this mtime."""
    return max(position["stamp"][1] for position in positions)


def _shows_own_name(position: Position) -> bool:
    """Whether the log is written under its own name, and not under a date or a port's number."""
    if (name := position["name"]) == position["log"]:
        return True
    return not (
        position["live"]
        or "gone" in position
        or rotation_order.day_of(name)
        or compression.codec_of(name)
    )


def _style(path: str, position: Position) -> tuple[str, ...] | None:
    """The folder, log and shape of a name that starts like the log's, but is not a usual one."""
    (folder, name), log = os.path.split(path), os.path.basename(position["log"])
    stem = os.path.splitext(log)[0]
    is_behind_link = "link" in position and not Symlink(*position["link"]).is_folder
    if name == log or is_behind_link or not name.startswith(stem) or log in origins(name):
        return None
    return folder, position["log"], *rotation_order.shape_of(name.removeprefix(stem))


def _with_past_days_rotated(entries: list[Entry]) -> list[Entry]:
    """A file that is written under its date counts as rotated once a later day's has data."""
    dated = (entry.name for entry in entries if entry.live and entry.name != entry.log)
    days = {name: day for name in dated if (day := rotation_order.day_of(name, alone=True))}
    latest: dict[str, str] = {}
    for entry in entries:
        if entry.status.st_size and entry.name in days:
            latest[entry.log] = max(latest.get(entry.log, ""), days[entry.name])
    return [
        entry._replace(live=False)
        if entry.name in days and days[entry.name] < latest.get(entry.log, "")
        else entry
        for entry in entries
    ]


def _link_at(name: str) -> Symlink | None:
    """Returns None if neither `name` nor a folder above it is a link. Raises MovedError."""
    links = [each for each in (Path(name), *Path(name).parents) if os.path.islink(each)]
    try:
        made = max((each.lstat().st_mtime_ns for each in links), default=None)
        return None if made is None else Symlink(name, os.path.realpath(name), made)
    except FileNotFoundError:
        raise MovedError from None


def _links_alike(old: Symlink, new: Symlink, confinement: Confinement) -> list[Symlink]:
    """The link as it would be if it led to each other path that resembles both targets."""
    targets = old.target, new.target
    if old.target.count("/") == new.target.count("/"):
        patterns = [_covering(*targets)]
    else:
        patterns = [_covering(each, each) for each in targets]
    if old.is_folder:
        found = {path for each in patterns for path in glob.folders(each, confinement).paths}
    else:
        paths = (path for each in patterns for path in glob.files(f"{each}*", confinement).paths)
        found = {next(_written_as(path, targets), old.target) for path in paths}
    return [old._replace(target=each) for each in sorted(found.difference(targets))]


def _is_between(old: Symlink, link: Symlink, new: Symlink) -> bool:
    """Whether the targets are in sequence, like `app-1.log`, `app-2.log` and `app-3.log`."""
    targets = [old.target, link.target, new.target]
    first, second, third = map(rotation_order.shape_of, targets)
    return first == second == third and sorted(targets, key=rotation_order.numbers_in) == targets


def _covering(one: str, other: str) -> str:
    parts = list(map(_pattern, one.split("/"), other.split("/")))
    return "/".join([*parts[:-1], "*"] if one == other else parts)


def _pattern(one: str, other: str) -> str:
    """A pattern for what two names both begin with, up to the first number."""
    if one == other:
        return escape(one)
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return escape(rotation_order.shape_of("".join(letter for letter, _ in pairs))[0]) + "*"


def _written_as(path: str, targets: tuple[str, str]) -> Iterator[str]:
    """The names that a file may have had before rotation, if they end as a target does."""
    folder, name = os.path.split(path)
    endings = [rotation_order.shape_of(os.path.splitext(each)[1]) for each in targets]
    for each in (name, *origins(name)):
        ending = rotation_order.shape_of(os.path.splitext(each)[1])
        if ending in endings and not compression.codec_of(each):
            yield os.path.join(folder, each)
