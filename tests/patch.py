"""Runs `saltgate patch` and `saltgate check` in this process."""

import json

from click.testing import CliRunner

from extproc.commands.cli import main
from tests.common import ROOT

OPERATORS = ROOT / "tests/cases/operators"
NAMES = sorted(path.name for path in OPERATORS.iterdir())
CLAIM = "metadata:envoy.filters.http.jwt_authn claims org"


def original(name):
    return (OPERATORS / name).read_text()


def invoke(content, *flags, cluster="llm"):
    words = ["patch", "-", "--cluster", cluster, *map(str, flags)]
    return CliRunner().invoke(main, words, input=content, catch_exceptions=False)


def patched(content, *flags, **options):
    run = invoke(content, *flags, **options)
    assert run.exit_code == 0, run.stderr
    return run.stdout


def refusal(content, *flags, **options):
    run = invoke(content, *flags, **options)
    assert (run.exit_code, run.stdout) == (1, "")
    return run.stderr


def checked(text, folder):
    (path := folder / "checked.yaml").write_text(text)
    return json.loads(CliRunner().invoke(main, ["check", str(path), "--json"], catch_exceptions=False).stdout)


def without_the_filters_for_curl(text):
    """The step that CHANGELOG.md gives for the last release's config."""
    return text[: text.index("# curl 7.88")] + text[text.index("# Filters that authenticate") :]
