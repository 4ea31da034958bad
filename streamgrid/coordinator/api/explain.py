"""The answer to `why`: the limit, what the scheduler made of it, and what would help. No I/O."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

from streamgrid.coordinator.api.explain_paths import PathExplainer, reached_cap
from streamgrid.coordinator.api.status import move_note
from streamgrid.coordinator.cluster.eligibility import format_labels
from streamgrid.coordinator.job.machine import Job
from streamgrid.errors import listing
from streamgrid.measurement.bottleneck import Activity, Finding
from streamgrid.measurement.links_and_loads import MeasurementService
from streamgrid.pipeline.task_types import BUFFERS, COMMAND, LIVE, UNDIVIDED
from streamgrid.protocol import status_text
from streamgrid.protocol.job_spec import STDIO
from streamgrid.protocol.status import Decision, Explanation, JobSummary, Limit
from streamgrid.units import format_duration, format_rate

_LISTED = 3


@dataclass
class Explainer:
    _job: Job
    _tasks: Mapping[str, Activity]
    _measurements: MeasurementService
    _now: float

    def explain(
        self, summary: JobSummary, findings: list[Finding], decision: Decision | None
    ) -> Explanation:
        lines = [status_text.headline(summary)]
        if findings:
            first, *others = findings[:_LISTED]
            lines.append(f"limit: {self._describe(first)}")
            lines += (f"also: {self._describe(each)}" for each in others if each.kind != "source")
        elif self._tasks and not summary.waiting_for:
            lines.append("limit: none shows yet, since its tasks have only just started or moved")
        lines += (*self._lags(), *self._drops(findings))
        stalls = self._stalls()
        lines += (f"stalled: {stall}" for stall in list(stalls.values())[:_LISTED])
        if findings:
            lines += self._paths(findings[0])
        if self._tasks:
            lines += self._scheduling(decision)
        if remedies := self._remedies(findings[0] if findings else None, stalls):
            lines.append(f"would help: {'; or '.join(remedies)}")
        if findings and findings[0].kind == "link" and not self._is_throttled(findings[0]):
            lines += self._paths_of(findings[0]).commands()
        if not summary.state.ended and (problem := self._job.checkpoints.problem(self._now)):
            lines.append(f"checkpoints are held up: {problem}")
        limit = self.limit(findings[0]) if findings else None
        return Explanation(
            summary.id, summary.name, summary.state, summary.waiting_for, limit, lines
        )

    def limit(self, finding: Finding) -> Limit:
        kind, name, producer, broken = finding
        task = self._tasks[name]
        lately = None if task.is_silent or broken else task.lately
        if kind != "link":
            return Limit(kind, name, task.worker, round(lately.flow, 0) if lately else 0.0)
        flow = round(lately.flow_from(producer), 0) if lately else 0.0
        source = self._tasks[producer].worker
        return Limit(kind, name, task.worker, flow, source, task.worker, not broken)

    # What the limit is.

    def _describe(self, finding: Finding) -> str:
        limit, task = self.limit(finding), self._tasks[finding.task]
        if finding.kind == "link":
            return self._describe_link(finding, limit)
        flow, role = format_rate(limit.flow), "task" if limit.kind == "cpu" else limit.kind
        subject = f'{role} "{limit.task}" on {limit.worker}'
        if task.is_silent or task.lately is None:
            return (
                f"{subject}. Its runner has not reported for {format_duration(round(task.silence))}"
                ", so a task there is computing or in a blocking call"
            )
        cpu = f"{task.lately.cpu:.2f} cores"
        is_outside = self._is_outside(limit.task)
        if limit.kind == "source":
            using = "" if is_outside else f" using {cpu}"
            return f"{subject}. It gives {flow}{using}, and all that it gives is taken"
        busy = f"busy {min(task.lately.busy, 1):.0%} of the time"
        if limit.kind != "cpu":
            using = "feeding its command" if is_outside else f"but uses only {cpu}"
            return f"{subject}. It takes {flow} and is {busy}, {using}"
        load = f", and {task.load:.1f} of the {task.cores} there are busy" if task.load else ""
        return (
            f'the CPU of {limit.worker}. Task "{limit.task}" handles {flow} and is {busy}; '
            f"it uses {cpu}{load}"
        )

    def _is_outside(self, name: str) -> bool:
        """A command at an end is no child of its runner, so its CPU time is not known."""
        task, uses = self._tasks[name], self._job.record.spec.tasks[name].uses
        return uses in (COMMAND, *STDIO) and not (task.inputs and task.outputs)

    def _describe_link(self, finding: Finding, limit: Limit) -> str:
        link = f"the link from {limit.source} to {limit.target}"
        ends = finding.producer, finding.task
        stream = f'from "{ends[0]}" to "{ends[1]}"'
        if finding.broken:
            path = f"no path from {limit.source} to {limit.target}"
            cause = self._connection_error(finding) or "nothing has answered yet"
            return f"{path}. The stream {stream} has no connection: {cause}"
        if paused := self._paused_end(finding):
            cause = f"{self._tasks[paused].worker} has used its monthly budget"
            return f"{link}. The stream {stream} is paused, since {cause}"
        if self._is_throttled(finding):
            cap = status_text.describe_max_rate(self._job.record.spec.max_rate, self._now)
            return f"{cap} on {limit.source}. The stream {stream} carries {format_rate(limit.flow)}"
        if not limit.flow:
            return f"{link}. Nothing arrives {stream}, though there is data to send"
        pair = limit.source or "", limit.worker
        known = self._measurements.link_views(self._now).get(pair)
        text = f"{link}. It carries {format_rate(limit.flow)} {stream}, with more to send"
        ours = self._job.record.id, *ends
        others = self._measurements.links[pair].carrying(self._now, besides=ours) if known else 0
        text += f", beside {format_rate(others)} of other streams" if others else ""
        if known and known.peak > 2 * (limit.flow + others):
            text += f"; at best it has given {format_rate(known.peak)}"
        return text

    def _connection_error(self, link: Finding) -> str | None:
        for end, other in permutations((link.producer, link.task)):
            if (report := self._job.report_of(end)) and other in report.connection_errors:
                return report.connection_errors[other]
        return None

    def _is_throttled(self, link: Finding) -> bool:
        return not link.broken and link.task in self._tasks[link.producer].throttled

    def _paused_end(self, link: Finding) -> str | None:
        return next((end for end in (link.task, link.producer) if self._tasks[end].is_paused), None)

    # How far behind the sinks are, and what is dropped for that.

    def _lags(self) -> Iterator[str]:
        job = self._job
        lags = ((job.lags.of(name, self._now), name) for name in job.record.spec.sinks())
        known = sorted(((lag, name) for lag, name in lags if lag is not None), reverse=True)
        if known:
            behind = [f'{status_text.format_lag(lag)} at "{name}"' for lag, name in known]
            yield f"lag: {listing(behind, 2 * _LISTED)}"

    def _drops(self, findings: list[Finding]) -> Iterator[str]:
        record = self._job.record
        for name, task in self._tasks.items():
            if record.spec.tasks[name].uses != LIVE:
                continue
            counters, fed = record.tasks[name].counters, record.spec.downstream([name])
            sinks = listing([f'"{each}"' for each in record.spec.sinks() if each in fed], _LISTED)
            so_far = status_text.describe_drops(counters.dropped, counters.gaps)
            if not (task.is_dropping and task.lately):
                earlier = f" now, but it has {so_far}" if counters.gaps else ""
                yield f"dropping: nothing on the way to {sinks}{earlier}"
                continue
            cause = next((each for each in findings if each.task in fed), None)
            reason = f", held back by {self._name(cause)}" if cause else ""
            rate = format_rate(task.lately.dropped)
            yield f"dropping: {rate} on the way to {sinks}{reason}; it has {so_far}"

    def _name(self, finding: Finding) -> str:
        limit = self.limit(finding)
        if limit.kind != "link":
            return f"the CPU of {limit.worker}" if limit.kind == "cpu" else f'"{limit.task}"'
        if self._is_throttled(finding):
            return status_text.describe_max_rate(self._job.record.spec.max_rate, self._now)
        return f"the link from {limit.source} to {limit.target}"

    # Servers that are down, and commands that are silent.

    def _stalls(self) -> dict[str, str]:
        """Buffers may hide these from back-pressure for a long time, so the tasks are asked."""
        stalls = {}
        for name, task in self._tasks.items():
            report, subject = self._job.report_of(name), f'task "{name}" on {task.worker}'
            if report and report.outage:
                stalls[name] = f"{subject} waits for its {report.outage_of}: {report.outage}"
            elif report and report.command_silence:
                silence = format_duration(round(report.command_silence))
                stalls[name] = f"the command of {subject} has been silent for {silence}"
        return stalls

    # The paths.

    def _paths(self, limit: Finding) -> Iterator[str]:
        """A path that has failed is listed whatever the limit is, since a reserve is gone."""
        others = [
            self._paths_of(Finding("link", consumer, producer))
            for consumer, task in self._tasks.items()
            for producer in task.inputs
            if producer in self._tasks and (producer, consumer) != (limit.producer, limit.task)
        ]
        if limit.kind == "link" and not (self._paused_end(limit) or self._is_throttled(limit)):
            paths = self._paths_of(limit)
            yield from (f"cause: {cause}" for cause in paths.causes())
            yield from paths.listing()
            if not self._capped_end(limit):
                yield f"more paths: {paths.outlook()}"
        for paths in [each for each in others if each.has_failures][:_LISTED]:
            yield from paths.listing()
        if limit.kind != "link" and not all(each.is_plain for each in others):
            yield "more paths: would not help, since no link is the limit"

    def _paths_of(self, link: Finding) -> PathExplainer:
        source, target = self._tasks[link.producer].worker, self._tasks[link.task].worker
        return PathExplainer(self._job, link.producer, link.task, source, target, self._now)

    def _capped_end(self, link: Finding) -> tuple[str, float] | None:
        """The worker at either end that is at its --max-rate, and that rate."""
        for worker in (self._tasks[end].worker for end in (link.task, link.producer)):
            if not link.broken and (cap := reached_cap(self._job.cluster.traffic.get(worker))):
                return worker, cap
        return None

    # What the scheduler did.

    def _scheduling(self, decision: Decision | None) -> Iterator[str]:
        record = self._job.record
        scheduler = f"scheduler {record.spec.scheduler.uses}"
        has_a_say = any(map(self._job.placer.is_movable, self._tasks))
        if has_a_say and decision:
            age = format_duration(max(0, round(self._now - record.submitted_at - decision.at)))
            yield f"{scheduler}, {age} ago: {status_text.describe_verdict(decision)}"
            for candidate in decision.candidates[: _LISTED + 1]:
                yield f"  {status_text.describe_candidate(candidate)}"
        elif has_a_say:
            yield f"{scheduler}: it has decided nothing"
        if record.migration and (note := move_note(self._job, record.migration.task)):
            yield f"under way: {record.migration.task} is {note}"
        moves = (*record.migrations[-1:], *record.aborted_migrations[-1:])
        if latest := max(moves, key=lambda move: move.epoch, default=None):
            yield f"latest move: {status_text.describe_move(latest)}"

    # What would help.

    def _remedies(self, limit: Finding | None, stalls: Collection[str]) -> list[str]:
        """A silent source may only be idle, so any other stall goes before it."""
        stalled = max(stalls, key=lambda name: bool(self._tasks[name].inputs), default=None)
        if stalled is None or (limit and limit.kind == "link"):
            return [self._remedy(limit)] if limit else []
        remedies = [self._remedy_for_stall(stalled)]
        if limit and limit.kind in ("cpu", "task"):
            remedies.append(self._remedy(limit))
        return remedies

    def _remedy_for_stall(self, name: str) -> str:
        report, group = self._job.report_of(name), self._job.record.spec.group_of(name)
        if report and report.outage and report.outage_of == "disk":
            return f'making room on the disk of "{group}"'
        if report and report.outage:
            return f'bringing back the server of "{group}", or correcting its address'
        return f'finding what the command of "{group}" is busy with'

    def _remedy(self, finding: Finding) -> str:
        name, spec = finding.task, self._job.record.spec
        group = spec.group_of(name)
        match finding.kind:
            case "link":
                return self._remedy_for_link(finding)
            case "source" if self._is_outside(name):
                return f'a faster command behind "{group}", or more input; no move would help'
            case "source":
                return "more input, or a faster supply of it; no move would help"
            case "sink":
                return f'a faster disk, server or command behind "{group}"; no link is the limit'
            case "task":
                overlap = "".join(f", or {each} to overlap that" for each in self._divisions(name))
                return f'finding what "{group}" waits for{overlap}'
        task = self._tasks[name]
        remedies = [f'{each} for "{group}"' for each in self._divisions(name)]
        remedies.append(self._way_out([name], "with a faster or idler core") or "a faster core")
        if task.lately and task.lately.queued > 0.2:
            remedies.append(f"less other work on {task.worker}")
        return "; or ".join(remedies)

    def _divisions(self, name: str) -> list[str]:
        """The options, if any, by which the task's work could be shared out."""
        task, spec = self._tasks[name], self._job.record.spec.tasks[name]
        if not (task.inputs and task.outputs) or spec.uses in (*UNDIVIDED, *BUFFERS):
            return []
        is_unsegmented = spec.uses == COMMAND and not spec.checkpoint
        return ["`segment` and `parallelism`" if is_unsegmented else "more `parallelism`"]

    def _remedy_for_link(self, finding: Finding) -> str:
        if paused := self._paused_end(finding):
            larger = f"a larger --monthly-budget on {self._tasks[paused].worker}"
            way_out = self._way_out([paused], "with budget left")
            return f"{larger}; or {way_out}" if way_out else larger
        if self._is_throttled(finding):
            return "a higher --max-rate for the job; no move and no other path would help"
        if capped := self._capped_end(finding):
            worker, cap = capped
            return f"a higher --max-rate on {worker}, which is capped at {format_rate(cap)}"
        way_out = self._way_out([finding.task, finding.producer], "on a better path")
        remedies: list[str | None]
        if finding.broken or not self.limit(finding).flow:
            remedies = ["checking both workers' --advertise and firewalls", way_out]
        else:
            settings = self._paths_of(finding).remedies()
            is_live = self._job.record.spec.tasks[finding.producer].uses == LIVE
            less = (
                "a lower rate at the source" if is_live else "compressing the data before that link"
            )
            remedies = [*settings, way_out, less]
        return "; or ".join(filter(None, [self._paths_of(finding).repair(), *remedies]))

    def _way_out(self, names: list[str], quality: str) -> str | None:
        """Says how one of these tasks could move, or returns None if they all have to stay."""
        job, spec = self._job, self._job.record.spec
        if (name := next(filter(job.placer.is_movable, names), None)) is None:
            return None
        if job.placer.destinations(name) and spec.scheduler.uses in ("static", "paper"):
            return f"the adaptive scheduler, or `streamgrid migrate {spec.name} {name} WORKER`"
        labels = spec.tasks[name].labels
        return f"another worker {quality}" + (f", labelled {format_labels(labels)}" * bool(labels))
