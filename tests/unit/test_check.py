"""`saltgate check`: what we ship is sound, and each rule has a config that fails it."""

import json

import pytest

from extproc.common.address import Address
from extproc.envoy.gateway.description import Description, Usage
from extproc.envoy.gateway.render import Host, dump, render
from extproc.isolation.headers import AFFINITY
from tests import examples
from tests.check import after, before, both, cluster, config_on, named, rules, start
from tests.configs import EnvoyConfig, of_0_2_0
from tests.envoy import mistakes as m
from tests.envoy.mistakes import EXT_PROC, TYPE, per_route, setting
from tests.envoy.truth.changes import host

JWT = "metadata:envoy.filters.http.jwt_authn jwt org"


def gate_rules(c):
    return c.manager["http_filters"][-2]["typed_config"]["rules"]


def gate_matcher(c):
    return gate_rules(c)["policies"]["admitted"]["principals"][0]["sourced_metadata"]["metadata_matcher"]


def first_route(route):
    return lambda c: c.routes.insert(0, {"match": {"prefix": "/x"}, "route": route})


def unguarded(route):
    return lambda c: (first_route(route)(c), m.disabled_on_route(c))


def by_google_grpc(c):
    del c.ext_proc["grpc_service"]["envoy_grpc"]
    c.ext_proc["grpc_service"]["google_grpc"] = {"target_uri": "unix:/run/saltgate/sidecar.sock", "stat_prefix": "s"}


def action(**fields):
    return lambda c: c.routes[0]["route"].update(fields)


def tcp_proxy(cluster):
    proxy = {"@type": TYPE + "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix": "tcp", "cluster": cluster}
    listener = {"name": "tcp", "filter_chains": [{"filters": [{"name": "tcp", "typed_config": proxy}]}]}
    return lambda c: c.bootstrap["static_resources"]["listeners"].append(listener)


def listed_at(name, host, port):
    return lambda c: (c.cluster(name).update(load_assignment={}), c.point(name, [Address(host, port)]))


def alias_of_vllm(c):
    cluster(name="other", load_assignment=c.cluster("vllm")["load_assignment"])(c)
    unguarded({"cluster": "other"})(c)


def renamed(name):
    return lambda c: c.bootstrap.update(json.loads(json.dumps(c.bootstrap).replace('"vllm"', json.dumps(name))))


def moved_by_the_body(c):
    before("json_to_metadata", "JsonToMetadata", request_rules=FROM_BODY)(c)
    hosted = {
        "filter": "envoy.filters.http.json_to_metadata",
        "path": [{"key": "model"}],
        "value": {"present_match": True},
    }
    c.routes.insert(0, {"match": {"prefix": "/", "dynamic_metadata": [hosted]}, "route": {"cluster": "website"}})


def second_source(c):
    c.routes.insert(0, json.loads(json.dumps(c.routes[0])))
    per_route(c, overrides={"grpc_initial_metadata": [{"key": "saltgate-tenant", "value": "api-key"}]})


def jwt_filter(c):
    return named(c, "envoy.filters.http.jwt_authn")["typed_config"]


def second_issuer(c):
    jwt_filter(c)["providers"]["other"] = {"issuer": "https://other.example.com", "payload_in_metadata": "jwt"}


def off_on_route(name, **config):
    return lambda c: c.routes[0].update(typed_per_filter_config={name: config})


FILTER_CONFIG = "type.googleapis.com/envoy.config.route.v3.FilterConfig"
FROM_BODY = {"rules": [{"selectors": [{"key": "model"}], "on_present": {"key": "model"}}]}
LUA = {"default_source_code": {"inline_string": "function envoy_on_request(handle) end"}}
OFF = {"@type": FILTER_CONFIG, "disabled": True}
NO_RULES = {"@type": TYPE + "filters.http.rbac.v3.RBACPerRoute"}
LARGE, OTHER = range(2)  # the routes of two-models.yaml


def settings_on(route, key, value):
    return lambda c: per_route(c, route, overrides={"grpc_initial_metadata": [{"key": key, "value": value}]})


def public_route(position):
    def edit(c):
        route = {"match": {"prefix": "/public/"}, "route": c.routes[OTHER]["route"] | {"prefix_rewrite": "/"}}
        c.routes.insert(position, c.routes[OTHER] | route)
        settings_on(position, "saltgate-path-prefix", "/public")(c)

    return edit


def rewriting(route):
    return lambda c: c.routes[route].update(
        match=c.routes[route]["match"] | {"prefix": "/llm/"}, route=c.routes[route]["route"] | {"prefix_rewrite": "/"}
    )


def removed_header_route(c):
    public_route(LARGE)(c)
    c.routes[LARGE]["match"]["headers"] = [{"name": "x-cache-public", "present_match": True}]


def no_other_model(c):
    c.routes[OTHER] = {"match": {"prefix": "/"}, "direct_response": {"status": 404}}


def round_robin(**fields):
    return lambda c: c.cluster("vllm").update(lb_policy="ROUND_ROBIN", **fields)


def at(*hosts):
    return lambda c: c.point("vllm", [Address(host, 8000) for host in hosts])


def typed_balancer(extension, message):
    config = {"@type": f"{TYPE}load_balancing_policies.{extension}.v3.{message}"}
    return {"policies": [{"typed_extension_config": {"name": extension, "typed_config": config}}]}


LLM = ("saltgate-path-prefix", "/llm")
BY_MARKER = [
    ("marker-route-unused", lambda c: c.ext_proc.pop("route_cache_action")),
    ("marker-route-unused", lambda c: c.ext_proc.update(route_cache_action="RETAIN")),
    ("route-settings-ignored", settings_on(LARGE, "saltgate-scope", "user")),
    ("route-settings-ignored", lambda c: per_route(c, LARGE, disabled=True)),
    ("route-settings-ignored", both(before("rbac", "RBAC"), config_on(LARGE, "rbac", NO_RULES))),
    (
        "route-settings-ignored",
        both(
            settings_on(LARGE, "saltgate-scope", "user"),
            lambda c: c.routes[LARGE]["match"]["dynamic_metadata"][0].update(invert=True),
        ),
    ),
    ("", settings_on(OTHER, "saltgate-scope", "user")),
    ("", both(settings_on(OTHER, "saltgate-scope", "user"), settings_on(LARGE, "saltgate-scope", "user"))),
    ("no-gate", config_on(LARGE, "saltgate.gate", NO_RULES)),
    ("no-gate route-settings-ignored", config_on(LARGE, "saltgate.gate", OFF)),
    ("no-gate", both(no_other_model, config_on(OTHER, "saltgate.gate", OFF))),
    ("failure-mode-allow", both(no_other_model, lambda c: per_route(c, OTHER, overrides={"failure_mode_allow": True}))),
    ("path-rewrite", public_route(OTHER)),  # the large model's route takes /public/ too, and leaves the prefix on
    ("", public_route(LARGE)),
    ("path-rewrite", removed_header_route),
    ("path-rewrite route-settings-ignored", both(rewriting(LARGE), settings_on(LARGE, *LLM))),
    ("", both(rewriting(LARGE), rewriting(OTHER), settings_on(OTHER, *LLM))),
    ("path-rewrite", both(rewriting(LARGE), lambda c: c.routes.pop())),
]

# (the rules that must fire, and no others; the edit; the example to start from)
CONFIGS = [
    ("no-vllm-route", lambda c: c.routes.clear()),
    ("no-sidecar", m.disabled_on_route),
    ("no-sidecar", m.second_listener(8080)),
    ("no-sidecar", off_on_route(EXT_PROC, **{"@type": FILTER_CONFIG, "disabled": True})),
    ("no-sidecar", first_route({"cluster": "vllm"}), "shared-listener"),
    ("no-sidecar", unguarded({"cluster_header": "x-cluster"})),
    ("no-sidecar route-refused", unguarded({"weighted_clusters": {"clusters": [{"name": "a"}, {"name": "vllm"}]}})),
    ("no-sidecar route-refused", unguarded({"cluster": "a", "request_mirror_policies": [{"cluster": "vllm"}]})),
    ("no-sidecar no-cluster-gate circuit-breakers", alias_of_vllm),
    ("other-path", tcp_proxy("vllm")),
    ("sidecar-exposed", tcp_proxy("saltgate")),
    ("sidecar-exposed", unguarded({"cluster": "saltgate"})),
    ("unknown-cluster", by_google_grpc),
    ("upgrade-bypass", m.upgrade_with_own_filters),
    ("failure-mode-allow", m.failure_mode_allow),
    ("failure-mode-allow", lambda c: per_route(c, overrides={"failure_mode_allow": True})),
    ("observability-mode body-mode", m.observability_mode),
    *(("body-mode", m.body_mode(mode)) for mode in ("NONE", "STREAMED", "BUFFERED_PARTIAL")),
    ("body-mode response-headers-sent", m.route_mode_without_body),
    ("header-mode", m.headers_skipped),
    ("replies-ignored", lambda c: c.ext_proc.update(disable_immediate_response=True)),
    ("replies-ignored", lambda c: c.ext_proc.update(mutation_rules={"disallow_all": True})),
    ("headers-hidden", lambda c: c.ext_proc.update(forward_rules={"allowed_headers": {"patterns": [{"exact": "a"}]}})),
    ("marker-not-received", lambda c: c.ext_proc.pop("metadata_options")),
    ("marker-forged", before("set_metadata", "Config", metadata=[{"metadata_namespace": "saltgate"}])),
    ("no-gate", m.no_listener_gate),
    ("no-gate", lambda c: gate_rules(c).update(action="LOG")),
    ("no-gate", lambda c: gate_rules(c)["policies"].update(all={"principals": [{"any": True}]})),
    ("no-gate", lambda c: gate_matcher(c).update(invert=True)),
    ("no-gate", lambda c: gate_matcher(c).update(filter="another")),
    ("no-gate", off_on_route("saltgate.gate", **{"@type": TYPE + "filters.http.rbac.v3.RBACPerRoute"})),
    ("gate-misplaced", lambda c: c.manager["http_filters"].insert(0, c.manager["http_filters"].pop(-2))),
    ("no-cluster-gate", m.no_cluster_gate),
    ("no-cluster-gate", lambda c: c.cluster("vllm-large").pop("typed_extension_protocol_options"), "two-models"),
    ("bad-setting", setting("saltgate-scope", "users")),
    ("bad-setting", setting("saltgate-scoop", "user")),
    ("bad-setting", setting("saltgate-open", "")),
    ("bad-setting", setting("saltgate-scope", "%REQ(x-scope)%")),
    ("bad-setting", setting("x-note", "100%")),
    ("bad-setting", lambda c: per_route(c, overrides={"grpc_initial_metadata": [{"key": "saltgate-scope"}]})),
    ("header-not-stripped", setting("saltgate-user", "header:x-user")),
    ("header-not-stripped", lambda c: c.manager.pop("early_header_mutation_extensions"), "api-key-auth"),
    ("source-not-sent", lambda c: c.ext_proc["metadata_options"].pop("forwarding_namespaces"), "jwt"),
    ("source-not-sent", lambda c: c.ext_proc.pop("request_attributes"), "client-certificates"),
    ("source-not-set", lambda c: jwt_filter(c)["providers"]["idp"].pop("payload_in_metadata"), "jwt"),
    ("source-not-set", lambda c: named(c, "envoy.filters.http.ext_authz").update(disabled=True), "ext-authz"),
    ("source-not-set source-not-sent", setting("saltgate-tenant", JWT)),
    ("unverified-identity", lambda c: c.tls.pop("validation_context"), "client-certificates"),
    (
        "unverified-identity",
        lambda c: c.tls["validation_context"].update(trust_chain_verification="ACCEPT_UNTRUSTED"),
        "client-certificates",
    ),
    (
        "unverified-identity",
        lambda c: c.tls.update(validation_context={"verify_certificate_spki": ["a" * 43 + "="]}),
        "client-certificates",
    ),
    (
        "unverified-identity",
        lambda c: jwt_filter(c)["rules"][0].update(requires={"extract_only_without_validation": {}}),
        "jwt",
    ),
    ("path-rewrite", action(prefix_rewrite="/v2/")),
    ("path-rewrite", action(regex_rewrite={"pattern": {"regex": "^/v1/embeddings"}, "substitution": "/v2/embed"})),
    ("path-rewrite", setting("saltgate-path-prefix", "/llm")),
    ("path-rewrite", action(prefix_rewrite="/cohere/"), "shared-listener"),
    ("reroute-after", after("json_to_metadata", "JsonToMetadata", request_rules=FROM_BODY)),
    ("reroute-after", after("ext_authz", "ExtAuthz", clear_route_cache=True)),
    ("body-change-after", after("decompressor", "Decompressor")),
    ("dynamic-config", lambda c: c.bootstrap.update(dynamic_resources={"lds_config": {"ads": {}}})),
    ("unknown-field", lambda c: c.ext_proc.update(forward_everything=True)),
    ("unknown-filter", after("lua", "Lua", **LUA)),
    ("unknown-filter", after("not_invented_yet", "Config")),
    ("unknown-filter", after("ext_proc", "ExternalProcessor")),
    ("unknown-filter", before("ext_proc", "ExternalProcessor")),
    ("unknown-filter", lambda c: c.routes[0].update(request_headers_to_add=[{"header": {"key": "X-Tenant-Id"}}])),
    ("unknown-gate unknown-filter", lambda c: m.cluster_options(c)["http_filters"][0]["typed_config"].update(LUA)),
    ("unknown-source source-not-sent", setting("saltgate-tenant", "attribute:request.host")),
    ("unknown-filter", before("lua", "Lua", inline_code='headers:add("x-tenant", name)'), "api-key-auth"),
    ("unknown-path unknown-filter", before("lua", "Lua", inline_code='handle:httpCall("vllm", headers, body, 0)')),
    ("unknown-path", both(cluster(name="anywhere", type="ORIGINAL_DST"), tcp_proxy("anywhere"))),
    ("", cluster(name="anywhere", type="ORIGINAL_DST")),  # nothing leads there
    ("unknown-path", both(cluster(name="long"), listed_at("long", "vllm.llm.svc", 8000), tcp_proxy("long"))),
    ("", both(cluster(name="long"), listed_at("long", "vllm.llm.svc", 9000), tcp_proxy("long"))),
    ("route-refused", first_route({"cluster": "website"})),
    ("route-refused", action(request_mirror_policies=[{"cluster": "recorder"}])),
    ("closed-route", lambda c: c.routes.insert(0, c.routes[0] | {"match": {"path": "/metrics"}})),
    ("closed-route", lambda c: c.routes.insert(0, {"match": {"prefix": "/old"}, "redirect": {"path_redirect": "/"}})),
    ("not-enforced", setting("saltgate-shadow", "true")),
    ("priority-open", setting("saltgate-open", "models,priority")),
    *(("unscoped-media", setting("saltgate-media", word)) for word in ("scoped", "shared")),
    ("scope-none", setting("saltgate-scope", "none")),
    ("route-wider", settings_on(0, "saltgate-scope", "none")),
    ("shared-namespace", second_source, "jwt"),
    ("shared-namespace", second_issuer, "jwt"),
    ("buffer-limit", lambda c: c.listener.pop("per_connection_buffer_limit_bytes")),
    ("buffer-limit", lambda c: c.manager.pop("http2_protocol_options")),
    ("", EnvoyConfig.shrink_buffers),
    ("buffer-limit", lambda c: c.routes[0].update(request_body_buffer_limit=2**20)),
    ("panic-threshold", lambda c: c.cluster("vllm").pop("common_lb_config")),
    ("panic-threshold", lambda c: c.cluster("saltgate").pop("common_lb_config")),
    ("no-replica-retry", lambda c: c.routes[0]["route"].pop("retry_policy")),
    ("no-affinity", lambda c: c.routes[0]["route"].pop("hash_policy")),
    ("no-affinity", action(hash_policy=[{"header": {"header_name": "authorization"}}])),
    ("no-affinity", round_robin()),
    ("unpinned-responses", lambda c: c.set_settings({"open": "stored_responses"})),
    ("no-affinity", round_robin(type="EDS", load_assignment=None)),
    ("no-affinity", both(round_robin(type="STATIC"), at("127.0.0.1", "127.0.0.2"))),
    ("no-affinity", lambda c: c.cluster("vllm").update(load_balancing_policy=typed_balancer("random", "Random"))),
    ("", both(round_robin(), at("127.0.0.1"))),
    ("", round_robin(load_balancing_policy=typed_balancer("ring_hash", "RingHash"))),
    *((*case, "two-models") for case in BY_MARKER),
    ("service-time reply-headers", lambda c: host(c).pop("response_headers_to_remove")),
    ("reply-headers", lambda c: host(c).pop("response_headers_to_add")),
    ("refusals-wrapped", lambda c: c.manager["local_reply_config"]["mappers"].pop(0)),
    ("usage-uncounted", lambda c: c.routes[0].pop("request_headers_to_remove"), "usage"),
    ("no-replica-retry", lambda c: c.routes[0]["route"]["retry_policy"].pop("retry_host_predicate")),
    (
        "",
        action(
            hash_policy=[{"header": {"header_name": "x-own"}, "terminal": True}, {"header": {"header_name": AFFINITY}}]
        ),
    ),
    ("no-affinity", action(hash_policy=[{"header": {"header_name": "x-own"}}, {"header": {"header_name": AFFINITY}}])),
    ("no-vllm-route closed-route", lambda c: c.routes[0].update(match={"path": "/metrics"})),
    ("", both(lambda c: c.routes[0].update(match={"prefix": "/llm/"}), setting(*LLM))),
    ("path-rewrite", both(lambda c: c.routes[0].update(match={"prefix": "/cohere/"}), setting(LLM[0], "/cohere"))),
    ("", renamed("models")),
    ("route-by-body reroute-before", moved_by_the_body, "shared-listener"),
    ("no-rate-limit", lambda c: c.manager["http_filters"].remove(named(c, "saltgate.rate_limit"))),
    ("no-rate-limit", lambda c: c.routes[0]["typed_per_filter_config"].pop("saltgate.rate_limit"), "shared-listener"),
    ("bodies-kept", lambda c: c.routes[0]["route"]["retry_policy"].pop("retriable_request_headers")),
    ("no-replica-check", lambda c: c.cluster("vllm").pop("health_checks")),
    ("", lambda c: c.cluster("vllm")["health_checks"][0].update(http_health_check={"path": "/health"})),
    ("token-probe", lambda c: c.cluster("vllm").update(health_checks=of_0_2_0().cluster("vllm")["health_checks"])),
    ("old-rate-limit", lambda c: named(c, "saltgate.rate_limit").update(named(of_0_2_0(), "saltgate.rate_limit"))),
    (
        "unknown-filter",
        lambda c: c.routes[0].update(
            request_headers_to_add=[{"header": {"key": "x-saltgate-caller", "value": "%REQ(x-who)%"}}]
        ),
    ),
    ("message-timeout", lambda c: c.ext_proc.pop("max_message_timeout")),
    ("message-timeout", lambda c: c.ext_proc.pop("message_timeout")),
    ("message-timeout", lambda c: c.ext_proc.update(message_timeout="10s")),
    ("message-timeout", lambda c: c.cluster("saltgate")["health_checks"][0].update(timeout="2s")),
    ("no-replica-retry", lambda c: c.routes[0]["route"]["retry_policy"].update(host_selection_retry_max_attempts=10)),
    ("response-timeout", action(timeout="60s")),
    ("response-timeout", action(idle_timeout="60s")),
    ("", action(timeout="900s", idle_timeout="0s")),
    ("response-timeout", lambda c: c.routes[0]["route"].pop("timeout")),
    ("response-timeout", lambda c: c.manager.pop("stream_idle_timeout")),
    ("circuit-breakers", lambda c: c.cluster("saltgate").pop("circuit_breakers")),
    ("no-retry", lambda c: c.ext_proc["grpc_service"].pop("retry_policy")),
    ("response-headers-sent", lambda c: c.ext_proc["processing_mode"].pop("response_header_mode")),
    ("no-health-check", lambda c: c.cluster("saltgate").pop("health_checks")),
    ("cors-after", after("cors", "Cors")),
    ("decompressor", before("decompressor", "Decompressor")),
    ("not-loopback", lambda c: c.bootstrap["admin"]["address"]["socket_address"].update(address="0.0.0.0")),
    # What Envoy reads alike, and what does no harm.
    ("", m.body_mode("buffered")),
    ("", lambda c: c.ext_proc.update(failure_mode_allow="false")),
    ("failure-mode-allow", lambda c: (c.ext_proc.pop("failure_mode_allow"), c.ext_proc.update(failureModeAllow=True))),
    ("", lambda c: c.set_settings({"path-prefix": "/llm", "user": "header:x-user"})),  # as `up` writes it
    ("path-rewrite", both(lambda c: c.set_settings({"path-prefix": "/llm"}), lambda c: c.routes.reverse())),
    ("", after("local_ratelimit", "LocalRateLimit")),
]


@pytest.mark.parametrize("name", [None, *examples.NAMES])
def test_our_config_and_each_patched_example_is_sound(name):
    assert rules(start(name)) == set()


@pytest.mark.parametrize("case", CONFIGS, ids=lambda case: case[0] or "sound")
def test_a_config_gets_exactly_its_findings(case):
    expected, edit, *example = case
    config = start(*example)
    edit(config)
    assert rules(config) == set(expected.split())


@pytest.mark.parametrize("prefix", ["none", "/llm"])
def test_what_up_renders_with_all_its_options_is_sound(prefix):
    replicas = ("http://127.0.0.1:8000", "http://127.0.0.1:8001")
    settings = {"path-prefix": prefix, "open": "models,stored_responses", "user": "header:x-user"}
    config = render(Description(upstreams=replicas, settings=settings, usage=Usage(enabled=True)), Host())
    assert rules(EnvoyConfig(dump(config))) == set()
    assert [cluster.name for cluster in config.clusters] == ["saltgate", "vllm", "vllm-pinned", "envoy_admin"]


def test_a_named_cluster_is_held_to_the_rules():
    assert "no-sidecar" in rules(start("shared-listener"), clusters=["website"])


def pinned_retry(c):
    c.routes[0]["route"]["retry_policy"] = c.routes[1]["route"]["retry_policy"]


def pinned_balancer(**fields):
    return lambda c: c.cluster("vllm-pinned").update(fields)


CALM = {"healthy_panic_threshold": {"value": 1}}
BOUNDED = CALM | {"consistent_hashing_lb_config": {"hash_balance_factor": 200}}
STORING = [
    ("", lambda c: None),
    ("unpinned-responses", lambda c: c.routes.pop(0)),
    ("unpinned-responses", lambda c: c.routes.reverse()),
    ("unpinned-responses", lambda c: c.routes[0]["match"].update(prefix="/v1/responses/")),
    ("unpinned-responses", lambda c: c.routes[0]["route"].update(cluster="vllm")),
    ("unpinned-responses", pinned_retry),
    ("unpinned-responses", pinned_balancer(outlier_detection={})),
    ("unpinned-responses", pinned_balancer(health_checks=[{"tcp_health_check": {}}], common_lb_config=CALM)),
    ("unpinned-responses", lambda c: m.cluster_options(c, "vllm-pinned")["http_filters"].pop(1)),
    ("unpinned-responses", pinned_balancer(common_lb_config=BOUNDED)),
    ("unpinned-responses no-affinity", pinned_balancer(lb_policy="ROUND_ROBIN")),
    ("unpinned-responses marker-route-unused", lambda c: c.ext_proc.pop("route_cache_action")),
    ("unused-pinning", setting("saltgate-open", "models")),
    ("unpinned-responses", lambda c: c.point("vllm-pinned", [Address("another", 8000)])),
    (
        "",
        lambda c: (
            c.routes.pop(0),
            c.bootstrap["static_resources"]["clusters"].remove(c.cluster("vllm-pinned")),
            c.point("vllm", [Address("127.0.0.1", 8000)]),
        ),
    ),
]


@pytest.mark.parametrize(("expected", "edit"), STORING)
def test_stored_responses_on_a_fleet_must_be_pinned(expected, edit):
    config = start("stored-responses")
    edit(config)
    assert rules(config) == set(expected.split())
