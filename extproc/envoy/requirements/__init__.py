"""What isolation, affinity and our limits need of Envoy. General advice on running Envoy is no requirement.

Each module is one subject. It holds the reason for each of its rules, how to see that a config breaks it, and how to
fix that. `check` prints the findings, and `patch` and `render` apply their fixes, so the three can't disagree.

A new timeout, buffer or retry is a row in limits.py. Any other setting takes a function, its value in envoy/envoy.yaml,
and a test.
"""

from collections.abc import Callable, Iterable

from extproc.check.findings import Finding
from extproc.envoy.requirements import (
    affinity,
    filter_order,
    gates,
    identity,
    known_fields,
    limits,
    path_prefix,
    picker,
    pinning,
    processor,
    rate,
    reachability,
    replicas,
    replies,
    rerouting,
    settings,
    sidecar,
    tokens,
    usage,
)
from extproc.envoy.survey import Survey

Requirement = Callable[[Survey], Iterable[Finding]]

FIXABLE: tuple[Requirement, ...] = (
    # 1. Which filters run, in which order, and which routes a request can match. All the rest is judged by these paths.
    processor.presence,
    rerouting.by_marker,
    pinning.leftovers,
    *picker.REQUIREMENTS,
    # 2. What saltgate needs on each path, to be obeyed and to know the caller.
    *processor.REQUIREMENTS,
    *path_prefix.REQUIREMENTS,
    *gates.REQUIREMENTS,
    *rerouting.REQUIREMENTS,
    *identity.REQUIREMENTS,
    *tokens.REQUIREMENTS,
    # 3. What it needs to serve well.
    *rate.REQUIREMENTS,
    *sidecar.REQUIREMENTS,
    *replies.REQUIREMENTS,
    *affinity.REQUIREMENTS,
    *replicas.REQUIREMENTS,
    *usage.REQUIREMENTS,
    # 4. The least values, also of what has just been added.
    *limits.REQUIREMENTS,
    # 5. Copies of routes and clusters, which are complete by now.
    *pinning.REQUIREMENTS,
)
"""In the order in which they are fixed. There is one pass, so no fix may call for one that stands above it."""
ALL: tuple[Requirement, ...] = (
    *settings.REQUIREMENTS,
    *reachability.REQUIREMENTS,
    *FIXABLE,
    *filter_order.REQUIREMENTS,
    *known_fields.REQUIREMENTS,
)
