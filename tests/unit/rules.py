"""Runs the rules without gRPC."""

import json
from pathlib import Path

from extproc.isolation import endpoints
from extproc.isolation.admission import admit
from extproc.isolation.catalog import access_of
from extproc.isolation.identity import identify
from extproc.isolation.request import Request
from extproc.isolation.salt import Secret
from extproc.isolation.settings import Settings
from extproc.sidecar.rewrite import rewrite
from extproc.tenants import file as tenants
from tests import common, people

SECRET = Secret.from_hex(common.SECRET)
TENANTS = tenants.parse(people.TENANTS, Path("tenants.yaml"))[0]


def admission(
    path="/v1/chat/completions", who="acme", headers=None, known=TENANTS, has_body=True, catalog=None, **settings
):
    """A header's value is text, bytes, or a list of them."""
    given = {":method": "POST", ":path": path, "content-type": "application/json"}
    given |= (people.bearer(who) if who else {}) | (headers or {})
    lists = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
    raw = {name: [each if isinstance(each, bytes) else each.encode() for each in lists[name]] for name in lists}
    request = Request(raw, has_body)
    parsed = Settings().override((f"saltgate-{name.replace('_', '-')}", text) for name, text in settings.items())
    endpoint = endpoints.find(request, parsed.path_prefix, parsed.open)
    identity = identify(request, known, parsed.tenant, parsed.user)
    return admit(request, endpoint, identity, access_of(identity, known, catalog), parsed)


def decide(content, admitted, secret):
    return rewrite(content, admitted, secret).decision


def rewritten(document, **how):
    return json.loads(decide(json.dumps(document).encode(), admission(**how), SECRET).body)


async def no_more_time():
    """In place of the message that asks Envoy to wait."""
