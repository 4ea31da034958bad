"""Pairs the tasks that hold a conversation, as `folder.read` and `folder.write` do.

Such a source gets a copy for each of its consumers, so that none of those holds up another.
"""

from collections.abc import Mapping
from pathlib import PurePosixPath

from streamgrid.pipeline.plan.stage_checks import Complain, Stage
from streamgrid.protocol import value_codec


def in_pairs(stages: Mapping[str, Stage], complain: Complain) -> dict[str, Stage]:
    result = dict(stages)
    for name, stage in stages.items():
        consumers = [other for other, each in stages.items() if name in each.spec.inputs]
        if problem := _mismatch(stages, stage, consumers):
            complain(name, (), problem)
        elif stage.traits.speaks_to and _removes_anothers_files(stages, name):
            problem = "would remove files that another task reads; give one task all destinations"
            complain(name, ("with", "remove_source"), problem)
        elif stage.traits.speaks_to and len(consumers) > 1:
            options = value_codec.decode(stage.spec.options) | {"_destinations": len(consumers)}
            del result[name]
            for index, consumer in enumerate(consumers):
                if (copy := f"{name}.{index}") in stages:
                    complain(copy, (), f'has the name of a part of "{name}"; rename it')
                result[copy] = stage.with_spec(options=value_codec.encode(options))
                fed = stages[consumer].with_spec(inputs=(copy,))
                result[consumer] = fed._replace(vias={copy: fed.vias[name]} if fed.vias else {})
            for other in (
                other for other, each in stages.items() if name in each.spec.needs.values()
            ):
                complain(
                    other, ("needs",), f'needs "{name}", which has a result for each destination'
                )
    return result


def _mismatch(stages: Mapping[str, Stage], stage: Stage, consumers: list[str]) -> str | None:
    speaks_to, listens_to = stage.traits.speaks_to, stage.traits.listens_to
    if (speaks_to or listens_to) and stage.parallelism > 1:
        return "has one instance, which uses every path; remove parallelism"
    if speaks_to and {stages[each].spec.uses for each in consumers} != {speaks_to}:
        return (
            f"must feed {speaks_to} and nothing else; it compresses by itself, and via adds relays"
        )
    if listens_to and [stages[each].spec.uses for each in stage.spec.inputs] != [listens_to]:
        return f"must have one {listens_to} as its only input"
    return None


def _removes_anothers_files(stages: Mapping[str, Stage], name: str) -> bool:
    own = stages[name].spec
    options = value_codec.decode(own.options)
    others = (
        each.spec for other, each in stages.items() if other != name and each.traits.speaks_to
    )
    paths = (
        value_codec.decode(each.options).get("path") for each in others if each.worker == own.worker
    )
    folder = PurePosixPath(str(options.get("path")))
    return bool(options.get("remove_source")) and any(
        folder.is_relative_to(str(path)) or PurePosixPath(str(path)).is_relative_to(folder)
        for path in paths
    )
