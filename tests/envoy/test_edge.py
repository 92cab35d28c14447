"""What Envoy itself does for clients: bounds on connections, dead replicas, certificates, probes and odd requests."""

import json
import socket
import ssl
import time

import pytest
from aiohttp import web

from extproc.common.address import Address
from extproc.common.files import write_atomically
from extproc.envoy.gateway import listener
from extproc.local import certs
from extproc.local.child import free_port
from tests.common import ROOT, eventually, salt_of
from tests.configs import EnvoyConfig, fit_to_envoy
from tests.envoy import raw
from tests.servers import serving

MIB = 2**20
POST = raw.HEADERS | {"content-length": 2}
LARGEST = {"prompt": "x" * (32 * MIB - 200)}


def stat(site, name):
    return sum(site.stats(f"{name}$").values())


def heap(site):
    return int(site.admin.get("/memory").json()["allocated"])


def is_oldest(site):
    return "/1.36." in site.admin.get("/server_info").json()["version"]


def monitor(config, name):
    monitors = config.bootstrap["overload_manager"]["resource_monitors"]
    return next(each["typed_config"] for each in monitors if each["name"].endswith(name))


def talkative(site):
    """An engine that answers 24 MiB under x-long."""
    long = bytes(24 * MIB)

    async def answer(request):
        await request.read()
        return web.Response(body=long if "x-long" in request.headers else b"{}")

    app = web.Application(client_max_size=2**27)
    app.router.add_route("*", "/{path:.*}", answer)
    return f"http://127.0.0.1:{site.enter_context(serving(app))}"


def stall(site, protocol, clients):
    before = stat(site, "cluster.vllm.upstream_rq_200")
    for _ in range(clients):
        site.enter_context(raw.ask_and_never_read(site, protocol, raw.HEADERS | {"x-long": "1"}))
    eventually(lambda: stat(site, "cluster.vllm.upstream_rq_200") == before + clients)


def paused_replies(site):
    """How many Envoy has stopped reading from the engine, because their clients don't read."""
    counts = site.stats("cluster.vllm.upstream_flow_control_(paused|resumed)_reading_total")
    return sum(count if "paused" in name else -count for name, count in counts.items())


@pytest.mark.load
def test_up_holds_little_of_unread_replies_if_envoy_can_and_takes_the_largest_body_anyway(own_envoy):
    config = EnvoyConfig()
    fit_to_envoy(config)
    site = own_envoy.open(config, talkative(own_envoy))
    before = heap(site)
    for protocol in ("http/1.1", "h2"):
        stall(site, protocol, 2)
    if is_oldest(site):
        eventually(lambda: heap(site) - before > 16 * MIB)
    else:
        eventually(lambda: paused_replies(site) >= 4)
        assert heap(site) - before <= 16 * MIB
    for client in (site.client, site.new_client(http2=True)):
        assert site.post(body=LARGEST, client=client).status_code == 200


@pytest.mark.load
@pytest.mark.parametrize("protocol", ["http/1.1", "h2"])
def test_short_of_memory_envoy_drops_unread_replies_and_serves_small_requests(own_envoy, protocol):
    config = EnvoyConfig()
    monitor(config, "fixed_heap")["max_heap_size_bytes"] = 100 * MIB
    site = own_envoy.open(config, talkative(own_envoy))
    stall(site, protocol, 8)

    def relieved():
        assert site.post().status_code == 200
        received = stat(site, "cluster.vllm.upstream_rq_active") == 0
        return received and heap(site) < 100 * MIB

    eventually(relieved)


def is_closed(connection):
    try:
        while connection.recv(4096):
            pass
    except (ConnectionResetError, ssl.SSLError):
        pass
    return True


@pytest.mark.load
def test_silent_connections_are_closed(own_envoy):
    config = EnvoyConfig()
    for holder, name in [
        (config.listener["filter_chains"][0], "transport_socket_connect_timeout"),
        (config.manager["common_http_protocol_options"], "idle_timeout"),
    ]:
        assert 0 < int(holder[name].removesuffix("s")) <= 120
        holder[name] = "3s"
    site = own_envoy.open(config)
    before_tls, during_tls = (socket.create_connection(("127.0.0.1", site.port), 10) for _ in range(2))
    during_tls.sendall(b"\x16\x03\x01\x02\x00\x01")
    after_tls, used = raw.connect(site), raw.connect(site)
    used.sendall(raw.head("GET", "/healthz", {}))
    for connection in (before_tls, during_tls, after_tls, used):
        with connection:
            assert is_closed(connection)


def test_connections_are_capped_and_the_admin_port_still_answers(own_envoy):
    config = EnvoyConfig()
    monitor(config, "max_connections")["max_active_downstream_connections"] = 4
    site = own_envoy.open(config)
    with pytest.raises((ConnectionError, ssl.SSLError)):
        for _ in range(5):
            site.enter_context(raw.connect(site))
    assert site.admin.get("/ready", headers={"connection": "close"}).is_success
    assert stat(site, "downstream_global_cx_overflow") == 1


@pytest.mark.parametrize("path", ["/" + "a" * 9000, "/%00" + "a" * 9000], ids=["by the sidecar", "by Envoy"])
def test_a_refusal_has_an_id_and_a_short_line_in_the_log(site, path):
    line = site.line_of(raw.http1(site, "GET", path, {}))
    assert len(line["path"]) == 256


def test_a_long_method_or_id_is_cut_short_in_the_log(site):
    raw.http1(site, "GET", "/long-id%00", {"x-request-id": "a" * 9000})
    site.new_client(http2=True).request("A" * 9000, "/long-method")
    lines = eventually(lambda: (got := [e for e in site.events("envoy") if "/long-" in str(e["path"])])[1:] and got)
    assert max(len(json.dumps(line)) for line in lines) < 500


def test_a_long_tenant_is_cut_short_in_the_log(own_envoy):
    config = EnvoyConfig()
    config.set_settings({"tenant": "header:x-tenant"})
    del config.manager["early_header_mutation_extensions"]
    site = own_envoy.open(config)
    assert len(site.line_of(site.post(who=None, headers={"x-tenant": "t" * 9000}))["tenant"]) == 256
    assert site.line_of(site.post(who=None))["tenant"] is None


def replicas(site, *addresses, config=None):
    config = config or EnvoyConfig()
    config.set_upstream = lambda _: config.fix_replicas("vllm", addresses)
    return site.open(config)


def test_two_dead_of_three_get_nothing_once_the_checks_have_seen_it(own_envoy):
    engines = [own_envoy.start_recorder() for _ in range(3)]
    config = EnvoyConfig()
    del config.ext_proc["grpc_service"]["retry_policy"]
    own_envoy.sidecar_addresses = [*own_envoy.sidecar_addresses, *(Address(f"{own_envoy.sockets}/{n}") for n in "ab")]
    engines[1].healthy = engines[2].healthy = False
    own_envoy.is_ready = lambda: own_envoy.admin_address.accepts() and own_envoy.admin.get("/ready").is_success
    site = replicas(own_envoy, *(engine.address for engine in engines), config=config)
    assert [site.post().status_code for _ in range(12)] == [200] * 12
    assert [len(engine.take()) for engine in engines] == [12, 0, 0]


@pytest.mark.parametrize("fit", [fit_to_envoy, id], ids=["up", "envoy.yaml"])
def test_a_request_that_reached_no_replica_goes_to_another(own_envoy, fit):
    config, engine = EnvoyConfig(), own_envoy.start_recorder()
    fit(config)
    del config.cluster("vllm")["health_checks"]
    site = replicas(own_envoy, *(Address("127.0.0.1", free_port()) for _ in "ab"), engine.address, config=config)
    large = {"prompt": "x" * (MIB - 200)}

    def is_retried(body):
        retries = stat(site, "cluster.vllm.upstream_rq_retry")
        assert site.post(body=body).status_code == 200
        assert engine.one().json == body | {"cache_salt": salt_of("v1|prod|tenant|acme")}
        return stat(site, "cluster.vllm.upstream_rq_retry") > retries

    to_a_dead_one = next(filter(is_retried, ({"prompt_cache_key": str(number)} for number in range(50))))
    assert is_retried(large | to_a_dead_one)
    for number in range(150):  # each name draws its own hosts for a retry
        is_retried({"prompt_cache_key": f"name {number}"})
    assert site.refused(body={"prompt": "x" * MIB} | to_a_dead_one).status_code == 503  # Envoy hasn't kept it


def test_a_request_that_may_have_reached_a_replica_is_never_sent_again(own_envoy):
    seen = []

    async def fail(request):
        if request.method == "GET":
            return web.Response()
        seen.append(request.headers["x-fault"])
        if seen[-1] == "reset":
            request.transport.abort()
        return web.Response(status=503)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", fail)
    site = own_envoy.open(upstream=f"http://127.0.0.1:{own_envoy.enter_context(serving(app))}")
    for fault in ("reset", "503"):
        response = site.post(headers={"x-fault": fault, "x-envoy-retry-on": "5xx,reset"})
        assert (response.status_code, bool(response.headers["x-request-id"])) == (503, True)
    assert seen == ["reset", "503"]


@pytest.mark.parametrize("how", ["symlink swap", "rename"])
def test_a_renewed_certificate_is_served_without_a_restart(own_envoy, tmp_path, monkeypatch, how):
    tls, source = tmp_path / "tls", tmp_path / "certificate.yaml"
    tls.mkdir()
    source.write_text((ROOT / "envoy/certificate.yaml").read_text().replace("/etc/saltgate/tls", str(tls)))

    def renew(version):
        pair = certs.issue(own_envoy.state.authority(), ["localhost"])
        folder = tls if how == "rename" else tls / f"..{version}"
        folder.mkdir(exist_ok=True)
        for name, content in {"tls.crt": pair.certificate_pem, "tls.key": pair.key_pem}.items():
            write_atomically(folder / name, content)
            if not (tls / name).exists() and not (tls / name).is_symlink():
                (tls / name).symlink_to(f"..data/{name}")
            time.sleep(0.1)  # Envoy sees the new certificate with the old key
        if folder != tls:
            (tls / "..data_tmp").symlink_to(folder.name)
            (tls / "..data_tmp").rename(tls / "..data")
        return pair.certificate.serial_number

    def served():
        with raw.connect(own_envoy) as connection:
            return int(connection.getpeercert()["serialNumber"], 16)

    config = EnvoyConfig()
    (shipped,) = config.tls["tls_certificate_sds_secret_configs"]
    assert shipped["sds_config"]["path_config_source"]["path"] == "/etc/envoy/certificate.yaml"
    listen = listener.listen
    monkeypatch.setattr(listener, "listen", lambda model, address, _: listen(model, address, source))
    first = renew(1)
    own_envoy.open(config)
    assert served() == first
    for version in (2, 3):
        serial = renew(version)
        eventually(lambda serial=serial: served() == serial)


def test_readyz_follows_the_sidecar_alone(own):
    site = own.open()
    site.engine.healthy = False
    eventually(lambda: site.client.head("/healthz").status_code == 503)
    assert site.client.get("/readyz").status_code == 200
    site.sidecar.stop()
    eventually(lambda: site.client.get("/readyz").status_code == 503)


def test_probes_are_answered_and_not_logged(site):
    ids = set()
    for method in ("GET", "HEAD"):
        for path in ("/healthz", "/readyz", "/healthz?a=b", "/readyz?a=b"):
            response = site.client.request(method, path)
            assert response.status_code == 200
            ids.add(response.headers["x-request-id"])
    site.line_of(site.client.get("/healthzz"))
    assert not ids & {line.get("request_id") for name in ("envoy", "sidecar") for line in site.events(name)}


@pytest.mark.parametrize("host", [b"", b"host: localhost\r\n"])
def test_http_1_0_is_served(site, host):
    request = raw.head("POST", "/v1/completions", POST).replace(b"1.1\r\nhost: localhost\r\n", b"1.0\r\n" + host)
    with raw.connect(site) as connection:
        connection.sendall(request + b"{}")
        assert json.loads(raw.read_response(connection).content) == {"ok": True}
    assert site.engine.one().salt == salt_of("v1|prod|tenant|acme")


def test_a_reply_has_the_id_that_the_engine_got_and_no_clock(site):
    response = site.post(headers={"x-request-id": "mine"})
    assert response.headers["x-request-id"] == site.engine.one().headers["x-request-id"] != "mine"
    assert "x-envoy-upstream-service-time" not in response.headers


@pytest.mark.parametrize("offer", ["TLS/1.2", "h2c", "webtransport", "TLS/1.3, other"])
def test_an_offer_of_an_upgrade_is_ignored(site, offer):
    headers = POST | {"connection": "Upgrade", "upgrade": offer}
    assert raw.http1(site, "POST", "/v1/completions", headers, b"{}").status == 200
    seen = site.engine.one()
    assert (seen.salt, "upgrade" in seen.headers) == (salt_of("v1|prod|tenant|acme"), False)


@pytest.mark.parametrize("offer", ["websocket", "WebSocket", "h2c, websocket"])
def test_a_websocket_is_a_426_in_json(site, offer):
    headers = raw.HEADERS | {"connection": "Upgrade", "upgrade": offer}
    response = raw.http1(site, "GET", "/v1/responses", headers)
    assert (response.status, json.loads(response.content)["error"]["code"]) == (426, "upgrade_unsupported")
    assert site.line_of(response)["status"] == 426
    assert json.loads(raw.http1(site, "GET", "/v1/messages", headers).content)["type"] == "error"
    assert site.engine.take() == []


def test_many_or_long_headers_are_served_or_get_a_431_in_json(site):
    many = [{f"x-{n}": "1" for n in range(count)} for count in range(85, 102)]
    long = [{f"x-{n}": "a" * size for n in range(10)} for size in range(6090, 6144, 2)]
    for extras in (many, long):
        responses = [raw.http1(site, "POST", "/v1/completions", POST | extra, b"{}") for extra in extras]
        assert {response.status for response in responses} == {200, 431}
        for response in responses:
            assert response.headers["x-request-id"]
            assert ("error" in json.loads(response.content)) == (response.status == 431)
