"""docker-compose.yml itself, built and started. The tests share one deployment, and each leaves it running."""

import json
import os
import ssl
import subprocess
import time
from contextlib import suppress

import httpx
import pytest

from extproc.local.child import free_port
from tests.common import ROOT, eventually, saltgate
from tests.verify import verify
from tests.vllm.engine import recommended

PROJECT = f"saltgate-test-{os.getpid()}"
PORT = free_port()
URL = f"https://127.0.0.1:{PORT}"
ENV = os.environ | {
    "HTTPS_PORT": f"127.0.0.1:{PORT}",
    "COMPOSE_PROJECT_NAME": PROJECT,
    "SALTGATE_IMAGE": f"{PROJECT}-sidecar",
    "STAND_IN_IMAGE": f"{PROJECT}-stand-in",
}


def docker(*words):
    result = subprocess.run(["docker", *map(str, words)], cwd=ROOT, env=ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.strip()


def inspect(service):
    return json.loads(docker("inspect", docker("compose", "ps", "--quiet", service)))[0]


class Deployment:
    def __init__(self, folder):
        self.ca = folder / "ca.pem"
        docker("compose", "up", "--detach", "--wait")
        docker("compose", "cp", "sidecar:/var/lib/saltgate/ca.pem", folder)
        self.keys = {"a": self.read("tenant-a.key"), "b": self.read("tenant-b.key")}
        self.client = httpx.Client(
            base_url=URL, verify=ssl.create_default_context(cafile=self.ca), trust_env=False, timeout=30
        )
        self.wait_for(200)

    def read(self, name):
        return docker("compose", "exec", "-T", "sidecar", "cat", f"/var/lib/saltgate/{name}")

    def wait_for(self, status):
        def answers():
            with suppress(httpx.TransportError):
                return self.client.get("/healthz").status_code == status

        eventually(answers, seconds=90)

    def headers(self, who):
        return {"authorization": f"Bearer {self.keys[who]}"}

    def cached(self, who, prompt):
        response = self.client.post("/v1/completions", json={"prompt": prompt}, headers=self.headers(who))
        return response.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    try:
        yield Deployment(tmp_path_factory.mktemp("compose"))
    finally:
        print(docker("compose", "logs", "--tail", "30"))
        docker("compose", "down", "--volumes")
        subprocess.run(["docker", "rmi", ENV["SALTGATE_IMAGE"], ENV["STAND_IN_IMAGE"]], capture_output=True)


def test_verify_says_isolated_before_and_after_a_restart_of_the_engine(deployment, tmp_path):
    flags = ("--ca", deployment.ca, "--repeats", 1, "--replicas", 1)
    assert verify(URL, *flags, "--save", tmp_path / "saved", **deployment.keys)["verdict"] == "isolated"
    started = inspect("vllm")["State"]["StartedAt"]
    docker("compose", "stop", "vllm")
    deployment.wait_for(503)
    docker("compose", "start", "vllm")
    deployment.wait_for(200)
    assert inspect("vllm")["State"]["StartedAt"] != started

    result = verify(URL, *flags, "--resume", tmp_path / "saved", **deployment.keys)
    assert result["verdict"] == "isolated"
    resumed = [check for check in result["cache"] if "after the restart" in check["name"]]
    assert [(check["verdict"], check["counts"]["own"] > 380) for check in resumed] == [("isolated", True)] * 4


PROBE = """
import socket, sys
for target in sys.argv[1:]:
    host, port = target.split(":")
    probe = socket.socket()
    probe.settimeout(2)
    if probe.connect_ex((host, int(port))) == 0:
        print(target)
"""


def reachable_from(network, targets):
    run = ("run", "--rm", "--network", f"{PROJECT}_{network}", "--entrypoint", "python3", ENV["SALTGATE_IMAGE"])
    return docker(*run, "-c", PROBE, *targets).split()


def test_the_clients_network_reaches_only_envoys_tls_port(deployment):
    def address(service, network):
        return inspect(service)["NetworkSettings"]["Networks"][f"{PROJECT}_{network}"]["IPAddress"]

    tls, engine, metrics = (
        f"{address('envoy', 'clients')}:8443",
        f"{address('vllm', 'engine')}:8000",
        f"{address('sidecar', 'metrics')}:9464",
    )
    closed = [
        f"{address('sidecar', 'metrics')}:50051",
        *(f"{address('envoy', net)}:9901" for net in ("clients", "engine")),
    ]
    assert reachable_from("clients", [tls, engine, metrics, *closed]) == [tls]
    # The probe can see an open port.
    assert reachable_from("engine", [engine, metrics, *closed]) == [engine]
    assert reachable_from("metrics", [engine, metrics, *closed]) == [metrics]


def test_containers_are_confined_and_only_the_sidecar_has_the_secret(deployment):
    secret = deployment.read("secret")
    for service in ("envoy", "sidecar", "vllm"):
        details = inspect(service)
        assert docker("compose", "exec", "-T", service, "id", "-u") == "10001"
        assert details["HostConfig"]["ReadonlyRootfs"]
        assert list(details["HostConfig"]["PortBindings"] or ()) == (["8443/tcp"] if service == "envoy" else [])
        assert (f"{PROJECT}_state" in [mount.get("Name") for mount in details["Mounts"]]) == (service == "sidecar")
        assert secret not in json.dumps(details)
    assert inspect("sidecar")["State"]["Health"]["Status"] == "healthy"
    assert not any(text in docker("compose", "logs") for text in (secret, *deployment.keys.values()))


def test_a_key_can_be_added_to_the_running_sidecar(deployment):
    deployment.keys["new"] = docker("compose", "exec", "-T", "sidecar", "saltgate", "keys", "add", "newcomer")
    eventually(lambda: deployment.client.get("/v1/models", headers=deployment.headers("new")).is_success)
    del deployment.keys["new"]


def test_healthz_follows_the_sidecar(deployment):
    docker("compose", "stop", "sidecar")
    deployment.wait_for(503)
    docker("compose", "start", "sidecar")
    deployment.wait_for(200)


def test_down_lets_a_stream_finish_and_after_up_the_salts_are_the_same(deployment):
    prompt = "kept across down and up " * 20
    assert deployment.cached("a", prompt) == 0
    body = {"prompt": "x", "stream": True, "max_tokens": 300}
    with deployment.client.stream("POST", "/v1/completions", json=body, headers=deployment.headers("a")) as response:
        lines = response.iter_lines()
        next(lines)
        docker("compose", "down")
        assert "data: [DONE]" in list(lines)
    docker("compose", "up", "--detach")
    deployment.wait_for(200)
    # Only the same salt finds the blocks in the external tier.
    assert (deployment.cached("a", prompt), deployment.cached("b", prompt)) == (96, 0)


def test_scaled_replicas_are_found_by_dns_and_each_conversation_keeps_to_one(deployment):
    def homes():
        bodies = ({"prompt": f"opening {number}", "max_tokens": 1} for number in range(40))
        replies = [deployment.client.post("/v1/completions", json=b, headers=deployment.headers("a")) for b in bodies]
        return [reply.raise_for_status().headers["x-cache-replica"] for reply in replies]

    (first,) = set(homes())
    docker("compose", "up", "--detach", "--no-recreate", "--scale", "vllm=3")
    eventually(lambda: len(set(homes())) == 3, seconds=90)
    spread = homes()
    assert (homes(), first in spread) == (spread, True)

    # A replica that has left DNS gets nothing more, though it is healthy: it comes back without the service's name.
    leaving, network = docker("compose", "ps", "--quiet", "vllm").split()[-1], f"{PROJECT}_engine"
    docker("network", "disconnect", network, leaving)
    docker("network", "connect", network, leaving)
    time.sleep(5)  # a check or two would bring it back
    eventually(lambda: len(set(homes())) == 2)
    docker("compose", "up", "--detach", "--no-recreate", "--scale", "vllm=1")


def test_a_gateway_file_takes_the_place_of_the_shipped_config(deployment, tmp_path, monkeypatch):
    described = ("compose", "-f", "docker-compose.yml", "-f", "deploy/compose/described.yml")
    (folder := tmp_path / "gateway").mkdir()
    text = (ROOT / "deploy/compose/gateway/gateway.yaml").read_text()
    (folder / "gateway.yaml").write_text(text.replace("scope: tenant", "scope: request") + "sidecar: {workers: 2}\n")
    folder.chmod(0o755)
    (folder / "gateway.yaml").chmod(0o644)
    monkeypatch.setitem(ENV, "GATEWAY", str(folder))
    try:
        docker(*described, "up", "--detach")
        deployment.wait_for(200)
        for _ in range(4):
            response = deployment.client.post("/v1/completions", json={"prompt": "x"}, headers=deployment.headers("a"))
            assert (response.status_code, response.headers["x-cache-scope"]) == (200, "request")
    finally:
        docker(*described, "rm", "--stop", "--force", "render", "sidecar", "envoy")
        docker("compose", "up", "--detach")


WITH_VLLM = ("compose", "-f", "docker-compose.yml", "-f", "deploy/compose/vllm.yml")


def test_the_switch_to_vllm_keeps_the_engine_internal_and_guarded():
    vllm = json.loads(docker(*WITH_VLLM, "config", "--format", "json"))["services"]["vllm"]
    assert vllm["build"]["args"]["VLLM_IMAGE"].startswith("vllm/vllm-openai")
    assert (list(vllm["networks"]), "ports" in vllm) == (["engine"], False)
    flags, variables = recommended()  # as tests/vllm reads and runs them
    assert vllm["command"][1:] == ["--port", "8000", *flags]
    assert variables.items() <= vllm["environment"].items()
    verdict = saltgate("check", ROOT / "envoy/envoy.yaml", "--json", "--vllm-command", json.dumps(vllm["command"]))
    assert json.loads(verdict.stdout)["findings"] == []


def test_the_switch_to_vllm_makes_one_lasting_key_for_envoy_and_the_sidecar(deployment):
    def keys_in(service):
        script = "cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n' | grep '^VLLM_API_KEY=.' | sort -u"
        return docker("compose", "exec", "-T", service, "sh", "-c", script)

    try:
        docker(*WITH_VLLM, "run", "--rm", "key")
        docker(*WITH_VLLM, "up", "--detach", "--no-deps", "sidecar", "envoy")
        key = eventually(lambda: keys_in("sidecar"))
        docker(*WITH_VLLM, "run", "--rm", "key")
        assert (
            keys_in("envoy") == key == "VLLM_API_KEY=" + docker("compose", "exec", "-T", "envoy", "cat", "/key/value")
        )
        assert len(key) > 64
    finally:
        docker(*WITH_VLLM, "rm", "--stop", "--force", "sidecar", "envoy")
        docker("volume", "rm", f"{PROJECT}_key")
        docker("compose", "up", "--detach")
