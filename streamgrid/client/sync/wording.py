"""Puts what a job says in the terms of `sync`, whose user has named no task or temporary worker."""

import re
from collections.abc import Sequence

from streamgrid.client.place import Place
from streamgrid.client.reach import End
from streamgrid.client.sync.options import READ, WRITE

_FAILED = re.compile(r'task "\w+" on worker "[^"]+" failed: ')
_RESTARTED = re.compile(r"^restarted from (checkpoint \d+|the beginning)")
_SERVER = re.compile(r'the server of (?=task ")')


def in_our_terms(ends: Sequence[End], places: Sequence[Place], text: str) -> str:
    text = _RESTARTED.sub("went on after trouble", _SERVER.sub("", _FAILED.sub("", text)))
    for end, place in zip(ends, places, strict=True):
        text = text.replace(f"{end.worker}:{end.path}", str(place))
        if not place.worker:
            text = text.replace(f'worker "{end.worker}"', str(place.login or "this machine"))
    for task, role in (READ, "the source"), (WRITE, "the destination"):
        text = text.replace(f'task "{task}"', role)
    return text
