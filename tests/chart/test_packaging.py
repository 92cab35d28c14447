"""The chart as a folder that people copy, depend on and upgrade to."""

import json
import shutil

import pytest
import yaml

from tests.chart.helm import CHART, LAST_RELEASE, REQUIRED, export_chart, helm, objects, pod, rendered, template
from tests.common import ROOT


@pytest.fixture(scope="module")
def old_chart(tmp_path_factory):
    return export_chart(LAST_RELEASE, tmp_path_factory.mktemp("chart") / "old")


@pytest.fixture
def parent(tmp_path):
    """Renders a chart that has a copy of ours as a subchart."""
    shutil.copytree(CHART, tmp_path / "charts/saltgate", symlinks=True)
    dependency = {"name": "saltgate", "version": "*", "condition": "saltgate.enabled"}
    chart = {"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(chart))

    def render(**values):
        result = helm("template", "saltgate", tmp_path, values={"global": {"site": "a"}, "saltgate": values})
        assert result.returncode == 0, result.stderr
        return result.stdout

    return render


def test_it_holds_no_link_and_nothing_of_envoys_config():
    paths = list(CHART.rglob("*"))
    assert [path for path in paths if path.is_symlink()] == []
    assert [path for path in paths if path.is_file() and "type.googleapis.com" in path.read_text()] == []


def test_its_copy_of_the_rules_is_the_original():
    original = ROOT / "deploy/prometheus/rules.yaml"
    assert (CHART / "files/rules.yaml").read_text() == original.read_text(), f"Copy {original} into {CHART}/files."
    (rule,) = objects(rendered(prometheusRule={"enabled": True}), "PrometheusRule")
    assert rule["spec"] == yaml.safe_load(original.read_text())


def test_as_a_subchart_it_renders_the_same_or_nothing(parent):
    values = {"prometheusRule": {"enabled": True}}
    assert objects(parent(enabled=True, **REQUIRED, **values)) == objects(rendered(**values))
    assert objects(parent(enabled=False)) == []


def test_the_ids_can_be_left_to_openshift_also_in_a_subchart(parent):
    values = {"podSecurityContext": dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"))}
    for text in (rendered(**values), parent(**REQUIRED, **values)):
        assert pod(text)["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        assert not any(name in text for name in values["podSecurityContext"])


def test_the_last_releases_whole_values_file_changes_nothing(old_chart):
    old_values = yaml.safe_load((old_chart / "values.yaml").read_text())
    assert rendered(**old_values | REQUIRED) == rendered(rateLimit=old_values["rateLimit"])


def test_the_last_releases_defaults_can_take_the_place_of_ours(old_chart, tmp_path):
    """That is what `helm upgrade --reuse-values` does."""
    chart = shutil.copytree(CHART, tmp_path / "saltgate")
    shutil.copy(old_chart / "values.yaml", chart)
    shield = {"burst": 10, "perSecond": 1}  # its default has changed
    assert rendered(chart, rateLimit=shield) == rendered(rateLimit=shield)


@pytest.mark.parametrize(
    "values",
    [{"mode": "envoy-gateway"}, {"mode": "istio", "gateway": {"name": "g"}}, {"gateway": {"hostname": "h"}}],
    ids=str,
)
def test_a_removed_mode_fails_with_steps_that_remove_the_route_first_and_the_gates_last(values):
    result = template(**values)
    steps = ("llm delete httproute saltgate ", "delete service saltgate-vllm", "Upgrade with", "securitypolicy")
    places = [result.stderr.index(step) for step in steps]
    assert (result.returncode, places) == (1, sorted(places))


@pytest.mark.parametrize("mode", ["envoy-gateway", "istio"])
def test_an_upgrade_from_a_removed_mode_keeps_vllms_policy_and_takes_over_no_old_route(old_chart, mode):
    def names(text):
        return {(found["kind"], found["metadata"]["name"]) for found in objects(text)}

    old = rendered(old_chart, mode=mode, gateway={"name": "g", "hostname": "h", "allowedCIDRs": ["10.0.0.0/8"]})
    new = rendered(httpRoute={"parentRefs": [{"name": "g"}]})
    assert names(old) & names(new) == {("NetworkPolicy", "saltgate-vllm"), ("Service", "saltgate-vllm")}
