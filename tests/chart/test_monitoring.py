"""The label by which the rules and the dashboard keep releases apart."""

from tests.chart.helm import objects, rendered


def test_the_sidecar_and_envoy_are_scraped_under_the_releases_name():
    text = rendered(usage={"enabled": True}, podMonitor={"enabled": True})
    (monitor,) = objects(text, "PodMonitor")
    label = [{"action": "replace", "targetLabel": "deployment", "replacement": "llm/saltgate"}]
    endpoints = monitor["spec"]["podMetricsEndpoints"]
    assert {each["port"]: each["relabelings"] for each in endpoints} == {"saltgate": label, "usage": label}
