"""Envoy shields the sidecar from a flood, because the sidecar must read a request before it knows whose turn it is.

The filter stands first, because an authenticator may remove the credential.
"""

from collections.abc import Iterator
from datetime import timedelta
from functools import partial

from extproc.check.findings import WARNING, Finding, rule
from extproc.envoy import shipped
from extproc.envoy.model.other_filters import LocalRateLimit, TokenBucket
from extproc.envoy.model.routes import FilterConfig
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey

_SHIELD = LocalRateLimit.of(shipped.RATE_LIMIT_FILTER.typed_config)

NO_RATE_LIMIT = rule(
    "no-rate-limit",
    WARNING,
    "One tenant's flood of small requests delays every other tenant's.",
    "Put a rate limit before saltgate, such as the filter saltgate.rate_limit from envoy/envoy.yaml.",
)


def limit(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        is_limited = any(earlier.config.family in ("local_ratelimit", "ratelimit") for earlier in path.before)
        if is_limited or path.settings.shadow:
            continue
        if (name := shipped.RATE_LIMIT_FILTER.name) in [later.declared.name for later in path.after]:
            yield NO_RATE_LIMIT.at(path.first_route, fix=f"Move the filter {name} to the top of http_filters.")
        else:
            yield NO_RATE_LIMIT.at(path.first_route, autofix=partial(_add_limit, path, survey.is_shared(path)))


def _add_limit(path: RoutePath, is_shared: bool) -> str:
    ours = shipped.RATE_LIMIT_FILTER
    if ours.name not in [declared.name for declared in path.manager.http_filters]:
        path.manager.http_filters.add(({"name": ours.name, "disabled": True} if is_shared else {}) | ours.data, 0)
    if any(declared.name == ours.name and declared.disabled for declared in path.manager.http_filters):
        path.first_route.typed_per_filter_config.put(ours.name, FilterConfig.new(config={}))
    return _allowance(_SHIELD)


def _allowance(shield: LocalRateLimit) -> str:
    bucket = shield.descriptors[0].token_bucket
    rate = bucket.tokens_per_fill / (bucket.fill_interval or timedelta(seconds=1)).total_seconds()
    return (
        f"To shield the sidecar, {shipped.RATE_LIMIT_FILTER.name} lets each credential send a burst of "
        f"{bucket.max_tokens:,.0f} requests, and then {rate:g} a second. For a quota, give a tenant a rate."
    )


OLD_RATE_LIMIT = rule(
    "old-rate-limit",
    WARNING,
    "With this limit, from saltgate 0.2.0, a junk header gives a client a new allowance.",
    "Replace it with the filter saltgate.rate_limit from envoy/envoy.yaml.",
)
_OLD_EXPRESSIONS = [
    "'authorization' in request.headers ? request.headers['authorization'] : '-'",
    "'x-api-key' in request.headers ? request.headers['x-api-key'] "
    ": 'api-key' in request.headers ? request.headers['api-key'] "
    ": connection.mtls ? connection.sha256_peer_certificate_digest "
    ": 'authorization' in request.headers ? '-' : source.address",
]


def old_limit(survey: Survey) -> Iterator[Finding]:
    """Finds the limit of saltgate 0.2.0. One that counts by anything else, or has more buckets, is the operator's."""
    for earlier in (earlier for path in survey.guarded for earlier in path.before):
        old = LocalRateLimit.of(earlier.declared.typed_config)
        expressions = [" ".join(str(text).split()) for text in old.anywhere("text")]
        actions = [action for entry in old.rate_limits for action in entry.anywhere("actions")]
        if expressions == _OLD_EXPRESSIONS and list(map(len, actions)) == [2] and len(old.descriptors) == 1:
            yield OLD_RATE_LIMIT.at(earlier.declared, autofix=partial(_renew, old))


def _renew(old: LocalRateLimit) -> str:
    """Turns the limit into today's. Numbers that the operator has changed stay."""
    old.rate_limits = [entry.data for entry in _SHIELD.rate_limits]
    (descriptor,) = old.descriptors
    descriptor.entries = [entry.data for entry in _SHIELD.descriptors[0].entries]
    for holder in (descriptor, old):
        if _has_the_old_numbers(holder.token_bucket):
            holder.token_bucket = _SHIELD.token_bucket.data
    return _allowance(old)


def _has_the_old_numbers(bucket: TokenBucket) -> bool:
    return (bucket.max_tokens, bucket.tokens_per_fill, bucket.fill_interval) == (1000, 200, timedelta(seconds=1))


REQUIREMENTS = (limit, old_limit)
