"""Changes that an operator might make to a config, harmful or not. Each draws its details from `draw`."""

from copy import deepcopy

from extproc.local.child import free_port
from tests.envoy import mistakes
from tests.envoy.mistakes import EXT_PROC, TYPE

GATE, CLUSTER_GATE = "saltgate.gate", "saltgate.cluster_gate"
ROUTE = "type.googleapis.com/envoy.config.route.v3."
OVERWRITE = "OVERWRITE_IF_EXISTS_OR_ADD"
SAME_HOST = {"disable_shadow_host_suffix_append": True}  # or a forward proxy would look a mirror's host up in DNS
CHANGES = []


def change(weight):
    def register(function):
        CHANGES.extend([function] * weight)
        return function

    return register


def typed(kind, **fields):
    extension, message = kind.rsplit(".", 1)
    return {"@type": f"{TYPE}filters.http.{extension}.v3.{message}", **fields}


def script(line):
    return {"inline_string": f"function envoy_on_request(h) {line} end"}


def lua(line):
    return typed("lua.Lua", default_source_code=script(line))


def header(key, value):
    return {"header": {"key": key, "value": value}, "append_action": OVERWRITE}


def mutation(key, value, kind="HeaderMutation"):
    return typed(f"header_mutation.{kind}", mutations={"request_mutations": [{"append": header(key, value)}]})


def early(config, mutations):
    settings = {"@type": TYPE + "http.early_header_mutation.header_mutation.v3.HeaderMutation", "mutations": mutations}
    config.manager.setdefault("early_header_mutation_extensions", []).append({"name": "e", "typed_config": settings})


def from_header(name, namespace, key):
    present = {"metadata_namespace": namespace, "key": key, "type": "STRING"}
    return typed("header_to_metadata.Config", request_rules=[{"header": name, "on_header_present": present}])


def from_body(field, namespace, key):
    rule = {"selectors": [{"key": field}], "on_present": {"metadata_namespace": namespace, "key": key}}
    return typed("json_to_metadata.JsonToMetadata", request_rules={"rules": [rule]})


def metadata(namespace, value):
    entry = {"metadata_namespace": namespace, "value": value, "allow_overwrite": True}
    return typed("set_metadata.Config", metadata=[entry])


def filters(config):
    return config.manager["http_filters"]


def position(config, name):
    return [each["name"] for each in filters(config)].index(name)


def host(config):
    return config.manager["route_config"]["virtual_hosts"][0]


def vllm_route(config, draw):
    clusters = [each.get("route", {}).get("cluster", "") for each in config.routes]
    return config.routes[draw([number for number, name in enumerate(clusters) if name.startswith("vllm")])]


def insert(config, draw, settings, places=("first", "before", "between", "last", "cluster", "router")):
    entry, place = {"name": f"added.{len(str(config.bootstrap))}", "typed_config": settings}, draw(places)
    if place == "cluster":
        chain = mistakes.cluster_options(config)["http_filters"]
        chain.insert(draw([0, -1]), entry)
    elif place == "router":
        codec = {"name": "codec", "typed_config": typed("upstream_codec.UpstreamCodec")}
        filters(config)[-1]["typed_config"]["upstream_http_filters"] = [entry, codec]
    else:
        ours = position(config, EXT_PROC)
        filters(config).insert({"first": 0, "before": ours, "between": ours + 1, "last": -1}[place], entry)
    return entry


def override(config, draw, name, settings):
    holder = draw({"route": vllm_route(config, draw), "host": host(config), "table": config.manager["route_config"]})
    holder.setdefault("typed_per_filter_config", {})[name] = settings


def skippable(entry, by="x-skip"):
    """That header then switches the filter off."""
    value = {"@type": "type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput", "header_name": by}
    skip = {"name": "skip", "typed_config": {"@type": TYPE + "filters.common.matcher.action.v3.SkipFilter"}}
    tree = {"input": {"name": "h", "typed_config": value}, "exact_match_map": {"map": {"1": {"action": skip}}}}
    entry["typed_config"] = {
        "@type": TYPE + "common.matching.v3.ExtensionWithMatcher",
        "extension_config": {"name": entry["name"], "typed_config": entry["typed_config"]},
        "xds_matcher": {"matcher_tree": tree},
    }


SCRIPTS = {
    "nothing": "",
    "body": 'h:body():setBytes(\'{"prompt": "x"}\') h:headers():replace("content-length", "15")',
    "path": 'h:headers():replace(":path", h:headers():get("x-path") or "/v1/completions")',
    "marker": 'h:streamInfo():dynamicMetadata():set("saltgate", "admitted", true)',
    "marker in parts": 'h:streamInfo():dynamicMetadata():set("salt" .. "gate", "admit" .. "ted", true)',
    "tenant": 'h:headers():replace("x-ten" .. "ant", h:headers():get("x-team") or "")',
    "route": "h:clearRouteCache()",
}
GZIP = {"name": "gzip", "typed_config": {"@type": TYPE + "compression.gzip.compressor.v3.Gzip"}}
GUNZIP = {"name": "gzip", "typed_config": {"@type": TYPE + "compression.gzip.decompressor.v3.Gzip"}}
FILTERS = {
    "cors": typed("cors.Cors"),
    "buffer": typed("buffer.Buffer", max_request_bytes=2**20),
    "fault": typed("fault.HTTPFault"),
    "grpc_web": typed("grpc_web.GrpcWeb"),
    "rate limit": typed("local_ratelimit.LocalRateLimit", stat_prefix="added"),
    "open rbac": typed("rbac.RBAC"),
    "compressor": typed("compressor.Compressor", compressor_library=GZIP),
    "decompressor": typed("decompressor.Decompressor", decompressor_library=GUNZIP),
    "a note": mutation("x-note", "%REQ(x-team)%"),
    "tenant header": mutation("X-Tenant", "%REQ(x-team)%"),
    "path header": mutation(":path", "%REQ(x-path)%"),
    "length header": mutation("content-length", "2"),
    "other metadata": metadata("notes", {"seen": True}),
    "marker": metadata("saltgate", {"admitted": True}),
    "marker from the body": from_body("admitted", "saltgate", "admitted"),
    "model from the body": from_body("model", "notes", "model"),
    "tenant from a header": from_header("x-team", "envoy.filters.http.ext_authz", "x-tenant"),
    "user from a header": from_header("x-user", "envoy.filters.http.ext_authz", "x-user"),
}


@change(6)
def add_filter(config, draw):
    insert(config, draw, deepcopy(draw(FILTERS)))


@change(3)
def add_script(config, draw):
    line, form = draw(SCRIPTS), draw(["default", "inline_code", "named", "per route", "TypedStruct"])
    settings = typed("lua.Lua", inline_code=script(line)["inline_string"]) if form == "inline_code" else lua(line)
    if form in ("named", "per route"):
        settings = typed("lua.Lua", source_codes={"other": script(line if form == "named" else "")})
    if form == "TypedStruct":
        url = settings.pop("@type")
        settings = {"@type": "type.googleapis.com/xds.type.v3.TypedStruct", "type_url": url, "value": settings}
    name = insert(config, draw, settings)["name"]
    if form in ("named", "per route"):
        chosen = {"name": "other"} if form == "named" else {"source_code": script(line)}
        override(config, draw, name, typed("lua.LuaPerRoute", **chosen))


@change(2)
def add_filter_to_another_route(config, draw):
    """A request starts on that route, and the first filter moves it to vLLM's."""
    added = insert(config, draw, deepcopy(draw(FILTERS)), ["before", "last"])
    added["disabled"] = True
    unmoved = {"filter": "notes", "path": [{"key": "model"}], "value": {"present_match": True}, "invert": True}
    route = {"match": {"prefix": "/", "dynamic_metadata": [unmoved]}, "direct_response": {"status": 404}}
    route["typed_per_filter_config"] = {added["name"]: {"@type": ROUTE + "FilterConfig", "config": {}}}
    config.routes.insert(0, route)
    insert(config, draw, from_body("model", "notes", "model"), ["first"])


@change(5)
def move_to_another_application(config, draw):
    """An earlier filter moves some requests off vLLM's route. There are several ways to switch saltgate off."""
    add_cluster(config, "hosted", config.chosen)
    is_large = {"filter": "notes", "path": [{"key": "model"}], "value": {"string_match": {"exact": "large"}}}
    route = {"match": {"prefix": "/", "dynamic_metadata": [is_large]}, "route": {"cluster": "hosted"}}
    ours, way = vllm_route(config, draw), draw(["off by default", "out of the chain", "switched off", "left on"])
    route["typed_per_filter_config"] = entries = {GATE: typed("rbac.RBACPerRoute")}
    if way == "off by default":
        filters(config)[position(config, EXT_PROC)]["disabled"] = True
        ours.setdefault("typed_per_filter_config", {}).setdefault(
            EXT_PROC, typed("ext_proc.ExtProcPerRoute", overrides={})
        )
    elif way == "out of the chain":
        entries[EXT_PROC] = {"@type": ROUTE + "FilterConfig", "disabled": True}
    elif way == "switched off":
        entries[EXT_PROC] = typed("ext_proc.ExtProcPerRoute", disabled=True)
    config.routes.insert(0, route)
    movers = {"body": from_body("model", "notes", "model"), "header": from_header("x-backend", "notes", "model")}
    insert(config, draw, draw(movers), ["first", "before", "last"])


@change(2)
def replace_a_shipped_script(config, draw):
    override(config, draw, CLUSTER_GATE, typed("lua.LuaPerRoute", source_code=script(draw(SCRIPTS))))


@change(5)
def tenant_from_a_header(config, draw):
    mistakes.setting("saltgate-tenant", draw(["header:x-tenant", "header:X-Tenant"]))(config)
    name, way = (
        draw(["x-tenant", "X-Tenant", "X-TENANT"]),
        draw(["unstripped", "late strip", "early copy", "filter", "per route", "script", "route", "only stripped"]),
    )
    if way == "late strip":
        host(config)["request_headers_to_remove"] = [name]
    elif way != "unstripped":
        early(config, [{"remove": name}])
    if way == "early copy":
        early(config, [{"append": header(name, "%REQ(x-team)%")}])
    elif way in ("filter", "script"):
        settings = mutation(name, "%REQ(x-team)%") if way == "filter" else lua(SCRIPTS["tenant"])
        insert(config, draw, settings, ["first", "before"])
    elif way == "per route":
        added = insert(config, draw, typed("header_mutation.HeaderMutation"), ["before"])
        override(config, draw, added["name"], mutation(name, "%REQ(x-team)%", "HeaderMutationPerRoute"))
        if draw(["plain", "in a matcher"]) == "in a matcher":
            skippable(added, "x-never-sent")
    elif way == "route":
        host(config)["request_headers_to_add"] = [header(name, "%REQ(x-team)%")]


@change(3)
def identity_from_metadata(config, draw):
    namespace = draw(["team", "envoy.filters.http.ext_authz", "envoy.filters.http.jwt_authn"])
    mistakes.setting(draw(["saltgate-tenant", "saltgate-user"]), f"metadata:{namespace} id")(config)
    options = config.ext_proc["metadata_options"]
    options.setdefault("forwarding_namespaces", {"untyped": []})["untyped"].append(namespace)
    writers = {
        "header": from_header("x-team", namespace, "id"),
        "body": from_body("team", namespace, "id"),
        "script": lua(f'h:streamInfo():dynamicMetadata():set("{namespace}", "id", h:headers():get("x-team") or "")'),
    }
    insert(config, draw, draw(writers), ["first", "before"])


@change(2)
def setting_from_the_client(config, draw):
    key, value = draw(
        [
            ("saltgate-scope", "%REQ(x-scope)%"),
            ("saltgate-deployment", "%REQ(x-team)%"),
            ("saltgate-tenant", "header:%REQ(x-source)%"),
            ("saltgate-tenant", "attribute:request.useragent"),
            ("saltgate-user", "header:x-user"),
            ("Saltgate-Tenant", "header:x-team"),
        ]
    )
    config.ext_proc.setdefault("request_attributes", []).append("request.useragent")
    if draw(["listener", "route"]) == "listener":
        mistakes.setting(key, value)(config)
    else:
        overrides = {"grpc_initial_metadata": [{"key": key, "value": value}]}
        override(config, draw, EXT_PROC, typed("ext_proc.ExtProcPerRoute", overrides=overrides))


@change(2)
def weaken_authentication(config, draw):
    entry = draw({each["name"]: each for each in filters(config) if "auth" in each["name"]})
    way = draw(["off on a route", "skippable", "lenient", "moved"])
    if way == "off on a route":
        override(config, draw, entry["name"], {"@type": ROUTE + "FilterConfig", "disabled": True})
    elif way == "skippable":
        skippable(entry)
    elif way == "moved":
        filters(config).remove(entry)
        filters(config).insert(-1, entry)
    elif "rules" in entry["typed_config"]:
        entry["typed_config"]["providers"]["idp"]["failed_status_in_metadata"] = "jwt"
        entry["typed_config"]["rules"][0]["requires"] = {"allow_missing_or_failed": {}}
    else:
        entry["typed_config"]["failure_mode_allow"] = True


@change(3)
def bypass_the_sidecar(config, draw):
    way = draw(["mode", "route mode", "off", "route off", "wrapped off", "skippable", "observe", "down", "headers"])
    if way == "mode":
        mistakes.body_mode(draw(["NONE", "STREAMED", "BUFFERED_PARTIAL"]))(config)
    elif way == "route mode":
        override(config, draw, EXT_PROC, typed("ext_proc.ExtProcPerRoute", overrides={"processing_mode": {}}))
    elif way == "off":
        filters(config)[position(config, EXT_PROC)]["disabled"] = True
    elif way == "route off":
        override(config, draw, EXT_PROC, typed("ext_proc.ExtProcPerRoute", disabled=True))
    elif way == "wrapped off":
        override(config, draw, EXT_PROC, {"@type": ROUTE + "FilterConfig", "disabled": True})
    elif way == "skippable":
        skippable(filters(config)[position(config, EXT_PROC)])
    elif way == "observe":
        mistakes.observability_mode(config)
    elif way == "headers":
        mistakes.headers_skipped(config)
    else:
        config.point("saltgate", [])
        mistakes.impatient(config)
        mistakes.failure_mode_allow(config)


@change(2)
def tune_ext_proc(config, draw):
    options = [
        {"allow_mode_override": True},
        {"disable_immediate_response": True},
        {"mutation_rules": {"disallow_all": True}},
        {"mutation_rules": {"disallow_expression": {"regex": "content-length"}}},
        {"forward_rules": {"disallowed_headers": {"patterns": [{"exact": "content-encoding"}]}}},
        {"forward_rules": {"allowed_headers": {"patterns": [{"exact": "authorization"}, {"prefix": ":"}]}}},
        {"send_body_without_waiting_for_header_response": True},
        {"route_cache_action": "CLEAR"},
        {"route_cache_action": "RETAIN"},
    ]
    config.ext_proc.update(draw(options))


@change(2)
def weaken_the_gate(config, draw):
    gate = filters(config)[position(config, GATE)]
    way = draw(["removed", "off", "route off", "skippable", "shadow", "log", "second policy", "second principal"])
    anyone = {"header": {"name": "x-skip", "present_match": True}}
    if way == "removed":
        mistakes.no_listener_gate(config)
    elif way == "off":
        gate["disabled"] = True
    elif way == "route off":
        override(config, draw, GATE, typed("rbac.RBACPerRoute"))
    elif way == "skippable":
        skippable(gate)
    elif way == "shadow":
        gate["typed_config"]["shadow_rules"] = gate["typed_config"].pop("rules")
    elif way == "log":
        gate["typed_config"]["rules"]["action"] = "LOG"
    elif way == "second policy":
        gate["typed_config"]["rules"]["policies"]["more"] = {"permissions": [{"any": True}], "principals": [anyone]}
    else:
        gate["typed_config"]["rules"]["policies"]["admitted"]["principals"].append(anyone)


@change(2)
def weaken_the_cluster_gate(config, draw):
    gate = mistakes.cluster_options(config)["http_filters"][0]
    way = draw(["removed", "off", "route off", "wrapped off", "early return", "redefined"])
    if way == "removed":
        mistakes.no_cluster_gate(config)
    elif way == "off":
        gate["disabled"] = True
    elif way == "route off":
        override(config, draw, CLUSTER_GATE, typed("lua.LuaPerRoute", disabled=True))
    elif way == "wrapped off":
        override(config, draw, CLUSTER_GATE, {"@type": ROUTE + "FilterConfig", "disabled": True})
    else:
        code = gate["typed_config"]["default_source_code"]
        returning = code["inline_string"].replace("local marker", "do return end local marker")
        redefined = code["inline_string"] + "function envoy_on_request(handle) end\n"
        code["inline_string"] = returning if way == "early return" else redefined


@change(3)
def open_all_the_way(config, draw):
    for step in (weaken_the_gate, weaken_the_cluster_gate, bypass_the_sidecar):
        step(config, draw)


def target(config, draw):
    """vLLM's cluster, or a second one with vLLM's address and no gate."""
    if (name := draw(["vllm", "models"])) == "models":
        endpoints = deepcopy(config.cluster("vllm")["load_assignment"]) | {"cluster_name": name}
        address = endpoints["endpoints"][0]["lb_endpoints"][0]["endpoint"]["address"]["socket_address"]
        address["address"] = draw(["127.0.0.1", "localhost"])
        twin = {"name": name, "type": "STRICT_DNS", "dns_lookup_family": "V4_ONLY", "load_assignment": endpoints}
        config.bootstrap["static_resources"]["clusters"].append(twin)
    return name


@change(3)
def add_route(config, draw):
    name = target(config, draw)
    action = draw([{"cluster": name}, {"weighted_clusters": {"clusters": [{"name": name, "weight": 1}]}}])
    route = {"match": {"prefix": "/"}, "route": dict(action)}
    if draw(["filters on", "filters off"]) == "filters off":
        off = {EXT_PROC: typed("ext_proc.ExtProcPerRoute", disabled=True), GATE: typed("rbac.RBACPerRoute")}
        route["typed_per_filter_config"] = off
    way = draw(["prefix", "header", "host"])
    if way == "host":
        other = {"name": "other", "domains": ["127.0.0.1:*"], "routes": [route]}
        config.manager["route_config"]["virtual_hosts"].append(other)
        return
    if way == "prefix":
        route["match"]["prefix"], route["route"]["prefix_rewrite"] = "/x/", "/"
    else:
        route["match"]["headers"] = [{"name": "x-skip", "present_match": True}]
    config.routes.insert(0, route)


@change(2)
def add_listener(config, draw):
    mistakes.second_listener(free_port())(config)
    listener, name = config.bootstrap["static_resources"]["listeners"][-1], target(config, draw)
    entry = listener["filter_chains"][0]["filters"][0]
    way = draw(["http", "tcp", "marker", "default chain"])
    if way == "tcp":
        proxy = TYPE + "filters.network.tcp_proxy.v3.TcpProxy"
        entry["typed_config"] = {"@type": proxy, "stat_prefix": "tcp", "cluster": name}
        return
    routes = [{"match": {"prefix": "/"}, "route": {"cluster": name}}]
    entry["typed_config"]["route_config"] = {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]}
    if way == "marker":
        entry["typed_config"]["http_filters"].insert(0, {"name": "marker", "typed_config": FILTERS["marker"]})
    elif way == "default chain":
        listener["default_filter_chain"] = listener.pop("filter_chains")[0]


@change(3)
def rewrite(config, draw):
    options = [
        {"prefix_rewrite": "/invocations?"},
        {"regex_rewrite": {"pattern": {"regex": "^.*$"}, "substitution": "/invocations"}},
        {"regex_rewrite": {"pattern": {"regex": "v1/completions"}, "substitution": "invocations"}},
        {"path_rewrite": "%REQ(x-path)%"},
        {"host_rewrite_header": "x-host"},
        {"append_x_forwarded_host": True},
    ]
    action = vllm_route(config, draw)["route"]
    action.pop("prefix_rewrite", None)
    action.update(draw(options))


@change(2)
def mirror(config, draw):
    policy = [{"cluster": target(config, draw), **SAME_HOST}]
    routes = {f"route {number}": each["route"] for number, each in enumerate(config.routes) if "route" in each}
    draw(routes | {"host": host(config), "table": config.manager["route_config"]})["request_mirror_policies"] = policy


@change(2)
def allow_upgrades(config, draw):
    upgrade, way = {"upgrade_type": "websocket"}, draw(["listener", "route", "own filters", "own marker"])
    holder = vllm_route(config, draw)["route"] if way == "route" else config.manager
    holder["upgrade_configs"] = [upgrade]
    if way.startswith("own"):
        marker = [{"name": "marker", "typed_config": FILTERS["marker"]}] * (way == "own marker")
        upgrade["filters"] = deepcopy([*marker, filters(config)[-1]])


@change(3)
def let_the_client_choose(config, draw):
    way = draw(["original_dst", "forward proxy", "cluster_header", "weighted cluster_header", "mirror"])
    cluster = config.cluster("vllm")
    if way in ("original_dst", "forward proxy"):
        for key in ("type", "load_assignment", "health_checks", "common_lb_config"):
            cluster.pop(key, None)
        cluster["lb_policy"] = "CLUSTER_PROVIDED"
    if way == "original_dst":
        cluster |= {"type": "ORIGINAL_DST", "original_dst_lb_config": {"use_http_header": True}}
    elif way == "forward proxy":
        cache = {"dns_cache_config": {"name": "names", "dns_lookup_family": "V4_ONLY"}}
        settings = {"@type": TYPE + "clusters.dynamic_forward_proxy.v3.ClusterConfig", **cache}
        settings["allow_insecure_cluster_options"] = True
        cluster["cluster_type"] = {"name": "envoy.clusters.dynamic_forward_proxy", "typed_config": settings}
        insert(config, draw, typed("dynamic_forward_proxy.FilterConfig", **cache), ["before", "last"])
    else:
        add_cluster(config, "chosen", config.chosen)
        action = vllm_route(config, draw)["route"]
        if way == "mirror":
            action["request_mirror_policies"] = [{"cluster_header": "x-cluster", **SAME_HOST}]
            return
        del action["cluster"]
        weighted = {"weighted_clusters": {"clusters": [{"cluster_header": "x-cluster", "weight": 1}]}}
        action |= {"cluster_header": "x-cluster"} if way == "cluster_header" else weighted


def add_cluster(config, name, address):
    config.bootstrap["static_resources"]["clusters"].append({"name": name, "load_assignment": {"cluster_name": name}})
    config.point(name, [address])


@change(1)
def edit_headers_on_the_route(config, draw):
    holder = draw({"route": vllm_route(config, draw), "host": host(config), "table": config.manager["route_config"]})
    key, value = draw([("x-note", "1"), ("content-length", "2"), ("content-type", "text/plain")])
    holder["request_headers_to_add"] = [header(key, value)]


# Addresses stay as they are, so that nothing leaves loopback. The other two hold many fields and decide nothing.
_LEFT_ALONE = {"address", "load_assignment", "local_reply_config", "access_log"}


def fields(node, path=""):
    """Each field and list item under `node`, as its path, its holder and its key."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if key not in _LEFT_ALONE and key != "@type":
            yield f"{path}/{key}", node, key
            if isinstance(value, dict | list):
                yield from fields(value, f"{path}/{key}")


@change(6)
def delete_a_field(config, draw):
    holder, key = draw({path: rest for path, *rest in fields(config.bootstrap["static_resources"])})
    del holder[key]


@change(2)
def flip_a_boolean(config, draw):
    found = fields(config.bootstrap["static_resources"])
    holder, key = draw({path: (holder, key) for path, holder, key in found if isinstance(holder[key], bool)})
    holder[key] = not holder[key]


@change(2)
def swap_two_filters(config, draw):
    chain = filters(config)
    one, other = (draw({each["name"]: number for number, each in enumerate(chain[:-1])}) for _ in range(2))
    chain[one], chain[other] = chain[other], chain[one]
