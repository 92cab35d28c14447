"""`saltgate up` and `saltgate init`, which keep their files in a state folder."""

from pathlib import Path

import click
from msgspec.structs import replace

from extproc.commands.options import (
    FILE,
    GATEWAY_FILE,
    PATH,
    Parsed,
    admin_option,
    by_tenant_option,
    extra,
    given_settings,
    is_given,
    option,
    setting_options,
    upstream_ca_option,
    upstream_clusters,
    workers_option,
)
from extproc.common.address import Address

state_option = option(
    "--state", type=PATH, default=".saltgate", help="The folder for the secret, tenants and certificates."
)


@click.command()
@state_option
@click.option(
    "--demo/--no-demo", default=True, help="Whether a new tenants file gets tenant-a and tenant-b, with keys."
)
@option("--tls-dir", type=PATH, help="Also issue a server certificate from a local CA, as tls.crt and tls.key here.")
@option("--name", "names", multiple=True, help="A name or address for the certificate, besides localhost.")
def init(state: Path, demo: bool, tls_dir: Path | None, names: tuple[str, ...]) -> None:
    """Make a secret and a tenants file that only you can read. What is there already stays."""
    from extproc.local.state import State

    if names and not tls_dir:
        raise click.UsageError("--name needs --tls-dir.")
    folder = State(state)
    folder.initialize(demo)
    if tls_dir:
        folder.write_server_pair(tls_dir, names)


@click.command()
@option("--config", type=GATEWAY_FILE, help="A gateway.yaml. A flag overrides it.")
@option(
    "--upstream",
    metavar="URL",
    multiple=True,
    help="The vLLM to serve; repeat it for each replica. Without it, the stand-in engine runs.",
)
@upstream_ca_option
@option("--host", default="127.0.0.1")
@option("--port", type=click.IntRange(1, 65535), default=8443)
@state_option
@option("--cert", type=FILE, help="Your own server certificate, with --key.")
@option("--key", type=FILE)
@option("--demo", is_flag=True, help="Add two tenants, and send one prompt as A, A and B.")
@workers_option
@admin_option
@by_tenant_option
@option("--usage", is_flag=True, help="Count tokens by tenant and model, for Prometheus. It needs Envoy 1.40.")
@option(
    "--usage-address",
    type=Parsed(Address.parse_tcp),
    default="127.0.0.1:9902",
    metavar="HOST:PORT",
    help="Where --usage serves /stats/prometheus.",
)
@setting_options
def up(
    config: Path | None,
    upstream: tuple[str, ...],
    upstream_ca: Path | None,
    host: str,
    port: int,
    state: Path,
    cert: Path | None,
    key: Path | None,
    demo: bool,
    workers: int,
    admin: Address | None,
    metrics_by_tenant: bool,
    usage: bool,
    usage_address: Address,
    **flags: str | None,
) -> None:
    """Run Envoy and the sidecar on this host. The settings' flags are written into the listener."""
    with extra("up"):
        from extproc.envoy.gateway.description import Description, Sidecar, Tls, Usage
        from extproc.envoy.gateway.reading import load
        from extproc.local import up as local
        from extproc.local.state import State

    if bool(cert) != bool(key):
        raise click.UsageError("--cert and --key go together.")
    file = load(config) if config else Description()
    clusters = upstream_clusters(upstream, upstream_ca)
    urls = tuple(str(replica.url) for replicas in clusters for replica in replicas) or file.upstreams
    address = Address(host if is_given("host") else file.address.host, port if is_given("port") else file.address.port)
    counts_usage = usage if is_given("usage") else file.usage.enabled
    usage_listen = str(usage_address) if is_given("usage_address") else file.usage.listen
    try:
        description = replace(
            file,
            listen=str(address),
            tls=Tls(str(cert), str(key)) if cert else file.tls,
            settings=file.settings | given_settings(flags),
            upstreams=urls,
            ca=str(upstream_ca) if upstream_ca and urls else file.ca,
            usage=Usage(True, usage_listen) if counts_usage else Usage(),
            sidecar=Sidecar(
                file.sidecar.listen,
                workers if is_given("workers") else file.sidecar.workers,
                str(admin) if admin else file.sidecar.admin,
                metrics_by_tenant if is_given("metrics_by_tenant") else file.sidecar.metrics_by_tenant,
            ),
        )
    except ValueError as error:
        raise click.UsageError(f"With these flags, {error}.") from None
    local.up(local.Options(description, State(state), demo))
