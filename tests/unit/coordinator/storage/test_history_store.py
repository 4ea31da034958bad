import sqlite3
from contextlib import closing

import msgspec
import pytest

from streamgrid.coordinator.storage import history_store
from streamgrid.coordinator.storage.history_store import HistoryStore
from streamgrid.coordinator.storage.sqlite import StoreError
from streamgrid.protocol.status import (
    Decision,
    LogLine,
    Quantity,
    Sample,
)

LINK = Quantity("bandwidth", "a", "b")
DAY = 86400
NOW = 1000 * DAY


@pytest.fixture
async def store(tmp_path):
    store = HistoryStore(tmp_path / "history.db")
    await store.open()
    yield store
    await store.close()


async def test_history_is_thinned_with_age_and_keeps_its_mean(store):
    times = [NOW - 40 * DAY, *range(NOW - 2 * DAY, NOW, 10)]
    await store.add([(LINK, Sample(time, time % 20)) for time in times], [])
    for _ in range(2):
        await store.thin(NOW)
    samples = await store.samples(LINK, NOW)
    assert len(samples) == 24 + 23 * 60 + 360
    assert {value for _, value in samples[:-360]} == {5}
    assert samples[-2:] == await store.samples(LINK, NOW, 2) == [(NOW - 20, 0), (NOW - 10, 10)]


async def test_the_oldest_go_when_there_are_too_many(store, monkeypatch):
    monkeypatch.setattr(history_store, "MAX_SAMPLES", 3)
    monkeypatch.setattr(history_store, "MAX_DECISIONS", 2)
    await store.add(
        [(LINK, Sample(NOW - age, age)) for age in range(9)],
        [("job", Decision(at, "stay", "relay", "r1")) for at in range(9)],
    )
    await store.thin(NOW)
    assert [value for _, value in await store.samples(LINK, NOW)] == [2, 1, 0]
    assert [each.at for each in await store.decisions("job", 99)] == [7, 8]


async def test_decisions_to_stay_crowd_out_no_move(store, monkeypatch):
    monkeypatch.setattr(history_store, "MAX_DECISIONS", 5)
    move, *stays = [Decision(at, "stay" if at else "move", "relay", "r1") for at in range(200)]
    await store.add([], [("job", each) for each in (move, *stays)])
    await store.thin(NOW)
    assert await store.decisions("job", 99) == [move, *stays[-5:]]
    assert await store.decisions("job", 3) == stays[-3:]
    assert await store.decisions("job", 3, stays=2) == [move, *stays[-2:]]


async def test_the_decisions_in_a_history_of_version_2_are_told_apart(tmp_path):
    move, stay = Decision(1, "move", "stay", "r1", "action stay"), Decision(2, "stay", "it", "r1")
    with closing(sqlite3.connect(tmp_path / "history.db")) as db, db:
        db.executescript(";".join([HistoryStore.STEPS[0], "PRAGMA user_version = 2"]))
        rows = [(each.at, each.task, msgspec.msgpack.encode(each)) for each in (move, stay)]
        db.executemany("INSERT INTO decisions VALUES ('job', ?, ?, ?)", rows)
    store = HistoryStore(tmp_path / "history.db")
    await store.open()
    assert await store.decisions("job", 9) == [move, stay]
    assert await store.decisions("job", 9, stays=0) == [move]
    await store.close()


async def test_a_decision_is_rewritten_once_its_gain_is_known(store):
    first, known = (Decision(1.5, "move", "relay", "r2", realised_gain=gain) for gain in (None, 7))
    await store.add([], [("job", first), ("other", first)])
    await store.add([], [("job", known)])
    assert await store.decisions("job", 9) == [known]


async def test_a_damaged_file_is_set_aside(write, tmp_path):
    store = HistoryStore(write("history.db", "x" * 1000))
    await store.open()
    assert await store.quantities() == {}
    await store.close()
    assert (tmp_path / "history.db.damaged").read_text() == "x" * 1000


async def test_format_1_is_refused_and_left_as_it_is(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "history.db")) as db:
        db.execute("PRAGMA user_version = 1")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="format 1, which no release of streamgrid wrote"):
        await HistoryStore(path).open()
    assert path.read_bytes() == before


async def test_logs_are_capped(store, monkeypatch):
    monkeypatch.setattr(history_store, "MAX_LINES_OF_A_JOB", 3)
    await store.add([], [], [(job, LogLine(0, None, str(n))) for n in range(5) for job in "ab"])
    first, cursor = await store.lines("a", 0, 2)
    rest, _ = await store.lines("a", cursor, 2)
    assert [line.text for line in first + rest] == ["2", "3", "4"]
    assert await store.before_tail("a", 1) == cursor
