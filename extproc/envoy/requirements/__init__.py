"""What isolation, affinity and our limits need of Envoy. General advice on running Envoy is no requirement.

Each module is one subject. It holds the reason for each of its rules, how to see that a config breaks it, and how to
autofix that. `check` prints the findings, and `patch` and `up` apply their autofixes, so the three can't disagree.

A new setting takes a function here, its value in envoy/envoy.yaml, and a test.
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
    *processor.REQUIREMENTS,
    *picker.REQUIREMENTS,
    *path_prefix.REQUIREMENTS,
    *gates.REQUIREMENTS,
    *rerouting.REQUIREMENTS,
    *identity.REQUIREMENTS,
    *tokens.REQUIREMENTS,
    *rate.REQUIREMENTS,
    *sidecar.REQUIREMENTS,
    *limits.REQUIREMENTS,
    *replies.REQUIREMENTS,
    *affinity.REQUIREMENTS,
    *replicas.REQUIREMENTS,
    *usage.REQUIREMENTS,
    *pinning.REQUIREMENTS,  # it copies routes and clusters, so it comes when those are complete
)
"""In the order in which they are fixed."""
ALL: tuple[Requirement, ...] = (
    *settings.REQUIREMENTS,
    *reachability.REQUIREMENTS,
    *FIXABLE,
    *filter_order.REQUIREMENTS,
    *known_fields.REQUIREMENTS,  # it judges what the others have read
)
