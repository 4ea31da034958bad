"""Which jobs a client token may submit."""

import pytest
from msgspec.structs import replace

from streamgrid.errors import ConfigError, RequestError
from streamgrid.pipeline import grants
from streamgrid.protocol import value_codec
from streamgrid.protocol.assignments import Assignment, Order
from streamgrid.protocol.grants import ClientTerms, Grant
from streamgrid.protocol.job_spec import JobSpec, RecoverySpec, SchedulerSpec, TaskSpec, Wiring
from streamgrid.worker.allow_and_secrets import apply_allowlist
from streamgrid.worker.config import WorkerConfig

TOKEN = "c0123456789ab"
HOME, ANOTHERS = f"laptop~{TOKEN}00", "laptop~cffffffffffff00"
GRANTS = grants.parse(["a:/in:ro", "b:/out/"])
NOTHING = value_codec.encode({})


def task(uses, worker, **options):
    return TaskSpec(uses, value_codec.encode(options), worker=worker)


READ, WRITE = task("folder.read", "a", path="/in/x"), task("folder.write", "b", path="/out")
STDIN = replace(task("stdin", HOME), spool_server="key@/socket")
TO_FILE = task("file.write", "b", path="/out/x", if_exists="fail", mode=None)


def confined(source=READ, sink=WRITE, **fields):
    tasks = {"source": source, "sink": replace(sink, inputs=("source",))}
    spec = replace(JobSpec("job", tasks, SchedulerSpec("adaptive", NOTHING)), **fields)
    return grants.confined(spec, TOKEN, GRANTS)


def test_each_task_is_given_the_grants_of_its_own_worker_whatever_it_claims():
    spec = confined(sink=replace(WRITE, client=ClientTerms(TOKEN, {"/": True})))
    assert [spec.grants_on(each) for each in "abc"] == [{"/in": False}, {"/out": True}, {}]
    assert spec.owner == TOKEN


def test_its_own_machine_may_use_any_path_and_streams_may_have_relays():
    assert confined(task("folder.read", HOME, path="/etc", remove_source=True), max_time=60.0)
    assert confined(STDIN, replace(TO_FILE, via={"source": {"role": "relay"}}))


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"sink": task("folder.write", "a", path="/in")}, "may not change a:/in"),
        ({"sink": task("folder.write", "b", path="/out/../etc")}, "may not change"),
        ({"sink": task("folder.write", "b", path="/outer")}, "may not change"),
        ({"sink": task("folder.write", "b", path="out")}, "may not change"),
        ({"sink": task("folder.write", "b", path={"secret": "x"})}, "must give"),
        ({"sink": task("folder.write", "c", path="/out")}, "may not use worker 'c'"),
        ({"sink": task("folder.write", None, path="/out")}, "may not use worker"),
        ({"sink": task("folder.write", ANOTHERS, path="/out")}, "may not use worker"),
        ({"source": task("folder.read", "a", path="/out")}, "may not read a:/out"),
        ({"source": task("folder.read", "a", path="/in", remove_source=True)}, "may not change"),
        ({"source": task("folder.read", "b", path="/out", receipts="/out/r")}, "option receipts"),
        ({"source": task("file.read", "a", path="/in/x"), "sink": TO_FILE}, "may only run"),
        ({"source": STDIN, "sink": task("exec", "b", command=["id"])}, "may only run"),
        ({"source": STDIN, "sink": task("file.write", "b", path="/out/x", roll={})}, "option roll"),
        ({"source": replace(STDIN, worker="b"), "sink": TO_FILE}, "leave out --from"),
        ({"sink": replace(WRITE, spool_server="key@/socket")}, "leave out --from"),
        ({"sink": replace(WRITE, secrets=("key",))}, "a task secrets"),
        ({"sink": replace(WRITE, needs={"path": "source"})}, "a task needs"),
        ({"sink": replace(WRITE, requires=("numpy",))}, "a task requires"),
        ({"sink": replace(WRITE, wiring=Wiring(index=1))}, "a task wiring"),
        ({"bundle": "digest"}, "a job bundle"),
        ({"scheduler": SchedulerSpec("mine:Scheduler", NOTHING)}, "a scheduler"),
        ({"recovery": RecoverySpec(checkpoint_every=0)}, "checkpoints"),
        ({"tasks": {}}, "may only run"),
    ],
)
def test_anything_else_is_refused(change, refusal):
    with pytest.raises(RequestError, match=f"{refusal}.*; its grants are a:/in:ro, b:/out$"):
        confined(**change)


def test_a_worker_checks_again():
    terms = ClientTerms(TOKEN, {"/out": True})
    specs = [WRITE, task("exec", "b"), task("folder.write", "b", path="/etc")]
    orders = tuple(Order("task", 1, replace(each, client=terms), {}, {}, {}) for each in specs)
    kept, refusals = apply_allowlist(Assignment("job", orders, "digest"), WorkerConfig(name="b"))
    assert (kept.orders, kept.bundle, len(refusals)) == (orders[:1], None, 2)


def test_grants_are_parsed():
    assert (Grant("a", "/in", False), Grant("b", "/out")) == GRANTS
    for texts in (["/in"], ["a:in"], ["a:/in/.."], ["a:/in:rw"], ["a:/in", "a:/in/kept:ro"]):
        with pytest.raises(ConfigError, match="--grant"):
            grants.parse(texts)
