"""A stored response is in one replica's memory, so Envoy must not pass a request for it on to another."""

from copy import deepcopy

from extproc.local.listener import EnvoyConfig

CLUSTER = "vllm-pinned"
_IS_PINNED = {"filter": "saltgate", "path": [{"key": "pinned"}], "value": {"bool_match": True}}


def pin_responses(config: EnvoyConfig) -> None:
    """Copies the vllm cluster and its routes, so it comes after every other change to those."""
    config.ext_proc["route_cache_action"] = "CLEAR"  # match the routes again once the marker is set
    cluster = deepcopy(config.cluster("vllm"))
    cluster["name"] = cluster["load_assignment"]["cluster_name"] = CLUSTER
    del cluster["common_lb_config"]["consistent_hashing_lb_config"]["hash_balance_factor"]
    config.bootstrap["static_resources"]["clusters"].append(cluster)
    for route in [each for each in config.routes if each.get("route", {}).get("cluster") == "vllm"]:
        twin = deepcopy(route)
        twin["match"]["dynamic_metadata"] = [_IS_PINNED]
        twin["route"]["cluster"] = CLUSTER
        del twin["route"]["retry_policy"]
        config.routes.insert(config.routes.index(route), twin)
