"""The commands that start servers."""

from pathlib import Path

import click

from extproc.address import Address
from extproc.commands.options import FILE, PATH, Parsed, extra, given_settings, option, setting_options
from extproc.isolation.settings import PREFIX, Settings


@click.command()
@option("--listen", type=Parsed(Address.parse), default="127.0.0.1:50051", metavar="unix:PATH|HOST:PORT")
@option("--tenants", "tenants_file", type=PATH, help="The tenants file. Changes take effect without a restart.")
@option("--secret-file", type=PATH, help="A file with the secret, in place of CACHE_SALT_SECRET.")
@setting_options
def serve(listen: Address, tenants_file: Path | None, secret_file: Path | None, **flags: str | None) -> None:
    """Run the sidecar. The settings' flags are defaults, which Envoy's listener overrides."""
    from extproc.sidecar import secret, server

    defaults = Settings().override((PREFIX + name, text) for name, text in given_settings(flags).items())
    server.serve(
        server.Config(listen, secret.load_secret(secret_file), defaults, tenants_file, secret.load_engine_key())
    )


@click.command()
@option("--upstream", metavar="URL", help="The vLLM to serve. Without it, the stand-in engine runs.")
@option("--upstream-ca", type=FILE, help="The CA of an https upstream, in place of the system's.")
@option("--host", default="127.0.0.1")
@option("--port", type=click.IntRange(1, 65535), default=8443)
@option("--state", type=PATH, default=".saltgate", help="The folder for the secret, tenants and certificates.")
@option("--cert", type=FILE, help="Your own server certificate, with --key.")
@option("--key", type=FILE)
@option("--demo", is_flag=True, help="Add two tenants, and send one prompt as A, A and B.")
@setting_options
def up(
    upstream: str | None,
    upstream_ca: Path | None,
    host: str,
    port: int,
    state: Path,
    cert: Path | None,
    key: Path | None,
    demo: bool,
    **flags: str | None,
) -> None:
    """Run Envoy and the sidecar on this host. The settings' flags are written into the listener."""
    with extra("up"):
        from extproc.local import up as local
        from extproc.local.state import State
        from extproc.local.upstream import Upstream

    if bool(cert) != bool(key):
        raise click.UsageError("--cert and --key go together.")
    try:
        engine = Upstream.parse(upstream, upstream_ca) if upstream else None
    except ValueError as error:
        raise click.UsageError(f"--upstream {error}.") from None
    pair = (cert, key) if cert and key else None
    local.up(local.Options(Address(host, port), State(state), engine, pair, given_settings(flags), demo))


@click.command("stand-in")
@option("--listen", type=Parsed(Address.parse_tcp), default="127.0.0.1:8000")
@option("--external-cache", type=PATH, help="A folder for a cache tier that outlives a restart.")
@option("--require-cache-salt", is_flag=True, help="Keep requests without a salt out of that tier.")
@option("--key-namespace", default="", help="Keeps engines that share the folder apart.")
def stand_in(listen: Address, external_cache: Path | None, require_cache_salt: bool, key_namespace: str) -> None:
    """Run the stand-in engine: no model, only a model of vLLM's prefix cache."""
    with extra("standin"):
        from extproc.local.standin import cache, engine, server

    external = cache.ExternalTier(external_cache, require_cache_salt, key_namespace) if external_cache else None
    server.serve(engine.Engine(external=external), listen)
