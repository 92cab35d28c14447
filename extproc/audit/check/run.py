"""Applies every rule to a config."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from extproc.audit.check import connector, defaults, fleet, gates, neighbours, processing, reach, sources
from extproc.audit.check.config import Config
from extproc.audit.check.rules import UNPROVEN, WARNING, Finding, Level, rule

_ON_THE_WHOLE = (reach.routes, reach.refused, reach.other_paths, reach.cluster_types, reach.unseen)
_ON_EACH_WAY = (
    processing.ext_proc,
    processing.modes,
    processing.settings,
    processing.path,
    fleet.marker_routes,
    gates.on_listener,
    sources.identity,
    *defaults.ON_EACH_WAY,
)
_ON_EACH_WAY_AND_ITS_CLUSTERS = (neighbours.on_way, fleet.affinity, fleet.pinning)

UNKNOWN_FIELD = rule(
    "unknown-field",
    UNPROVEN,
    "check doesn't know this field, so it can't tell its effect.",
    "Correct its name. If it is from a newer Envoy, read what it does, and --accept it.",
)


def check(config: Config, named: Sequence[str] = (), connectors: Sequence[connector.Connector] = ()) -> list[Finding]:
    return in_order(list(_findings(reach.Survey(config, named), connectors)))


def in_order(findings: Sequence[Finding]) -> list[Finding]:
    """Each once, the gravest first."""
    return sorted(dict.fromkeys(findings), key=lambda finding: list(Level).index(finding.level))


def is_sound(findings: Sequence[Finding]) -> bool:
    return all(finding.level is WARNING or finding.accepted for finding in findings)


def _findings(survey: reach.Survey, connectors: Sequence[connector.Connector]) -> Iterator[Finding]:
    config, guarded = survey.config, survey.guarded
    for way in (way for way in survey.ways if way.position is not None):
        yield from processing.dry_run(way)
        yield from neighbours.on_reply(way) if way.cluster == "" else ()
    yield from (finding for judge in _ON_THE_WHOLE for finding in judge(survey))
    for way in guarded:
        clusters = survey.ends(way)
        yield from (finding for judge in _ON_EACH_WAY for finding in judge(way))
        yield from (finding for judge in _ON_EACH_WAY_AND_ITS_CLUSTERS for finding in judge(way, clusters))
    yield from neighbours.on_other_routes(config, guarded)
    yield from sources.namespaces(guarded)
    for cluster in config.clusters:
        if cluster.name in survey.engines:
            yield from gates.on_cluster(cluster, [way for way in survey.to_vllm if way.cluster in (cluster.name, None)])
            yield from defaults.on_cluster(cluster)
        elif cluster.name in survey.sidecars:
            yield from defaults.on_sidecar(cluster)
    yield from defaults.on_bootstrap(config.bootstrap)
    yield from (finding for each in connectors for finding in connector.check(each, guarded))
    for (_, name), holder in config.bootstrap.source.unknown_fields.items():
        finding = UNKNOWN_FIELD.at(holder, field=name)
        yield replace(finding, place=f"{holder.place}.{name}".lstrip("."))
