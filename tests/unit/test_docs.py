"""The manual against the code."""

import re

import click
import pytest
from click.testing import CliRunner

from extproc import __version__
from extproc.commands.cli import main
from extproc.isolation.settings import PREFIX, SETTINGS
from tests.common import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    heads = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", head.lower()).replace(" ", "-") for head in heads]


def in_files(pattern, *globs):
    texts = [path.read_text() for glob in globs for path in ROOT.glob(glob)]
    return {found for text in texts for found in re.findall(pattern, text)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_printed_command_has_those_flags():
    lines = in_files(r"(?:^|[\n`(]| {3})saltgate ([a-z](?:\\\n|[^\n`#|)&])*)", "README.md", "docs/*.md")
    commands = [words for line in lines if (words := line.split())[0] in main.commands]
    assert len(commands) > 40
    for words in commands:
        command = main.commands[words[0]]
        if isinstance(command, click.Group) and words[1:]:
            command = command.commands[words[1]]
        flags = {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}
        unquoted = re.sub(r"'.*?'|\".*?\"", "", " ".join(words))
        assert set(re.findall(r" (--[a-z-]+)", unquoted)) <= flags, words


def test_the_clients_page_lists_exactly_the_refusals():
    ours = in_files(r'\(\s*[45]\d\d,\s*"(\w+)"', "extproc/isolation/*.py", "extproc/sidecar/**/*.py")
    envoys = in_files(r'null, ?"?code"?: ?"?(\w+)', "envoy/envoy.yaml")
    rows = in_files(r"\n\| [45]\d\d[^|]*\|([^|]*)", "docs/clients.md")
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == ours | envoys


def test_the_reference_lists_exactly_the_settings():
    assert in_files(rf"\n\| `{PREFIX}([a-z-]+)`", "docs/reference.md") == set(SETTINGS)


def test_operations_lists_exactly_the_alerts():
    listed = in_files(r"`(Saltgate\w+)`", "docs/operations.md")
    assert listed == in_files(r"alert: (\w+)", "deploy/prometheus/rules.yaml")


def test_the_changelog_names_this_release():
    assert re.search(r"\n## (\d\S+)", (ROOT / "CHANGELOG.md").read_text())[1] == __version__
    assert CliRunner().invoke(main, ["--version"]).stdout.split()[-1] == __version__
