"""An endpoint picker, such as llm-d's, may choose the replica: saltgate, the gate, the picker, the cluster's gate.

A picker hashes the prompt with its salt, so it must come after saltgate. It may fail open, and the cluster then takes
its address from whatever header is there. So a client's copy of that header must be gone before any filter runs.
"""

from collections.abc import Iterator
from functools import partial

from extproc.check.findings import ERROR, UNPROVEN, Finding, rule
from extproc.envoy import effects
from extproc.envoy.model.clusters import Cluster
from extproc.envoy.model.common import HttpFilter
from extproc.envoy.requirements import identity
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey, takes_picked_host

PICKER_FIRST = rule(
    "picker-first",
    ERROR,
    "This endpoint picker runs before saltgate. It routes by the unsalted prompt, so the choice of replica shows what "
    "other tenants have sent, and it sees strangers' requests.",
    "Move it below saltgate's filter and the gate.",
)
ENDPOINT_PICKER = rule(
    "endpoint-picker",
    UNPROVEN,
    "This endpoint picker chooses the replica after saltgate, and could also change the body or the route.",
    "Make sure that it keeps cache_salt and picks only vLLM's replicas, as llm-d's does, and then --accept it.",
)
UPSTREAM_CHOSEN = rule(
    "upstream-chosen",
    ERROR,
    "A client can choose this cluster's address, and so receive its own salt and vLLM's key.",
    "List the addresses, with the type STATIC, STRICT_DNS or EDS.",
)


def order(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        if picker := survey.picker_of(path):
            if any(later.declared.place == picker.declared.place for later in path.after):
                yield ENDPOINT_PICKER.at(picker.declared)
            else:
                yield PICKER_FIRST.at(picker.declared, autofix=partial(_move_last, path, picker.declared))


def _move_last(path: RoutePath, picker: HttpFilter) -> None:
    path.manager.http_filters.discard(picker)
    path.manager.http_filters.add(picker.data, -1)


def addresses(survey: Survey) -> Iterator[Finding]:
    for cluster in survey.clusters_named(survey.engines | survey.sidecars):
        if not lets_requests_choose(cluster):
            continue
        paths = [path for path, end in survey.guarded_with_ends() if end.name == cluster.name]
        if cluster.type != "ORIGINAL_DST" or not takes_picked_host(cluster) or not paths:
            yield UPSTREAM_CHOSEN.at(cluster)
            continue
        header = cluster.original_dst_lb_config.http_header_name.lower() or "x-envoy-original-dst-host"
        for path in paths:
            if not survey.picker_of(path) or _has_other_writers(path, header) or cluster.anywhere("metadata_key"):
                yield UPSTREAM_CHOSEN.at(cluster)
            elif not identity.is_stripped(path.manager, header):
                fix = f"Remove {header} with early_header_mutation_extensions."
                autofix = partial(identity.strip, path.manager, header)
                yield UPSTREAM_CHOSEN.at(path.manager, f"A client's {header} isn't removed.", fix=fix, autofix=autofix)


def lets_requests_choose(cluster: Cluster) -> bool:
    kind = cluster.cluster_type.typed_config.family or cluster.cluster_type.name
    return "dynamic_forward_proxy" in kind or "original_dst" in kind or cluster.type == "ORIGINAL_DST"


def _has_other_writers(path: RoutePath, header: str) -> bool:
    """Whether anything but the picker can choose the address: by the header, or by a connection's original one."""
    early = (extension.typed_config for extension in path.manager.early_header_mutation_extensions)
    written = [name for config in early for name in effects.of(config, effects.EARLY_MUTATIONS).sets]
    for _, config in (pair for running in path.filters for pair in running.configs):
        written += effects.of(config, effects.HTTP).sets
    written += [option.header.key.lower() for layer in path.final.layers for option in layer.request_headers_to_add]
    restorers = {declared.typed_config.family for declared in path.listener.listener_filters}
    return header in written or bool(restorers & {"original_dst", "proxy_protocol"})


REQUIREMENTS = (order, addresses)
