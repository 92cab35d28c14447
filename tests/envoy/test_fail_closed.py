"""Each way in which ext_proc fails open. Where a gate is the guard, the test also shows the leak without it."""

import signal
from pathlib import Path

import httpx
import pytest

from extproc.local.child import free_port
from tests.common import eventually
from tests.envoy import raw
from tests.envoy.mistakes import (
    body_mode,
    disabled_on_route,
    edited,
    failure_mode_allow,
    headers_skipped,
    impatient,
    no_cluster_gate,
    no_listener_gate,
    observability_mode,
    route_mode_without_body,
    second_listener,
    setting,
    upgrade_with_own_filters,
)

FAULTY = Path(__file__).with_name("faulty_sidecar.py")
FORGED = {"prompt": "x", "cache_salt": "mine"}
GATES = {
    "both gates": (),
    "the listener's gate alone": (no_cluster_gate,),
    "the cluster's gate alone": (no_listener_gate,),
    "no gate": (no_listener_gate, no_cluster_gate),
}
each_set_of_gates = pytest.mark.parametrize("gates", GATES)


def start_faulty(site, fault):
    site.start_sidecar(program=[FAULTY], env={"FAULT": fault})


def assert_only_a_gate_stops_it(site, gates):
    if gates == "no gate":
        assert site.passed(body=FORGED).json == FORGED
    else:
        response = site.refused(body=FORGED)
        assert (response.status_code, response.json()["error"]["code"]) == (403, "not_admitted")


@each_set_of_gates
@pytest.mark.parametrize("fault", ["ends_at_once", "ends_before_the_body_reply"])
def test_a_handler_that_returns_early(own, fault, gates):
    start_faulty(own, fault)
    assert_only_a_gate_stops_it(own.open(edited(*GATES[gates])), gates)


@each_set_of_gates
@pytest.mark.parametrize("mistake", [observability_mode, disabled_on_route])
def test_envoy_does_not_wait_for_the_sidecar(own_envoy, mistake, gates):
    assert_only_a_gate_stops_it(own_envoy.open(edited(mistake, *GATES[gates])), gates)


@each_set_of_gates
def test_failure_mode_allow_with_a_failing_sidecar(own, gates):
    start_faulty(own, "breaks_the_call")
    assert_only_a_gate_stops_it(own.open(edited(failure_mode_allow, impatient, *GATES[gates])), gates)


@pytest.mark.parametrize(
    "mistake",
    [*map(body_mode, ["NONE", "STREAMED", "BUFFERED_PARTIAL"]), route_mode_without_body],
    ids=["NONE", "STREAMED", "BUFFERED_PARTIAL", "a route's mode without the body"],
)
def test_the_sidecar_refuses_any_other_mode(own_envoy, mistake):
    response = own_envoy.open(edited(mistake)).refused(body=FORGED)
    assert response.status_code == 500
    assert "BUFFERED" in response.json()["error"]["message"]


def test_skipped_headers(own_envoy):
    assert own_envoy.open(edited(headers_skipped)).refused(body=FORGED).status_code in (403, 500)


def test_a_content_length_of_zero(site):
    assert site.refused(body=b"").status_code == 400
    assert site.refused(body=b"", client=site.new_client(http2=True)).status_code == 400
    assert site.refused(body=iter([])).status_code == 400


@each_set_of_gates
def test_http2_trailers_without_data(own_envoy, gates):
    site = own_envoy.open(edited(*GATES[gates]))
    status = raw.http2_with_trailers(site, b"")
    assert (status, len(site.engine.take())) == ((200, 1) if gates == "no gate" else (403, 0))


@pytest.mark.parametrize("gates", ["both gates", "the listener's gate alone"])
def test_only_the_clusters_gate_stops_an_upgrade_with_its_own_filters(own_envoy, gates):
    site = own_envoy.open(edited(upgrade_with_own_filters, *GATES[gates]))
    response = raw.http1(site, "GET", "/v1/realtime", {"connection": "upgrade", "upgrade": "websocket"})
    assert len(site.engine.take()) == (0 if gates == "both gates" else 1)
    assert (response.status == 403) == (gates == "both gates")


@pytest.mark.parametrize("gates", ["both gates", "the listener's gate alone"])
def test_only_the_clusters_gate_stops_another_listener(own_envoy, gates):
    port = free_port()
    site = own_envoy.open(edited(second_listener(port), *GATES[gates]))
    status = httpx.post(f"http://127.0.0.1:{port}/v1/completions", json=FORGED, trust_env=False).status_code
    assert (status, len(site.engine.take())) == ((403, 0) if gates == "both gates" else (200, 1))


def test_a_percent_sign_in_a_setting(own_envoy):
    """Envoy 1.40 fails the call. Envoy 1.36 skips the sidecar, and the gate refuses."""
    assert own_envoy.open(edited(setting("saltgate-deployment", "100%"))).refused().status_code in (403, 500, 503)


def test_a_sidecar_that_is_down(own):
    own.open(edited(impatient))
    assert own.client.get("/healthz").status_code == 200
    own.sidecar.stop(signal.SIGKILL)
    response = own.refused()
    assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
    assert own.refused("/v1/messages").json()["type"] == "error"
    eventually(lambda: own.client.get("/healthz").status_code == 503)


@pytest.mark.parametrize(("fault", "status"), [("hangs", 504), ("breaks_the_call", 503), ("quotes_the_body", 500)])
def test_a_sidecar_that_hangs_or_raises(own, fault, status):
    start_faulty(own, fault)
    response = own.open(edited(impatient)).refused(body={"prompt": "a private matter"})
    assert (response.status_code, response.json()["error"]["type"]) == (status, "server_error")
    eventually(lambda: own.events("envoy"))
    assert "private" not in response.text + own.log("sidecar") + own.log("envoy")


def test_healthz_follows_the_engine(own_envoy):
    site = own_envoy.open()
    for healthy, status in ((True, 200), (False, 503), (True, 200)):
        site.engine.healthy = healthy
        eventually(lambda status=status: site.client.get("/healthz").status_code == status)
    assert site.engine.take() == []
