"""`saltgate up`, as a user runs it."""

import os
import re
import shutil
import signal
import socket
import ssl
import stat
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from aiohttp import web

from extproc.common.address import Address
from extproc.local import certs
from extproc.local.child import Child, free_port
from extproc.local.standin.engine import Engine
from extproc.local.standin.server import make_app
from tests.common import ROOT, SALTGATE, SECRET, eventually, has_ended, salt_of, saltgate
from tests.envoy.load import steady_load
from tests.envoy.test_usage import OLDEST
from tests.people import KEYS
from tests.servers import Recorder, serving


@contextmanager
def running(state, *flags, command=SALTGATE, env=None, ready="is serving"):
    port = free_port()
    log = state.parent / f"up-{port}.log"
    up = Child("up", [*command, "up", "--state", state, "--port", port, *flags], os.environ | (env or {}), log)
    try:
        up.wait_until(lambda: ready in log.read_text())
        up.url = f"https://localhost:{port}"
        yield up
    finally:
        up.stop(seconds=20)


@pytest.fixture
def state(tmp_path):
    return tmp_path / "a state folder"


@pytest.fixture
def engine():
    recorder = Recorder()
    with serving(recorder.app) as port:
        recorder.url = f"http://127.0.0.1:{port}"
        yield recorder


def add_key(state):
    return saltgate("keys", "add", "acme", "--tenants", state / "tenants.yaml").stdout.strip()


def post(up, ca, key, path="/v1/completions"):
    verify = ssl.create_default_context(cafile=ca)
    verify.verify_flags |= ssl.VERIFY_X509_STRICT
    headers = {"authorization": f"Bearer {key}"}
    return httpx.post(up.url + path, json={"prompt": "x"}, headers=headers, verify=verify, trust_env=False)


def test_the_demo_shows_miss_hit_miss_and_its_curl_line_works(state):
    with running(state, "--demo", ready="curl ") as up:
        output = up.log.read_text()
        rows = re.findall(r"^ +(tenant-.) +(\d+) of \d+ +\d+ ms", output, re.MULTILINE)
        assert [(who, int(cached) > 0) for who, cached in rows] == [
            ("tenant-a", False),
            ("tenant-a", True),
            ("tenant-b", False),
        ]
        curl = subprocess.run(re.search("curl .*", output)[0], shell=True, capture_output=True, text=True)
        assert "This is the stand-in engine" in curl.stdout
    assert (state / "tenant-a.key").read_text().strip() not in output
    assert stat.S_IMODE(state.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in state.iterdir()} == {0o600}


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_is_left_behind(state, signum):
    with running(state) as up:
        children = psutil.Process(up.process.pid).children(recursive=True)
        assert len(children) >= 3
        up.stop(signum, seconds=30)
        assert up.process.returncode == (-9 if signum == signal.SIGKILL else 0)
    eventually(lambda: all(map(has_ended, children)))


def test_two_gateways_on_one_state_folder_give_the_same_salt(state, engine):
    key = add_key(state)
    with running(state, "--upstream", engine.url) as one, running(state, "--upstream", f"{engine.url}/v1") as two:
        assert [post(up, state / "ca.pem", key).status_code for up in (one, two)] == [200, 200]
    first, second = engine.take()
    assert first.salt == second.salt
    assert len(first.salt) == 43


def test_a_state_folder_of_format_1_opens_unchanged(state, engine):
    shutil.copytree(ROOT / "tests/cases/state-v1", state)
    before = {file.name: file.read_bytes() for file in state.iterdir()}
    with running(state, "--upstream", engine.url) as up:
        assert post(up, state / "ca.pem", KEYS["nurse"]).status_code == 200
    assert engine.one().salt == salt_of("v1|prod|user@1|clinic/nurse")
    assert {name: (state / name).read_bytes() for name in before} == before


def test_flags_reach_the_listener_and_the_environments_secret_wins(state, engine):
    key = add_key(state)
    (state / "secret").write_text("ff" * 32)
    env = {"CACHE_SALT_SECRET": SECRET, "SALTGATE_DEPLOYMENT": "staging"}
    with running(state, "--upstream", engine.url, "--path-prefix", "/llm", env=env) as up:
        assert post(up, state / "ca.pem", key).status_code == 404
        assert post(up, state / "ca.pem", key, "/llm/v1/completions").status_code == 200
    seen = engine.one()
    assert (seen.path, seen.salt) == ("/v1/completions", salt_of("v1|staging|tenant|acme"))
    assert "staging" in (state / "envoy.yaml").read_text()


def assert_one_line(result, text):
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert text in result.stderr


def test_a_busy_port_is_one_line(state):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(saltgate("up", "--state", state, "--port", taken.getsockname()[1]), "already in use")


def test_the_demo_hits_on_a_fleet_from_the_variable(state):
    engines = [Engine(prefill_seconds=0) for _ in range(3)]
    with ExitStack() as stack:
        urls = [f"http://127.0.0.1:{stack.enter_context(serving(make_app(engine)))}" for engine in engines]
        with running(state, "--demo", env={"SALTGATE_UPSTREAM": " ".join(urls)}, ready="curl ") as up:
            output = up.log.read_text()
    assert [int(cached) > 0 for cached in re.findall(r"(\d+) of \d+ +\d+ ms", output)] == [False, True, False]
    assert ", ".join(urls) in output
    assert all(url.removeprefix("http://") in (state / "envoy.yaml").read_text() for url in urls)


def test_no_upstream_may_come_twice(state, engine):
    def up(*texts):
        return saltgate("up", "--state", state, "--port", free_port(), *(f"--upstream={text}" for text in texts))

    for result in (up(engine.url, f"{engine.url}/v1"), up(f"{engine.url} {engine.url.upper()}")):
        assert (result.returncode, f"names {engine.url[7:]} twice" in result.stderr) == (2, True)


def test_a_dead_upstream_is_one_line(state):
    result = saltgate("up", "--state", state, "--port", free_port(), "--upstream", f"http://127.0.0.1:{free_port()}")
    assert_one_line(result, "does not answer")


def test_own_certificates_on_both_sides(state, tmp_path):
    authority = certs.new_authority()
    pair = certs.issue(authority, ["localhost"])
    ca, both = tmp_path / "ca.pem", tmp_path / "both.pem"
    ca.write_bytes(authority.certificate_pem)
    both.write_bytes(pair.certificate_pem + pair.key_pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(both)
    key = add_key(state)
    with serving(Recorder().app, context) as port:
        upstream = ("--upstream", f"https://localhost:{port}")
        assert_one_line(saltgate("up", "--state", state, "--port", free_port(), *upstream), "--upstream-ca")
        with running(state, *upstream, "--upstream-ca", ca, "--cert", both, "--key", both) as up:
            assert post(up, ca, key).status_code == 200
    assert "match_typed_subject_alt_names" in (state / "envoy.yaml").read_text()


def test_a_certificate_that_is_overwritten_is_served_once_its_key_is_there_too(state, engine, tmp_path):
    ca, cert, key = (tmp_path / name for name in ("ca.pem", "tls.crt", "tls.key"))
    old, new = certs.new_authority(), certs.new_authority()
    first, second = (certs.issue(authority, ["localhost"]) for authority in (old, new))
    ca.write_bytes(old.certificate_pem)
    cert.write_bytes(first.certificate_pem)
    key.write_bytes(second.key_pem)
    flags = ("--upstream", engine.url, "--cert", cert, "--key", key)
    assert_one_line(saltgate("up", "--state", state, "--port", free_port(), *flags), "unencrypted key")
    key.write_bytes(first.key_pem)

    def trusted():
        try:
            return post(up, ca, "unknown").status_code == 401
        except httpx.ConnectError:
            return False

    with running(state, *flags) as up:
        cert.write_bytes(second.certificate_pem)
        time.sleep(0.3)
        assert trusted()
        key.write_bytes(second.key_pem)
        ca.write_bytes(new.certificate_pem)
        eventually(trusted)


def test_a_built_wheel_runs_up_outside_the_checkout(state, tmp_path):
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "build", "--quiet", "--out-dir", tmp_path, ROOT], check=True)  # by way of the sdist
    (wheel,) = tmp_path.glob("*.whl")
    target = tmp_path / "installed"
    subprocess.run(
        [uv, "pip", "install", "-q", "-p", sys.executable, "--no-deps", "--target", target, wheel], check=True
    )
    env = {"PYTHONPATH": str(target)}
    where = [sys.executable, "-P", "-c", "import extproc; print(extproc.__file__)"]
    assert subprocess.check_output(where, env=os.environ | env, text=True).startswith(str(target))
    with running(state, "--demo", command=[target / "bin/saltgate"], env=env, ready="curl ") as up:
        assert "tenant-b" in up.log.read_text()


def test_through_ten_kills_of_the_sidecar_every_body_has_its_salt_and_service_returns(own):
    own.engine = own.start_recorder()
    with running(own.state.folder, "--upstream", f"http://{own.engine.address}") as up:
        own.url = up.url
        own.client = own.new_client()
        with steady_load(own) as statuses:
            for _ in range(10):
                (sidecar,) = [
                    child for child in psutil.Process(up.process.pid).children() if "serve" in child.cmdline()
                ]
                sidecar.kill()
                killed = time.monotonic()
                eventually(lambda sidecar=sidecar: not sidecar.is_running())
                before = statuses.count(200)
                eventually(lambda before=before: statuses.count(200) > before + 8)
                print(f"back after {time.monotonic() - killed:.1f} s")
    assert set(statuses) <= {200, 503}


def test_sigterm_lets_a_stream_finish(own):
    engine = own.start_recorder()
    with running(own.state.folder, "--upstream", f"http://{engine.address}") as up:
        own.url = up.url
        headers = {"x-api-key": KEYS["acme"], "x-hold": "1"}
        client = own.new_client()
        with client.stream("POST", "/v1/completions", json={}, headers=headers) as response:
            up.process.terminate()
            eventually(lambda: not Address("127.0.0.1", httpx.URL(up.url).port).accepts())
            time.sleep(1)
            engine.release.set()
            assert response.read() == b"first\nlast\n"
        client.close()  # or the drain waits for this idle connection
        assert up.process.wait(30) == 0


def test_sigterm_to_every_process_at_once_drains_too(own):
    """That is how systemd stops a service. The stream's engine is the stand-in, which gets the signal as well."""
    with running(own.state.folder) as up:
        own.url = up.url
        parent = psutil.Process(up.process.pid)
        children = parent.children(recursive=True)
        body, headers = {"prompt": "x", "max_tokens": 300, "stream": True}, {"x-api-key": KEYS["acme"]}
        client = own.new_client()
        with client.stream("POST", "/v1/completions", json=body, headers=headers) as response:
            for process in (*children, parent):
                process.terminate()
            *words, _finish, done = response.read().decode().strip().split("\n\n")
            assert (len(words), done) == (300, "data: [DONE]")
        client.close()  # or the drain waits for this idle connection
        assert up.process.wait(30) == 0
    eventually(lambda: all(map(has_ended, children)))
    # A sidecar that drained by itself would refuse the last requests that Envoy still takes.
    assert not re.search("Traceback|draining|sidecar_restarted", up.log.read_text())


def test_an_envoy_that_dies_during_the_drain_is_one_line(own):
    engine = own.start_recorder()
    with running(own.state.folder, "--upstream", f"http://{engine.address}") as up:
        own.url = up.url
        (envoy,) = [child for child in psutil.Process(up.process.pid).children() if "--config-path" in child.cmdline()]
        headers = {"x-api-key": KEYS["acme"], "x-hold": "1"}
        with own.new_client().stream("POST", "/v1/completions", json={}, headers=headers):
            up.process.terminate()
            eventually(lambda: not Address("127.0.0.1", httpx.URL(up.url).port).accepts())
            envoy.kill()
            engine.release.set()
            assert up.process.wait(30) == 1
    assert "Traceback" not in up.log.read_text()
    assert "Envoy stopped answering during the drain" in up.log.read_text()


def test_usage_is_counted_or_refused_in_one_line(state):
    address = f"localhost:{free_port()}"
    flags = ("--usage", "--usage-address", address)
    if OLDEST:
        result = saltgate("up", "--state", state, "--port", free_port(), *flags)
        (line,) = result.stderr.splitlines()
        assert result.returncode != 0
        assert "--usage needs Envoy 1.40 or later" in line
        return
    with running(state, "--demo", *flags, ready="curl "):
        line = 'envoy_saltgate_replies_total{tenant="tenant-a",model="stand-in"} 2'
        eventually(lambda: line in httpx.get(f"http://{address}/stats/prometheus", trust_env=False).text)


def test_up_starts_with_a_replica_down_and_gives_health_the_key(state):
    async def keyed(request):
        await request.read()
        is_known = request.headers.get("authorization") == "Bearer the-engine-key"
        return web.json_response({"data": [{"id": "m"}]}, status=200 if is_known else 401)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", keyed)
    down = f"http://127.0.0.1:{free_port()}"
    with serving(app) as port:
        for replicas in (f"http://127.0.0.1:{port}", f"{down} http://127.0.0.1:{port}"):
            with running(state, "--upstream", replicas, env={"VLLM_API_KEY": "the-engine-key"}) as up:
                key = add_key(state)
                eventually(lambda key=key, up=up: post(up, state / "ca.pem", key).status_code == 200)
                verify = ssl.create_default_context(cafile=state / "ca.pem")
                assert httpx.get(f"{up.url}/healthz", verify=verify, trust_env=False).status_code == 200
                assert (down in up.log.read_text()) == (down in replicas)
                mistyped = {"json": {"model": "mistyped"}, "headers": {"x-api-key": key}, "verify": verify}
                assert httpx.post(f"{up.url}/v1/completions", trust_env=False, **mistyped).status_code == 404


def test_up_replaces_a_sidecar_that_hangs(state):
    with running(state) as up:
        (supervisor,) = [child for child in psutil.Process(up.process.pid).children() if "serve" in child.cmdline()]
        supervisor.suspend()
        key = add_key(state)
        eventually(lambda: time.sleep(1) or post(up, state / "ca.pem", key).status_code == 200, seconds=90)
        assert not supervisor.is_running()
