"""The sidecar's cluster: only Envoy reaches it, and a restart of the sidecar costs no request."""

import ipaddress
from collections.abc import Iterator, Sequence
from functools import partial

from extproc.check.findings import WARNING, Finding, rule
from extproc.common.address import Address as HostAddress
from extproc.common.problem import Problem
from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.envoy.model.clusters import Cluster
from extproc.envoy.model.common import Address
from extproc.envoy.survey import Survey


def add_cluster(config: Config) -> None:
    """Adds the sidecar's cluster, unless it is there, as after a dry run."""
    present = config.cluster(shipped.SIDECAR.name)
    if present is None:
        config.bootstrap.static_resources.clusters.add(shipped.SIDECAR.data)
    elif not present.anywhere("grpc_health_check"):
        raise Problem(f"The config already has a cluster named {present.name!r}, which the sidecar needs. Rename it.")


def point(cluster: Cluster, addresses: Sequence[HostAddress]) -> None:
    """Makes these addresses the cluster's hosts."""
    by_name = any(address.is_named for address in addresses)
    if by_name and any(address.port is None for address in addresses):
        raise Problem("One cluster can't have both a unix socket and a host name. Give --sidecar one kind.")
    cluster.type = "STRICT_DNS" if by_name else "STATIC"
    if by_name:
        cluster.fill(shipped.ENGINE, Cluster.dns_lookup_family)
    hosts = [{"endpoint": {"address": address.for_envoy()}} for address in addresses]
    cluster.load_assignment.cluster_name = cluster.name
    cluster.load_assignment.endpoints = [{"lb_endpoints": hosts}]


NO_HEALTH_CHECK = rule(
    "no-health-check",
    WARNING,
    "Envoy can't tell that the sidecar is down or draining, and /healthz stays 200.",
    "Add a grpc_health_check to the cluster.",
)


def health_checks(survey: Survey) -> Iterator[Finding]:
    for cluster in survey.clusters_named(survey.sidecars):
        if not cluster.health_checks:
            yield NO_HEALTH_CHECK.at(cluster, autofix=partial(cluster.fill, shipped.SIDECAR, Cluster.health_checks))


NOT_LOOPBACK = rule(
    "not-loopback",
    WARNING,
    "Whoever reaches the admin port controls Envoy, and whoever reaches the sidecar can ask for any salt.",
    "Use loopback, a unix socket or mutual TLS, or close the port to all but Envoy.",
)


def privacy(survey: Survey) -> Iterator[Finding]:
    addresses = [survey.config.bootstrap.admin.address]
    for cluster in survey.clusters_named(survey.sidecars):
        if not cluster.anywhere("tls_certificates"):
            addresses += cluster.load_assignment.addresses
    yield from (NOT_LOOPBACK.at(address) for address in addresses if not _is_private(address))


def _is_private(address: Address) -> bool:
    host = address.socket_address.address
    try:
        return not address.socket_address or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


REQUIREMENTS = (health_checks, privacy)
