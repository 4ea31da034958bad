"""Cuts JSON into the items of its outermost arrays, however it arrives, and in bounded memory."""

import re
from typing import Any

from streamgrid.records.batch import Reject
from streamgrid.records.formats.lines import EXCERPT, Lines
from streamgrid.units import format_size

_IN_STRING = rb'[^"\\]*+(?:\\.[^"\\]*+)*+'
_STRING_REST = re.compile(_IN_STRING, re.DOTALL).match
_GAP = {False: re.compile(rb"\s*+").match, True: re.compile(rb"[\s,]*+").match}
"""What may come between items, by whether they are in an array."""
_NESTED, _IN_ARRAY, _ALONE = (
    re.compile(rb'(?:[^"\[\]{}%b]++|"%b")*+' % (ends, _IN_STRING), re.DOTALL).match
    for ends in (b"", b",", b"\n")
)
"""Each passes over all that can neither end an item nor change its depth."""


class ItemCutter:
    """A value that is in no array is an item too. It is not checked that an item is valid.

    line       the number of the line that has been reached
    in_array   an outermost array is open
    rest       a backslash, whose meaning depends on the next byte
    item       the unfinished item: its first `line`, its `size`, its `text` or only the beginning
               of that, its `depth` in brackets, whether it has `closed` one, and whether it is
               `in_string`
    """

    def __init__(self, source: str, limit: int, saved: dict[str, Any]) -> None:
        self._source, self._limit, self._saved = source, limit, saved
        saved.setdefault("line", 1)
        saved.setdefault("in_array", False)

    def feed(self, data: bytes, *, last: bool) -> Lines:
        saved, at = self._saved, 0
        numbers: list[int] = []
        data, items = saved.pop("rest", b"") + data, Lines([], numbers, [])
        while at < len(data):
            if "item" not in saved:
                at = self._find_item(data, at)
            elif (at := self._read_on(data, at)) < len(data):
                if saved["item"]["in_string"]:
                    saved["rest"] = data[at:]
                    break
                self._release(items, numbers)
        if last:
            self._finish(items, numbers)
        return items

    def _find_item(self, data: bytes, start: int) -> int:
        saved = self._saved
        at = _end(_GAP[saved["in_array"]](data, start))
        saved["line"] += data.count(b"\n", start, at)
        if (first := data[at : at + 1]) == (b"]" if saved["in_array"] else b"["):
            saved["in_array"] = not saved["in_array"]
            return at + 1
        if first:
            saved["item"] = {"line": saved["line"], "size": 0, "text": bytearray()}
            saved["item"].update(depth=0, in_string=False)
        return at

    def _read_on(self, data: bytes, start: int) -> int:
        """Returns where the item ends, or else how far it could be read."""
        item, in_array, at = self._saved["item"], self._saved["in_array"], start
        ends = b",]" if in_array else b"\n"
        while at < len(data):
            if item["in_string"]:
                if not data.startswith(b'"', at := _end(_STRING_REST(data, at))):
                    break
                item["in_string"], at = False, at + 1
                continue
            if not item["depth"] and not in_array and item.get("closed"):
                break
            skip = _NESTED if item["depth"] else _IN_ARRAY if in_array else _ALONE
            if (at := _end(skip(data, at))) == len(data):
                break
            if (mark := data[at]) in ends and not item["depth"]:
                break
            if mark in b"[{":
                item["depth"] += 1
            elif mark in b"]}":
                item.update(depth=max(0, item["depth"] - 1), closed=True)
            else:
                item["in_string"] = True
            at += 1
        self._saved["line"] += data.count(b"\n", start, at)
        item["size"] += at - start
        item["text"] += data[start:at]
        if item["size"] > self._limit:
            del item["text"][min(EXCERPT, self._limit) :]
        return at

    def _release(self, items: Lines, numbers: list[int]) -> None:
        item = self._saved.pop("item")
        if item["size"] > self._limit:
            reason = f"the item has {format_size(item['size'])}; raise max_record"
            items.rejects.append(Reject(reason, bytes(item["text"]), self._source, item["line"]))
        else:
            items.items.append(bytes(item["text"]).rstrip())
            numbers.append(item["line"])

    def _finish(self, items: Lines, numbers: list[int]) -> None:
        saved = self._saved
        if (item := saved.get("item")) and (item["depth"] or item["in_string"]):
            reason = (
                f"the input ends inside this item, after {format_size(item['size'])}; "
                "it is cut short, or has a stray quote or bracket"
            )
            items.rejects.append(Reject(reason, bytes(item["text"]), self._source, item["line"]))
            return
        if item:
            self._release(items, numbers)
        if saved["in_array"]:
            reason = "the array has no ] at its end, so the input may be cut short"
            items.rejects.append(Reject(reason, b"", self._source, saved["line"]))


def _end(found: re.Match[bytes] | None) -> int:
    assert found  # every pattern matches even nothing
    return found.end()
