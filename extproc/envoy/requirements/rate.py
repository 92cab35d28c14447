"""Each credential's rate is limited before the sidecar, which must read a request before it knows whose turn it is.

The filter stands first, because an authenticator may remove the credential.
"""

from collections.abc import Iterator
from functools import partial

from extproc.envoy import shipped
from extproc.envoy.model.routes import FilterConfig
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey
from extproc.findings import WARNING, Finding, rule

NO_RATE_LIMIT = rule(
    "no-rate-limit",
    WARNING,
    "One tenant's flood of small requests delays every other tenant's.",
    "Put a rate limit before saltgate, such as the filter saltgate.rate_limit from envoy/envoy.yaml.",
)


def limit(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        is_limited = any(earlier.config.family in ("local_ratelimit", "ratelimit") for earlier in path.before)
        if not is_limited and not path.settings.shadow:
            yield NO_RATE_LIMIT.at(path.first_route, mend=partial(_add_limit, path, survey.is_shared(path)))


def _add_limit(path: RoutePath, is_shared: bool) -> str:
    ours = shipped.RATE_LIMIT_FILTER
    if ours.name not in [declared.name for declared in path.manager.http_filters]:
        path.manager.http_filters.add(({"name": ours.name, "disabled": True} if is_shared else {}) | ours.data, 0)
    if any(declared.name == ours.name and declared.disabled for declared in path.manager.http_filters):
        path.first_route.typed_per_filter_config.put(ours.name, FilterConfig.new(config={}))
    return f"Each credential may now send a burst of 1,000 requests, and then 200 a second. {ours.name} sets that."


REQUIREMENTS = (limit,)
