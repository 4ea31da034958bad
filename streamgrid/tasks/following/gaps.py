"""The signs that part of a log has gone unread, in words. Each text starts with a path."""

from collections.abc import Iterable, Iterator, Mapping

from streamgrid.tasks import codecs
from streamgrid.tasks.following.finding import Entry, number_of
from streamgrid.tasks.following.tracks import Track, is_closed

_WAY_OUT = "keep more rotated files, or name them in rotated"


def vanished(track: Track, successor: Entry | None) -> str:
    is_there = successor and successor.status.st_ino == track["identity"][0]
    fate = "truncated or replaced" if is_there else "removed or moved away"
    unread = 0 if codecs.codec_of(track["name"]) else track["stamp"][0] - track["offset"]
    loss = f"{unread:,} bytes or more are" if unread > 0 else "anything written after that is"
    return (
        f"{track['name']} was {fate} when {track['offset']:,} bytes of it had been read, and no "
        f"copy was found, so {loss} lost; {_WAY_OUT}"
    )


def uncopied(track: Track, copy: Entry) -> Iterator[str]:
    if (missed := track["stamp"][0] - max(copy.status.st_size, track["offset"])) > 0:
        yield (
            f"{track['name']} was truncated, and {missed:,} bytes or more that were written after "
            f"it was copied to {copy.name} are lost; rotate it by renaming"
        )


def damaged(track: Track, damage: str) -> str:
    return (
        f"{track['name']} is cut short or damaged ({damage}), so whatever it had after "
        f"{track['offset']:,} bytes is lost"
    )


def between_files(
    log: str, before: Mapping[int, Track], after: Mapping[int, Track], found: Iterable[Entry]
) -> Iterator[str]:
    """For a log with rotated files that have not been seen before. Others may have gone unseen."""
    old = [track for track in before.values() if track["log"] == log]
    kept = [(track, after[track["number"]]) for track in old if track["number"] in after]
    if any(track["head"][1] for track in old) and not any(_is_anchor(*each) for each in kept):
        yield f"{log} has none of the files that were last seen, so some may be lost; {_WAY_OUT}"
        return
    unread = (each for each in after.values() if each["log"] == log and not is_closed(each))
    numbers = {number_of(track["name"]) for track in unread if track["name"] != log} - {0}
    present = {number_of(entry.name) for entry in found if entry.log == log}
    for number in sorted(numbers)[:-1]:
        if number + 1 not in present:
            yield f"{log}.{number + 1} is missing from the rotated files, so it may be lost unread"


def _is_anchor(old: Track, new: Track) -> bool:
    """Whether it is still among the rotated files, and so all that came after it are too.

    Nothing shows which file is the copy of an empty one.
    """
    if new.get("gone") and "heir" not in new:
        return False
    return bool(old["head"][1]) or (old["identity"] == new["identity"] and not new["live"])
