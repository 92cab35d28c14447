"""`saltgate check` passes a filter, an override, a gate or a cluster only if it is known to be harmless there."""

from functools import partial

import pytest

from extproc.envoy.shipped import USAGE_SCRIPT
from tests.check import after, before, both, cluster, config_on, named, put, rules, start, typed
from tests.configs import cel_tree
from tests.envoy import mistakes as m
from tests.envoy.mistakes import EXT_PROC, TYPE
from tests.envoy.truth.changes import GUNZIP, ROUTE, early, from_body, header, lua, mutation, script, skippable

OFF, ON = ({"@type": ROUTE + "FilterConfig", "disabled": off} for off in (True, False))
AUTHZ = {"grpc_service": {"envoy_grpc": {"cluster_name": "authz"}}}
MARKER = "metadata.filter_metadata.saltgate.admitted"
COPY = ("X-Tenant", "%REQ(x-team)%")


def trusting_a_header(*edits):
    return both(lambda c: c.set_settings({"tenant": "header:x-tenant"}), *edits)


def vllm(**fields):
    return lambda c: c.cluster("vllm").update(fields)


def action(**fields):
    return lambda c: c.routes[0]["route"].update(fields)


def as_typed_struct(name, package="xds.type.v3"):
    def edit(c):
        value = named(c, name)["typed_config"]
        struct = {"@type": f"type.googleapis.com/{package}.TypedStruct", "type_url": value.pop("@type"), "value": value}
        named(c, name)["typed_config"] = struct

    return edit


def gate_policy(**fields):
    policy = {"permissions": [{"any": True}], "principals": [{"any": True}], **fields}
    return lambda c: named(c, "saltgate.gate")["typed_config"]["rules"].update(policies={"marked": policy})


def gate_matcher(text, otherwise="DENY"):
    def then(word):
        return {
            "action": {"typed_config": {"@type": "type.googleapis.com/envoy.config.rbac.v3.Action", "action": word}}
        }

    cel = {"@type": "type.googleapis.com/xds.type.matcher.v3.CelMatcher", "expr_match": {"cel_expr_string": text}}
    rule = {"predicate": {"single_predicate": {"custom_match": {"typed_config": cel}}}, "on_match": then("ALLOW")}
    matcher = {"matcher_list": {"matchers": [rule]}, "on_no_match": then(otherwise)}
    return lambda c: named(c, "saltgate.gate")["typed_config"].update(matcher=matcher)


def reply_route(*names_and_configs):
    """A second route, which answers by itself."""
    route = {"match": {"prefix": "/v1/"}, "direct_response": {"status": 404}}
    return lambda c: c.routes.insert(0, route | {"typed_per_filter_config": dict(names_and_configs)})


def only_on_another_route(position, config):
    return both(put(position, "elsewhere", disabled=True, typed_config=config), reply_route(("elsewhere", ON)))


USAGE = typed("lua", "Lua", default_source_code={"inline_string": USAGE_SCRIPT})
PICKER = typed("ext_proc", "ExternalProcessor", grpc_service={"envoy_grpc": {"cluster_name": "epp"}})
BY_HEADER = {"use_http_header": True, "http_header_name": "X-To"}
PICKED = vllm(type="ORIGINAL_DST", original_dst_lb_config=BY_HEADER, load_assignment=None, health_checks=None)
STRIPPED = partial(early, mutations=[{"remove": "x-to"}])
OVERRIDING = {"@type": TYPE + "load_balancing_policies.override_host.v3.OverrideHost"}
OVERRIDE_HOST = {"policies": [{"typed_extension_config": {"name": "override", "typed_config": OVERRIDING}}]}
REROUTING = put(0, "model", typed_config=from_body("model", "notes", "model"))
CASES = {
    # Before saltgate
    "a copy of a client's header into the trusted one, in other letters": (
        "unknown-source",
        trusting_a_header(put(0, "copy", typed_config=mutation(*COPY))),
    ),
    "that copy where no header is trusted": ("", put(0, "copy", typed_config=mutation(*COPY))),
    "that copy after saltgate": ("", trusting_a_header(put(-1, "copy", typed_config=mutation(*COPY)))),
    "that copy in a route's override": (
        "unknown-source",
        trusting_a_header(
            before("header_mutation", "HeaderMutation"),
            config_on(0, "header_mutation", mutation(*COPY, "HeaderMutationPerRoute")),
        ),
    ),
    "that override of a filter inside a matcher": (
        "unknown-source",
        trusting_a_header(
            before("header_mutation", "HeaderMutation"),
            lambda c: skippable(named(c, "header_mutation")),
            config_on(0, "header_mutation", mutation(*COPY, "HeaderMutationPerRoute")),
        ),
    ),
    "a key that Envoy supplies": ("unknown-source", put(0, "key", typed_config=mutation("x-api-key", "sg-1"))),
    "a new path before saltgate": ("unknown-filter", put(0, "path", typed_config=mutation(":path", "/v1/completions"))),
    "a script in a file": (
        "unknown-filter",
        trusting_a_header(before("lua", "Lua", default_source_code={"filename": "/etc/envoy/teams.lua"})),
    ),
    "a filter that comes by discovery": (
        "unknown-filter",
        trusting_a_header(put(0, "discovered", config_discovery={"config_source": {"ads": {}}})),
    ),
    "an unknown network filter": (
        "unknown-filter",
        lambda c: c.listener["filter_chains"][0]["filters"].insert(0, {"name": "plugin"}),
    ),
    # After saltgate
    "an authorizer that keeps the route": (
        "",
        both(cluster(name="authz"), after("ext_authz", "ExtAuthz", clear_route_cache=False, **AUTHZ)),
    ),
    "a decompressor of responses only": (
        "",
        after(
            "decompressor",
            "Decompressor",
            decompressor_library=GUNZIP,
            request_direction_config={"common_config": {"enabled": {"default_value": False, "runtime_key": "gunzip"}}},
        ),
    ),
    "a new path after saltgate": ("unknown-filter", put(-1, "path", typed_config=mutation(":path", "/invocations"))),
    "a script on the cluster": (
        "unknown-filter",
        lambda c: m.cluster_options(c)["http_filters"].insert(1, {"name": "late", "typed_config": lua("")}),
    ),
    "vLLM's key in a reply's header": (
        "unknown-filter",
        lambda c: c.routes[0].update(response_headers_to_add=[header("x-seen", "%REQ(Authorization)%")]),
    ),
    "vLLM's key in an error's body": (
        "unknown-filter",
        lambda c: c.manager["local_reply_config"].update(body_format={"json_format": {"by": "%REQ(authorization)%"}}),
    ),
    "a body sent as raw bytes": (
        "unknown-filter",
        action(upgrade_configs=[{"upgrade_type": "CONNECT", "connect_config": {"allow_post": True}}]),
    ),
    "a mirror with a path of its own": (
        "unknown-filter",
        action(
            request_mirror_policies=[
                {"cluster": "vllm", "request_headers_mutations": [{"append": header(":path", "/invocations")}]}
            ]
        ),
    ),
    # On another route
    "a script on another route": ("unknown-filter", only_on_another_route(0, lua(""))),
    "a decompressor on another route": ("", only_on_another_route(-1, typed("decompressor", "Decompressor"))),
    "that decompressor, where requests change routes": (
        "body-change-after",
        both(only_on_another_route(-1, typed("decompressor", "Decompressor")), REROUTING),
    ),
    "the copy on another route, where requests change routes": (
        "unknown-source",
        trusting_a_header(REROUTING, only_on_another_route(0, mutation(*COPY))),
    ),
    "a later filter that moves requests from a reply": (
        "reroute-after",
        only_on_another_route(-1, from_body("model", "notes", "model")),
    ),
    # Our own scripts
    "our script under another name": ("", put(-1, "theirs", typed_config=USAGE)),
    "another script under our name": ("unknown-filter", put(-1, "saltgate.cluster_gate", typed_config=lua(""))),
    "another script in place of ours, on a route": (
        "unknown-filter",
        both(
            put(-1, "ours", typed_config=USAGE),
            config_on(0, "ours", typed("lua", "LuaPerRoute", source_code=script(""))),
        ),
    ),
    # An endpoint picker
    "a picker after the gate": ("endpoint-picker", both(PICKED, STRIPPED, put(-1, "epp", typed_config=PICKER))),
    "a picker on a cluster that lists its hosts": (
        "endpoint-picker",
        both(vllm(load_balancing_policy=OVERRIDE_HOST), put(-1, "epp", typed_config=PICKER)),
    ),
    "a picker before saltgate": ("picker-first", both(PICKED, STRIPPED, put(0, "epp", typed_config=PICKER))),
    "a picker whose header clients can send": (
        "endpoint-picker upstream-chosen",
        both(PICKED, put(-1, "epp", typed_config=PICKER)),
    ),
    "a picker whose header a filter copies from the client": (
        "endpoint-picker upstream-chosen",
        both(
            PICKED,
            STRIPPED,
            put(-1, "epp", typed_config=PICKER),
            put(0, "copy", typed_config=mutation("x-to", "%REQ(a)%")),
        ),
    ),
    "that cluster without a picker": ("upstream-chosen", both(PICKED, STRIPPED)),
    # The gates
    "a route that switches the cluster's gate off": (
        "no-cluster-gate",
        config_on(0, "saltgate.cluster_gate", typed("lua", "LuaPerRoute", disabled=True)),
    ),
    "the same with a FilterConfig": ("no-cluster-gate", config_on(0, "saltgate.cluster_gate", OFF)),
    "a gate that a header skips": ("no-gate", lambda c: skippable(named(c, "saltgate.gate"))),
    "a gate as a CEL condition": ("", gate_policy(condition=cel_tree(f"{MARKER} == true"))),
    "its opposite": ("unknown-gate", gate_policy(condition=cel_tree(f"{MARKER} == false"))),
    "a condition that Envoy doesn't evaluate": (
        "unknown-gate",
        gate_policy(checked_condition={"expr": cel_tree(f"{MARKER} == true")}),
    ),
    "a gate as a CEL matcher": ("", gate_matcher("metadata.filter_metadata['saltgate'].admitted == true")),
    "that matcher with an alternative": ("unknown-gate", gate_matcher(f"{MARKER} || true")),
    "that matcher where the rest is allowed too": ("unknown-gate", gate_matcher(MARKER, otherwise="ALLOW")),
    # saltgate's own filter
    "as a TypedStruct": ("", as_typed_struct(EXT_PROC)),
    "as Istio's TypedStruct, with a mistake": (
        "failure-mode-allow",
        both(m.failure_mode_allow, as_typed_struct(EXT_PROC, "udpa.type.v1")),
    ),
    "off on the virtual host, under a route that has no override": (
        "no-sidecar",
        both(
            lambda c: c.manager["route_config"].update(
                typed_per_filter_config={EXT_PROC: typed("ext_proc", "ExtProcPerRoute", disabled=True)}
            ),
            config_on(0, EXT_PROC, ON),
        ),
    ),
    # vLLM's cluster
    "an address that the client names": (
        "upstream-chosen",
        vllm(
            type="ORIGINAL_DST",
            lb_policy="CLUSTER_PROVIDED",
            original_dst_lb_config={"use_http_header": True},
            load_assignment=None,
            health_checks=None,
        ),
    ),
    "a forward proxy": (
        "upstream-chosen",
        vllm(type=None, cluster_type={"name": "envoy.clusters.dynamic_forward_proxy"}),
    ),
    "an unknown type": ("unknown-cluster", vllm(type=None, cluster_type={"name": "acme.clusters.registry"})),
    "a socket that copies its traffic": (
        "unknown-cluster",
        vllm(transport_socket={"name": "tap", "typed_config": {"@type": TYPE + "transport_sockets.tap.v3.Tap"}}),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gets_exactly_its_findings(name):
    expected, edit = CASES[name]
    config = start()
    edit(config)
    assert rules(config) == set(expected.split())
