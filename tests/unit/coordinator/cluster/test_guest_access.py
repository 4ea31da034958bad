"""Which tasks and files a guest is given."""

import pytest
from msgspec.structs import replace

from streamgrid.coordinator.cluster.guest_access import GuestAccess
from streamgrid.coordinator.job.job_record import WorkerRecord
from streamgrid.errors import RequestError
from streamgrid.pipeline import allowlist
from streamgrid.protocol.assignments import Phase
from streamgrid.protocol.grants import ClientTerms, Grant
from streamgrid.protocol.job_spec import TaskSpec, Wiring
from streamgrid.protocol.messages import LogLines
from streamgrid.scheduling import Move
from streamgrid.scheduling.invocation import Advice
from streamgrid.transport.security.tls import Guest
from tests.unit.coordinator.job.story import CHAIN, Story

RELAY = {"role": "relay"}
NAMELESS, NAMED, LABELLED = Guest("id"), Guest("id", "r2"), Guest("id", "r2", RELAY)
ONLY_RELAY = LABELLED._replace(allow=("relay",))


def story_with(token, tasks, name="r2", bundle=None):
    """The guest says of itself that it has role=relay."""
    story = Story(tasks, bundle=bundle)
    admit(story, token, name)
    return story


def admit(story, token, name):
    story.cluster.workers[name] = WorkerRecord(
        name, "second", RELAY, (f"{name}:1",), guest=token.id
    )
    story.cluster.guests[name] = token
    story.cluster.connect(name)


def chain(uses, **choice):
    return CHAIN | {"relay": TaskSpec(uses, b"", ("read",), **choice)}


@pytest.mark.parametrize(
    ("token", "uses", "choice", "is_candidate"),
    [
        (LABELLED, "exec", {}, False),
        (LABELLED, "relay", {}, False),
        (NAMED, "exec", {"labels": RELAY}, False),
        (NAMED, "exec", {"labels": RELAY, "worker": "r2"}, False),
        (NAMED, "exec", {"worker": "r2"}, True),
        (NAMED, "relay", {"labels": RELAY}, True),
        (LABELLED, "exec", {"labels": RELAY}, True),
        (NAMELESS, "exec", {"worker": "r2"}, False),
        (NAMELESS, "compress", {"labels": RELAY}, False),
        (NAMELESS, "relay", {"worker": "r2"}, True),
        (NAMELESS, "relay", {"labels": RELAY}, True),
        (ONLY_RELAY, "exec", {"worker": "r2"}, False),
        (ONLY_RELAY, "exec", {"labels": RELAY}, False),
        (ONLY_RELAY, "relay", {"labels": RELAY}, True),
    ],
)
def test_a_guest_is_chosen_by_name_or_by_its_token(token, uses, choice, is_candidate):
    story = story_with(token, chain(uses, **choice))
    assert ("r2" in story.job.placer.candidates("relay")) == is_candidate


def test_neither_a_scheduler_nor_a_user_can_send_it_another_task():
    story = story_with(NAMED, chain("exec", labels=RELAY))
    story.job.on_advice(Advice({"relay": Move("relay", "r2", "")}))
    story.step()
    story.start()
    story.job.on_advice(Advice(move=Move("relay", "r2", "")))
    story.step()
    with pytest.raises(RequestError, match="token was made without --label role=relay"):
        story.job.migrate("relay", "r2")
    assert "r2" not in story.told


def test_a_task_whose_worker_is_lost_waits_sooner_than_go_to_a_guest():
    story = story_with(NAMED, chain("exec", labels=RELAY)).start()
    story.lose("r1")
    assert 'worker "r1" to return' in story.job.waiting_for(story.now)
    assert "r2" not in story.told


def test_a_task_does_not_go_home_to_a_name_that_a_guest_has_taken():
    story = Story(chain("file.write", movable=False)).start()
    admit(story, Guest("id", "r1"), "r1")
    story.step()
    story.step(after=1)
    assert story.order("r1", "relay") is None
    assert "is a guest" in story.job.waiting_for(story.now)


@pytest.mark.parametrize(("via", "is_candidate"), [({}, False), (RELAY, True)])
def test_a_stream_passes_a_guest_only_by_its_labels(via, is_candidate):
    write = replace(CHAIN["write"], inputs=("read",), via={"read": via})
    story = story_with(NAMELESS, {"read": CHAIN["read"], "write": write}).start()
    assert ("r2" in story.order("a", "read").relays["write"]) == is_candidate
    assert ("r2" in story.told) == is_candidate


@pytest.mark.parametrize("token", [NAMELESS, ONLY_RELAY])
@pytest.mark.parametrize(("uses", "candidates"), [("relay", ("r1", "r2")), ("compress", ("r1",))])
def test_a_cut_and_a_join_go_only_where_their_neighbours_may(token, uses, candidates):
    tasks = {
        "read": CHAIN["read"],
        "before": TaskSpec(uses, b"", ("read",), labels=RELAY),
        "cut": TaskSpec("exec.cut", b"", ("before",), labels=RELAY),
        "work": TaskSpec("exec", b"", ("cut",)),
        "join": TaskSpec("exec.join", b"", ("work",), labels=RELAY),
        "after": TaskSpec(uses, b"", ("join",), labels=RELAY),
    }
    placer = story_with(token, tasks).job.placer
    assert placer.candidates("cut") == placer.candidates("join") == candidates


def test_a_cut_of_several_inputs_goes_only_where_its_task_may():
    tasks = {
        "read": CHAIN["read"],
        "before": TaskSpec("relay", b"", ("read",), labels=RELAY),
        "cut": TaskSpec("exec.cut", b"", ("before", "read"), labels=RELAY),
        "work": TaskSpec("exec", b"", ("cut",), labels=RELAY),
    }
    assert story_with(NAMELESS, tasks).job.placer.candidates("cut") == ("r1",)


@pytest.mark.parametrize(
    ("choice", "is_kept"),
    [({}, False), ({"worker": "a"}, False), ({"worker": "r2"}, True), ({"labels": RELAY}, True)],
)
def test_rejects_go_only_to_a_guest_that_may_be_given_their_task(choice, is_kept):
    tasks = {
        "read": CHAIN["read"],
        "clean": TaskSpec("map", b"", ("read",), wiring=Wiring(rejects="kept"), **choice),
        "kept": TaskSpec("file.write", b"", ("clean",), worker="r2"),
        "write": TaskSpec("file.write", b"", ("clean",), worker="r2"),
    }
    placer = story_with(LABELLED, tasks).job.placer
    assert placer.candidates("kept") == (("r2",) if is_kept else ())


@pytest.mark.parametrize(
    ("token", "bundle"), [(NAMELESS, None), (NAMED, None), (ONLY_RELAY, None), (LABELLED, "digest")]
)
def test_a_jobs_files_are_only_for_a_guest_that_may_run_its_code(token, bundle):
    tasks = CHAIN | {"own": TaskSpec("mine:task", b"", labels=RELAY)}
    story = story_with(token, tasks, bundle="digest")
    assert [story.job.placer.bundle_for(name) for name in ("r1", "r2")] == ["digest", bundle]


@pytest.mark.parametrize(
    ("stated", "token", "common"),
    [
        (None, None, None),
        (None, ["relay"], ("relay",)),
        (["*"], ["relay", "mine:*"], ("relay",)),
        (["file.read", "exec"], ["file.*"], ("file.read",)),
        (["exec"], ["relay"], ()),
    ],
)
def test_a_guest_allows_what_both_it_and_its_token_do(stated, token, common):
    assert allowlist.common(stated, token) == common


def test_a_guest_is_heard_on_a_job_until_shortly_after_its_task_has_gone():
    story, line = Story().start(), LogLines("id", [])
    holder, other = (GuestAccess(name, lambda: {"id": story.job}) for name in ("r1", "r2"))
    assert (holder.admits(line, 0), other.admits(line, 0)) == (True, False)
    story.report("r1", "relay", Phase.FINISHED)
    assert [holder.admits(line, now) for now in (1, 4, 7)] == [True, True, False]


def test_a_clients_temporary_worker_gets_only_that_tokens_tasks_and_never_relays():
    token, other = (Guest.new_client([Grant("a", "/in")]) for _ in range(2))
    cluster = story_with(token, CHAIN, name := f"laptop~{token.id}").cluster
    for owner in (token, other, None):
        task = TaskSpec("stdin", b"", worker=name, client=owner and ClientTerms(owner.id, {}))
        assert cluster.candidates(task) == ((name,) if owner is token else ())
    assert name not in (*cluster.relays(RELAY), *cluster.relays({}))
