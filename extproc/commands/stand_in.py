"""`saltgate stand-in`."""

from pathlib import Path

import click

from extproc.commands.options import FILE, PATH, Parsed, extra, option
from extproc.common.address import Address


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
