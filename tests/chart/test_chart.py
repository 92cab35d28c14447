"""What the chart renders, what its init container makes of that, and those Envoy configs on a real Envoy."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from extproc import __version__
from extproc.common.address import Address
from extproc.isolation.endpoints import OPENABLE
from extproc.isolation.settings import SETTINGS
from extproc.local.child import free_port
from tests.chart.helm import CHART, description, files, issuer, objects, pod, rendered, specs, template
from tests.check import invoke
from tests.common import ROOT, salt_of, saltgate
from tests.configs import EnvoyConfig
from tests.envoy.picker import DESTINATION, Picker
from tests.provider import Provider

IDP, PARTNER = Provider("idp"), Provider("partner")
PEM = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
KEYLESS = issuer(IDP, tenantClaim="org")
JWT = {"jwt": KEYLESS | {"jwks": json.dumps(IDP.jwks)}}
ISSUERS = {
    "apiKeys": True,
    "jwt": [
        issuer(IDP, jwks=IDP.jwks, tenantClaim=["realm", "org"]),
        issuer(PARTNER, jwks=PARTNER.jwks, tenant="globex", userClaim="email"),
    ],
}
LARGE = {"name": "large", "models": ["llama-70b", 'odd: "name"'], "matchLabels": {"app": "large"}, "port": 80}
POOLS = {"pools": [LARGE]}
PICKER = {"picker": {"host": "127.0.0.1", "matchLabels": {"app": "epp"}}}
STORED = {"settings": {"open": "models,stored_responses"}}
ROUTE = {"httpRoute": {"parentRefs": [{"name": "public"}]}}
WATCHED = {name: {"enabled": True} for name in ("usage", "podMonitor", "prometheusRule", "autoscaling")}
PREFIXED = {"settings": {"path-prefix": "/llm", "scope": "user"}, "sidecar": {"workers": 3}}
ROUTING = {
    "one pool": {},
    "pools": POOLS,
    "a picker": PICKER,
    "stored responses": STORED,
    "pools and a picker": POOLS | PICKER,
    "pools and stored responses": POOLS | STORED,
}
EXTRAS = {
    "plain": {},
    "keys, two issuers and usage": ISSUERS | WATCHED,
    "a remote JWKS behind a route": {"jwt": KEYLESS | {"jwksUri": "https://idp:444/k", "ca": PEM}} | ROUTE,
    "IPv6 and TLS to vLLM": {"ipv6": True, "vllm": {"matchLabels": {"a": "b"}, "tls": True, "serverName": "vllm"}},
}


def run_init_container(text, folder):
    """Runs its script as it stands, under `folder` in place of /."""
    for path in ("etc/saltgate/gateway", "etc/envoy"):
        (folder / path).mkdir(parents=True)
    for name, content in files(text).items():
        (folder / "etc/saltgate/gateway" / name).write_text(content)
    command = [word.replace(" /etc/", f" {folder}/etc/") for word in pod(text)["initContainers"][0]["command"]]
    return subprocess.run(command, capture_output=True, text=True)


def envoy_config(text, folder):
    result = run_init_container(text, folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return (folder / "etc/envoy/envoy.yaml").read_text()


@pytest.mark.parametrize("extras", EXTRAS)
@pytest.mark.parametrize("routing", ROUTING)
def test_each_combination_passes_check_as_helm_prints_it(routing, extras):
    text = rendered(**ROUTING[routing], **EXTRAS[extras])
    report = json.loads(invoke(text, "--json", "--accept", "endpoint-picker").stdout)
    assert report["sound"]
    assert {finding["rule"] for finding in report["findings"]} == (
        {"endpoint-picker"} if "picker" in routing else set()
    )


@pytest.mark.parametrize(
    "values",
    [
        PICKER | {"settings": {"media": "scoped", "client-salt": "narrow", "scope": "session", "tenant": "api-key"}},
        {"settings": {"media": "shared", "connector": "lmcache-v1", "drop": "seed", "open": ",".join(OPENABLE)}},
        {"settings": {"scope": "none", "open": "none", "user": "none"}},
        {"jwt": JWT["jwt"] | {"jwksUri": "", "userClaim": ""}, "rateLimit": {"burst": 2_000_000}},
    ],
    ids=["a picker", "all that opens", "nothing", "a JWT without users"],
)
def test_the_init_container_lets_the_last_releases_values_start(values, tmp_path):
    text = rendered(**values)
    result = run_init_container(text, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    script = Path(pod(text)["containers"][0]["command"][1]).relative_to("/")
    assert (tmp_path / script).read_text() == (ROOT / "envoy/run-envoy.sh").read_text()


@pytest.mark.parametrize(
    ("values", "named"),
    [({"pools": [LARGE, LARGE | {"name": "twin"}]}, "llama-70b"), (PICKER, "endpoint-picker")],
    ids=["an invalid description", "a finding that is not accepted"],
)
def test_the_init_container_renders_nothing_that_check_refuses(values, named, tmp_path):
    result = run_init_container(rendered(**values).replace("--accept endpoint-picker", ""), tmp_path)
    assert (result.returncode != 0, named in result.stdout + result.stderr) == (True, True)
    assert not (tmp_path / "etc/envoy/envoy.yaml").exists()


def test_a_ca_given_as_text_is_a_file_where_the_description_says_and_a_path_stays():
    jwt = [KEYLESS | {"jwksUri": "https://idp/keys", "ca": PEM}]
    text = rendered(jwt=jwt, pools=[LARGE | {"tls": True, "ca": "/etc/trust/ca.pem"}])
    (entry,), (pool,) = description(text)["jwt"], description(text)["pools"]
    assert files(text)[entry["ca"].removeprefix("/etc/envoy/")] == PEM
    assert (pool["upstreams"], pool["ca"]) == (["https://saltgate-vllm-large:80"], "/etc/trust/ca.pem")


def test_with_ipv6_nothing_listens_on_ipv4_alone():
    assert rendered(**WATCHED).count("0.0.0.0") == rendered(**WATCHED, ipv6=True).count("[::]") == 3


def test_only_the_sidecar_has_the_secret_and_the_tenants_may_come_from_a_config_map():
    def sources(**values):
        spec = pod(rendered(**values))
        containers = spec["initContainers"] + spec["containers"]
        assert [each["name"] for each in containers if "'state'" in str(each["volumeMounts"])] == ["saltgate"]
        (state,) = [volume["projected"]["sources"] for volume in spec["volumes"] if volume["name"] == "state"]
        return {source["items"][0]["key"]: (kind, source["name"]) for each in state for kind, source in each.items()}

    secret = ("secret", "saltgate")
    assert sources() == {"secret": secret, "tenants.yaml": secret}
    assert sources(tenantsConfigMapName="tenants") == {"secret": secret, "tenants.yaml": ("configMap", "tenants")}


def test_the_docs_command_judges_a_tenants_file_without_the_secret(tmp_path):
    (words,) = re.findall(r"```sh\nsaltgate (tenants .*)\n```", (ROOT / "docs/kubernetes.md").read_text())
    for field, status in (("weight", 0), ("wieght", 1)):
        (tmp_path / "tenants.yaml").write_text(f"version: 1\ntenants:\n  acme: {{{field}: 2}}\n")
        assert saltgate(*words.split(), cwd=tmp_path).returncode == status


def test_it_renders_the_same_each_time_and_no_secret():
    values = POOLS | JWT | WATCHED
    assert len({rendered(**values) for _ in range(3)}) == 1
    assert objects(rendered(**values), "Secret") == []


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": {}}, "repository"),
        ({"vllm": {}}, "matchLabels"),
        ({"vllm": {"matchLabels": {"a": "b"}, "port": "http"}}, "port"),
        ({"mode": "nginx"}, "mode"),
        ({"replicas": 2}, "replicas"),
        ({"settings": {"scope": "Tenant"}}, "scope"),
        ({"settings": {"scoop": "user"}}, "scoop"),
        ({"settings": {"deployment": "%REQ(x)%"}}, "deployment"),
        ({"settings": {"tenant": "header:x-tenant"}}, "tenant"),
        ({"jwt": KEYLESS}, "jwt.jwks"),
        ({"jwt": [JWT["jwt"], KEYLESS]}, "jwt.jwks"),
        ({"jwt": JWT["jwt"] | {"audiences": []}}, "jwt.audiences"),
        ({"jwt": JWT["jwt"] | {"issuer": ""}}, "jwt.issuer"),
        ({"jwt": JWT["jwt"] | {"tenant": "acme"}}, "jwt.tenantClaim"),
        ({"jwt": JWT["jwt"] | {"ca": PEM}}, "jwt.ca"),
        ({"jwt": [JWT["jwt"] | {"audience": "llm"}]}, "audience"),
        ({"jwt": KEYLESS | {"jwksUri": "http://idp/keys"}}, "jwksUri"),
        ({"jwt": KEYLESS | {"jwksUri": "https://idp/keys", "ca": "ca.pem"}}, "ca"),
        ({"pools": [LARGE | {"tls": True, "ca": PEM + "-----BEGIN PRIVATE KEY-----"}]}, "ca"),
        ({"pools": [LARGE | {"ca": PEM}]}, "the pool large"),
        (JWT | {"settings": {"tenant": "api-key"}}, "settings.tenant"),
        ({"apiKeys": False}, "apiKeys"),
        (PICKER | STORED, "picker and stored_responses"),
        ({"picker": {"host": "epp"}}, "picker.matchLabels"),
        ({"picker": {"matchLabels": {"app": "epp"}}}, "picker.host"),
        ({"httpRoute": {"hostnames": ["llm.example.com"]}}, "httpRoute.parentRefs"),
        (ROUTE | {"tls": True}, "httpRoute.backendTLS"),
        ({"httpRoute": ROUTE["httpRoute"] | {"backendTLS": {"hostname": "h"}}}, "tls: true"),
        (ROUTE | {"tlsSecretName": "mine"}, "tlsSecretName"),
        (ROUTE | {"service": {"type": "LoadBalancer"}}, "service.type"),
        ({"networkPolicy": {"enabled": False, "monitoringLabels": {"a": "b"}}}, "monitoringLabels"),
        ({"enabled": False}, "condition"),
    ],
)
def test_a_wrong_value_fails_with_its_name(values, named):
    result = template(**values)
    assert (result.returncode, named in result.stderr.partition("Error")[2]) == (1, True)


def test_no_setting_can_be_given_as_a_flag_that_envoy_would_override():
    for name in set(SETTINGS) - {"shadow"}:
        assert "sidecar.extraArgs" in template(sidecar={"extraArgs": [f"--{name}=x"]}).stderr


def test_the_network_policies_guard_the_pods_that_envoy_uses_and_admit_prometheus_and_the_picker():
    text = rendered(**POOLS, **PICKER)
    services, policies = specs(text, "Service"), specs(text, "NetworkPolicy")
    gateway = {"podSelector": {"matchLabels": specs(text, "Deployment")["saltgate"]["template"]["metadata"]["labels"]}}
    names = {"key": "app.kubernetes.io/name", "operator": "In", "values": ["prometheus", "prometheus-agent"]}
    prometheus = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}},
        "podSelector": {"matchExpressions": [names]},
    }
    picker = {"podSelector": {"matchLabels": {"app": "epp"}}}
    for pool, app, others in ((description(text), "llama", [picker]), (description(text)["pools"][0], "large", [])):
        name, port = pool["upstreams"][0].removeprefix("http://").split(":")
        assert (services[name]["clusterIP"], services[name]["ports"][0]["port"]) == ("None", int(port))
        assert services[name]["selector"] == policies[name]["podSelector"]["matchLabels"] == {"app": app}
        assert policies[name]["ingress"] == [{"ports": [{"port": int(port)}], "from": [gateway, prometheus, *others]}]


def test_another_scraper_takes_prometheus_place():
    text = rendered(networkPolicy={"monitoringLabels": {"app": "vmagent"}})
    (rule,) = specs(text, "NetworkPolicy")["saltgate-vllm"]["ingress"]
    assert [peer["podSelector"] for peer in rule["from"][1:]] == [{"matchLabels": {"app": "vmagent"}}]


def test_each_name_that_envoy_looks_up_is_a_service(tmp_path):
    text = rendered(**POOLS, **STORED)
    names = set(re.findall(r"\bsaltgate-vllm[a-z-]*", envoy_config(text, tmp_path)))
    assert (names, len(names)) == (specs(text, "Service").keys() - {"saltgate"}, 3)


def test_the_chart_agrees_with_the_rest_of_the_project():
    chart, schema = (
        yaml.safe_load((CHART / "Chart.yaml").read_text()),
        json.loads((CHART / "values.schema.json").read_text()),
    )
    assert chart["version"] == chart["appVersion"] == __version__
    assert set(schema["properties"]["settings"]["properties"]) == set(SETTINGS) - {"shadow"}
    assert re.match(schema["properties"]["settings"]["properties"]["open"]["pattern"], ",".join(OPENABLE))


def test_each_set_of_values_in_the_docs_passes_check():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    assert len(blocks) >= 4
    for block in blocks:
        assert invoke(rendered(**yaml.safe_load(block)), "--accept", "endpoint-picker").exit_code == 0


def on_envoy(site, **values):
    config = EnvoyConfig(envoy_config(rendered(**values), site.logs / "pod"))
    for listener in config.bootstrap["static_resources"]["listeners"][1:]:
        listener["address"] = Address("127.0.0.1", free_port()).for_envoy()
    site.engines = {}
    for cluster in config.bootstrap["static_resources"]["clusters"]:
        if cluster["name"].startswith("vllm") and "load_assignment" in cluster:
            site.engines[cluster["name"]] = engine = site.start_recorder()
            config.point(cluster["name"], [engine.address])
    config.set_upstream = lambda _: None
    return site.open(config)


def test_a_token_names_the_tenant_and_the_model_chooses_the_pool(own):
    site = on_envoy(own, **JWT, **POOLS, **WATCHED, **PREFIXED)
    token = {"authorization": "Bearer " + IDP.token(org="acme")}
    for model, pool in (("llama-70b", "vllm-large"), ('odd: "name"', "vllm-large"), ("other", "vllm")):
        assert site.post("/llm/v1/completions", {"model": model}, None, token).status_code == 200
        seen = site.engines[pool].one()
        assert (seen.path, seen.salt) == ("/v1/completions", salt_of("v1|prod|user|acme/alice"))
    assert (site.post("/llm/v1/completions").status_code, site.client.get("/readyz").status_code) == (401, 200)


def test_keys_and_two_issuers_share_one_address(own):
    site = on_envoy(own, **ISSUERS)
    credentials = [
        ("acme", "alice", IDP.token(realm={"org": ["acme"]})),
        ("globex", "bob", PARTNER.token(email="bob")),
    ]
    for tenant, user, token in credentials:
        reply = site.post(who=None, headers={"authorization": f"Bearer {token}"})
        assert (reply.status_code, user in site.line_of(reply)["user"]) == (200, True)
        assert site.engines["vllm"].one().salt == salt_of(f"v1|prod|tenant|{tenant}")
    assert site.post(who="acme").status_code == 200
    assert site.engines["vllm"].one().salt == salt_of("v1|prod|tenant|acme")


def test_stored_responses_take_the_pinned_cluster(own):
    site = on_envoy(own, **STORED)
    for store, cluster in ((True, "vllm-pinned"), (False, "vllm")):
        assert site.post("/v1/responses", {"input": "x", "store": store}).status_code == 200
        assert site.engines[cluster].one().json["store"] is store


def test_the_picker_sees_the_salt_and_a_client_names_no_destination(own):
    engine, elsewhere = own.start_recorder(), own.start_recorder()
    picker, named = Picker(engine.address), {DESTINATION: str(elsewhere.address)}
    site = on_envoy(own, picker=PICKER["picker"] | {"port": picker.port, "tls": False})
    with picker.serving():
        assert site.post(body={"prompt": "x" * 3_000_000}, headers=named).status_code == 200
    assert engine.one().salt == json.loads(picker.bodies[0])["cache_salt"] == salt_of("v1|prod|tenant|acme")
    assert (site.post(headers=named).status_code >= 500, elsewhere.take()) == (True, [])
