"""Whether a filter is a gate: one that lets no request pass without saltgate's marker."""

from extproc.envoy import cel, scripts
from extproc.envoy.matching import NAMESPACE
from extproc.envoy.model.clusters import Cluster
from extproc.envoy.model.common import HttpFilter
from extproc.envoy.model.filters import Matcher, OnMatch, Policy, Predicate, Principal, Rbac, RbacAction, RbacPerRoute
from extproc.envoy.route_paths import Filter


def is_gate(candidate: Filter) -> bool:
    if not Rbac.of(candidate.config):
        return not candidate.overrides and scripts.is_gate(candidate.config)
    rbac = rbac_in_force(candidate)
    if rbac.matcher:  # Envoy then ignores the rules
        return _allows_only_marked(rbac.matcher) and any(NAMESPACE in text for text in rbac.matcher.strings())
    # Any one policy lets a request in, so each must demand the marker.
    policies = rbac.rules.policies.values()
    return rbac.rules.action == "ALLOW" and bool(policies) and all(map(_policy_demands_marker, policies))


def may_be_gate_in_cel(candidate: Filter) -> bool:
    if not Rbac.of(candidate.config):
        return False
    rbac = rbac_in_force(candidate)
    in_force = rbac.matcher or rbac.rules
    has_cel = any(map(in_force.anywhere, ("condition", "checked_condition", "expr_match")))
    return has_cel and any(NAMESPACE in text for text in in_force.strings())


def rbac_in_force(candidate: Filter) -> Rbac:
    return RbacPerRoute.of(candidate.overrides[-1]).rbac if candidate.overrides else Rbac.of(candidate.config)


def before_the_codec(cluster: Cluster) -> list[HttpFilter]:
    return [declared for declared in cluster.http_options.http_filters[:-1] if not declared.disabled]


def has_gate(cluster: Cluster) -> bool:
    return any(is_gate(Filter(declared)) for declared in before_the_codec(cluster))


def _policy_demands_marker(policy: Policy) -> bool:
    if cel.is_gate(policy.condition.data):  # Envoy takes a checked_condition too, but never evaluates it
        return True
    return bool(policy.principals) and all(map(_demands_marker, policy.principals))


def _demands_marker(principal: Principal) -> bool:
    if principal.and_ids:
        return any(map(_demands_marker, principal.and_ids.ids))
    matcher = principal.sourced_metadata.metadata_matcher or principal.metadata
    is_dynamic = principal.sourced_metadata.metadata_source == "DYNAMIC"
    return is_dynamic and matcher.is_about(NAMESPACE, "admitted") and matcher.value.bool_match


def _allows_only_marked(matcher: Matcher) -> bool:
    """Whether an RBAC matcher lets in only marked requests. RBAC denies where its matcher finds no action."""
    rules = matcher.matcher_list.matchers
    return (
        bool(rules)
        and all(_denies(rule.on_match) or _holds_only_if_marked(rule.predicate) for rule in rules)
        and (not matcher.on_no_match or _denies(matcher.on_no_match))
    )


def _denies(on_match: OnMatch) -> bool:
    return RbacAction.of(on_match.action.typed_config).action == "DENY"


def _holds_only_if_marked(predicate: Predicate) -> bool:
    if predicate.and_matcher:
        return any(map(_holds_only_if_marked, predicate.and_matcher.predicate))
    custom = predicate.single_predicate.custom_match.typed_config
    return custom.kind == "xds.type.matcher.v3.CelMatcher" and cel.is_gate_matcher(custom.data)
