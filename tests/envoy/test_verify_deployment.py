"""One run of `saltgate verify` covers every model, and its verdict names what it didn't see."""

import re
import socket
from functools import partial

import pytest
from aiohttp import web

from extproc.common.upstream import Upstream
from extproc.local.child import free_port
from tests.envoy.audited import (
    MESSAGES,
    SMALL,
    Faulty,
    app_of,
    assert_the_estimate_is_near,
    modelled_time,  # noqa: F401
    plain,
    row,
)
from tests.envoy.test_examples import example
from tests.people import TENANTS
from tests.servers import serving
from tests.verify import invoke, named, verify

SMALL_MODEL, LARGE_MODEL = "small", "large"


def two_models(site, leaky=None):
    """Three replicas of one model, which also has an adapter, and two of another."""
    site.state.tenants.write_text(re.sub(r"(  (acme|globex):\n)", r"\1    audit: true\n", TENANTS))
    engines = [Faulty(model=SMALL_MODEL, adapters=("theirs",)) for _ in range(3)]
    engines += [Faulty(lambda job, number=number: number == leaky, model=LARGE_MODEL) for number in (3, 4)]
    upstreams = [
        Upstream.parse(f"http://127.0.0.1:{site.enter_context(serving(app_of(engine)))}") for engine in engines
    ]
    addresses = [upstream.address for upstream in upstreams]
    config = example("two-models")
    config.fix_replicas("vllm", addresses[:3])
    config.fix_replicas("vllm-large", addresses[3:])
    config.set_upstream = lambda *_: None
    site.start_sidecar(upstreams=[upstreams[0], upstreams[3]])
    site.open(config)
    assert site.healthy()
    return partial(verify, site.url, "--ca", site.state.ca, *SMALL, *MESSAGES), list(map(str, addresses))


def test_one_run_covers_each_base_model_and_its_replicas(own):
    run, addresses = two_models(own)
    result = run("--replicas", 5)
    assert (result["verdict"], set(result["models"])) == ("isolated", {SMALL_MODEL, LARGE_MODEL})
    probed = {(check["model"], check["replica"]) for check in result["cache"] if "a prompt of" in check["name"]}
    assert probed == set(zip([SMALL_MODEL] * 3 + [LARGE_MODEL] * 2, addresses, strict=True))
    assert (
        result["gaps"][0]
        == f"Direct access to vLLM was not tested. Try {', '.join(sorted(addresses))} with --must-be-closed."
    )
    assert_the_estimate_is_near(result)

    result = run("--model", LARGE_MODEL, "--replicas", 2, "--must-be-closed", f"127.0.0.1:{free_port()}")
    assert result["gaps"][:-1] == [
        f"Direct access to these replicas was not tested: {', '.join(sorted(addresses[3:]))}.",
        f"These models were not tested: {SMALL_MODEL}.",
        "Only these endpoints were tested: messages.",
    ]


def test_a_leak_on_one_replica_of_the_second_model(own):
    run, addresses = two_models(own, leaky=4)
    result = run("--replicas", 5)
    assert {(check["model"], check["replica"]) for check in result["cache"] if check["verdict"] == "leak"} == {
        (LARGE_MODEL, addresses[4])
    }


def test_the_verdicts_own_line_says_that_direct_access_was_not_tested(own):
    run = partial(plain(own, Faulty()), *MESSAGES, run=invoke)
    assert re.match("Verdict: isolated.* Direct access to vLLM was not tested", run().stdout.splitlines()[-1])
    assert "Direct access" not in run("--must-be-closed", f"127.0.0.1:{free_port()}").stdout


@pytest.mark.parametrize(
    ("status", "page", "metrics", "verdict"),
    [
        (200, "<html>", None, "isolated"),
        (200, "<html>", "hits 7", "leak"),
        (200, "", None, "leak"),  # as vLLM answers on some of those routes
        (503, "", None, "inconclusive"),
    ],
)
def test_a_website_that_has_every_other_path_of_the_host(own, status, page, metrics, verdict):
    @web.middleware
    async def website(request, handler):
        if metrics and request.path == "/metrics":
            return web.Response(text=metrics)
        return await handler(request) if request.path.startswith("/v1/") else web.Response(status=status, text=page)

    result = plain(own, Faulty(), website)(*MESSAGES)
    assert row(result, "unsafe endpoints")["verdict"] == result["verdict"] == verdict
    assert ("/metrics" in row(result, "unsafe endpoints")["detail"]) == (verdict != "isolated")


@pytest.mark.parametrize(("guarded", "verdict"), [("/", "isolated"), ("/v1/", "leak"), ("/nothing", "leak")])
def test_a_port_is_closed_only_if_every_route_wants_a_key(own, guarded, verdict):
    @web.middleware
    async def guard(request, handler):
        return web.Response(status=401) if request.path.startswith(guarded) else await handler(request)

    address = f"127.0.0.1:{own.enter_context(serving(app_of(Faulty(), guard)))}"
    result = plain(own, Faulty())(*MESSAGES, "--must-be-closed", address)
    assert row(result, address)["verdict"] == result["verdict"] == verdict
    assert ("/invocations" in row(result, address)["detail"]) == (verdict == "leak")


def test_a_port_that_takes_connections_and_speaks_no_http_is_open(own, monkeypatch):
    monkeypatch.setattr("extproc.verify.exposure._SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as events:
        result = plain(own, Faulty())(*MESSAGES, "--must-be-closed", address := f"127.0.0.1:{events.getsockname()[1]}")
    assert named(result, "leak", "exposure") == [f"{address} is closed"]
