"""The two gates, and the marker that they trust."""

from collections.abc import Iterator

from extproc.audit.check.matching import NAMESPACE
from extproc.audit.check.rules import Finding, found
from extproc.audit.check.view import View
from extproc.audit.check.ways import Filter, Way

_LUA_GATE = """
    function envoy_on_request(handle)
      local marker = handle:streamInfo():dynamicMetadata():get("saltgate")
      if marker == nil or marker.admitted ~= true then handle:respond({[":status"] = "403"}, "") end
    end
"""
_WRITE_METADATA = ("set_metadata", "header_to_metadata", "json_to_metadata", "lua", "ext_proc")


def on_listener(way: Way) -> Iterator[Finding]:
    if not any(each.certain and _is_rbac_gate(each) for each in way.after):
        early = [each for each in way.before if _is_rbac_gate(each)]
        yield found("gate-misplaced", early[0].declared.place) if early else found("no-gate", way.route.place)
    options = way.saltgate.effective("metadata_options").metadata_options
    if NAMESPACE not in options.receiving_namespaces.untyped:
        yield found("marker-not-received", options.place)
    for each in (*way.before, *way.after):
        if each.config.extension in _WRITE_METADATA and not _is_lua_gate(each.config) and each.mentions(NAMESPACE):
            yield found("marker-forged", each.declared.place)


def upstream_filters(cluster: View) -> list[Filter]:
    options = cluster.typed_extension_protocol_options.get("envoy.extensions.upstreams.http.v3.HttpProtocolOptions")
    return [Filter(each, []) for each in (options.http_filters if options else ()) if not each.disabled]


def is_gate(candidate: Filter) -> bool:
    return _is_rbac_gate(candidate) or _is_lua_gate(candidate.config)


def on_cluster(cluster: View) -> Iterator[Finding]:
    filters = upstream_filters(cluster)[:-1]  # the last one sends the request
    if not any(map(is_gate, filters)):
        scripts = [each for each in filters if each.config.extension == "lua"]
        yield found("unknown-gate", scripts[0].declared.place) if scripts else found("no-cluster-gate", cluster.place)


def _is_lua_gate(config: View) -> bool:
    if config.extension != "lua":
        return False
    code: str = config.default_source_code.inline_string or config.inline_code
    return code.split() == _LUA_GATE.split()


def _is_rbac_gate(candidate: Filter) -> bool:
    if candidate.config.extension != "rbac":
        return False
    rbac = candidate.overrides[-1].rbac if candidate.overrides else candidate.config
    principals = [principal for policy in rbac.rules.policies.values() for principal in policy.principals]
    # Any one principal of any one policy lets a request in, so each must demand the marker.
    return (
        not rbac.matcher and rbac.rules.action == "ALLOW" and bool(principals) and all(map(_demands_marker, principals))
    )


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
