"""The sidecar's cluster, and what vLLM's gets: the second gate, the limits and a balancer that hashes."""

from collections.abc import Sequence

from extproc.address import Address
from extproc.patch import blocks
from extproc.patch.survey import resources
from extproc.patch.tree import Json, fill, insert, inside, listed, made, named
from extproc.problem import Problem

_PLAIN_BALANCERS = ("ROUND_ROBIN", "LEAST_REQUEST", "RANDOM")
_TUNED_BALANCERS = ("load_balancing_policy", "round_robin_lb_config", "least_request_lb_config")


def add_sidecar(bootstrap: Json, name: str, addresses: Sequence[Address]) -> None:
    if not named(resources(bootstrap, "clusters"), name):
        insert(bootstrap["static_resources"], "clusters", blocks.SIDECAR | {"name": name})
    cluster = named(resources(bootstrap, "clusters"), name)
    fill(cluster, blocks.SIDECAR, "circuit_breakers", "health_checks")
    fill(made(cluster, "common_lb_config"), blocks.SIDECAR["common_lb_config"])
    if not addresses:
        return
    by_name = any(each.is_named for each in addresses)
    if by_name and any(each.port is None for each in addresses):
        raise Problem("One cluster can't have both a unix socket and a host name. Give --sidecar one kind.")
    cluster["type"] = blocks.ENGINE["type"] if by_name else blocks.SIDECAR["type"]
    if by_name:
        fill(cluster, blocks.ENGINE, "dns_lookup_family")
    endpoints = [{"endpoint": {"address": each.for_envoy()}} for each in addresses]
    made(cluster, "load_assignment").update(cluster_name=name, endpoints=[{"lb_endpoints": endpoints}])


def add_gate(cluster: Json) -> None:
    options = made(cluster, "typed_extension_protocol_options", blocks.HTTP_OPTIONS)
    if not options:
        options |= _from_old_fields(cluster)
    shipped = blocks.ENGINE["typed_extension_protocol_options"][blocks.HTTP_OPTIONS]
    fill(made(options, "common_http_protocol_options"), shipped["common_http_protocol_options"])
    if not listed(options, "http_filters"):
        insert(options, "http_filters", blocks.CODEC)
    if not named(listed(options, "http_filters"), blocks.CLUSTER_GATE["name"]):
        insert(options, "http_filters", blocks.CLUSTER_GATE, -1)


def _from_old_fields(cluster: Json) -> Json:
    """Envoy ignores a cluster's older protocol fields once it has these options, so they move here."""
    versions = {key: cluster.pop(key) for key in ("http_protocol_options", "http2_protocol_options") if key in cluster}
    options: Json = {"@type": f"type.googleapis.com/{blocks.HTTP_OPTIONS}"}
    if str(cluster.pop("protocol_selection", "")).upper() == "USE_DOWNSTREAM_PROTOCOL":
        options["use_downstream_protocol_config"] = versions
    else:
        options["explicit_http_config"] = versions or {"http_protocol_options": {}}
    others = ("common_http_protocol_options", "upstream_http_protocol_options")
    return options | {key: cluster.pop(key) for key in others if key in cluster}


def add_limits_and_affinity(cluster: Json, pinned: bool) -> None:
    fill(cluster, blocks.ENGINE, "circuit_breakers")
    shipped = blocks.ENGINE["common_lb_config"]
    if cluster.get("health_checks"):
        fill(made(cluster, "common_lb_config"), shipped, "healthy_panic_threshold")
    if cluster.keys() & _TUNED_BALANCERS:  # check warns if it doesn't hash
        return
    if str(cluster.get("lb_policy", "ROUND_ROBIN")).upper() in _PLAIN_BALANCERS:
        cluster["lb_policy"] = blocks.ENGINE["lb_policy"]
    if not pinned and "consistent_hashing_lb_config" not in inside(cluster, "common_lb_config"):
        fill(made(cluster, "common_lb_config"), shipped, "consistent_hashing_lb_config")
