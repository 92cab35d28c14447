"""The chart on real pods, installed as the docs and its notes print it. The tests share one deployment, in order."""

import json
import os
import re
import secrets
import socket
import ssl
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from cryptography import x509

from extproc import __version__
from extproc.isolation.identity import key_hash
from tests.common import ROOT, eventually

NAMESPACE = f"saltgate-test-{secrets.token_hex(3)}"
CONTEXT = os.environ.get("KUBE_CONTEXT")
IMAGE = os.environ.get("TEST_IMAGE") or pytest.fail("Run `make test-kubernetes`.", pytrace=False)
STREAM_WORDS = 300  # six seconds


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        (folder / "deploy").symlink_to(ROOT / "deploy")

    def run(self, script, **variables):
        """In a shell, whose kubectl and helm use the named cluster."""
        if CONTEXT:
            script = re.sub(r"\bhelm ", 'helm --kube-context "$KUBE_CONTEXT" ', script)
            script = re.sub(r"\bkubectl ", 'kubectl --context "$KUBE_CONTEXT" ', script)
        command, env = ["bash", "-eo", "pipefail", "-c", script], os.environ | variables
        result = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    def kubectl(self, words):
        return self.run(f"kubectl -n {NAMESPACE} {words}").strip()

    def install(self):
        self.run(f"kubectl create namespace {NAMESPACE}")
        self.run(f"kubectl label namespace {NAMESPACE} pod-security.kubernetes.io/enforce=restricted")
        engines = (Path(__file__).parent / "engines.yaml").read_text().replace("IMAGE", f"{IMAGE}:{__version__}")
        self.run(f'kubectl -n {NAMESPACE} apply -f - <<<"$ENGINES"', ENGINES=engines)
        self.node = self.kubectl("get nodes -o jsonpath='{.items[0].status.addresses[0].address}'")

        (printed,) = re.findall(r"```sh\n(helm install.*?)\n```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
        self.helm = printed.replace("-n llm", f"-n {NAMESPACE}").replace("registry.example.com/saltgate", IMAGE)
        # The tests reach the Service by a node's port, and a rollout's third pod must fit on two cores.
        self.helm += " --set service.type=NodePort,sidecar.resources.requests.cpu=50m,envoy.resources.requests.cpu=50m"
        notes = self.run(self.helm).partition("NOTES:")[2]
        self.make_files, self.add_key, self.verify = re.findall(r"(?:\n    .*)+", notes)
        self.make_files = self.make_files.replace("--name", f"--name {self.node} --name")
        self.run(self.make_files)
        self.key = self.run(self.add_key).split()[0]
        self.settle()
        self.port = int(self.kubectl("get service saltgate -o jsonpath='{.spec.ports[0].nodePort}'"))
        self.url, self.tls = (
            f"https://{self.node}:{self.port}",
            ssl.create_default_context(cafile=self.folder / ".saltgate/ca.pem"),
        )
        eventually(lambda: self.replicas_seen() == 2, seconds=120)

    def settle(self):
        """Until every pod is ready, and none is on its way out."""
        for name in ("engines", "saltgate"):
            self.kubectl(f"rollout status deployment/{name} --timeout 300s")
        eventually(lambda: "Terminating" not in self.kubectl("get pods") or threading.Event().wait(2), seconds=180)

    def client(self, key=None):
        headers = {"authorization": f"Bearer {key or self.key}"}
        return httpx.Client(base_url=self.url, verify=self.tls, headers=headers, timeout=60, trust_env=False)

    def statuses(self, key):
        """Of new connections, which reach both pods."""
        return {self.ask(key).status_code for _ in range(12)}

    def ask(self, key):
        with self.client(key) as client:
            return client.post("/v1/completions", json={"prompt": secrets.token_hex(8), "max_tokens": 1})

    def replicas_seen(self):
        auditor = (self.folder / ".saltgate/tenant-a.key").read_text().strip()
        with suppress(httpx.TransportError):
            replies = [self.ask(auditor) for _ in range(30)]
            return all(reply.is_success for reply in replies) and len({r.headers["x-cache-replica"] for r in replies})

    def restarts(self):
        pods = json.loads(self.kubectl("get pods -l app.kubernetes.io/name=saltgate -o json"))["items"]
        containers = [
            (pod, pod["status"]["initContainerStatuses"] + pod["status"]["containerStatuses"]) for pod in pods
        ]
        return {pod["metadata"]["name"]: sum(each["restartCount"] for each in own) for pod, own in containers}

    @contextmanager
    def loaded(self):
        """Four clients send requests and four read streams, on connections that they keep. None may fail."""
        stop, outcomes = threading.Event(), Counter()

        def send(is_stream):
            with self.client() as client:
                while not stop.wait(0.15):
                    body = {
                        "prompt": secrets.token_hex(8),
                        "stream": is_stream,
                        "max_tokens": STREAM_WORDS if is_stream else 1,
                    }
                    try:
                        reply = client.post("/v1/completions", json=body)
                        is_whole = reply.is_success and (not is_stream or reply.text.endswith("data: [DONE]\n\n"))
                        outcomes[("streams" if is_stream else "requests") if is_whole else reply.text[-200:]] += 1
                    except httpx.TransportError as error:
                        outcomes[repr(error)] += 1

        with ThreadPoolExecutor(8) as pool:
            senders = [pool.submit(send, is_stream) for is_stream in (False, True) * 4]
            try:
                eventually(lambda: outcomes["requests"] > 20)
                yield
            finally:
                stop.set()
        for sender in senders:
            sender.result()
        print(f"\n  {dict(outcomes)}")
        assert set(outcomes) == {"requests", "streams"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("pods"))
    try:
        cluster.install()
        yield cluster
    finally:
        print(cluster.kubectl("get pods"), cluster.kubectl("get events --field-selector type=Warning"), sep="\n")
        cluster.run(f"kubectl delete namespace {NAMESPACE} --wait=false")


def test_verify_says_isolated_on_two_replicas(cluster):
    with cluster.loaded():
        assert "Verdict: isolated" in cluster.run(cluster.verify, URL=cluster.url, REPLICAS="2")
    assert "isolated" in (cluster.folder / "audit.html").read_text()


def test_a_new_key_a_revocation_and_a_new_certificate_arrive_without_a_restart(cluster):
    def served():
        with cluster.tls.wrap_socket(
            socket.create_connection((cluster.node, cluster.port)), server_hostname=cluster.node
        ) as tls:
            return int(tls.getpeercert()["serialNumber"], 16)

    before, (_, upload) = cluster.restarts(), cluster.add_key.split("keys add acme")
    with cluster.loaded():
        key = cluster.run("saltgate keys add globex" + upload).split()[0]
        eventually(lambda: cluster.statuses(key) == {200}, seconds=180)
        cluster.run(f"saltgate keys revoke {key_hash(key.encode())}" + upload)
        eventually(lambda: cluster.statuses(key) == {401}, seconds=180)

        cluster.run(f"{cluster.make_files} --dry-run=client -o yaml | kubectl -n {NAMESPACE} replace -f -")
        renewed = x509.load_pem_x509_certificate((cluster.folder / ".saltgate/tls/tls.crt").read_bytes())
        eventually(lambda: {served() for _ in range(12)} == {renewed.serial_number}, seconds=180)
    assert cluster.restarts() == before


def test_a_killed_sidecar_costs_no_request(cluster):
    pod, restarts = next(iter(cluster.restarts().items()))
    with cluster.loaded():
        cluster.kubectl(f"exec {pod} -c saltgate -- sh -c 'kill -INT 1'")  # it stops without draining
        eventually(lambda: cluster.restarts()[pod] == restarts + 1, seconds=120)
        cluster.kubectl(f"wait pod/{pod} --for condition=Ready --timeout 120s")


def test_helm_upgrade_costs_no_request(cluster):
    before = cluster.restarts()
    with cluster.loaded():
        cluster.run(cluster.helm.replace("helm install", "helm upgrade") + " --set usage.enabled=true")
        cluster.settle()
    assert before.keys().isdisjoint(cluster.restarts())


def test_scaling_the_engines_costs_no_request(cluster):
    with cluster.loaded():
        for count in (3, 1):
            cluster.kubectl(f"scale deployment/engines --replicas {count}")
            cluster.settle()
            eventually(lambda count=count: cluster.replicas_seen() == count, seconds=60)
