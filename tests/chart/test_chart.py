"""What the chart renders in its default mode, and its Envoy configs on a real Envoy."""

import json
import re
import time

import jwt
import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric import ec

from extproc import __version__
from extproc.address import Address
from extproc.isolation.endpoints import OPENABLE
from extproc.isolation.settings import SETTINGS
from extproc.local.child import free_port
from tests.chart.helm import CHART, objects, rendered, template
from tests.check import invoke
from tests.common import ROOT, salt_of
from tests.configs import EnvoyConfig
from tests.envoy.picker import DESTINATION, Picker
from tests.patch import patched

SIGNER = ec.generate_private_key(ec.SECP256R1())
JWKS = json.dumps({"keys": [jwt.algorithms.ECAlgorithm.to_jwk(SIGNER.public_key(), as_dict=True)]})
IDP = {"issuer": "https://idp.example.com", "audiences": ["llm"], "tenantClaim": "org"}
JWT = {"jwt": IDP | {"jwks": JWKS}}
POOLS = {
    "pools": [{"name": "large", "models": ["llama-70b", 'odd: "name"'], "matchLabels": {"app": "large"}, "port": 80}]
}
PICKER = {"picker": {"host": "127.0.0.1", "matchLabels": {"app": "epp"}}}
STORED = {"settings": {"open": "models,stored_responses"}}
WATCHED = {name: {"enabled": True} for name in ("usage", "podMonitor", "prometheusRule", "autoscaling")}
PREFIXED = {"settings": {"path-prefix": "/llm", "scope": "user"}, "sidecar": {"workers": 3}}
ROUTING = {"one pool": {}, "pools": POOLS, "a picker": PICKER, "stored responses": STORED}
EXTRAS = {
    "plain": {},
    "a JWT and usage": JWT | WATCHED,
    "a remote JWKS": {"jwt": IDP | {"jwksUri": "https://idp:444/k"}},
}


def envoy_config(text):
    return objects(text, "ConfigMap")[0]["data"]["envoy.yaml"]


@pytest.mark.parametrize("extras", EXTRAS)
@pytest.mark.parametrize("routing", ROUTING)
def test_each_combination_passes_check_as_it_is_and_patch_has_nothing_to_add(routing, extras):
    text = rendered(**ROUTING[routing], **EXTRAS[extras])
    report = json.loads(invoke(text, "--json", "--accept", "endpoint-picker").stdout)
    assert report["sound"]
    assert [finding["rule"] for finding in report["findings"]] == ["endpoint-picker"] * (routing == "a picker")
    usage = ["--usage", "--usage-address", "0.0.0.0:9902"] * ("usage" in EXTRAS[extras])
    assert patched(envoy_config(text), "--diff", *usage, cluster="vllm") == ""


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
        ({"jwt": IDP}, "jwt.jwks"),
        ({"jwt": JWT["jwt"] | {"audiences": []}}, "jwt.audiences"),
        ({"jwt": JWT["jwt"] | {"issuer": ""}}, "jwt.issuer"),
        ({"jwt": IDP | {"jwksUri": "http://idp/keys"}}, "jwksUri"),
        (POOLS | STORED, "pools and stored_responses"),
        (JWT | {"mode": "istio"}, "jwt needs mode"),
        ({"mode": "envoy-gateway", "gateway": {"name": "g", "hostname": "h"}}, "allowedCIDRs"),
    ],
)
def test_a_wrong_value_fails_with_its_name(values, named):
    result = template(**values)
    assert (result.returncode, named in result.stderr.partition("Error")[2]) == (1, True)


def test_the_network_policies_guard_the_pods_that_envoy_uses():
    text = rendered(**POOLS)
    labels = objects(text, "Deployment")[0]["spec"]["template"]["metadata"]["labels"]
    services = {found["metadata"]["name"]: found["spec"] for found in objects(text, "Service")}
    policies = {found["metadata"]["name"]: found["spec"] for found in objects(text, "NetworkPolicy")}
    for cluster, app in (("vllm", "llama"), ("vllm-large", "large")):
        (endpoint,) = EnvoyConfig(envoy_config(text)).cluster(cluster)["load_assignment"]["endpoints"][0][
            "lb_endpoints"
        ]
        name, port = endpoint["endpoint"]["address"]["socket_address"].values()
        assert (services[name]["clusterIP"], services[name]["ports"][0]["port"]) == ("None", port)
        assert services[name]["selector"] == policies[name]["podSelector"]["matchLabels"] == {"app": app}
        ((source,),) = [rule["from"] for rule in policies[name]["ingress"]]
        assert source["podSelector"]["matchLabels"] == labels


def test_the_chart_agrees_with_the_rest_of_the_project():
    chart, schema = (
        yaml.safe_load((CHART / "Chart.yaml").read_text()),
        json.loads((CHART / "values.schema.json").read_text()),
    )
    assert chart["version"] == chart["appVersion"] == __version__
    assert set(schema["properties"]["settings"]["properties"]) == set(SETTINGS) - {"shadow"}
    assert re.match(schema["properties"]["settings"]["properties"]["open"]["pattern"], ",".join(OPENABLE))
    (rule,) = objects(rendered(**WATCHED), "PrometheusRule")
    assert rule["spec"] == yaml.safe_load((ROOT / "deploy/prometheus/rules.yaml").read_text())


def test_each_set_of_values_in_the_docs_passes_check():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    assert len(blocks) >= 4
    for block in blocks:
        assert invoke(rendered(**yaml.safe_load(block)), "--accept", "endpoint-picker").exit_code == 0


def on_envoy(site, **values):
    config = EnvoyConfig(envoy_config(rendered(**values)))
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
    claims = {"iss": IDP["issuer"], "aud": "llm", "exp": int(time.time()) + 600, "org": "acme", "sub": "alice"}
    token = {"authorization": "Bearer " + jwt.encode(claims, SIGNER, "ES256")}
    for model, pool in (("llama-70b", "vllm-large"), ('odd: "name"', "vllm-large"), ("other", "vllm")):
        assert site.post("/llm/v1/completions", {"model": model}, None, token).status_code == 200
        seen = site.engines[pool].one()
        assert (seen.path, seen.salt) == ("/v1/completions", salt_of("v1|prod|user|acme/alice"))
    assert (site.post("/llm/v1/completions").status_code, site.client.get("/readyz").status_code) == (401, 200)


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
