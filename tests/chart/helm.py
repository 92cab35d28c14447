"""Renders the chart."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.common import ROOT

CHART = ROOT / "deploy/helm/saltgate"
REQUIRED = {"image": {"repository": "example.com/saltgate"}, "vllm": {"matchLabels": {"app": "llama"}}}


def template(**values):
    if not shutil.which("helm"):
        pytest.fail("helm is not on PATH. `make test-chart` installs it.", pytrace=False)
    command = ["helm", "template", "saltgate", CHART, "--namespace", "llm", "--values", "-"]
    return subprocess.run(command, input=json.dumps(REQUIRED | values), capture_output=True, text=True)


def rendered(**values):
    result = template(**values)
    assert result.returncode == 0, result.stderr
    return result.stdout


def objects(text, kind=None):
    return [found for found in yaml.safe_load_all(text) if found and kind in (None, found["kind"])]
