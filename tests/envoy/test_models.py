"""A tenant's own list of models, on a sidecar without --upstream."""

import json

import openai
import pytest

from extproc.isolation.endpoints import ENDPOINTS
from tests.people import HASHES, KEYS, TENANTS, bearer
from tests.site import Site, configured


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("models")) as site:
        site.state.tenants.write_text(TENANTS.replace("  acme:\n", "  acme:\n    models: [base, acme-lora]\n"))
        yield site.open(configured(open="models,count_tokens,tokenize,detokenize"))


@pytest.fixture
def site(shared):
    shared.engine.take()
    return shared


def reason(response):
    return response.status_code, response.json()["error"].get("code")


@pytest.mark.parametrize("path", [each.path for each in ENDPOINTS if each.has_body])
def test_a_tenant_reaches_only_its_models_on_every_endpoint(site, path):
    assert site.passed(path, {"model": "acme-lora"}).json["model"] == "acme-lora"
    assert site.refused(path, {"model": "globex-lora"}).status_code == 404
    assert site.refused(path, {}).status_code == 400
    assert site.refused(path, {"model": "acme-lora"}, "globex").status_code == 404
    assert site.passed(path, {"model": "listed-by-nobody"}, "globex")
    assert site.refused(path, {}, "globex").status_code == 400  # vLLM could pick `base`, which is closed to it


@pytest.mark.parametrize(
    "body",
    [
        b'{"model": "base", "model": "other"}',
        rb'{"model": "base", "mod\u0065l": "other"}',
        b'{"model": "other", "a": NaN}',
        rb'{"model": "base\ud83d"}',
        '{"model": "other"}'.encode("utf-16"),
        b'{"model": "Base"}',
        b'{"model": "%s"}' % (b"x" * 300),
    ],
    ids=lambda body: repr(body[:30]),
)
def test_the_name_is_read_as_vllm_reads_it_and_the_refusal_says_nothing_of_it(site, body):
    response = site.refused(body=body)
    assert reason(response) == (404, "model_not_found")
    assert response.content == site.refused(body={"model": "missing"}).content


@pytest.mark.parametrize("model", [None, "", 7, ["base"], {}])
def test_no_name_never_means_the_default_model(site, model):
    assert reason(site.refused(body={"model": model})) == (400, "no_model")


def test_dropping_the_field_is_no_way_to_the_default_model(site, own):
    own.sidecar_addresses = site.sidecar_addresses
    assert reason(own.open(configured(drop="model")).refused(body={"model": "base"})) == (400, "no_model")


def test_the_sidecar_lists_a_tenants_models_itself(site):
    client = openai.OpenAI(
        base_url=f"{site.url}/v1", api_key=KEYS["acme"], http_client=openai.DefaultHttpxClient(verify=site.tls())
    )
    assert [model.id for model in client.models.list()] == ["base", "acme-lora"]
    assert site.engine.take() == []


def test_without_vllms_list_nobody_else_gets_it_and_the_log_names_what_is_closed(site):
    reply = site.client.get("/v1/models", headers=bearer("globex"))
    assert (reason(reply), "--upstream" in reply.text, site.engine.take()) == ((404, "closed_endpoint"), True, [])
    (line,) = [line for line in site.events() if line["event"] == "base_models_unknown"]
    assert line["closed"] == ["acme-lora", "base"]


def test_no_client_sets_a_header_of_ours(site):
    forged = {"x-saltgate-affinity": "mine", "x-saltgate-other": "mine"}
    for body, ours in (({"prompt": "x"}, 2), ({}, 1)):
        headers = site.passed(body=body | {"model": "base"}, headers=forged).headers
        values = [value for name, value in headers.items() if name.startswith("x-saltgate-")]
        assert (len(values), "mine" in values) == (ours, False)


@pytest.mark.parametrize(("who", "tenant"), [("alice", "acme"), ("former", "former"), ("clinic", "clinic")])
def test_a_refusal_is_logged_with_its_tenant_and_key(site, who, tenant):
    response = site.refused(body=json.dumps({"model": "other"}), who=who)
    for log in ("envoy", "sidecar"):
        line = site.line_of(response, log)
        assert (line["tenant"], line["key"]) == (tenant, HASHES[who][:12])
