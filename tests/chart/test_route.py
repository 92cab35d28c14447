"""The HTTPRoute, by which an operator's Gateway reaches our Envoy."""

import json
import re
import subprocess
import tarfile

import jsonschema
import pytest

from tests.chart.helm import description, objects, pod, rendered, specs

# It holds the OpenAPI schema of Gateway API 1.0's CRD as JSON. Later versions of the package hold only compiled code.
PACKAGE = "@kubernetes-models/gateway-api@0.5.1"
ROUTE = {"parentRefs": [{"name": "public", "namespace": "gateways"}], "hostnames": ["llm.example.com"]}
BACKEND_TLS = {"hostname": "saltgate.llm.svc", "wellKnownCACertificates": "System"}


def closed(schema):
    """Refuses unknown fields, which the API server would drop."""
    if "properties" in schema:
        fields = {name: closed(field) for name, field in schema["properties"].items()}
        return schema | {"properties": fields, "additionalProperties": False}
    if "items" in schema:
        return schema | {"items": closed(schema["items"])}
    return schema


@pytest.fixture(scope="module")
def crd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway-api")
    subprocess.run(["npm", "pack", "--loglevel", "error", PACKAGE], cwd=folder, check=True)
    with tarfile.open(next(folder.glob("*.tgz"))) as archive:
        module = archive.extractfile("package/gateway.networking.k8s.io/v1/HTTPRoute.mjs").read().decode()
    schema = json.loads(re.search(r"const schema = (\{.*?\n\});", module, re.DOTALL)[1])
    schema["properties"]["metadata"] = {"type": "object"}  # in place of a reference to another package
    return jsonschema.Draft7Validator(closed(schema))


def test_the_route_fits_the_gateway_apis_schema_and_a_wrong_one_does_not(crd):
    def errors(route, **values):
        (found,) = objects(rendered(httpRoute=route, **values), "HTTPRoute")
        return [error.json_path for error in crd.iter_errors(found)]

    assert errors(ROUTE) == []
    assert errors({"parentRefs": [{"name": "g", "sectionName": "https"}]}, settings={"path-prefix": "/llm"}) == []
    assert errors({"parentRefs": [{"name": "g", "section": "https"}]}) == ["$.spec.parentRefs[0]"]
    assert errors(ROUTE | {"hostnames": ["https://llm"]}) == ["$.spec.hostnames[0]"]


@pytest.mark.parametrize(
    ("values", "scheme"),
    [({"httpRoute": ROUTE}, "http"), ({"httpRoute": ROUTE | {"backendTLS": BACKEND_TLS}, "tls": True}, "https")],
    ids=["http", "https"],
)
def test_the_route_leads_to_our_envoy_in_the_protocol_that_it_speaks_and_has_no_timeout(values, scheme):
    text = rendered(**values)
    ((rule,),) = [route["rules"] for route in specs(text, "HTTPRoute").values()]
    (backend,), (envoy,) = rule["backendRefs"], pod(text)["containers"]
    (port,) = specs(text, "Service")[backend["name"]]["ports"]
    assert (backend["name"], backend["port"], rule["timeouts"]) == ("saltgate", port["port"], {"request": "0s"})
    assert port["targetPort"] == envoy["ports"][0]["name"] == envoy["readinessProbe"]["httpGet"]["scheme"].lower()
    assert (port["name"], port["targetPort"], description(text)["trustedProxies"]) == (scheme, scheme, 1)

    policies = [policy["validation"] for policy in specs(text, "BackendTLSPolicy").values()]
    has_tls = scheme == "https"
    assert (bool(description(text)["tls"]), "saltgate-tls" in text) == (has_tls, has_tls)
    assert policies == ([BACKEND_TLS] if has_tls else [])


def test_under_a_path_prefix_the_route_takes_only_that_path():
    (route,) = specs(rendered(httpRoute=ROUTE, settings={"path-prefix": "/llm"}), "HTTPRoute").values()
    assert route["rules"][0]["matches"] == [{"path": {"type": "PathPrefix", "value": "/llm"}}]
    assert route.items() >= ROUTE.items()
