"""Replicas, workers and restarts."""

import signal

import psutil
import pytest

from extproc.tenants import keys
from tests.common import eventually, has_ended, salt_of
from tests.envoy.load import steady_load
from tests.envoy.test_fail_closed import FAULTY
from tests.envoy.test_metrics import scrape, start
from tests.people import HASHES, bearer


def calls_by_host(site):
    hosts = site.admin.get("/clusters").text.splitlines()
    return [
        int(line.rpartition("::")[2]) for line in hosts if line.startswith("saltgate::/") and "::rq_total::" in line
    ]


@pytest.mark.load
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


def children(pid):
    return [each for each in psutil.Process(pid).children() if "spawn_main" in str(each.cmdline())]


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_a_worker_is_replaced_with_the_last_good_file(own, signum):
    admin = start(own)
    own.open()
    keys.revoke(own.state.tenants, HASHES["globex"])
    eventually(lambda: "tenants_reloaded" in own.log("sidecar"))
    own.state.tenants.write_text("a typo")
    (worker,) = children(own.sidecar.process.pid)
    worker.send_signal(signum)
    eventually(lambda: admin.head("/healthz").status_code == 503)
    eventually(lambda: admin.get("/healthz").is_success and own.healthy())

    assert (own.sidecar.running, worker.is_running()) == (True, False)
    assert own.passed(who="nurse").salt == salt_of("v1|prod|user@1|clinic/nurse")
    assert own.refused(who="globex").status_code == 401
    assert scrape(admin, "workers_replaced_total") == {(): 1}


def test_workers_and_helpers_end_when_the_sidecar_is_killed(own):
    own.open().passed(body={"prompt": "x\n" * 700_000})
    (worker,) = children(own.sidecar.process.pid)
    (helper,) = children(worker.pid)
    own.sidecar.stop(signal.SIGKILL)
    eventually(lambda: has_ended(worker) and has_ended(helper))


def test_a_background_task_that_dies_ends_its_process(own):
    own.start_sidecar(program=[FAULTY], env={"FAULT": "breaks_on_reload"})
    own.state.tenants.write_text("version: 1\ntenants:\n")
    assert own.sidecar.process.wait(30) == 1
    eventually(lambda: not own.sidecar_addresses[0].accepts())


def test_a_worker_whose_supervisor_hangs_stops_serving_and_goes_on_with_the_current_file(own):
    own.open()
    own.sidecar.process.send_signal(signal.SIGSTOP)
    try:
        keys.revoke(own.state.tenants, HASHES["globex"])
        eventually(lambda: own.post(who="globex").status_code == 503, seconds=30)
        assert own.post().json()["error"]["code"] == "out_of_date"
        eventually(lambda: own.client.get("/readyz").status_code == 503)
        own.engine.take()
    finally:
        own.sidecar.process.send_signal(signal.SIGCONT)
    eventually(lambda: own.refused(who="globex").status_code == 401)
    eventually(lambda: own.client.get("/readyz").status_code == 200)


def test_metrics_take_no_files_and_outlive_a_worker(own):
    admin = start(own)
    own.open().passed()
    before = scrape(admin, "requests_total")
    (worker,) = children(own.sidecar.process.pid)
    for process in (worker, worker.parent()):
        files = [file.path for file in (*process.memory_maps(), *process.open_files())]
        assert [path for path in files if path.startswith("/dev/shm") or path.endswith(".db")] == []
    worker.kill()
    eventually(lambda: scrape(admin, "workers_replaced_total") == {(): 1})
    assert scrape(admin, "requests_total") == before != {}
