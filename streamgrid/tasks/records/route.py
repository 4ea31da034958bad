"""`route`, which sends each record to one of several outputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import UNMATCHED, PlanHints
from streamgrid.api.record_context import RecordContext
from streamgrid.errors import OptionError
from streamgrid.records.batch import Problems, Records
from streamgrid.records.expressions.compiler import Expression
from streamgrid.tasks.input_checks import blaming, record_batches

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")


@dataclass(frozen=True)
class Route:
    name: str
    condition: str


def _hints(options: Mapping[str, Any]) -> PlanHints:
    tests = _compile(options["routes"])
    outputs = (*tests, UNMATCHED) if options["unmatched"] == "send" else tuple(tests)
    return PlanHints("records", "records", True, _fields(tests), outputs=outputs)


@with_hints(_hints)
@task(role="transform")
async def route(
    ctx: RecordContext,
    routes: list[Route],
    unmatched: Literal["send", "drop", "reject"] = "send",
) -> None:
    """Sends each record to the first route whose condition is true, or else to _unmatched."""
    tests = _compile(routes)
    async for batch in record_batches(ctx):
        problems: Problems = {}
        ctx.look_for(_fields(tests), batch)
        outputs = _choose(tests, batch, problems)
        if unmatched == "reject":
            strays = (row for row, output in enumerate(outputs) if output == UNMATCHED)
            problems = dict.fromkeys(strays, "it matches no route") | problems
        await ctx.reject_all(batch.rejects(problems))
        goes = [
            row not in problems and (output != UNMATCHED or unmatched == "send")
            for row, output in enumerate(outputs)
        ]
        await ctx.emit_to(batch.select(goes), [*compress(outputs, goes)])


def _choose(tests: Mapping[str, Expression], batch: Records, problems: Problems) -> list[str]:
    """Each record's output. A condition sees only the records that those before it have left."""
    outputs, rows = [UNMATCHED] * len(batch), [*range(len(batch))]
    for name, test in tests.items():
        failures: Problems = {}
        verdicts = test(batch, failures)
        for row in compress(rows, verdicts):
            outputs[row] = name
        problems |= {rows[at]: reason for at, reason in failures.items()}
        left = [not (verdict or at in failures) for at, verdict in enumerate(verdicts)]
        batch, rows = batch.select(left), [*compress(rows, left)]
    return outputs


def _compile(routes: Sequence[Route]) -> dict[str, Expression]:
    if not routes:
        raise OptionError("routes", "give one at least, as in [{name: big, condition: bytes > 99}]")
    tests = {}
    for index, each in enumerate(routes):
        with blaming(f"routes.{index}"):
            if not _NAME.fullmatch(each.name):
                raise ValueError(
                    f"{each.name!r:.80} cannot name a route; use up to 63 letters, digits, dashes "
                    "and underscores, with a letter or a digit first"
                )
            if each.name in tests:
                raise ValueError(f'"{each.name}" is there twice; join its conditions with "or"')
            tests[each.name] = Expression(each.condition, is_test=True)
    return tests


def _fields(tests: Mapping[str, Expression]) -> tuple[str, ...]:
    return tuple(field for test in tests.values() for field in test.fields)
