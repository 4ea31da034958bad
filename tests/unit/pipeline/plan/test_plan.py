"""What the loader makes of record tasks, and what it refuses."""

import pytest

from streamgrid import ConfigError
from streamgrid.client.validation import load
from streamgrid.protocol import value_codec
from streamgrid.protocol.job_spec import OutputRoute

HEAD = """tasks:
  raw: {uses: file.read, with: {path: /in.tar}, worker: a}
  read: {uses: file.read, with: {path: /logs/*.jsonl, format: jsonl}, worker: a}
"""
COUNT = "uses: aggregate, inputs: [read], with: {values: {n: count()}"


@pytest.fixture
def tasks_of(write):
    def tasks_of(*lines):
        text = HEAD + "".join(f"  {line}\n" for line in lines)
        return load(write("p.yaml", text), local=False).spec.tasks

    return tasks_of


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("uses: filter, with: {where: x}, inputs: [raw]", 'set format on "raw", or put a decode'),
        ("uses: compress, inputs: [read]", "put an encode task"),
        ("uses: file.write, with: {path: /o}, inputs: [read], worker: a", "set its format"),
        ("uses: filter, with: {where: x = 1}, inputs: [read]", "where: .* compare with =="),
        ("uses: map, inputs: [read]", "either set"),
        ("uses: map, with: {set: {a: 'f(x)'}}, inputs: [read]", 'set.a: there is no function "f"'),
        ("uses: map, with: {function: 'json:lods'}, inputs: [read]", "module of Python itself"),
        ("uses: aggregate, with: {values: {n: avg(x)}}, inputs: [read]", 'did you mean "mean"'),
        (COUNT + ", by: n}", 'two fields called "n"'),
        (COUNT + ", window: {sise: 1s}}", 'did you mean "size"'),
        (COUNT + ", window: {size: 1s, gap: 1s}}", "give size"),
        (COUNT + ", window: {size: 1s, lateness: 1s}}", "set time_field"),
        (COUNT + ", window: {size: 1mo, slide: 1d}}", "both in months"),
        (COUNT + ", window: {size: 1.5mo}}", "whole months"),
        (COUNT + ", by: status // 100}", "by: .* is an expression"),
        ("uses: relay, inputs: [read], parallelism: 2, key: id % 2", "is an expression"),
        (COUNT + "}, parallelism: 2", "has one group"),
        (COUNT + ", by: a}, parallelism: 2, key: b", "split its groups by b"),
        (COUNT + ", on_error: ignore}", "'fail' or 'skip'"),
        (COUNT + ", on_error: skip}", "nowhere to keep its bad records"),
        (COUNT + ", rejects: /bad}", "add on_error: skip"),
        ("uses: relay, inputs: [raw], parallelism: 2", "sends bytes"),
        ("uses: decode, with: {format: jsonl, delimiter: ;}, inputs: [raw]", "no use for it"),
        (
            "uses: file.write, with: {path: /o}, inputs: [raw], worker: a, parallelism: 2",
            "writes one file",
        ),
        (
            "uses: file.write, with: {path: /logs/o.jsonl}, inputs: [raw], worker: a",
            "narrow the glob",
        ),
    ],
)
def test_refusals(tasks_of, task, message):
    with pytest.raises(ConfigError, match=f"p.yaml:4: .*{message}"):
        tasks_of(f"t: {{{task}}}")


def test_a_relay_does_not_hide_what_it_carries(tasks_of):
    with pytest.raises(ConfigError, match='"r" sends bytes'):
        tasks_of(
            "r: {uses: relay, inputs: [raw]}", "t: {uses: filter, with: {where: x}, inputs: [r]}"
        )


def test_instances_are_wired_for_their_place(tasks_of):
    tasks = tasks_of(
        "keep: {uses: filter, with: {where: ok, on_error: skip}, inputs: [read], parallelism: 2}",
        "hop: {uses: relay, inputs: [keep], parallelism: 2}",
        "sum: {uses: aggregate, inputs: [hop], parallelism: 2,"
        " with: {by: k, values: {n: sum(x)}, window: {size: 1s, time_field: t}}}",
        "out: {uses: file.write, with: {path: /o, format: jsonl}, inputs: [sum], worker: b}",
    )
    assert tasks["read"].wiring.routes == (OutputRoute(("keep.0", "keep.1")),)
    assert tasks["read"].wiring.fields == ("ok", "k", "x", "t")
    assert tasks["hop.1"].inputs == ("keep.1",)
    assert tasks["hop.1"].wiring.routes == (OutputRoute(("sum.0", "sum.1"), ("k",)),)
    assert tasks["sum.0"].wiring.lineages == {"hop.0": 1, "hop.1": 1}
    assert tasks["sum.0"].wiring.shares == {"hop.0": 0.5, "hop.1": 0.5}
    assert [name for name, task in tasks.items() if task.wiring.as_json] == ["sum.0", "sum.1"]
    writer = tasks["keep.rejects"]
    assert (writer.inputs, writer.worker) == (("keep.0", "keep.1"), "b")
    assert value_codec.decode(writer.options)["path"] == "/o.keep.rejects"


def test_too_many_instances_are_refused_before_they_are_built(tasks_of):
    with pytest.raises(ConfigError, match="lower the parallelism"):
        tasks_of(
            "t: {uses: relay, inputs: [read], parallelism: 256}",
            "u: {uses: relay, inputs: [t], parallelism: 256, key: k}",
        )


@pytest.mark.parametrize("order", [1, -1])
def test_a_via_after_a_join_is_on_the_stream_that_leaves_the_joins_worker(tasks_of, order):
    consumers = [
        "far: {uses: relay, inputs: [{from: cat, via: {role: hop}}, late], worker: c}",
        "near: {uses: relay, inputs: [cat], worker: b}",
    ]
    tasks = tasks_of(
        "cat: {uses: exec, with: {command: [cat], segment: 1MB}, inputs: [raw], parallelism: 2}",
        "early: {uses: relay, inputs: [raw]}",
        "late: {uses: relay, inputs: [early]}",
        *consumers[::order],
    )
    assert tasks["cat.join"].worker == "b"
    vias = {name: task.via for name, task in tasks.items() if task.via}
    assert vias == {"far": {"cat.join": {"role": "hop"}}}
