"""What `check` can find: each rule's level, danger and fix."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Level(StrEnum):
    ERROR = "error"
    UNPROVEN = "unproven"
    """It may be safe, but the config doesn't show it. Like an error, it fails the check."""
    WARNING = "warning"


class Rule(NamedTuple):
    level: Level
    danger: str
    fix: str


_ERRORS = {
    "no-vllm-route": (
        "No route to a vLLM cluster was found, so nothing is shown to be protected.",
        "Name the cluster with --cluster.",
    ),
    "no-sidecar": (
        "This route can reach vLLM, and saltgate does not run on it: it is missing or disabled here.",
        "Run saltgate's ext_proc filter on this route, or send the route elsewhere.",
    ),
    "other-path": ("This network filter reaches vLLM without saltgate or any gate.", "Remove it."),
    "sidecar-exposed": (
        "Clients can reach the sidecar, and ask it for any tenant's salt.",
        "Let only the ext_proc filter use that cluster.",
    ),
    "upgrade-bypass": (
        "An upgrade with filters of its own skips saltgate and the listener's gate.",
        "Remove its filters, or serve it on another listener.",
    ),
    "failure-mode-allow": ("When the sidecar fails, the original body goes on.", "Set failure_mode_allow: false."),
    "observability-mode": ("Envoy ignores the sidecar's replies, so the original body goes on.", "Remove it."),
    "body-mode": (
        "In any mode but BUFFERED, bytes can go on unrewritten. A route's mode replaces all of the listener's.",
        "Set request_body_mode: BUFFERED here.",
    ),
    "header-mode": ("The headers go upstream before the decision.", "Set request_header_mode: SEND."),
    "replies-ignored": (
        "Envoy ignores saltgate's refusals or its header changes.",
        "Remove disable_immediate_response and mutation_rules.",
    ),
    "headers-hidden": (
        "saltgate can't obey or remove a header that it doesn't see, such as x-cache-scope.",
        "Remove forward_rules.",
    ),
    "marker-not-received": (
        "The sidecar can't set the marker, so a gate refuses every request.",
        "List saltgate in metadata_options.receiving_namespaces.untyped.",
    ),
    "marker-forged": ("This filter can set the marker that the gates trust.", "Give it another metadata namespace."),
    "no-gate": (
        "Nothing after ext_proc demands the marker, so the original body goes on in several failure modes.",
        "Add the RBAC gate from envoy/envoy.yaml, with no other policy in it, and keep it on for this route.",
    ),
    "gate-misplaced": ("A gate before ext_proc can't see the marker.", "Move it after ext_proc."),
    "no-cluster-gate": (
        "Another listener, or an upgrade, can reach this cluster unchecked.",
        "Add the upstream gate from envoy/envoy.yaml before upstream_codec.",
    ),
    "bad-setting": ("saltgate refuses every request, or Envoy drops or expands the value.", "Correct the setting."),
    "header-not-stripped": (
        "A client can send this identity header itself, wherever no filter overwrites it.",
        "Remove it with early_header_mutation_extensions; request_headers_to_remove is too late. Or use metadata.",
    ),
    "source-not-sent": (
        "Envoy doesn't pass this identity to saltgate.",
        "List it in ext_proc's metadata_options.forwarding_namespaces or request_attributes.",
    ),
    "source-not-set": (
        "No filter before saltgate sets this identity on this route.",
        "Put the authentication filter first. For jwt_authn, payload_in_metadata is the source's first key.",
    ),
    "unverified-identity": (
        "The identity isn't verified, so a client can name anyone.",
        "Verify certificates against a trusted_ca, without ACCEPT_UNTRUSTED, and verify a JWT's signature.",
    ),
    "path-rewrite": (
        "vLLM gets another path than the one that saltgate judged, which may be a closed endpoint.",
        "Rewrite away exactly saltgate-path-prefix: for /llm, match the prefix /llm/ and set prefix_rewrite: /.",
    ),
    "reroute-after": (
        "This filter can change the route, and saltgate has already applied the first route's settings.",
        "Move it before ext_proc.",
    ),
    "marker-route-unused": (
        "Envoy chooses the route before the marker is set, so requests go to another cluster than this route means.",
        "Set route_cache_action: CLEAR on saltgate's ext_proc filter.",
    ),
    "route-settings-ignored": (
        "This can't follow the marker. The route that matches before the marker is set decides which filters run, "
        "and gives the settings of saltgate and of the filters before it.",
        "Put it on the listener, or on a route that matches without the marker, such as by a path prefix.",
    ),
    "body-change-after": ("This filter changes the body after saltgate, which the gates can't see.", "Remove it."),
    "connector-ignores-salt": (
        "This connector keys blocks by tokens alone, so tenants hit each other's prompts whatever the salt.",
        "Use one that keeps the salt: LMCacheMPConnector, OffloadingConnector or MooncakeStoreConnector.",
    ),
    "lmcache-mode": (
        "In layerwise and blending mode, LMCache stores blocks without saltgate's tag.",
        "Set lmcache.use_layerwise and lmcache.enable_blending to false, or use LMCacheMPConnector.",
    ),
    "key-namespace": ("The connector takes text of at most 64 bytes as key_namespace.", "Shorten it."),
}

_UNPROVEN = {
    "dynamic-config": (
        "Part of the config comes from elsewhere, or has a form that check does not follow.",
        "Check the admin's /config_dump, or write it inline as plain routes.",
    ),
    "unknown-field": ("check doesn't know this field, so it can't tell its effect.", "Correct its name, or remove it."),
    "unknown-filter": (
        "This may change the body, the headers or the route around saltgate. An endpoint picker must come after it.",
        "Remove it, or review it and prove the result with `saltgate verify`.",
    ),
    "unknown-gate": ("check can't read what this script lets through.", "Use the gate from envoy/envoy.yaml as it is."),
    "unknown-source": (
        "check can't tell that a client has no say in this identity.",
        "Take it from jwt_authn, ext_authz, api_key_auth or a client certificate, and let nothing else write it.",
    ),
    "unknown-path": (
        "This may reach vLLM without saltgate.",
        "Remove it, or show that vLLM's address is out of its reach.",
    ),
    "unknown-lmcache-mode": (
        "LMCache's own file or variables may turn on layerwise or blending mode, which lose saltgate's tag.",
        "Set lmcache.use_layerwise and lmcache.enable_blending to false in kv_connector_extra_config.",
    ),
    "unknown-connector": (
        "It isn't known whether this connector keeps the salt.",
        "Run `saltgate verify` with --save, restart vLLM, and run it with --resume.",
    ),
}

_WARNINGS = {
    "route-wider": ("This route's scope is wider than its listener's, and replaces it.", "Make sure that is meant."),
    "shared-namespace": (
        "Two sources of tenants share one deployment name, so equal ids from them share a cache.",
        "Give each its own saltgate-deployment.",
    ),
    "buffer-limit": (
        "Long prompts get a 413.",
        "Set per_connection_buffer_limit_bytes and HTTP/2's initial_stream_window_size to at least 33554432. "
        "On Envoy 1.40, request_body_buffer_limit does for both.",
    ),
    "no-memory-bound": (
        "Replies that clients don't read can fill Envoy's memory.",
        "Copy overload_manager from envoy/envoy.yaml.",
    ),
    "no-connection-cap": (
        "Clients can open connections until Envoy has no memory or file descriptors left.",
        "Add the global_downstream_max_connections monitor to overload_manager.",
    ),
    "silent-connections": (
        "A connection that sends nothing stays open for an hour or for good.",
        "Set transport_socket_connect_timeout, request_headers_timeout and common_http_protocol_options.idle_timeout.",
    ),
    "long-log-values": (
        "A client can write tens of kilobytes to this log with each request.",
        "Give the path and each header a length, as in %REQ(:METHOD):16%.",
    ),
    "panic-threshold": (
        "Once half of this cluster's hosts are dead, Envoy sends requests to the dead ones too.",
        "Set common_lb_config.healthy_panic_threshold: {value: 1}.",
    ),
    "no-affinity": (
        "With several replicas, the turns of one conversation go to different ones, and miss the cache.",
        "Copy the route's hash_policy and the cluster's lb_policy and common_lb_config from envoy/envoy.yaml.",
    ),
    "unpinned-responses": (
        "A request for a stored response can go to a replica that doesn't have it, and gets a 404 there.",
        "Copy route_cache_action, the route on pinned and its cluster from envoy/examples/stored-responses.yaml.",
    ),
    "no-replica-retry": (
        "A request fails when one replica takes no connection, though another could serve it.",
        "Give the route the retry_policy from envoy/envoy.yaml.",
    ),
    "certificate-read-once": (
        "A renewed certificate is not served until Envoy restarts.",
        "Use tls_certificate_sds_secret_configs, as envoy/envoy.yaml does.",
    ),
    "http1-clients": (
        "Envoy refuses HTTP/1.0, which nginx sends by default, or a request that only offers an upgrade.",
        "Copy http_protocol_options from envoy/envoy.yaml.",
    ),
    "no-request-id": (
        "A client gets no request id to quote.",
        "Set always_set_request_id_in_response: true.",
    ),
    "service-time": (
        "Replies tell tenants how long vLLM took, without the network's noise.",
        "List x-envoy-upstream-service-time in response_headers_to_remove.",
    ),
    "message-timeout": ("Large bodies get a 504.", "Set message_timeout: 10s."),
    "response-timeout": ("Long generations are cut.", "Set the route's timeout: 0s, and stream_idle_timeout: 3600s."),
    "circuit-breakers": ("Requests fail from about 1,024 at once.", "Raise the cluster's circuit_breakers."),
    "path-normalization": (
        "Paths pass as typed, so Envoy's routes and vLLM can read one path differently.",
        "Set normalize_path, merge_slashes and path_with_escaped_slashes_action: REJECT_REQUEST.",
    ),
    "no-retry": (
        "Requests fail while the sidecar restarts.",
        "Set grpc_service.retry_policy as in envoy/envoy.yaml; under envoy_grpc it does nothing.",
    ),
    "response-headers-sent": ("Envoy may consult the sidecar on responses.", "Set response_header_mode: SKIP."),
    "no-health-check": (
        "Envoy can't tell that the sidecar is down or draining, and /healthz stays 200.",
        "Add a grpc_health_check to the cluster.",
    ),
    "cors-after": ("saltgate answers a browser's preflight with 404.", "Move the cors filter before ext_proc."),
    "decompressor": ("It can cut a very compressible body short without an error.", "Don't decompress requests."),
    "not-loopback": (
        "Whoever reaches the admin port controls Envoy, and whoever reaches the sidecar can ask for any salt.",
        "Use loopback or a unix socket, or close the port to all but Envoy.",
    ),
    "lmcache-storage": (
        "The tag is in LMCache's keys, but the config doesn't show whether its storage backend uses the whole key.",
        "Run `saltgate verify` with --save, restart vLLM, and run it with --resume.",
    ),
    "transfer-proxy": (
        "This connector moves one request's blocks, steered by a proxy that check can't see.",
        "Put that proxy after saltgate, and run `saltgate verify` to see that it passes the salt on.",
    ),
    "require-cache-salt": (
        "A request that reaches vLLM without a salt would read and write the shared external cache.",
        "Set require_cache_salt: true in kv_connector_extra_config.",
    ),
    "unsalted-route": (
        "With require_cache_salt, this route at scope none gets nothing from the external cache.",
        "Accept that, or turn require_cache_salt off.",
    ),
}

RULES = {
    name: Rule(level, *texts)
    for level, table in ((Level.ERROR, _ERRORS), (Level.UNPROVEN, _UNPROVEN), (Level.WARNING, _WARNINGS))
    for name, texts in table.items()
}


@dataclass(frozen=True)
class Finding:
    level: Level
    rule: str
    place: str
    danger: str
    fix: str


def found(rule: str, place: str, detail: str = "") -> Finding:
    level, danger, fix = RULES[rule]
    return Finding(level, rule, place, f"{detail} {danger}".lstrip(), fix)
