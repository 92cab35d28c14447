"""What operators can ask for besides isolation: each tenant's tokens, statuses and waits, and the caller in the log.

usage.lua reads the counts out of each reply. It stands last, so that it sees a reply before any filter compresses it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import yaml

from extproc.check.findings import WARNING, Finding, rule
from extproc.common.address import Address
from extproc.common.problem import Problem
from extproc.envoy import shipped
from extproc.envoy.cel import get
from extproc.envoy.message import Items, Json, Message
from extproc.envoy.model.common import Named
from extproc.envoy.model.filters import Lua
from extproc.envoy.model.listeners import Manager, TextLog
from extproc.envoy.survey import Survey

FILTER = "saltgate.usage"
_PREFIX = "saltgate"
_WHO_FIELDS = ("request_id", "tenant", "user", "key", "scope", "model", "replica")
_WHY_FIELDS = ("details", "upload_ms", "gateway_ms", "first_byte_ms", "attempts")  # why it was refused, or slow


def count_tokens(survey: Survey, scrape_address: Address | None) -> None:
    """Adds the script and the loggers that count. With an address, a listener there serves the counts alone."""
    blocks = yaml.safe_load(shipped.read("usage.yaml"))
    script = {"name": FILTER, "typed_config": Lua.new(default_source_code={"inline_string": shipped.USAGE_SCRIPT})}
    for manager in _managers(survey):
        _drop_other_versions(manager.http_filters, script)
        manager.http_filters.add(script, -1)
        _set_loggers(manager, blocks["loggers"])
    if scrape_address is None:
        return
    bootstrap = survey.config.bootstrap
    if not bootstrap.admin.address:
        raise Problem("--usage-address serves a page of Envoy's admin interface. Give the config an admin address.")
    hosts = [{"lb_endpoints": [{"endpoint": {"address": bootstrap.admin.address.data}}]}]
    blocks["cluster"]["load_assignment"]["endpoints"] = hosts
    listener = blocks["listener"] | {"address": scrape_address.for_envoy()}
    static = bootstrap.static_resources
    _drop_other_versions(static.listeners, listener)
    static.listeners.add(listener)
    _drop_other_versions(static.clusters, blocks["cluster"])
    static.clusters.add(blocks["cluster"])


def _set_loggers(manager: Manager, loggers: list[Json]) -> None:
    """Replaces our loggers. They are known by their prefix, because an operator's own may have the same name."""
    for log in manager.access_log:
        if get(log.data, "typed_config", "stats_scope", "prefix") == _PREFIX and log.data not in loggers:
            manager.access_log.discard(log)
    for logger in loggers:
        manager.access_log.add(logger)


def _drop_other_versions(items: Items[Any], ours: Json) -> None:
    for item in items:
        if item.data.get("name") == ours["name"] and item.data != ours:
            items.discard(item)


def log_callers(survey: Survey) -> None:
    """Adds the caller to the access logs.

    Each JSON log gains the fields that it lacks. A listener without one gets envoy/envoy.yaml's.
    """
    ours = shipped.MANAGER.access_log[0]
    for manager in _managers(survey):
        formats = [fields for fields in map(_json_format, manager.access_log) if fields]
        for fields in formats:
            for name in (*_WHO_FIELDS, *_WHY_FIELDS):
                fields.to_change().setdefault(name, _json_format(ours).data[name])
        if not formats:
            manager.access_log.add(ours.data, 0)


def _json_format(log: Named) -> Message:
    return TextLog.of(log.typed_config).log_format.json_format


def _managers(survey: Survey) -> list[Manager]:
    return list({path.manager.place: path.manager for path in survey.guarded}.values())


USAGE_UNCOUNTED = rule(
    "usage-uncounted",
    WARNING,
    "A client can ask vLLM for a compressed reply, whose tokens aren't counted.",
    "List accept-encoding in request_headers_to_remove on the routes to vLLM.",
)


def plain_replies(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        removed = {name.lower() for layer in path.final.layers for name in layer.request_headers_to_remove}
        if any(running.declared.name == FILTER for running in path.filters) and "accept-encoding" not in removed:
            autofix = partial(path.route.request_headers_to_remove.add, "accept-encoding")
            yield USAGE_UNCOUNTED.at(path.route, autofix=autofix)


REQUIREMENTS = (plain_replies,)
