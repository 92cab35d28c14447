"""The package as users install it, outside the checkout. The git URL gives the last commit."""

import json
import re
import sys

import pytest

from tests.common import ROOT
from tests.envoy.test_up import running
from tests.manual.pages import run

UV = (sys.executable, "-m", "uv", "--quiet")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_up_patch_check_and_verify_run(source, tmp_path):
    url = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run([*UV, "build", "--out-dir", tmp_path, ROOT], tmp_path)
        url = next(tmp_path.glob("*.whl")).as_uri()
    run([*UV, "venv", "--python", sys.executable, "venv"], tmp_path)
    install = ["pip", "install", "--python", "venv", "--constraint", ROOT / "constraints.txt"]
    run([*UV, *install, f"saltgate[all] @ {url}"], tmp_path)
    command, state = tmp_path / "venv/bin/saltgate", tmp_path / "state"
    alone = {"PATH": "/usr/bin:/bin", "PYTHONPATH": ""}

    patch = f"{command} patch {ROOT}/docs/practice.yaml --cluster vllm >patched.yaml"
    run(["bash", "-ec", patch], tmp_path, **alone)
    assert json.loads(run([command, "check", "patched.yaml", "--json"], tmp_path, **alone))["sound"]

    with running(state, "--demo", command=[command], env=alone, ready="Try it") as up:
        assert re.findall(r"(\d+) of \d+", up.log.read_text()) == ["0", "784", "0"]
        assert f"{command} keys add" in up.log.read_text()
        keys = {f"KEY_TENANT_{name.upper()}": (state / f"tenant-{name}.key").read_text() for name in "ab"}
        flags = ["--ca", state / "ca.pem", "--strict", "--endpoint", "messages", "--report", "audit.html"]
        run([command, "verify", up.url, *flags], tmp_path, **keys, **alone)
    assert "isolated" in (tmp_path / "audit.html").read_text()
