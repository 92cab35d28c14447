"""The two gates, and the marker that they trust."""

from collections.abc import Iterator, Sequence

from extproc.audit.check import cel, scripts
from extproc.audit.check.matching import NAMESPACE
from extproc.audit.check.rules import ERROR, UNPROVEN, Finding, rule
from extproc.audit.check.view import View
from extproc.audit.check.ways import Filter, Way, running, upstream_filters

NO_GATE = rule(
    "no-gate",
    ERROR,
    "Nothing after ext_proc demands the marker, so the original body goes on in several failure modes.",
    "Add an RBAC filter after ext_proc, and give it the gate's rules on the routes to vLLM only, with no other policy. "
    "`saltgate patch` does that.",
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


def on_listener(way: Way) -> Iterator[Finding]:
    if not any(each.certain and is_gate(each) for each in way.after):
        if early := list(filter(is_gate, way.before)):
            yield GATE_MISPLACED.at(early[0].declared)
        elif unread := [each for each in way.after if each.certain and _tests_marker_in_cel(each)]:
            yield UNKNOWN_GATE.at(_rbac(unread[0]))
        else:
            yield NO_GATE.at(way.route)
    options = way.saltgate.effective("metadata_options").metadata_options
    if NAMESPACE not in options.receiving_namespaces.untyped:
        yield MARKER_NOT_RECEIVED.at(options)


NO_CLUSTER_GATE = rule(
    "no-cluster-gate",
    ERROR,
    "Another listener, or an upgrade, can reach this cluster unchecked.",
    "If this cluster is vLLM, give it the upstream gate, as `saltgate patch` does, and let no route override that. "
    "If it is another application, leave it, and name vLLM's clusters with --cluster.",
)


def on_cluster(cluster: View, ways: Sequence[Way]) -> Iterator[Finding]:
    """`ways` are those that may end on it. Their routes can override an upstream filter like any other."""
    filters = _before_the_codec(cluster)
    gates = [each for each in filters if is_gate(Filter(each, []))]
    if not gates:
        unread = [each for each in filters if each.typed_config.extension == "lua"]
        yield UNKNOWN_GATE.at(unread[0]) if unread else NO_CLUSTER_GATE.at(cluster)
        gates = unread
    for way in ways if gates else ():
        overrides = [[layer.typed_per_filter_config.get(each.name) for layer in way.layers] for each in gates]
        kept = [running(each, way.layers) for each in gates]
        if not any(each and (is_gate(each) or not each.overrides) for each in kept):
            yield NO_CLUSTER_GATE.at([*filter(None, overrides[0])][-1], "This switches the cluster's gate off.")


def has_gate(cluster: View) -> bool:
    return any(is_gate(Filter(each, [])) for each in _before_the_codec(cluster))


def _before_the_codec(cluster: View) -> list[View]:
    return [each for each in upstream_filters(cluster)[:-1] if not each.disabled]


def is_gate(candidate: Filter) -> bool:
    if candidate.config.extension != "rbac":
        return not candidate.overrides and scripts.is_gate(candidate.config)
    rbac = _rbac(candidate)
    if rbac.matcher:  # Envoy then ignores the rules
        return _allows_only_marked(rbac.matcher) and any(NAMESPACE in text for text in rbac.matcher.strings())
    # Any one policy lets a request in, so each must demand the marker.
    policies = rbac.rules.policies.values()
    return rbac.rules.action == "ALLOW" and bool(policies) and all(map(_policy_demands_marker, policies))


def _rbac(candidate: Filter) -> View:
    rbac: View = candidate.overrides[-1].rbac if candidate.overrides else candidate.config
    return rbac


def _tests_marker_in_cel(candidate: Filter) -> bool:
    if candidate.config.extension != "rbac":
        return False
    rbac = _rbac(candidate)
    in_force = rbac.matcher or rbac.rules
    has_cel = any(map(in_force.anywhere, ("condition", "checked_condition", "expr_match")))
    return has_cel and any(NAMESPACE in text for text in in_force.strings())


def _policy_demands_marker(policy: View) -> bool:
    if cel.is_gate(policy.given.get("condition")):  # Envoy takes a checked_condition too, but never evaluates it
        return True
    return bool(policy.principals) and all(map(_demands_marker, policy.principals))


def _demands_marker(principal: View) -> bool:
    if principal.and_ids:
        return any(map(_demands_marker, principal.and_ids.ids))
    matcher = principal.sourced_metadata.metadata_matcher or principal.metadata
    return bool(
        principal.sourced_metadata.metadata_source == "DYNAMIC"
        and matcher.filter == NAMESPACE
        and [segment.key for segment in matcher.path] == ["admitted"]
        and matcher.value.bool_match
        and not matcher.invert
    )


def _allows_only_marked(matcher: View) -> bool:
    """RBAC denies where its matcher finds no action."""
    rules = matcher.matcher_list.matchers
    return (
        bool(rules)
        and all(_denies(each.on_match) or _holds_only_if_marked(each.predicate) for each in rules)
        and (not matcher.on_no_match or _denies(matcher.on_no_match))
    )


def _denies(on_match: View) -> bool:
    action = on_match.action.typed_config
    return bool(action.kind == "envoy.config.rbac.v3.Action" and action.action == "DENY")


def _holds_only_if_marked(predicate: View) -> bool:
    if predicate.and_matcher:
        return any(map(_holds_only_if_marked, predicate.and_matcher.predicate))
    custom = predicate.single_predicate.custom_match.typed_config
    return custom.kind == "xds.type.matcher.v3.CelMatcher" and cel.is_gate_matcher(custom.given)
