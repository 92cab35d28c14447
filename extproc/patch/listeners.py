"""What a listener gets: saltgate's filter and the gate, both off until a route turns them on, and the limits."""

from collections.abc import Iterator
from copy import deepcopy

from extproc.patch import blocks, settings
from extproc.patch.survey import Front
from extproc.patch.tree import Json, fill, insert, inside, kind, listed, made, named
from extproc.problem import Problem

_WHERE_VLLM_IS_ALONE = (
    *("always_set_request_id_in_response", "request_headers_timeout", "stream_idle_timeout", "local_reply_config"),
    *("normalize_path", "merge_slashes", "path_with_escaped_slashes_action"),
)


def add_filters(front: Front, sidecar: str, first: settings.Texts, given: settings.Texts) -> Json:
    """Returns saltgate's filter. A new one starts with the settings `first`; an old one keeps its own."""
    filters = listed(front.manager, "http_filters")
    if not filters or kind(filters[-1]) not in ("Router", ""):
        raise Problem(f"The last HTTP filter of {front.place} is not the router, so saltgate has no place before it.")
    if not settings.saltgate_in(front.manager):
        taken = named(filters, blocks.EXT_PROC["name"])
        name = "saltgate.ext_proc" if taken else blocks.EXT_PROC["name"]
        insert(front.manager, "http_filters", {"name": name, "disabled": True, "typed_config": new(sidecar, first)}, -1)
    ours = settings.saltgate_in(front.manager)
    config, shipped = ours["typed_config"], blocks.EXT_PROC["typed_config"]
    fill(config, shipped, "status_on_error", "message_timeout")
    fill(config["grpc_service"], shipped["grpc_service"], "retry_policy")
    insert(made(config, "metadata_options", "receiving_namespaces"), "untyped", "saltgate")
    settings.write(config["grpc_service"], "initial_metadata", given)
    settings.send_sources(config, settings.of_filter(ours))
    if not named(filters, blocks.GATE["name"]):
        without_rules = blocks.GATE | {"typed_config": {"@type": blocks.GATE["typed_config"]["@type"]}}
        insert(front.manager, "http_filters", without_rules, front.manager["http_filters"].index(ours) + 1)
    return ours


def new(sidecar: str, texts: settings.Texts) -> Json:
    """The config of saltgate's filter."""
    config: Json = deepcopy(blocks.EXT_PROC["typed_config"])
    config["grpc_service"] |= {"envoy_grpc": {"cluster_name": sidecar}, "initial_metadata": []}
    settings.write(config["grpc_service"], "initial_metadata", texts)
    return config


def strip_identity_headers(front: Front, texts: settings.Texts) -> None:
    extensions = listed(front.manager, "early_header_mutation_extensions")
    mutations = [each for extension in extensions for each in listed(inside(extension, "typed_config"), "mutations")]
    stripped = {str(each.get("remove")).lower() for each in mutations}
    for header in sorted({source.names[0] for source in settings.sources(texts) if source.kind == "header"} - stripped):
        if front.shared:
            raise Problem(
                f"Clients must not be able to send {header}, and Envoy can remove it only for all of {front.place}. "
                "If its other applications can do without it, remove it with early_header_mutation_extensions."
            )
        config = {
            "@type": blocks.TYPE + "http.early_header_mutation.header_mutation.v3.HeaderMutation",
            "mutations": [{"remove": header}],
        }
        insert(front.manager, "early_header_mutation_extensions", {"name": f"strip-{header}", "typed_config": config})


def add_limits(front: Front) -> Iterator[str]:
    """Yields what the operator should know. Envoy 1.36 has no limit on a body that is a route's own."""
    limits = [(front.listener, blocks.LISTENER, "per_connection_buffer_limit_bytes")]
    if str(front.manager.get("codec_type")).upper() != "HTTP1":
        http2, shipped = made(front.manager, "http2_protocol_options"), blocks.MANAGER["http2_protocol_options"]
        limits += [(http2, shipped, f"initial_{each}_window_size") for each in ("stream", "connection")]
    low = [(holder, source, key) for holder, source, key in limits if int(holder.get(key) or 0) < source[key]]
    for holder, source, key in low:
        holder[key] = source[key]
    if low:
        yield f"The buffer limits of {front.place} now fit a prompt of 32 MiB. They hold for all of its routes."


def add_manners(front: Front) -> None:
    """How paths are read and errors are worded. Where other applications share the listener, that stays as it is."""
    manager = front.manager
    if not front.shared:
        fill(manager, blocks.MANAGER, *_WHERE_VLLM_IS_ALONE)
        for options in ("http_protocol_options", "common_http_protocol_options"):
            fill(made(manager, options), blocks.MANAGER[options])
    shipped, own = blocks.MANAGER["local_reply_config"], inside(manager, "local_reply_config")
    refusals = shipped["mappers"][0]
    if own and not any(mapper.get("filter") == refusals["filter"] for mapper in listed(own, "mappers")):
        insert(own, "mappers", refusals | {"body_format_override": shipped["body_format"]}, 0)
