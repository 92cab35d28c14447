"""A gateway.yaml on a real Envoy, mostly under `saltgate up`."""

import json
import os
import socket
import socketserver
import ssl
import struct
import threading
import time
from contextlib import contextmanager

import httpx
import msgspec
import pytest
import yaml

from extproc.common.address import Address
from extproc.envoy.gateway.description import Description
from extproc.envoy.gateway.render import Host, dump, render
from extproc.local import certs
from extproc.local.child import Child, free_port
from extproc.local.gateway import find_envoy, is_current_envoy
from extproc.local.standin.engine import Engine
from extproc.local.standin.server import make_app
from tests.common import SALTGATE, eventually, salt_of, saltgate
from tests.configs import EnvoyConfig
from tests.envoy.picker import DESTINATION, Picker
from tests.people import bearer
from tests.provider import Provider
from tests.servers import Recorder, serving
from tests.verify import verify

TYPE = "type.googleapis.com/envoy.extensions."


def describe(site, **fields):
    """Writes the file, and gives its path and the port."""
    port = free_port()
    path = site.logs / "gateway.yaml"
    path.write_text(yaml.safe_dump({"listen": f"127.0.0.1:{port}"} | fields))
    return path, port


def start_up(site, *flags, **fields):
    """Its log is the one that `site.line_of` reads."""
    path, _ = describe(site, **fields)
    up = site.start("envoy", [*SALTGATE, "up", "--config", path, "--state", site.state.folder, *flags], os.environ)
    up.wait_until(lambda: "is serving" in site.log("envoy"))
    site.url = site.log("envoy").partition("is serving ")[2].split()[0]
    site.client = site.new_client() if site.url.startswith("https") else site.enter_context(plain_client(site.url))


def plain_client(url, **options):
    return httpx.Client(base_url=url, trust_env=False, timeout=60, **options)


def private_tls(path, name):
    """A server's context with a certificate for `name`. Its authority goes to `path`."""
    authority = certs.new_authority()
    pair = certs.issue(authority, [name])
    path.write_bytes(authority.certificate_pem)
    (both := path.with_suffix(".both")).write_bytes(pair.certificate_pem + pair.key_pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(both)
    return context


def serve(site, app, tls=None):
    return f"{'https' if tls else 'http'}://127.0.0.1:{site.enter_context(serving(app, tls))}"


def stand_in(site, model, tls=None, **options):
    return serve(site, make_app(Engine(model=model, **options)), tls)


def test_keys_two_issuers_and_two_pools_end_in_an_audit_that_says_isolated(own):
    own.state.tenants.write_text("version: 1\ntenants: {acme: {audit: true}, globex: {audit: true}}\n")
    key = saltgate("keys", "add", "acme", "--tenants", own.state.tenants).stdout.strip()
    realm, customer = Provider("keycloak"), Provider("entra")
    remote = msgspec.to_builtins(realm.remote(own.logs, tenant_claim="organization"))
    own.enter_context(realm.serving())
    embed = stand_in(own, "bge", private_tls(own.logs / "bge.pem", "bge.example.com"))
    start_up(
        own,
        upstreams=[stand_in(own, "small")],
        pools=[
            {"name": "large", "models": ["large"], "upstreams": [stand_in(own, "large")]},
            {
                "name": "embed",
                "models": ["bge"],
                "upstreams": [embed],
                "ca": "bge.pem",
                "serverName": "bge.example.com",
            },
        ],
        apiKeys=True,
        jwt=[remote, {"issuer": customer.name, "audiences": ["llm"], "jwks": customer.jwks, "tenant": "globex"}],
    )
    assert "Not ready" not in own.log("envoy")
    assert saltgate("check", own.logs / "gateway.yaml").returncode == 0
    person, stranger = realm.token(sub="alice", organization=["acme"]), customer.token(sub="bob")

    def cached(credential):
        body = {"model": "large", "prompt": "The findings are private. " * 100}
        reply = own.post(body=body, who=None, headers={"authorization": f"Bearer {credential}"}).raise_for_status()
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(key), cached(person), cached(stranger)] == [False, True, False]
    result = verify(own.url, "--ca", own.state.ca, "--replicas", 3, a=key, b=stranger, colleague=person)
    assert result["verdict"] == "isolated"
    assert len({check["replica"] for check in result["cache"] if check["verdict"] == "isolated"}) == 3


def test_a_gateway_without_its_issuers_keys_says_so_and_is_not_healthy(own):
    realm = Provider("keycloak")
    issuer = realm.remote(own.logs, tenant="acme", ca=None)  # so its CA is not trusted
    own.enter_context(realm.serving())
    start_up(own, jwt=msgspec.to_builtins(issuer))
    eventually(lambda: f"there are no keys at {issuer.jwks_uri!r}" in own.log("envoy"))
    assert [own.client.get(path).status_code for path in ("/healthz", "/readyz")] == [503, 503]


def test_a_flag_overrides_the_file_and_the_rest_stays(own):
    own.engine, port = own.start_recorder(), free_port()
    fields = {"upstreams": [f"http://127.0.0.1:{free_port()}"], "settings": {"deployment": "a", "path-prefix": "/llm"}}
    start_up(own, "--port", port, "--deployment", "b", "--upstream", f"http://{own.engine.address}", **fields)
    assert own.url == f"https://127.0.0.1:{port}"
    seen = own.passed("/llm/v1/completions", headers={"x-forwarded-for": "203.0.113.9"})
    assert (seen.path, seen.salt) == ("/v1/completions", salt_of("v1|b|tenant|acme"))
    assert eventually(lambda: [line["client"] for line in own.events("envoy") if "client" in line]) == ["127.0.0.1"]


def test_ipv6_on_both_sides(own):
    engine = Address("::1", free_port())
    child = own.start("stand-in", [*SALTGATE, "stand-in", "--listen", engine], os.environ)
    child.wait_until(engine.accepts)
    start_up(own, listen=f"[::1]:{free_port()}", upstreams=[f"http://{engine}"])
    line = own.line_of(own.post())
    assert (line["status"], line["client"], line["replica"]) == (200, "::1", str(engine))


class Ipv6OnlyDns(socketserver.BaseRequestHandler):
    """Every name has the address ::1, and no other record."""

    def handle(self):
        query, sender = self.request
        question = query[12 : query.index(b"\0", 12) + 5]
        wants_ipv6 = question[-4:-2] == struct.pack("!H", 28)
        header = query[:2] + struct.pack("!5H", 0x8180, 1, wants_ipv6, 0, 0)
        answer = struct.pack("!3HIH", 0xC00C, 28, 1, 5, 16) + socket.inet_pton(socket.AF_INET6, "::1")
        sender.sendto(header + question + answer * wants_ipv6, self.client_address)


def test_a_name_with_only_ipv6_addresses_is_found(own):
    engine = Address("::1", free_port())
    own.start("stand-in", [*SALTGATE, "stand-in", "--listen", engine], os.environ).wait_until(engine.accepts)
    dns = own.enter_context(socketserver.UDPServer(("127.0.0.1", 0), Ipv6OnlyDns))
    threading.Thread(target=dns.serve_forever, daemon=True).start()
    own.callback(dns.shutdown)
    description = Description(upstreams=(f"http://vllm.test:{engine.port}",))
    config = EnvoyConfig(dump(render(description, Host(has_current_envoy=is_current_envoy()))))
    resolver = {"@type": f"{TYPE}network.dns_resolver.cares.v3.CaresDnsResolverConfig"}
    resolver["resolvers"] = [Address(*dns.server_address).for_envoy()]
    config.bootstrap["typed_dns_resolver_config"] = {
        "name": "envoy.network.dns_resolver.cares",
        "typed_config": resolver,
    }
    own.start_sidecar()
    own.start_envoy(config, Address("127.0.0.1", free_port()))
    line = own.line_of(own.post(client=own.new_client()))
    assert (line["status"], line["replica"]) == (200, str(engine))


def test_a_pool_goes_past_the_picker(own):
    own.engine, embedder = Recorder(), own.start_recorder()
    url = serve(own, own.engine.app, private_tls(own.logs / "vllm.pem", "vllm.example.com"))
    own.state.tenants.write_text(own.state.tenants.read_text() + "defaults: {models: all}\n")
    with Picker(url.removeprefix("https://")).serving() as picker:
        pool = {"name": "embed", "models": ["bge"], "upstreams": [f"http://{embedder.address}"]}
        picked = {"picker": {"host": "127.0.0.1", "port": picker.port, "tls": False}}
        start_up(own, upstreams=[url], ca="vllm.pem", serverName="vllm.example.com", pools=[pool], **picked)
        seen = own.passed(body={"model": "m", "prompt": "x"}, headers={DESTINATION: str(embedder.address)})
        assert own.post("/v1/embeddings", {"model": "bge", "input": "x"}).status_code == 200
        assert picker.bodies == [seen.body]
        assert embedder.one().salt == seen.salt == salt_of("v1|prod|tenant|acme")
    assert own.post("/v1/embeddings", {"model": "bge", "input": "x"}).status_code == 200
    own.refused(body={"model": "m", "prompt": "x"})


def test_a_pool_beside_stored_responses(own):
    replicas = [stand_in(own, "chat", stores_responses=True) for _ in range(2)]
    pool = {"name": "embed", "models": ["bge"], "upstreams": [stand_in(own, "bge")]}
    start_up(own, upstreams=replicas, pools=[pool], settings={"open": "models,stored_responses"})
    embedded = own.post("/v1/embeddings", {"model": "bge", "input": "x"})
    assert f"http://{own.line_of(embedded)['replica']}" == pool["upstreams"][0]
    lost = own.post("/v1/responses", {"model": "bge", "input": "x"})
    assert (lost.status_code, lost.json()["error"]["param"]) == (400, "store")
    assert own.post("/v1/responses", {"model": "bge", "input": "x", "store": False}).status_code == 200
    for turn in range(8):
        made = own.post("/v1/responses", {"model": "chat", "input": f"turn {turn}"}).raise_for_status().json()
        statuses = [own.client.get(f"/v1/responses/{made['id']}", headers=bearer(who)) for who in ("acme", "globex")]
        assert [reply.status_code for reply in statuses] == [200, 404]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sidecar": {"listen": "unix:/run/a.sock"}}, "sidecar.listen has no effect under `up`"),
        ({"tls": {"cert": "missing.crt", "key": "missing.key"}}, "missing.crt and"),
        ({"upstreams": ["https://127.0.0.1:1"], "ca": "missing.pem"}, "missing.pem must hold"),
    ],
)
def test_what_up_cannot_run_is_one_line(own, fields, message):
    result = saltgate("up", "--config", describe(own, **fields)[0], "--state", own.state.folder)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, message in line) == (1, True)


@contextmanager
def outer_gateway(folder, inner):
    """A plain Envoy at the edge, as a Gateway API route without a timeout makes it. Yields its URL."""
    address, name = Address("127.0.0.1", free_port()), "saltgate"
    route = {"match": {"prefix": "/"}, "route": {"cluster": name, "timeout": "0s"}}
    manager = {
        "@type": f"{TYPE}filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "outer",
        "use_remote_address": True,
        "route_config": {"virtual_hosts": [{"name": "llm", "domains": ["*"], "routes": [route]}]},
        "http_filters": [{"name": "router", "typed_config": {"@type": f"{TYPE}filters.http.router.v3.Router"}}],
    }
    listener = {
        "address": address.for_envoy(),
        "per_connection_buffer_limit_bytes": 32768,
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    }
    hosts = [{"lb_endpoints": [{"endpoint": {"address": inner.for_envoy()}}]}]
    cluster = {"name": name, "load_assignment": {"cluster_name": name, "endpoints": hosts}}
    path = folder / "outer.json"
    path.write_text(json.dumps({"static_resources": {"listeners": [listener], "clusters": [cluster]}}))
    envoy = Child("outer", [find_envoy(), "-c", path, "--disable-hot-restart"], os.environ, folder / "outer.log")
    try:
        envoy.wait_until(address.accepts)
        yield f"http://{address}"
    finally:
        envoy.stop()


def test_behind_another_gateway_a_long_stream_a_large_body_and_the_clients_address_arrive(own):
    own.engine = own.start_recorder()
    start_up(own, tls=False, upstreams=[f"http://{own.engine.address}"])
    url = own.enter_context(outer_gateway(own.logs, Address.parse(own.url.removeprefix("http://"))))
    own.client = own.enter_context(plain_client(url, transport=httpx.HTTPTransport(local_address="127.0.0.7")))

    with own.client.stream("POST", "/v1/completions", json={}, headers=bearer("acme") | {"x-hold": "1"}) as stream:
        began, pieces = time.monotonic(), stream.iter_raw()
        assert next(pieces) == b"first\n"
        own.engine.take()

        seen = own.passed(body={"prompt": "x" * 20_000_000})
        assert (len(seen.json["prompt"]), seen.salt) == (20_000_000, salt_of("v1|prod|tenant|acme"))
        assert own.line_of(own.post(headers={"x-forwarded-for": "203.0.113.9"}))["client"] == "127.0.0.7"

        eventually(lambda: time.monotonic() > began + 16)  # past Envoy's default timeout for a route
        own.engine.release.set()
        assert b"".join(pieces) == b"last\n"
    assert own.line_of(stream)["status"] == 200
