"""The commands that start servers."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource
from msgspec.structs import replace

from extproc.commands.options import FILE, GATEWAY_FILE, PATH, Parsed, extra, given_settings, option, setting_options
from extproc.common.address import Address
from extproc.isolation.settings import PREFIX, Settings

if TYPE_CHECKING:
    from extproc.common.upstream import Upstream
    from extproc.envoy.gateway.description import Description

workers_option = option(
    "--workers", type=click.IntRange(1, 256), default=1, help="Sidecar processes, each with a socket."
)
admin_option = option(
    "--admin", type=Parsed(Address.parse_tcp), metavar="HOST:PORT", help="Where to serve /metrics and /healthz."
)
by_tenant_option = option(
    "--metrics-by-tenant", is_flag=True, help="Label requests with the tenants in the tenants file."
)
state_option = option(
    "--state", type=PATH, default=".saltgate", help="The folder for the secret, tenants and certificates."
)
upstream_ca_option = option("--upstream-ca", type=FILE, help="The CA of the https upstreams, in place of the system's.")


def _socket_mode(text: str) -> int:
    # Without the owner's access, a second sidecar couldn't tell that the socket is in use.
    if not re.fullmatch("0?[67][0-7][0-7]", text):
        raise ValueError("must be three octal digits that let the owner read and write, such as 660")
    return int(text, 8)


def _is_given(name: str) -> bool:
    """Whether a flag or its variable has set the parameter."""
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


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

    clusters = _clusters(upstream, upstream_ca)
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
        "--upstream": _is_given("upstream"),
        "--upstream-ca": _is_given("upstream_ca"),
        "--listen": _is_given("listen") and listen != description.sidecar.address,
        "--workers": _is_given("workers") and workers != description.sidecar.workers,
    }
    for flag, conflicts_with_file in conflicts.items():
        if conflicts_with_file:
            raise click.UsageError(f"{flag}, or its variable, says what Envoy takes from {path}. Say it only there.")
    return description


def _clusters(urls: tuple[str, ...], ca: Path | None) -> list[list["Upstream"]]:
    from extproc.common.upstream import parse_clusters

    try:
        return parse_clusters(urls, ca)
    except ValueError as error:
        raise click.UsageError(f"--upstream {error}.") from None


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
    urls = tuple(str(replica.url) for group in _clusters(upstream, upstream_ca) for replica in group) or file.upstreams
    address = Address(
        host if _is_given("host") else file.address.host, port if _is_given("port") else file.address.port
    )
    counts_usage = usage if _is_given("usage") else file.usage.enabled
    usage_listen = str(usage_address) if _is_given("usage_address") else file.usage.listen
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
                workers if _is_given("workers") else file.sidecar.workers,
                str(admin) if admin else file.sidecar.admin,
                metrics_by_tenant if _is_given("metrics_by_tenant") else file.sidecar.metrics_by_tenant,
            ),
        )
    except ValueError as error:
        raise click.UsageError(f"With these flags, {error}.") from None
    local.up(local.Options(description, State(state), demo))


@click.command("stand-in")
@option("--listen", type=Parsed(Address.parse_tcp), default="127.0.0.1:8000")
@option("--external-cache", type=PATH, help="A folder for a cache tier that outlives a restart.")
@option("--require-cache-salt", is_flag=True, help="Keep requests without a salt out of that tier.")
@option("--key-namespace", default="", help="Keeps engines that share the folder apart.")
@option("--store-responses", is_flag=True, help="Keep Responses in memory, as vLLM does with its store on.")
@option("--model", default="stand-in", help="The name of its base model.")
@option("--adapter", "adapters", metavar="NAME", multiple=True, help="A LoRA adapter to imitate. It can be repeated.")
@option("--public-prompts", type=FILE, help="The vLLM plugin's file of prompts whose cache all scopes share.")
def stand_in(
    listen: Address,
    external_cache: Path | None,
    require_cache_salt: bool,
    key_namespace: str,
    store_responses: bool,
    model: str,
    adapters: tuple[str, ...],
    public_prompts: Path | None,
) -> None:
    """Run the stand-in engine: no model, only a model of vLLM's caches."""
    with extra("standin"):
        from extproc.common.public_prompts import load
        from extproc.local.standin import cache, engine, server

    external = cache.ExternalTier(external_cache, require_cache_salt, key_namespace) if external_cache else None
    public = server.public_tokens(load(public_prompts)) if public_prompts else []
    server.serve(
        engine.Engine(
            external=external, stores_responses=store_responses, model=model, adapters=adapters, public=public
        ),
        listen,
    )
