"""The two gates, and the marker that they trust.

In several cases ext_proc sends the original body on, even with failure_mode_allow: false. The first gate follows it on
the listener. The second is on vLLM's cluster, and also stops what comes by another listener or by an upgrade.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from extproc.check.findings import ERROR, UNPROVEN, Finding, rule
from extproc.envoy import shipped
from extproc.envoy.gate_forms import before_the_codec, is_gate, may_be_gate_in_cel, rbac_in_force
from extproc.envoy.matching import NAMESPACE
from extproc.envoy.message import Field, Json
from extproc.envoy.model.clusters import Cluster, CommonHttpOptions, HttpOptions
from extproc.envoy.model.common import HttpFilter
from extproc.envoy.model.filters import ExtProc, Lua, Rbac, RbacPerRoute
from extproc.envoy.route_paths import Elsewhere, Filter, RoutePath, running
from extproc.envoy.survey import Survey

NO_GATE = rule(
    "no-gate",
    ERROR,
    "Nothing after ext_proc demands the marker, so the original body goes on in several failure modes.",
    "Add an RBAC filter after ext_proc, and give it the gate's rules on the routes to vLLM only, with no other policy.",
)
GATE_MISPLACED = rule(
    "gate-misplaced", ERROR, "A gate before ext_proc can't see the marker.", "Move it after ext_proc."
)
UNKNOWN_GATE = rule(
    "unknown-gate",
    UNPROVEN,
    "check can't read what this script or expression lets through.",
    "Use the gate as `saltgate patch` writes it. In CEL it is metadata.filter_metadata.saltgate.admitted == true.",
)
MARKER_NOT_RECEIVED = rule(
    "marker-not-received",
    ERROR,
    "The sidecar can't set the marker, so a gate refuses every request.",
    "List saltgate in metadata_options.receiving_namespaces.untyped.",
)


def on_listeners(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        certain = [later for later in path.after if later.is_certain]
        if not any(map(is_gate, certain)):
            if early := next(filter(is_gate, path.before), None):
                yield GATE_MISPLACED.at(early.declared)
            elif unread := next(filter(may_be_gate_in_cel, certain), None):
                yield UNKNOWN_GATE.at(rbac_in_force(unread))
            elif _has_another_filter_by_the_gates_name(path):
                yield NO_GATE.at(path.route, f"The filter {shipped.GATE_FILTER.name} is not a plain RBAC filter.")
            else:
                is_for_whole_listener = not path.saltgate.declared.disabled and not survey.is_shared(path)
                yield NO_GATE.at(path.route, autofix=partial(_add_first_gate, path, is_for_whole_listener))
        options = path.saltgate.holder_of(ExtProc.metadata_options).metadata_options
        if NAMESPACE not in (received := options.receiving_namespaces.untyped):
            yield MARKER_NOT_RECEIVED.at(options, autofix=partial(received.add, NAMESPACE))


def _has_another_filter_by_the_gates_name(path: RoutePath) -> bool:
    namesakes = [declared for declared in path.manager.http_filters if declared.name == shipped.GATE_FILTER.name]
    return any(declared.typed_config.family != "rbac" for declared in namesakes)


def _add_first_gate(path: RoutePath, is_for_whole_listener: bool) -> None:
    """Adds the gate after saltgate. If only some routes run saltgate, they carry its rules and the filter has none."""
    name, filters = shipped.GATE_FILTER.name, path.manager.http_filters
    if name not in (names := [declared.name for declared in filters]):
        config = shipped.GATE.data if is_for_whole_listener else Rbac.new()
        filters.add({"name": name, "typed_config": config}, names.index(path.saltgate.declared.name) + 1)
    for match in filter(None, (path.first, path.final)):
        gate = next(declared for declared in path.manager.http_filters if declared.name == name)
        if not ((here := running(gate, match.layers)) and is_gate(here)):
            match.route.typed_per_filter_config.put(name, RbacPerRoute.new(rbac={"rules": shipped.GATE.rules.data}))


NO_CLUSTER_GATE = rule(
    "no-cluster-gate",
    ERROR,
    "Another listener, or an upgrade, can reach this cluster unchecked.",
    "If this cluster is another application, name vLLM's clusters with --cluster. If it is vLLM, give it the "
    "upstream gate, and let no route override that.",
)


def on_clusters(survey: Survey) -> Iterator[Finding]:
    for cluster in survey.clusters_named(survey.engines):
        filters = before_the_codec(cluster)
        gates = [declared for declared in filters if is_gate(Filter(declared))]
        if not gates and (gates := [declared for declared in filters if Lua.of(declared.typed_config)]):
            yield UNKNOWN_GATE.at(gates[0])
        if not gates:
            is_meant = not survey.named or cluster.name in survey.declared_engines
            fix = "" if is_meant else f"It shares an address with vLLM. Add --cluster {cluster.name}, or remove it."
            yield NO_CLUSTER_GATE.at(cluster, fix=fix, autofix=partial(_add_second_gate, cluster) if is_meant else None)
            continue
        for path in survey.to_vllm:
            if path.destination in (cluster.name, Elsewhere.ANY_CLUSTER):
                yield from _overridden(gates, path)


def _overridden(gates: list[HttpFilter], path: RoutePath) -> Iterator[Finding]:
    """Finds a route that switches the cluster's gate off. It can override an upstream filter like any other."""
    kept = filter(None, (running(gate, path.final.layers) for gate in gates))
    if not any(is_gate(gate) or not gate.overrides for gate in kept):
        entries = [layer.typed_per_filter_config.get(gates[0].name) for layer in path.final.layers]
        yield NO_CLUSTER_GATE.at([*filter(None, entries)][-1], "This switches the cluster's gate off.")


def _add_second_gate(cluster: Cluster) -> None:
    if not cluster.http_options:
        cluster.typed_extension_protocol_options.put(HttpOptions.kinds[0], _from_older_fields(cluster))
    options = cluster.http_options
    common = shipped.ENGINE.http_options.common_http_protocol_options
    options.common_http_protocol_options.fill(common, CommonHttpOptions.idle_timeout)
    if not options.http_filters:
        options.http_filters.add(shipped.CODEC_FILTER.data)
    options.http_filters.add(shipped.CLUSTER_GATE_FILTER.data, -1)


def _from_older_fields(cluster: Cluster) -> Json:
    """Moves a cluster's older protocol fields into new HttpOptions. Envoy ignores them once it has those."""

    def taken(*members: Field[Any]) -> Json:
        return {member.name: cluster.data.pop(cluster.key_of(member.name)) for member in members if cluster.has(member)}

    versions = taken(Cluster.http_protocol_options, Cluster.http2_protocol_options)
    others = taken(Cluster.common_http_protocol_options, Cluster.upstream_http_protocol_options)
    follows_client = cluster.protocol_selection == "USE_DOWNSTREAM_PROTOCOL"
    del cluster.protocol_selection
    if follows_client:
        return HttpOptions.new(use_downstream_protocol_config=versions, **others)
    return HttpOptions.new(explicit_http_config=versions or {"http_protocol_options": {}}, **others)


REQUIREMENTS = (on_listeners, on_clusters)
