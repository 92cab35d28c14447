"""Renders the chart, and picks out its objects."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.common import ROOT

CHART = ROOT / "deploy/helm/saltgate"
LAST_RELEASE = "366b046"  # 0.2.0
REQUIRED = {"image": {"repository": "example.com/saltgate"}, "vllm": {"matchLabels": {"app": "llama"}}}


def issuer(provider, **fields):
    """One entry of the value `jwt`."""
    return {"issuer": provider.name, "audiences": ["llm"], **fields}


def export_chart(commit, folder):
    """The chart of an earlier commit, with the files that it links to."""
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit, "deploy", "envoy", "extproc"], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"This test needs a clone with the history: {archive.stderr}"
    subprocess.run(["tar", "-xf", "-"], cwd=folder, input=archive.stdout, check=True)
    return folder / CHART.relative_to(ROOT)


def helm(*words, values):
    if not shutil.which("helm"):
        pytest.fail("helm is not on PATH. `make test-chart` installs it.", pytrace=False)
    command = ["helm", *words, "--namespace", "llm", "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def template(chart=CHART, **values):
    return helm("template", "saltgate", chart, values=REQUIRED | values)


def rendered(chart=CHART, **values):
    result = template(chart, **values)
    assert result.returncode == 0, result.stderr
    return result.stdout


def objects(text, kind=None):
    return [found for found in yaml.safe_load_all(text) if found and kind in (None, found["kind"])]


def specs(text, kind):
    return {found["metadata"]["name"]: found["spec"] for found in objects(text, kind)}


def pod(text):
    return specs(text, "Deployment")["saltgate"]["template"]["spec"]


def files(text):
    (config_map,) = objects(text, "ConfigMap")
    return config_map["data"]


def description(text):
    return yaml.safe_load(files(text)["gateway.yaml"])
