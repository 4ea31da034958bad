"""What `map` does without a function: `set`, `explode`, `rename`, `keep` and `drop`, in order."""

from collections.abc import Mapping, Sequence
from typing import Any

from streamgrid.api.record_context import RecordContext
from streamgrid.errors import OptionError
from streamgrid.records import reshaping
from streamgrid.records.batch import Problems, Records, Reject, Values
from streamgrid.records.expressions.compiler import Expression, SecretOf
from streamgrid.records.reshaping import Record, is_within
from streamgrid.tasks.input_checks import blaming


class FieldChanges:
    def __init__(
        self,
        assignments: Mapping[str, str],
        explode: str | None,
        rename: Mapping[str, str],
        keep: Sequence[str],
        drop: Sequence[str],
        secret: SecretOf,
    ) -> None:
        """Raises OptionError."""
        self._set = {}
        for name, text in assignments.items():
            with blaming(f"set.{name}"):
                self._set[name] = Expression(text, secret=secret)
        self._explode, self._rename, self._drop = explode, rename, drop
        made = [*(rename.get(name, name) for name in assignments), *rename.values()]
        unlisted = (name for name in made if not any(is_within(each, [name]) for each in keep))
        self._keep = (*keep, *unlisted) if keep else ()
        self._refuse_contradictions(keep, made)
        self.fields = tuple(field for each in self._set.values() for field in each.fields)
        """The fields that the expressions look at."""
        self._unseen = [
            *(name for name in (explode, *rename) if name and not is_within(name, assignments)),
            *(name for name in (*keep, *drop) if not is_within(name, [*assignments, *made])),
        ]
        """The other names that the records should have as they come, until one has."""

    def apply(self, batch: Records, problems: Problems) -> list[Any]:
        """Gives for each row a record, or a list of them, which is of no use if it is bad."""
        if isinstance(batch, Values):
            batch.columns([""])  # refuses all but dicts
        records = batch.decoded()
        batch.columns(self.fields)  # all in one pass
        columns = {name: self._evaluate(each, batch, problems) for name, each in self._set.items()}
        for name, column in columns.items():
            for record, value in zip(records, column, strict=True):
                record[name] = value
        if self._explode is None:
            return self._trimmed(records)
        results: list[Any] = []
        for row, record in enumerate(records):
            try:
                results.append(self._trimmed(reshaping.exploded(record, self._explode)))
            except TypeError as error:
                problems.setdefault(row, str(error))
                results.append(None)
        return results

    def header(self, header: Sequence[str]) -> list[str]:
        return [*self._trimmed([dict.fromkeys([*header, *self._set])])[0]] if header else []

    def rejects(self, batch: Records, problems: Problems) -> list[Reject]:
        """A bad record is as it came, but for the fields that were not to travel."""
        old_names = {new: old for old, new in self._rename.items()}
        kept = tuple(_respelt(name, old_names) for name in self._keep)
        dropped = [*self._drop, *(_respelt(name, old_names) for name in self._drop)]
        return [
            bad._replace(record=_pruned([bad.record], kept, dropped)[0])
            for bad in batch.rejects(problems)
        ]

    def watch(self, ctx: RecordContext, batch: Records) -> None:
        """Lets the job warn of names that do not mean what they seem to."""
        self._watch_for_nested(ctx, batch)
        if not (self._unseen and batch):
            ctx.look_for(self.fields, batch)
            return
        sample = {}
        for name, column in zip(self.fields, batch.columns(self.fields), strict=True):
            sample[name] = next((value for value in column if value is not None), None)
        records = batch.decoded()
        for name in self._unseen:
            found = reshaping.values_at(records, name)
            sample[name] = next((value for value in found if value is not None), None)
        ctx.look_for([*sample], Values([sample]))
        self._unseen = [name for name in self._unseen if sample[name] is None]

    def _trimmed(self, records: list[Record]) -> list[Record]:
        if self._rename:
            records = [reshaping.renamed(record, self._rename) for record in records]
        return _pruned(records, self._keep, self._drop)

    def _evaluate(self, expression: Expression, batch: Records, problems: Problems) -> list[Any]:
        """The cause of a failure quotes values, so it is left out if one is not to travel."""
        own: Problems = {}
        column = expression(batch, own)
        if own and (hidden := next(filter(self._hides, expression.fields), None)):
            reason = f'`{expression.text}` failed; the cause is not shown, as "{hidden}" is dropped'
            own = dict.fromkeys(own, reason)
        problems |= own | problems
        return column

    def _hides(self, field: str) -> bool:
        name = _respelt(field, self._rename)
        return _overlaps(name, self._drop) or bool(self._keep and not is_within(name, self._keep))

    def _watch_for_nested(self, ctx: RecordContext, batch: Records) -> None:
        """Whoever sets `user.email` may believe that the old value is gone."""
        for name, expression in self._set.items():
            is_copy = expression.text.strip() == name
            if "." not in name or is_copy or name in ctx.state.get("nested", ()):
                continue
            roots, values = batch.columns([root := name.partition(".")[0], name])
            pairs = zip(roots, values, strict=True)
            is_left = not is_within(root, self._drop)
            if is_left and any(isinstance(outer, dict) and old is not None for outer, old in pairs):
                ctx.state.setdefault("nested", []).append(name)
                ctx.warn(
                    f'set makes a top-level field called "{name}", and leaves what is inside '
                    f'"{root}" as it is; set a name without dots, and drop "{name}"'
                )

    def _refuse_contradictions(self, keep: Sequence[str], made: Sequence[str]) -> None:
        sources: dict[str, str] = {}
        for old, new in self._rename.items():
            if (other := sources.setdefault(new, old)) != old:
                raise OptionError(f"rename.{old}", f'"{other}" is renamed to "{new}" too')
        gone = {old: new for old, new in self._rename.items() if not is_within(old, sources)}
        for option, names in (("keep", keep), ("drop", self._drop)):
            for name in names:
                if (new := _respelt(name, gone)) != name:
                    raise OptionError(option, f'rename comes first, so "{name}" is "{new}" by then')
        for name in self._drop:
            if name in keep:
                raise OptionError("drop", f'"{name}" is in keep too; remove one')
            if name in made:
                raise OptionError("drop", f'it comes last, and would remove the new field "{name}"')


def _pruned(records: list[Record], keep: tuple[str, ...], drop: Sequence[str]) -> list[Record]:
    if keep:
        records = [reshaping.only(record, keep) for record in records]
    return [reshaping.without(record, drop) for record in records] if drop else records


def _overlaps(name: str, others: Sequence[str]) -> bool:
    return is_within(name, others) or any(is_within(other, [name]) for other in others)


def _respelt(name: str, renames: Mapping[str, str]) -> str:
    """The name of a field once it, or the nearest field that holds it, has been renamed."""
    old = max((old for old in renames if is_within(name, [old])), key=len, default=None)
    return name if old is None else renames[old] + name.removeprefix(old)
