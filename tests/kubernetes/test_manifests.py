"""deploy/kubernetes against a real API server. There is no node, so no pod runs."""

import json
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from extproc.local import certs
from extproc.local.child import Child, free_port
from tests.common import ROOT, saltgate
from tests.configs import EnvoyConfig


def run(*words, input=None):
    if not shutil.which(words[0]):
        pytest.fail(f"{words[0]} is not on PATH. `make test-kubernetes` installs it.", pytrace=False)
    return subprocess.run(list(map(str, words)), input=input, capture_output=True, text=True)


@pytest.fixture(scope="module")
def manifests():
    built = run("kustomize", "build", ROOT / "deploy/kubernetes")
    assert built.returncode == 0, built.stderr
    return built.stdout


def find(manifests, kind, name=""):
    return next(
        each for each in yaml.safe_load_all(manifests) if each["kind"] == kind and name in each["metadata"]["name"]
    )


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    authority, token, port = certs.new_authority(), secrets.token_hex(16), free_port()
    pair = certs.issue(authority, ["127.0.0.1"])
    for name, content in {"ca": authority.certificate_pem, "crt": pair.certificate_pem, "key": pair.key_pem}.items():
        (folder / name).write_bytes(content)
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    (folder / "kubeconfig").touch()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
    ]
    etcd += [f"--listen-peer-urls={peers}"]
    server = ["kube-apiserver", f"--etcd-servers={clients}", "--bind-address=127.0.0.1", f"--secure-port={port}"]
    server += [
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    server += [
        f"--tls-cert-file={folder}/crt",
        f"--tls-private-key-file={folder}/key",
        f"--token-auth-file={folder}/tokens",
    ]
    server += [f"--service-account-key-file={folder}/crt", f"--service-account-signing-key-file={folder}/key"]
    server += ["--service-account-issuer=test", "--authorization-mode=RBAC"]
    connection = [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={folder}/ca", f"--token={token}"]
    connection += [f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}/cache", "--namespace=llm"]

    def call(*words, input=None):
        return run("kubectl", *connection, *words, input=input)

    with ExitStack() as stack:
        for command in (etcd, server):
            run(command[0], "--version")
            child = Child(command[0], command, log=folder / f"{command[0]}.log")
            stack.callback(child.stop, signal.SIGKILL)
        child.wait_until(lambda: call("get", "--raw", "/readyz").returncode == 0, seconds=180)
        assert call("create", "namespace", "llm").returncode == 0
        assert call("label", "namespace", "llm", "pod-security.kubernetes.io/warn=restricted").returncode == 0
        yield call


APPLY = ("apply", "--validate=strict", "--warnings-as-errors", "--filename", "-")


def test_the_api_server_takes_everything_under_the_restricted_pod_security_standard(kubectl, manifests):
    result = kubectl(*APPLY, input=manifests)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) == len(list(yaml.safe_load_all(manifests))) == 9


@pytest.mark.parametrize(
    "mistake", [("readinessProbe", "readynessProbe"), ("runAsNonRoot: true", "runAsNonRoot: false")]
)
def test_the_api_server_would_see_a_mistake(kubectl, manifests, mistake):
    assert kubectl(*APPLY, "--dry-run=server", input=manifests.replace(*mistake)).returncode != 0


def test_the_secret_is_filled_as_the_docs_say_and_survives_another_apply(kubectl, manifests, tmp_path):
    assert kubectl(*APPLY, input=manifests).returncode == 0
    assert saltgate("init", "--no-demo", "--tls-dir", ".", cwd=tmp_path).returncode == 0
    files = [f"--from-file={tmp_path}/.saltgate/{name}" for name in ("secret", "tenants.yaml")]
    secret = kubectl("create", "secret", "generic", "saltgate", *files, "--dry-run=client", "--output=yaml").stdout
    assert kubectl("apply", "--server-side", "--field-manager=operator", "--filename=-", input=secret).returncode == 0
    tls = (f"--cert={tmp_path}/tls.crt", f"--key={tmp_path}/tls.key")
    assert kubectl("create", "secret", "tls", "saltgate-tls", *tls).returncode == 0

    assert kubectl(*APPLY, input=manifests).returncode == 0
    assert set(json.loads(kubectl("get", "secret", "saltgate", "--output=json").stdout)["data"]) == {
        "secret",
        "tenants.yaml",
    }


def test_check_passes_the_envoy_config_that_the_pods_get(manifests, tmp_path):
    config_map = find(manifests, "ConfigMap")
    volumes = find(manifests, "Deployment")["spec"]["template"]["spec"]["volumes"]
    assert {"name": "envoy", "configMap": {"name": config_map["metadata"]["name"]}} in volumes
    (tmp_path / "envoy.yaml").write_text(config_map["data"]["envoy.yaml"])
    report = json.loads(saltgate("check", "--json", tmp_path / "envoy.yaml").stdout)
    assert (report["sound"], report["findings"]) == (True, [])


def test_only_the_gateways_pods_may_reach_the_pods_that_envoy_uses(manifests):
    policy = find(manifests, "NetworkPolicy", "vllm")["spec"]
    labels = find(manifests, "Deployment")["spec"]["template"]["metadata"]["labels"]
    assert policy["podSelector"]["matchLabels"] == find(manifests, "Service", "vllm")["spec"]["selector"]
    assert [rule["from"] for rule in policy["ingress"]] == [[{"podSelector": {"matchLabels": labels}}]]


def test_envoy_asks_dns_for_a_service_that_lists_each_pod(manifests):
    cluster = EnvoyConfig(find(manifests, "ConfigMap")["data"]["envoy.yaml"]).cluster("vllm")
    (endpoint,) = cluster["load_assignment"]["endpoints"][0]["lb_endpoints"]
    address = endpoint["endpoint"]["address"]["socket_address"]
    service = find(manifests, "Service", address["address"])["spec"]
    assert (service["clusterIP"], service["ports"][0]["port"]) == ("None", address["port_value"])
    assert (cluster["type"], cluster["ignore_health_on_host_removal"]) == ("STRICT_DNS", True)
