"""The composer shows and edits a `route`, and the edges from its outputs."""

from streamgrid import tasks
from streamgrid.dashboard.components.graph import Edge
from streamgrid.dashboard.composer.draft import Draft
from streamgrid.dashboard.composer.schema_fields import options_in

TEXT = """tasks:
  split:
    uses: route
    with:
      routes:
        - {name: bad, condition: status >= 500}
  write: {uses: file.write, inputs: [split.bad]}
"""


def drafted():
    draft = Draft()
    draft.set_text(TEXT)
    return draft


def test_an_edge_carries_outputs_through_every_edit():
    draft, edge = drafted(), Edge("split", "write")
    assert (draft.edges, draft.outputs_of("split")) == ([edge], ["bad", "_unmatched"])
    draft.set_on_edge(edge, "via", {"a": "b"})
    draft.connect(edge, "_unmatched")
    draft.rename_task("split", "sort")
    inputs = [{"from": f"sort.{name}", "via": {"a": "b"}} for name in ("bad", "_unmatched")]
    assert draft.tasks["write"]["inputs"] == inputs
    draft.set_outputs(edge := Edge("sort", "write"), ["_unmatched"])
    assert (draft.edges, draft.outputs_on(edge)) == ([edge], ["_unmatched"])
    draft.remove_task("sort")
    assert draft.tasks == {"write": {"uses": "file.write"}}


def test_routes_are_typed_one_to_a_line():
    draft, place = drafted(), ("tasks", "split", "with", "routes")
    field = options_in("route", tasks.find("route").options.json_schema())[0]
    assert field.format(draft.get(place)) == "bad: status >= 500"
    typed = 'posts: method in ["PUT", "POST"]\nbad: status >= 500'
    draft.put(place, field.read(typed, draft.get(place)))
    assert field.format(draft.get(place)) == typed
    assert draft.outputs_of("split") == ["posts", "bad", "_unmatched"]
