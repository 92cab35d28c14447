"""The chart on real pods, installed as the docs and its notes print it.

The tests share one deployment, in order. It begins on the last release's chart, and ends with most values set.
"""

import json
import os
import re
import secrets
import socket
import ssl
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from string import Template

import httpx
import pytest
from cryptography import x509

from extproc import __version__
from extproc.isolation.identity import key_hash
from tests.chart.helm import LAST_RELEASE, export_chart, issuer
from tests.common import ROOT, eventually
from tests.provider import Provider

NAMESPACE = f"saltgate-test-{secrets.token_hex(3)}"
CONTEXT = os.environ.get("KUBE_CONTEXT")
IMAGE = os.environ.get("TEST_IMAGE") or pytest.fail("Run `make test-kubernetes`.", pytrace=False)
STREAM_WORDS = 300  # six seconds
HERE = Path(__file__).parent
ENGINE_KEY = f"key-{secrets.token_hex(16)}"
KEYCLOAK, ENTRA = Provider("idp"), Provider("login")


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

    def start_neighbour(self, name, *arguments, replicas=1):
        fields = {"name": name, "replicas": replicas, "image": f"{IMAGE}:{__version__}", "key": ENGINE_KEY}
        text = Template((HERE / "neighbour.yaml").read_text()).substitute(fields, arguments=json.dumps(arguments))
        self.run(f'kubectl -n {NAMESPACE} apply -f - <<<"$MANIFEST"', MANIFEST=text)

    def start_neighbours(self):
        """Three sets of stand-in engines and an issuer. Those that serve TLS have a CA that is not the gateway's."""
        self.run("saltgate init --state private --tls-dir neighbours --name issuer --name large.example.com")
        (self.folder / "neighbours/jwks.json").write_text(json.dumps(KEYCLOAK.jwks))
        self.kubectl(f"create secret generic neighbours --from-file neighbours --from-file {HERE}/neighbours.py")
        self.kubectl("create configmap trust --from-file private/ca.pem")
        self.start_neighbour("llama", "engine", "llama", replicas=2)
        self.start_neighbour("large", "engine", "large", "https")
        self.start_neighbour("embed", "engine", "bge")
        self.start_neighbour("issuer", "issuer")
        self.kubectl("expose deployment issuer --port 443 --target-port 8000")

    def read_notes(self, output):
        self.make_files, add_key, self.verify = re.findall(r"(?:\n    .*)+", output.partition("NOTES:")[2])
        self.make_files = self.make_files.replace("--name", f"--name {self.node} --name")
        self.add_key = add_key.replace("/secret ", f"/secret --from-literal vllm-api-key={ENGINE_KEY} ")
        self.upload = self.add_key.partition("keys add acme")[2]

    def upgrade(self, values, *flags):
        command = " ".join((self.helm.replace("helm install", "helm upgrade"), *flags))
        self.read_notes(self.run(f'{command} --values - <<<"$VALUES"', VALUES=json.dumps(values)))

    def install(self):
        self.run(f"kubectl create namespace {NAMESPACE}")
        self.run(f"kubectl label namespace {NAMESPACE} pod-security.kubernetes.io/enforce=restricted")
        self.start_neighbours()
        self.node = self.kubectl("get nodes -o jsonpath='{.items[0].status.addresses[0].address}'")

        (printed,) = re.findall(r"```sh\n(helm install.*?)\n```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
        self.helm = printed.replace("-n llm", f"-n {NAMESPACE}").replace("registry.example.com/saltgate", IMAGE)
        # The tests reach the Service by a node's port, and a rollout's third pod must fit on two cores.
        self.helm += " --set service.type=NodePort,sidecar.resources.requests.cpu=50m,envoy.resources.requests.cpu=50m"
        old_chart = export_chart(LAST_RELEASE, self.folder / "old")
        self.read_notes(
            self.run(self.helm.replace("deploy/helm/saltgate", f"{old_chart} --set image.tag={__version__}"))
        )
        self.run(self.make_files)
        self.key = self.run(self.add_key).split()[0]
        self.auditor = (self.folder / ".saltgate/tenant-a.key").read_text().strip()
        self.settle()
        self.port = int(self.kubectl("get service saltgate -o jsonpath='{.spec.ports[0].nodePort}'"))
        self.url, self.tls = (
            f"https://{self.node}:{self.port}",
            ssl.create_default_context(cafile=self.folder / ".saltgate/ca.pem"),
        )
        eventually(lambda: self.replicas_seen() == 2, seconds=120)

    def settle(self):
        """Until every pod is ready, and none is on its way out."""
        for name in ("llama", "large", "embed", "issuer", "saltgate"):
            self.kubectl(f"rollout status deployment/{name} --timeout 300s")
        eventually(lambda: "Terminating" not in self.kubectl("get pods") or threading.Event().wait(2), seconds=180)

    def client(self, key=None):
        headers = {"authorization": f"Bearer {key or self.key}"}
        return httpx.Client(base_url=self.url, verify=self.tls, headers=headers, timeout=60, trust_env=False)

    def statuses(self, key):
        """Of new connections, which reach both pods."""
        return {self.ask(key).status_code for _ in range(12)}

    def ask(self, key, model="llama"):
        with self.client(key) as client:
            body = {"model": model, "prompt": secrets.token_hex(8), "max_tokens": 1}
            return client.post("/v1/completions", json=body)

    def replicas_seen(self):
        with suppress(httpx.TransportError):
            replies = [self.ask(self.auditor) for _ in range(30)]
            return all(reply.is_success for reply in replies) and len({r.headers["x-cache-replica"] for r in replies})

    def containers(self):
        """The status of each container, by the name of its gateway pod."""
        pods = json.loads(self.kubectl("get pods -l app.kubernetes.io/name=saltgate -o json"))["items"]
        kinds = ("initContainerStatuses", "containerStatuses")
        return {
            pod["metadata"]["name"]: {each["name"]: each for kind in kinds for each in pod["status"].get(kind, ())}
            for pod in pods
        }

    def restarts(self):
        return {pod: sum(each["restartCount"] for each in own.values()) for pod, own in self.containers().items()}

    def has_answered_unready(self, pod):
        """Whether its Envoy runs, and has told the kubelet more than once that it isn't ready."""
        time.sleep(1)
        events = json.loads(self.kubectl(f"get events --field-selector involvedObject.name={pod} -o json"))["items"]
        return any(re.search("Readiness.*statuscode: 503", each["message"]) and each["count"] > 2 for each in events)

    @contextmanager
    def loaded(self):
        """Four clients send requests and four read streams, on connections that they keep. None may fail."""
        stop, outcomes = threading.Event(), Counter()

        def send(is_stream):
            with self.client() as client:
                while not stop.wait(0.15):
                    body = {
                        "model": "llama",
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


def all_values(cluster):
    """Keys, two issuers and two pools, under ids like OpenShift's."""
    ca = (cluster.folder / "private/ca.pem").read_text()
    over_tls = {"tls": True, "ca": "/etc/trust/ca.pem", "serverName": "large.example.com"}
    return {
        "apiKeys": True,
        "jwt": [
            issuer(KEYCLOAK, jwksUri="https://issuer/keys", ca=ca, tenantClaim=["realm", "organization"]),
            issuer(ENTRA, jwks=ENTRA.jwks, tenant="tenant-b"),
        ],
        "pools": [
            {"name": "large", "models": ["large"], "matchLabels": {"app": "large"}, **over_tls},
            {"name": "embed", "models": ["bge"], "matchLabels": {"app": "embed"}},
        ],
        "tenantsConfigMapName": "tenants",
        "usage": {"enabled": True},
        "ipv6": True,
        "podSecurityContext": {"runAsUser": 1000660000, "runAsGroup": None, "fsGroup": 1000660000},
        "sidecar": {"extraArgs": ["--metrics-by-tenant"]},
        "envoy": {"extraArgs": ["--service-zone", "tests"]},
        "extraVolumes": [{"name": "trust", "configMap": {"name": "trust"}}],
        "extraVolumeMounts": [{"name": "trust", "mountPath": "/etc/trust"}],
    }


def test_an_upgrade_from_the_last_release_costs_no_request(cluster):
    before = cluster.restarts()
    with cluster.loaded():
        cluster.upgrade({})
        cluster.settle()
    assert before.keys().isdisjoint(cluster.restarts())


def test_a_release_from_a_removed_mode_is_stopped_though_its_values_no_longer_say_so(cluster):
    cluster.kubectl("create service clusterip old-saltgate-vllm --tcp 8000")
    with pytest.raises(AssertionError, match="delete service old-saltgate-vllm"):
        cluster.run(cluster.helm.replace("install saltgate", "install old --dry-run=server"))


def test_a_gateway_that_cannot_get_its_keys_stalls_its_rollout(cluster):
    before, values = cluster.restarts(), all_values(cluster)
    del values["jwt"][0]["ca"]
    with cluster.loaded():
        cluster.upgrade(values)
        cluster.run(cluster.upload)
        (new,) = eventually(lambda: cluster.containers().keys() - before.keys())
        eventually(lambda: cluster.has_answered_unready(new), seconds=120)
        assert not cluster.containers()[new]["envoy"]["ready"]
    assert cluster.restarts() == before | {new: 0}


def test_with_the_issuers_ca_the_rollout_ends_and_costs_no_request(cluster):
    before = cluster.restarts()
    with cluster.loaded():
        cluster.upgrade(all_values(cluster))
        cluster.settle()
    assert before.keys().isdisjoint(cluster.restarts())


def test_the_notes_audit_finds_two_issuers_isolated_on_every_pool(cluster):
    (cluster.folder / ".saltgate/tenant-a.key").write_text(KEYCLOAK.token(realm={"organization": ["tenant-a"]}))
    (cluster.folder / ".saltgate/tenant-b.key").write_text(ENTRA.token())
    with cluster.loaded():
        assert "Verdict: isolated" in cluster.run(cluster.verify)
    report = (cluster.folder / "audit.html").read_text()
    addresses = cluster.kubectl("get pods -l 'app in (llama, large, embed)' -o jsonpath='{.items[*].status.podIP}'")
    assert [f"{address}:8000 is closed" in report for address in addresses.split()] == [True] * 4


def test_a_new_key_a_revocation_and_a_new_certificate_arrive_without_a_restart(cluster):
    def served():
        with cluster.tls.wrap_socket(
            socket.create_connection((cluster.node, cluster.port)), server_hostname=cluster.node
        ) as tls:
            return int(tls.getpeercert()["serialNumber"], 16)

    before, upload = cluster.restarts(), cluster.upload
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


def test_scaling_the_engines_costs_no_request(cluster):
    with cluster.loaded():
        for count in (3, 1):
            cluster.kubectl(f"scale deployment/llama --replicas {count}")
            cluster.settle()
            eventually(lambda count=count: cluster.replicas_seen() == count, seconds=60)
