"""What a reply says about the cache, and what it must not say."""

from collections.abc import Iterator
from functools import partial

from extproc.check.findings import WARNING, Finding, rule
from extproc.envoy import shipped
from extproc.envoy.matching import NAMESPACE
from extproc.envoy.model.filters import Router
from extproc.envoy.model.listeners import LocalReplyConfig
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey

_SERVICE_TIME = "x-envoy-upstream-service-time"

SERVICE_TIME = rule(
    "service-time",
    WARNING,
    "Replies tell tenants how long vLLM took, without the network's noise.",
    f"List {_SERVICE_TIME} in response_headers_to_remove on the routes to vLLM.",
)
REPLY_HEADERS = rule(
    "reply-headers",
    WARNING,
    "Clients can't see their scope, `verify` can't tell the replicas apart, or a reply can name a replica.",
    "Give the routes to vLLM the response headers that envoy/envoy.yaml adds and removes.",
)


def headers(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        to_remove = _still_to_remove(path)
        is_suppressed = any(Router.of(later.config).suppress_envoy_headers for later in path.after)
        if _SERVICE_TIME in to_remove and not is_suppressed:
            yield SERVICE_TIME.at(path.route, autofix=partial(_complete, path))
        if set(to_remove) - {_SERVICE_TIME} or _still_to_add(path):
            yield REPLY_HEADERS.at(path.route, autofix=partial(_complete, path))


def _still_to_remove(path: RoutePath) -> list[str]:
    present = {name.lower() for layer in path.final.layers for name in layer.response_headers_to_remove}
    return [name for name in shipped.HOST.response_headers_to_remove if name not in present]


def _still_to_add(path: RoutePath) -> list[object]:
    present = {option.header.key.lower() for layer in path.final.layers for option in layer.response_headers_to_add}
    return [option.data for option in shipped.HOST.response_headers_to_add if option.header.key not in present]


def _complete(path: RoutePath) -> None:
    for name in _still_to_remove(path):
        path.route.response_headers_to_remove.add(name)
    for option in _still_to_add(path):
        path.route.response_headers_to_add.add(option)


REFUSALS_WRAPPED = rule(
    "refusals-wrapped",
    WARNING,
    "The listener's error pages replace saltgate's refusals, which clients need as JSON.",
    "Put the first mapper of envoy/envoy.yaml's local_reply_config first here too.",
)


def refusals(survey: Survey) -> Iterator[Finding]:
    for pages in (path.manager.local_reply_config for path in survey.guarded):
        matchers = (mapper.filter.metadata_filter.matcher for mapper in pages.mappers)
        if pages and not any(matcher.is_about(NAMESPACE, "refused") for matcher in matchers):
            yield REFUSALS_WRAPPED.at(pages, autofix=partial(_pass_refusals, pages))


def _pass_refusals(pages: LocalReplyConfig) -> None:
    ours = shipped.MANAGER.local_reply_config
    pages.mappers.add(ours.mappers[0].data | {"body_format_override": ours.body_format.data}, 0)


REQUIREMENTS = (headers, refusals)
