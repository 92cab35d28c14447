"""Replicas, workers and restarts."""

import signal

import psutil

from tests.common import eventually, salt_of
from tests.envoy.load import steady_load
from tests.people import bearer


def calls_by_host(site):
    hosts = site.admin.get("/clusters").text.splitlines()
    return [
        int(line.rpartition("::")[2]) for line in hosts if line.startswith("saltgate::/") and "::rq_total::" in line
    ]


def test_ten_rolling_restarts_fail_no_request_and_cut_no_stream(own):
    replicas = [own.start_sidecar(), own.start_sidecar()]
    own.open()
    with own.client.stream("POST", "/v1/completions", json={}, headers=bearer("acme") | {"x-hold": "1"}) as stream:
        with steady_load(own) as statuses:
            for replica in replicas * 5:
                replica.stop(signal.SIGTERM, seconds=30)
                assert replica.process.returncode == 0
                replica.start()
                replica.wait_until(own.healthy)
        own.engine.release.set()
        assert stream.read() == b"first\nlast\n"
    print(len(statuses), "requests")
    assert set(statuses) == {200}


def test_replicas_and_workers_share_the_load_and_give_one_salt(own):
    own.start_sidecar()
    own.start_sidecar(workers=3)
    own.open()
    salts = {own.passed(who="nurse").salt for _ in range(40)}
    assert salts == {salt_of("v1|prod|user@1|clinic/nurse")}
    assert calls_by_host(own) == [10] * 4
    own.sidecar.stop(signal.SIGTERM, seconds=30)
    assert own.sidecar.process.returncode == 0


def test_the_sidecar_stops_when_a_worker_dies_and_workers_stop_when_it_dies(own):
    sidecar = own.start_sidecar(workers=2)
    (worker,) = [each for each in psutil.Process(sidecar.process.pid).children() if "spawn_main" in str(each.cmdline())]
    worker.kill()
    assert sidecar.process.wait(30) == 1

    sidecar.start()
    eventually(own.sidecar_addresses[1].accepts)
    sidecar.stop(signal.SIGKILL)
    eventually(lambda: not own.sidecar_addresses[1].accepts())
