"""The dashboard's composer, in the system's Chromium."""

import re
from contextlib import asynccontextmanager

from playwright.async_api import expect

from streamgrid import validate
from tests.system.dashboard.browsing import box, button, in_a_browser
from tests.testbed.browser import dashboard, tab
from tests.testbed.files import random_file, same_content


async def fill(page, label, text, appears_as=None):
    await page.locator(".settings").get_by_label(label, exact=True).fill(str(text))
    await expect(page.locator(".cm-content")).to_contain_text(str(appears_as or text))


async def add(page, uses):
    await button(page.locator(".palette"), uses).click()
    await expect(page.locator(".settings")).to_contain_text(f"Task: {uses}")


def field(page, label):
    return page.locator(".settings").get_by_label(label, exact=True)


def mark(page, label):
    """The field, with the message under it, if it is marked."""
    return page.locator(".settings .q-field--error").filter(
        has=page.get_by_label(label, exact=True)
    )


async def select(page, task):
    await box(page, task).locator(".face").click()
    await expect(field(page, "name")).to_have_value(task)


async def save(page):
    await button(page, "Save").click()
    await expect(page.get_by_text("unsaved")).to_be_hidden()


@asynccontextmanager
async def composing(env, file):
    async with dashboard(env, file) as address, tab(address) as page:
        await page.goto("/compose")
        yield page


@in_a_browser
async def test_the_papers_program_is_composed_run_and_seen_to_move(make_bed, tmp_path, out):
    bed, source = await make_bed(rate=4e6), random_file(tmp_path / "source", 2 * 10**8)
    async with dashboard(bed.env, cwd=tmp_path) as address, tab(address) as page:
        await page.get_by_role("link", name="Compose").click()
        await add(page, "file.read")
        await expect(page.locator(".settings")).to_contain_text('lacks "path"')
        await fill(page, "path *", source)
        await fill(page, "worker", "a", "worker: a")
        await add(page, "relay")
        await fill(page, "labels", "role: relay")
        await add(page, "file.write")
        await fill(page, "path *", out / "copy")
        await fill(page, "worker", "b", "worker: b")
        await box(page, "read").locator(".port.stream").click()
        await box(page, "relay").locator(".face").click()
        await expect(page.locator('[data-edge="read>relay"]')).to_be_visible()
        await box(page, "relay").locator(".port.stream").drag_to(box(page, "write"))
        await expect(page.locator('[data-edge="relay>write"]')).to_be_visible()
        await button(page, "Pipeline settings").click()
        await page.get_by_label("scheduler", exact=True).click()
        await page.get_by_role("option", name="paper").click()
        await expect(page.get_by_label("floor")).to_be_visible()
        await fill(page, "window", "1s")
        await fill(page, "floor", "1MB/s")
        await button(page, "Save").click()
        await expect(page.get_by_text("Saved", exact=True)).to_be_visible()
        validate(tmp_path / "pipeline.yaml", cluster=True)

        await button(page, "Run").click()
        await expect(page.locator('[data-edge="read>relay"]')).to_contain_text("MB/s")
        first = (await bed.client.status("pipeline")).tasks["relay"].worker
        other = {"r1": "r2", "r2": "r1"}[first]
        bed.links.set("a", first, 100_000)
        await expect(page.locator(".moves")).to_contain_text(f"relay moved from {first} to {other}")
        await expect(box(page, "relay")).to_contain_text(f"on {other}")
        await expect(page.locator(".chart")).to_contain_text(f"relay to {other}")
        await expect(page.locator(".decisions")).to_contain_text(f"relay moves to {other}")
        await expect(page.locator(".why")).to_contain_text("the link from")

        await page.get_by_role("link", name="Resources").click()
        await page.locator(f'[data-link="a>{first}"]').click()
        await expect(page.locator(".history")).to_contain_text(re.compile(r"Forecast .*B/s ± \d+%"))
        await expect(page.locator(".chart")).to_contain_text("error band")
        await page.get_by_role("link", name="r1", exact=True).click()
        await expect(page.locator(".history")).to_contain_text("cores busy")
    bed.links.open_all()
    assert (await bed.client.wait("pipeline")).state == "succeeded"
    assert await same_content(source, out / "copy")


@in_a_browser
async def test_a_file_keeps_its_comments_and_gains_a_value_edge(no_cluster, write):
    text = (
        "# Ours\ntasks:\n  # first\n  sum: {uses: checksum}   # of it all\n  two: {uses: relay}\n"
    )
    file = write("mine.yaml", text)
    async with dashboard(no_cluster, cwd=file.parent) as address, tab(address) as page:
        await page.goto("/compose")
        await page.get_by_label("File").fill("mine.yaml")
        await button(page, "Open").click()
        await box(page, "two").locator(".face").click()
        await button(page, "Remove task").click()
        await add(page, "file.read")
        await box(page, "sum").locator(".port.value").click()
        await box(page, "read").locator(".face").click()
        await button(page, "path").click()
        await expect(page.locator('[data-edge="sum>read"]')).to_have_text("path")
        file.write_text("# changed meanwhile")
        await button(page, "Save").click()
        await button(page, "Yes").click()
        await expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    added = "  read:\n    uses: file.read\n    needs: {path: sum}\n"
    assert file.read_text() == text.replace("  two: {uses: relay}\n", added)


@in_a_browser
async def test_typing_yaml_redraws_no_form_and_reaches_other_tabs(no_cluster, write):
    file = write("mine.yaml", "tasks:\n  it: {uses: exec}\n")
    async with dashboard(no_cluster, file) as address, tab(address) as page:
        await page.goto("/compose")
        await box(page, "it").locator(".face").click()
        drawn = await field(page, "cwd").get_attribute("id")
        await page.locator(".cm-content").click()
        await page.keyboard.press("Control+End")
        await page.keyboard.type(comment := "# typed 😀 in haste")
        other = await page.context.browser.new_page()
        await other.goto(address.replace("/?", "/compose?"))
        await expect(other.locator(".cm-content")).to_contain_text(comment)
        await page.get_by_label("File", exact=True).fill(str(copy := file.with_name("copy.yaml")))
        await button(page, "Save").click()
        await expect(other.get_by_label("File", exact=True)).to_have_value(str(copy))
        await expect(other.get_by_text("unsaved")).to_be_hidden()
        assert await field(page, "cwd").get_attribute("id") == drawn
    assert copy.read_text() == file.read_text() + comment


@in_a_browser
async def test_typing_goes_on_after_a_rename(no_cluster, write):
    file = write("mine.yaml", "tasks:\n  old: {uses: file.read}\n  other: {uses: relay}\n")
    async with dashboard(no_cluster, file) as address, tab(address) as page:
        await page.goto("/compose")
        await box(page, "old").locator(".face").click()
        await expect(page.get_by_label("path *")).to_be_visible()
        await page.get_by_label("name", exact=True).fill("new")
        await page.get_by_label("path *").focus()
        await expect(box(page, "new")).to_be_visible()
        await page.keyboard.type("/in")
        await expect(page.locator(".cm-content")).to_contain_text(
            "new: {uses: file.read, with: {path: /in}}"
        )
        await fill(page, "needs", "path: othe")
        await expect(mark(page, "needs")).to_contain_text('did you mean "other"')
        await page.keyboard.type("r")
        await expect(page.locator('[data-edge="other>new"]')).to_be_visible()
        await page.get_by_label("labels", exact=True).fill("relay")
        await expect(page.locator(".settings")).to_contain_text("write a `key: value`")
        await page.get_by_label("name", exact=True).fill("other")
        await expect(page.locator(".settings")).to_contain_text('already a task "other"')


@in_a_browser
async def test_a_module_that_hangs_stops_neither_editing_nor_ctrl_c(no_cluster, write):
    write("stuck.py", "import time\ntime.sleep(600)\n")
    file = write("mine.yaml", "tasks:\n  it: {uses: 'stuck:it'}\n")
    async with dashboard(no_cluster, file) as address, tab(address) as page:
        await page.goto("/compose")
        await expect(page.locator(".problems")).to_contain_text("imports your modules")
        await box(page, "it").locator(".face").click()
        await button(page, "Remove task").click()
        await add(page, "relay")
        await expect(box(page, "it")).to_be_hidden()


@in_a_browser
async def test_ctrl_z_brings_back_no_other_file(no_cluster, write):
    first, second = write("first.yaml", "# first\n"), write("second.yaml", "# second\n")
    async with dashboard(no_cluster, first) as address, tab(address) as page:
        await page.goto("/compose")
        editor = page.locator(".cm-content")
        await expect(editor).to_contain_text("# first")
        await page.get_by_label("File", exact=True).fill(str(second))
        await button(page, "Open").click()
        await expect(editor).to_contain_text("# second")
        for key in ("Control+z", "Control+End", "#"):
            await editor.press(key)
        await expect(editor).to_have_text("# second#")


@in_a_browser
async def test_settings_among_the_options_or_on_an_edge_are_edited_there(no_cluster, write):
    fed = "  to: {uses: relay, inputs: [{from: it, live: true}]}\n"
    file = write("mine.yaml", "tasks:\n  it: {uses: map, with: {rejects: /old}}\n" + fed)
    async with dashboard(no_cluster, file) as address, tab(address) as page:
        await page.goto("/compose")
        await box(page, "it").locator(".face").click()
        await expect(page.get_by_label("rejects")).to_have_value("/old")
        await fill(page, "rejects", "/new", "with: {rejects: /new}")
        await fill(page, "max_lag", "2s", "max_lag: 2s")
        await page.locator('[data-edge="it>to"]').click()
        await fill(page, "via", "role: relay", "{from: it, live: true, via: {role: relay}}")
        await field(page, "live").click()
        await page.get_by_role("option", name="false").click()
        await expect(page.locator(".cm-content")).to_contain_text("live: false, via:")


TABLE = """\
tasks:
  read:
    uses: file.read
    with:
      path: /in.csv   # from the lab
      format: csv
    worker: a
  tag:
    uses: map
    with:
      set:
        n: 1
    inputs: [read]
  write:
    uses: file.write
    with: {path: /out.csv, format: csv}
    inputs: [tag]
    worker: a
"""


@in_a_browser
async def test_what_is_typed_is_what_is_saved(no_cluster, write):
    async with composing(no_cluster, file := write("mine.yaml", TABLE)) as page:
        await select(page, "read")
        await field(page, "path *").clear()
        await expect(mark(page, "path *")).to_contain_text('lacks "path"')
        await fill(page, "delimiter", r"\t", r'delimiter: "\t"')
        await select(page, "tag")
        await fill(page, "set", 'n: 1\nsite: "paris"', "paris")
        await select(page, "read")
        await expect(field(page, "delimiter")).to_have_value(r"\t")
        await fill(page, "path *", "/in.tsv")
        await save(page)
    expected = TABLE.replace("/in.csv", "/in.tsv").replace("csv\n", 'csv\n      delimiter: "\\t"\n')
    assert file.read_text() == expected.replace("n: 1\n", "n: 1\n        site: '\"paris\"'\n")


@in_a_browser
async def test_rejected_text_stays_and_holds_up_the_run(no_cluster, write):
    async with composing(no_cluster, write("mine.yaml", TABLE)) as page:
        await select(page, "tag")
        await field(page, "labels").fill("role relay")
        await select(page, "read")
        await expect(box(page, "tag")).to_have_class(re.compile("failed"))
        await button(page, "Run").click()
        await expect(page.get_by_text('Mend this first: task "tag", labels')).to_be_visible()
        await page.reload()
        await select(page, "tag")
        await expect(field(page, "labels")).to_have_value("role relay")
        await expect(mark(page, "labels")).to_contain_text("key: value")
        await fill(page, "labels", "role: relay")
        await expect(page.locator(".problems")).to_have_text("")


@in_a_browser
async def test_each_mistake_marks_the_field_that_mends_it(no_cluster, write):
    text = """\
tasks:
  read: {uses: file.read, with: {path: /in}}
  count:
    uses: aggregate
    with: {values: {n: count()}, window: {time_field: t}}
    inputs: [read]
"""
    async with composing(no_cluster, write("mine.yaml", text)) as page:
        await select(page, "read")
        await expect(mark(page, "worker")).to_contain_text("needs worker")
        await fill(page, "worker", "a", "worker: a")
        await select(page, "count")
        await expect(mark(page, "window.size")).to_contain_text("give size")
        await fill(page, "window.size", "1h")
        await expect(mark(page, "inputs")).to_contain_text("sends bytes")
        await select(page, "read")
        await expect(mark(page, "format")).to_contain_text("sends bytes")


@in_a_browser
async def test_mistyped_names_are_mended_in_the_form(no_cluster, write):
    text = TABLE.replace("file.read", "file.raed").replace("path: /in", "pth: /in")
    file = write("mine.yaml", text.replace("[read]", "[raed]"))
    async with composing(no_cluster, file) as page:
        await select(page, "read")
        await expect(mark(page, "uses *")).to_contain_text('did you mean "file.read"')
        await fill(page, "uses *", "file.read")
        await expect(mark(page, "pth")).to_contain_text('did you mean "path"')
        await expect(field(page, "uses *")).to_be_focused()
        await field(page, "Rename to").click()
        await page.get_by_role("option").first.click()
        await expect(field(page, "path *")).to_have_value("/in.csv")
        await select(page, "tag")
        await expect(mark(page, "inputs")).to_contain_text('did you mean "read"')
        await fill(page, "inputs", "read", "[read]")
        await expect(page.locator(".problems")).to_have_text("")
        await save(page)
    assert file.read_text() == TABLE


@in_a_browser
async def test_problems_and_fields_follow_the_module(no_cluster, write):
    code = "from streamgrid import task\n@task\nasync def it(ctx, depth: int = 1): pass\n"
    module = write("own.py", code + "oops")
    async with composing(no_cluster, write("mine.yaml", "tasks: {it: {uses: 'own:it'}}")) as page:
        await select(page, "it")
        await expect(mark(page, "uses *")).to_contain_text("NameError")
        module.write_text(code)
        await expect(field(page, "depth")).to_be_visible()
        await expect(page.locator(".problems")).to_have_text("")
        module.write_text(code + "1 / 0")
        await expect(page.locator(".problems")).to_contain_text("ZeroDivisionError")


@in_a_browser
async def test_checking_again_sees_an_installed_module_change(no_cluster, write, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "theirs.py").write_text("from streamgrid import task\n")
    file = write("mine.yaml", "tasks: {it: {uses: 'theirs:it'}}")
    async with composing(no_cluster | {"PYTHONPATH": str(site)}, file) as page:
        await expect(page.locator(".problems")).to_contain_text('has no "it"')
        (site / "theirs.py").write_text("from streamgrid import task\n@task\nasync def it(c): pass")
        await button(page, "Check again").click()
        await expect(page.locator(".problems")).to_have_text("")


@in_a_browser
async def test_a_worker_that_the_cluster_lacks_is_flagged(make_bed):
    bed = await make_bed("a")
    file = bed.write("mine.yaml", TABLE.replace("worker: a", "worker: aa"))
    async with composing(bed.env, file) as page:
        await select(page, "read")
        await expect(mark(page, "worker")).to_contain_text('did you mean "a"')
        await button(page, "Run").click()
        await button(page, "No").click()
        await bed.start_worker("aa")
        await expect(page.locator(".problems")).to_have_text("")
    assert await bed.client.jobs() == []


@in_a_browser
async def test_an_edge_that_closes_a_cycle_can_be_removed(no_cluster, write):
    text = "tasks:\n  a: {uses: relay, inputs: [c]}\n  b: {uses: relay, inputs: [a]}\n"
    file = write("mine.yaml", text + "  c: {uses: relay, inputs: [b]}\n")
    async with composing(no_cluster, file) as page:
        await expect(page.locator("path.broken")).to_have_count(3)
        for edge in ("a>b", "b>c", "c>a"):
            await page.locator(f'[data-edge="{edge}"]').click()
            await expect(page.locator(".settings")).to_contain_text(f"{edge[0]} streams to")
        await button(page, "Remove edge").click()
        await expect(page.locator("path.broken")).to_have_count(0)


@in_a_browser
async def test_new_asks_first_and_leaves_the_file_alone(no_cluster, write):
    async with composing(no_cluster, file := write("pipeline.yaml", TABLE)) as page:
        await add(page, "relay")
        await button(page, "New").click()
        await button(page, "Yes").click()
        await expect(box(page, "read")).to_be_hidden()
        await add(page, "relay")
        await save(page)
    assert file.read_text() == TABLE
    assert file.with_name("pipeline2.yaml").read_text() == "tasks:\n  relay:\n    uses: relay\n"


@in_a_browser
async def test_a_page_that_is_cut_off_says_so_and_asks_before_it_drops_typing(no_cluster, write):
    async with composing(no_cluster, write("p.yaml", "name: before\n")) as page:
        await expect(page.locator(".cm-line span").first).to_have_text("name")  # all is loaded
        await page.context.set_offline(True)
        await expect(page.locator(".silence")).to_contain_text("The dashboard does not answer")
        await field(page, "name").click()
        await field(page, "name").fill("after")
        async with page.expect_event("dialog") as asked:
            await page.evaluate("setTimeout(() => location.reload())")
        question = await asked.value
        assert question.type == "beforeunload"
        await question.dismiss()
        await page.context.set_offline(False)
        await expect(page.locator(".silence")).to_be_hidden()
        await expect(page.locator(".cm-content")).to_contain_text("name: after")


ROUTED = """\
tasks:
  read: {uses: file.read, with: {path: /in.csv, format: csv}, worker: a}
  split: {uses: route, inputs: [read]}
  write: {uses: file.write, with: {path: /out.csv, format: csv}, worker: a}
"""


@in_a_browser
async def test_a_route_is_composed(no_cluster, write):
    async with composing(no_cluster, file := write("mine.yaml", ROUTED)) as page:
        await select(page, "split")
        await fill(page, "routes *", "bad: status >= 500", "condition:")
        await box(page, "split").locator(".port.stream").click()
        await box(page, "write").locator(".face").click()
        await button(page.get_by_role("dialog"), "bad").click()
        await expect(edge := page.locator('[data-edge="split>write"]')).to_contain_text("bad")
        await edge.click()
        await fill(page, "outputs", "bad, _unmatched", "[split.bad, split._unmatched]")
        await save(page)
    validate(file, cluster=True)
