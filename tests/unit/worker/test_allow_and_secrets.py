"""What a worker refuses of an assignment."""

from streamgrid.protocol.assignments import Assignment, Fault, Order
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.worker.allow_and_secrets import apply_allowlist
from streamgrid.worker.config import WorkerConfig


def test_a_worker_holds_to_its_allowance_whatever_it_is_told():
    specs = [TaskSpec(uses, b"") for uses in ("checksum", "exec")]
    orders = tuple(Order(spec.uses, 1, spec, {}, {}, {}) for spec in specs)
    kept, refusals = apply_allowlist(
        Assignment("job", orders, "digest"), WorkerConfig(allow=("checksum",))
    )
    assert (kept.orders, kept.bundle) == (orders[:1], None)
    assert [(each.task, each.fault) for each in refusals] == [("exec", Fault.PERMANENT)]
