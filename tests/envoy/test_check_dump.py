"""`check` on what a real Envoy says that it runs."""

import json

from tests.check import rules_of
from tests.envoy.mistakes import edited, failure_mode_allow


def dumped(site, tmp_path):
    (tmp_path / "dump.json").write_text(site.admin.get("/config_dump").text)
    return rules_of(tmp_path / "dump.json")


def test_what_up_renders_and_its_dump_are_sound(site, tmp_path):
    assert rules_of(site.state.envoy_config) == []
    assert dumped(site, tmp_path) == []


def test_a_mistake_shows_in_the_dump(own_envoy, tmp_path):
    assert dumped(own_envoy.open(edited(failure_mode_allow)), tmp_path) == ["failure-mode-allow"]


def test_routes_from_a_control_plane_are_unproven_in_the_bootstrap_and_judged_in_the_dump(own_envoy, tmp_path):
    table = edited().manager["route_config"] | {"@type": "type.googleapis.com/envoy.config.route.v3.RouteConfiguration"}
    table["virtual_hosts"][0]["routes"][0]["route"]["prefix_rewrite"] = "/cohere/"
    (tmp_path / "routes.json").write_text(json.dumps({"resources": [table | {"name": "dynamic"}]}))

    def from_file(config):
        del config.manager["route_config"]
        source = {"path_config_source": {"path": str(tmp_path / "routes.json")}}
        config.manager["rds"] = {"route_config_name": "dynamic", "config_source": source}
        config.bootstrap["node"] = {"id": "test", "cluster": "test"}
        config.point("vllm", [own_envoy.engine.address])

    dynamic = edited()
    dynamic.set_upstream = lambda _: from_file(dynamic)
    site = own_envoy.open(dynamic)
    assert "dynamic-config" in rules_of(site.state.envoy_config)
    assert dumped(site, tmp_path) == ["path-rewrite"]
