"""Envoy's check of vLLM keeps a busy replica, and leaves a dead one."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from aiohttp import web

from extproc.common.address import Address
from extproc.local.child import free_port
from extproc.local.gateway import find_envoy
from tests.common import ROOT, eventually
from tests.configs import EnvoyConfig
from tests.servers import serving

KEYS = [(f"the-key{end}", "Bearer the-key") for end in ("", "\n", "\r\n")] + [(None, "Bearer")]


def healthz(site):
    return site.client.get("/healthz").status_code


def checks(site, outcome):
    name = f"cluster.vllm.health_check.{outcome}"
    return site.stats(f"{name}$")[name]


def checking(**timing):
    config = EnvoyConfig()
    config.cluster("vllm")["health_checks"][0].update(timing)
    return config


def two_replicas(site, config):
    """Envoy has sent them requests, after which it times its checks differently."""
    engines = [site.start_recorder() for _ in range(2)]
    site.open(config, [f"http://{engine.address}" for engine in engines])
    assert reached(site, engines) == [True, True]
    return engines


def reached(site, engines):
    """Whether each gets any of forty conversations."""
    assert {site.post(body={"prompt_cache_key": os.urandom(8).hex()}).status_code for _ in range(40)} == {200}
    return [bool(engine.take()) for engine in engines]


def test_replicas_whose_generations_wait_in_a_queue_stay_in(own_envoy):
    site = own_envoy
    engines = two_replicas(site, checking(interval="0.05s"))
    for engine in engines:
        engine.is_queueing = True
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(site.post, client=site.new_client())
        try:
            before = checks(site, "success")
            eventually(lambda: checks(site, "success") > before + 40)
            assert (waiting.done(), healthz(site), checks(site, "failure")) == (False, 200, 0)
        finally:
            for engine in engines:
                engine.is_queueing = False
    assert waiting.result().status_code == 200


def test_a_replica_that_is_silent_for_twelve_seconds_stays_in(own_envoy):
    site = own_envoy.open()
    site.passed()
    site.engine.is_silent = True
    eventually(lambda: checks(site, "failure") >= 3, seconds=60)
    assert (site.healthy(), healthz(site)) == (True, 200)


def test_a_replica_that_hangs_is_left_until_it_recovers(own_envoy):
    site = own_envoy
    engines = two_replicas(site, checking(timeout="0.3s"))
    engines[0].is_silent = True
    eventually(lambda: site.stats("vllm.membership_healthy")["cluster.vllm.membership_healthy"] == 1)
    eventually(lambda: reached(site, engines) == [False, True])
    engines[0].is_silent = False
    eventually(lambda: reached(site, engines) == [True, True])


@pytest.mark.parametrize("death", ["its engine dies", "its key changes", "its process ends"])
def test_a_dead_server_that_only_embeds_turns_healthz_to_503(own_envoy, death):
    status = 200

    async def answer(_request):
        return web.Response(status=status)

    app = web.Application()
    app.add_routes([web.get("/health", answer), web.post("/v1/embeddings", answer)])
    with ExitStack() as process:
        port = process.enter_context(serving(app))
        site = own_envoy.open(upstream=[f"http://{host}:{port}" for host in ("127.0.0.1", "localhost")])
        assert (healthz(site), site.post("/v1/embeddings", {"input": "x"}).status_code) == (200, 200)
        if death == "its process ends":
            process.close()
        else:
            status = {"its engine dies": 503, "its key changes": 401}[death]
        eventually(lambda: healthz(site) == 503)


@pytest.mark.parametrize(("key", "sent"), KEYS)
def test_up_gives_envoy_the_key_as_the_sidecar_reads_it(own_envoy, monkeypatch, key, sent):
    if key:
        monkeypatch.setenv("VLLM_API_KEY", key)
    site = own_envoy.open()
    assert (site.engine.checked_with, healthz(site)) == ({("GET", "/health", sent)}, 200)


@pytest.mark.parametrize(("key", "sent"), KEYS)
def test_the_script_of_compose_and_the_chart_does_too(own, tmp_path, key, sent):
    engine, config, admin = own.start_recorder(), EnvoyConfig(), free_port()
    config.point("vllm", [engine.address])
    config.bootstrap["admin"]["address"] = Address("127.0.0.1", admin).for_envoy()
    config.bootstrap["static_resources"] = {"clusters": [config.cluster("vllm")]}
    (tmp_path / "envoy.yaml").write_bytes(config.dump())
    variables = {
        "PATH": f"{Path(find_envoy()).parent}:{os.environ['PATH']}",
        "ENVOY_CONFIG": str(tmp_path / "envoy.yaml"),
        "ADMIN_PORT": str(admin),
    }
    if key:
        variables["VLLM_API_KEY"] = key
    own.callback(own.start("envoy", ("bash", ROOT / "envoy/run-envoy.sh"), variables).kill)  # with its Envoy
    assert eventually(lambda: engine.checked_with) == {("GET", "/health", sent)}
