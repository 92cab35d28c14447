"""The files in envoy/examples/, after the `saltgate patch` that each one names."""

import re
from functools import cache

from click.testing import CliRunner

from extproc.commands.cli import main
from tests.common import ROOT

FOLDER = ROOT / "envoy/examples"
NAMES = sorted(path.stem for path in FOLDER.glob("*.yaml"))


def as_shipped(name):
    return (FOLDER / f"{name}.yaml").read_text()


def patch_flags(name):
    return re.search(rf"#\s+saltgate patch {name}.yaml (.*) >envoy.yaml", as_shipped(name))[1].split()


@cache
def patched_example(name):
    run = CliRunner().invoke(main, ["patch", "-", *patch_flags(name)], input=as_shipped(name), catch_exceptions=False)
    assert run.exit_code == 0, run.stderr
    return run.stdout
