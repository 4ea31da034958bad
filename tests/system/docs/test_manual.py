"""The commands in the docs exist, and the links lead somewhere."""

import os
import re
import shlex
from itertools import dropwhile, groupby

import click
import pytest

from streamgrid.cli import streamgrid
from tests.system.docs.pages import PAGES, blocks
from tests.testbed import ROOT
from tests.testbed.files import sha256

OPERATORS = {"|", "||", "&", "&&", ";", "(", ")"}


def lines_of(page, language):
    """The lines of its blocks, with continued ones joined."""
    return "".join(blocks(page, language)).replace("\\\n", " ").splitlines()


def calls(line):
    """The arguments of each `streamgrid` that a line of shell runs."""
    words = shlex.shlex(line, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    for _, command in groupby(words, OPERATORS.__contains__):
        match list(dropwhile(re.compile(r"\w+=").match, command)):
            case ["streamgrid", *arguments]:
                yield arguments[: arguments.index(">")] if ">" in arguments else arguments


def documented_calls():
    for page in PAGES:
        lines = lines_of(page, "sh")
        transcripts = lines_of(page, "text")
        for line in lines + [line[2:] for line in transcripts if line.startswith("$ ")]:
            for arguments in calls(line):
                yield pytest.param(arguments, id=f"{page}:{arguments[0]}")


def parse(arguments):
    """Does all that click does before it runs a command."""
    with click.Context(streamgrid) as parent:
        name, command, rest = streamgrid.resolve_command(parent, arguments)
        command.make_context(name, rest, parent).close()


@pytest.mark.parametrize("arguments", list(documented_calls()))
def test_a_documented_command_parses(arguments):
    parse(arguments)


@pytest.mark.parametrize(
    "line",
    [
        "streamgrid sumbit copy.yaml",
        "A=$PWD/a streamgrid submit",
        "tar c . | streamgrid pipe --from a --to b --out x",
        "export A=$(streamgrid up --shh cluster.yaml)",
        "streamgrid token extra > token  # a comment",
    ],
)
def test_a_wrong_command_would_be_caught(line):
    (arguments,) = calls(line)
    with pytest.raises(click.UsageError):
        parse(arguments)


@pytest.mark.parametrize("page", ["CHANGELOG.md", *PAGES])
def test_links_lead_somewhere(page):
    page = ROOT / page
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), (path, anchor)


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= set(re.findall(r"\]\(([^)#]+)", prose_of(ROOT / "README.md")))


def prose_of(page):
    return re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall("^#+ (.*)", prose_of(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.slow
async def test_the_readmes_pipe_copies_a_folder(make_bed, machines):
    bed = await make_bed("r1")
    await bed.start_worker("office")
    home, backup = machines["home"], machines.folder("/backup")
    photo = home.home / "photos/2026/a cat.jpg"
    photo.parent.mkdir(parents=True)
    photo.write_bytes(os.urandom(10**6))
    (pipe,) = [block for block in blocks("README.md", "sh") if "streamgrid pipe" in block]
    home.env |= {"STREAMGRID_COORDINATOR": bed.address, "STREAMGRID_TOKEN": bed.token}

    await home.run(pipe)

    assert sha256(backup / "photos/2026/a cat.jpg") == sha256(photo)
