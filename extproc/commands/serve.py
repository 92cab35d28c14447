"""`saltgate serve`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import click

from extproc.commands.options import (
    GATEWAY_FILE,
    PATH,
    Parsed,
    admin_option,
    by_tenant_option,
    given_settings,
    is_given,
    option,
    setting_options,
    upstream_ca_option,
    upstream_clusters,
    workers_option,
)
from extproc.common.address import Address
from extproc.isolation.settings import PREFIX, Settings

if TYPE_CHECKING:
    from extproc.envoy.gateway.description import Description


def _socket_mode(text: str) -> int:
    # Without the owner's access, a second sidecar couldn't tell that the socket is in use.
    if not re.fullmatch("0?[67][0-7][0-7]", text):
        raise ValueError("must be three octal digits that let the owner read and write, such as 660")
    return int(text, 8)


@click.command()
@option("--config", type=GATEWAY_FILE, help="A gateway.yaml, from which it takes upstreams, pools and sidecar.")
@option(
    "--listen",
    type=Parsed(Address.parse),
    default="127.0.0.1:50051",
    metavar="unix:PATH|HOST:PORT",
    help="Further workers take PATH.1, PATH.2 and so on, or the next ports.",
)
@option("--socket-mode", type=Parsed(_socket_mode), metavar="OCTAL", help="The mode of unix sockets, such as 660.")
@option("--tls-cert", type=PATH, help="The sidecar's certificate, for mutual TLS on a TCP address.")
@option("--tls-key", type=PATH, help="The key of that certificate.")
@option("--tls-client-ca", type=PATH, help="The CA of Envoy's client certificate. It must sign no other client's.")
@option(
    "--tenants",
    "tenants_file",
    type=PATH,
    help="The tenants file, which is followed. [default: .saltgate/tenants.yaml]",
)
@option(
    "--secret-file",
    type=PATH,
    help="The secret's file, which is followed. [default: .saltgate/secret]",
)
@option(
    "--upstream",
    metavar="URL",
    multiple=True,
    help="vLLM, whose list of models is read. Give it once for each cluster, with commas between its replicas.",
)
@upstream_ca_option
@option(
    "--upload-budget",
    type=click.IntRange(32),
    default=256,
    metavar="MIB",
    help="One tenant's uploads in flight, for each worker. All tenants' may be half as much again.",
)
@workers_option
@admin_option
@by_tenant_option
@setting_options
def serve(
    config: Path | None,
    listen: Address,
    socket_mode: int | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_client_ca: Path | None,
    tenants_file: Path | None,
    secret_file: Path | None,
    upstream: tuple[str, ...],
    upstream_ca: Path | None,
    upload_budget: int,
    workers: int,
    admin: Address | None,
    metrics_by_tenant: bool,
    **flags: str | None,
) -> None:
    """Run the sidecar. The settings' flags are defaults, which Envoy's listener overrides."""
    from extproc.sidecar import secret, supervisor
    from extproc.sidecar.config import Config, TlsFiles

    clusters = upstream_clusters(upstream, upstream_ca)
    if config:
        description = _described_for_sidecar(config, listen, workers)
        clusters = [group.replicas() for group in description.clusters.values()]
        listen, workers = description.sidecar.address, description.sidecar.workers
        admin = admin or description.sidecar.admin_address
        metrics_by_tenant = metrics_by_tenant or description.sidecar.metrics_by_tenant
    tls = TlsFiles(tls_cert, tls_key, tls_client_ca) if tls_cert and tls_key and tls_client_ca else None
    if not tls and (tls_cert or tls_key or tls_client_ca):
        raise click.UsageError("--tls-cert, --tls-key and --tls-client-ca go together.")
    if tls and listen.port is None:
        raise click.UsageError("Mutual TLS needs --listen HOST:PORT. A unix socket is guarded by --socket-mode.")
    if socket_mode is not None and listen.port is not None:
        raise click.UsageError("--socket-mode needs --listen unix:PATH.")
    defaults = Settings().override((PREFIX + name, text) for name, text in given_settings(flags).items())
    if not secret_file and not os.environ.get(secret.VARIABLE) and secret.DEFAULT_PATH.exists():
        secret_file = secret.DEFAULT_PATH
    supervisor.serve(
        Config(
            listen.for_workers(workers),
            defaults,
            secret_file,
            tenants_file,
            secret.load_engine_key(),
            admin,
            metrics_by_tenant,
            upload_budget * 2**20,
            socket_mode,
            tls,
        ),
        clusters,
    )


def _described_for_sidecar(path: Path, listen: Address, workers: int) -> "Description":
    """Loads a gateway.yaml, and refuses flags that contradict it, since Envoy's config comes from the same file."""
    from extproc.envoy.gateway.reading import load

    description = load(path)
    if not description.upstreams:
        raise click.UsageError(f"{path}: upstreams must name at least one vLLM.")
    conflicts = {
        "--upstream": is_given("upstream"),
        "--upstream-ca": is_given("upstream_ca"),
        "--listen": is_given("listen") and listen != description.sidecar.address,
        "--workers": is_given("workers") and workers != description.sidecar.workers,
    }
    for flag, conflicts_with_file in conflicts.items():
        if conflicts_with_file:
            raise click.UsageError(f"{flag}, or its variable, says what Envoy takes from {path}. Say it only there.")
    return description
