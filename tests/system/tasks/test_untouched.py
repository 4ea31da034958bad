"""Values cross real workers as they were read, and what was changed is reported."""

import pytest


@pytest.fixture
async def bed(make_bed):
    return await make_bed("a", "b")


def reading(path, **more):
    return {"uses": "file.read", "with": {"path": path, "format": "csv"}, "worker": "a", **more}


def writing(path, source, **options):
    options = {"path": path, "format": "csv", **options}
    return {"uses": "file.write", "with": options, "inputs": [source], "worker": "b"}


def step(uses, source, parallelism=1, **options):
    return {"uses": uses, "with": options, "inputs": [source], "parallelism": parallelism}


async def succeeded(bed, tasks):
    status = await bed.client.wait(await bed.submit(tasks))
    assert status.state == "succeeded", status.error
    return status


@pytest.mark.slow
async def test_only_formulas_change_and_they_are_counted(bed, write, out):
    text = 'price,dial,total,change,handle\n19.90,+44,"1,234.50",-5%,@team\n5.00,+1,7,-,@ops\n'
    tasks = {
        "read": reading(write("in.csv", text)),
        "all": step("filter", "read", where="price > 1"),
        "whole": writing(out / "out.csv", "all"),
        "rolled": writing(out / "part-{seq}.csv", "all", roll={"size": "1MiB"}),
    }
    status = await succeeded(bed, tasks)
    assert [path.read_text() for path in out.iterdir()] == [text.replace("@", "'@")] * 2
    assert ["' before 2 cells" in warning for warning in status.warnings] == [True, True]


@pytest.mark.parametrize("rows", ["1,a\n", ""])
@pytest.mark.slow
async def test_a_result_without_rows_has_its_header(bed, write, out, rows):
    tasks = {
        "read": reading(write("in.csv", f"id,name\n{rows}")),
        "none": step("filter", "read", 2, where="id > 5"),
        "more": step("map", "none", set={"twice": "2 * id"}),
        "count": step("aggregate", "more", by="name", values={"n": "count()"}),
        "rows": writing(out / "rows.csv", "more"),
        "counts": writing(out / "counts.csv", "count"),
    }
    assert not (await succeeded(bed, tasks)).warnings
    assert (out / "rows.csv").read_text() == "id,name,twice\n"
    assert (out / "counts.csv").read_text() == "name,n\n"


@pytest.mark.slow
async def test_instances_agree_on_what_a_column_holds(bed, write, out, tmp_path):
    write("in/1.csv", "k,zip\na,10001\n")
    write("in/2.csv", "k,zip\nb,10001\nc,02134\n")
    tasks = {
        "read": reading(tmp_path / "in/*.csv", parallelism=2),
        "count": step("aggregate", "read", by="zip", values={"n": "count()"}),
        "write": writing(out / "out.jsonl", "count", format="jsonl"),
    }
    await succeeded(bed, tasks)
    counts = sorted((out / "out.jsonl").read_text().split())
    assert counts == ['{"zip":"02134","n":1}', '{"zip":"10001","n":2}']
