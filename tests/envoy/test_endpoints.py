"""Which endpoints are open, and which headers pass."""

import json

import pytest

from tests.common import eventually, salt_of
from tests.envoy import raw
from tests.people import HASHES, KEYS, bearer
from tests.site import configured

SALTED = """/v1/chat/completions /v1/chat/completions/batch /v1/completions /v1/responses /v1/messages /v1/embeddings
    /pooling /classify /score /v1/score /rerank /v1/rerank /v2/rerank /generative_scoring""".split()  # noqa: SIM905
OPENABLE = ["/v1/messages/count_tokens", "/tokenize", "/detokenize"]


@pytest.mark.parametrize("path", SALTED)
def test_each_salted_endpoint_gets_the_senders_salt(site, path):
    assert site.passed(path, {"cache_salt": "mine"}, "acme").salt == salt_of("v1|prod|tenant|acme")
    assert site.passed(path, {"cache_salt": "mine"}, "globex").salt == salt_of("v1|prod|tenant|globex")


@pytest.mark.parametrize(
    ("method", "path"),
    [
        *(("POST", path) for path in OPENABLE),
        ("GET", "/v1/completions"),
        ("PUT", "/v1/completions"),
        ("OPTIONS", "/v1/completions"),
        ("HEAD", "/v1/models"),
        ("POST", "/v1/models"),
        ("POST", "/v1/completions/"),
        ("POST", "/V1/completions"),
        ("POST", "/v1/completions;x"),
        ("POST", "/healthz"),
        ("GET", "/v1/responses/resp_1"),
        ("GET", "/load"),
    ],
)
def test_all_else_is_a_404_before_authentication(site, method, path):
    assert site.client.request(method, path).status_code == 404
    assert site.engine.take() == []


@pytest.mark.parametrize("path", ["//v1//completions", "/v1/x/../completions", "/v1/%63ompletions"])
def test_the_engine_gets_the_path_that_was_judged(site, path):
    assert raw.http1(site, "POST", path, raw.HEADERS | {"content-length": 2}, b"{}").status == 200
    assert site.engine.one().path == "/v1/completions"


@pytest.mark.parametrize(("path", "shape"), [("/v1/chat%2Fcompletions", None), ("/v1/messages/a%2Fb", "error")])
def test_an_escaped_slash_is_a_400_in_json(site, path, shape):
    response = raw.http1(site, "POST", path, raw.HEADERS | {"content-length": 2}, b"{}")
    error = json.loads(response.content)
    assert (response.status, error.get("type"), error["error"]["type"]) == (400, shape, "invalid_request_error")
    assert site.engine.take() == []


def test_models_needs_a_key_and_no_body(site):
    assert site.client.get("/v1/models").status_code == 401
    assert site.client.request("GET", "/v1/models", headers=bearer("acme"), content=b"{}").status_code == 400
    assert site.engine.take() == []
    response = site.client.get("/v1/models", headers=bearer("clinic") | {"x-cache-scope": "nonsense"})
    assert (response.status_code, response.headers.get("x-cache-scope")) == (200, None)
    assert not {"authorization", "x-cache-scope"} & set(site.engine.one().headers)


def test_opened_endpoints_are_authenticated_and_cleaned_but_not_salted(own_envoy):
    site = own_envoy.open(configured(open="count_tokens, tokenize,detokenize", scope="user"))
    body = {"cache_salt": "mine", "messages": [{"content": [{"uuid": "u"}]}]}
    for path in OPENABLE:
        assert site.passed(path, body, headers={"x-cache-store": "false"}).json == {"messages": [{"content": [{}]}]}
        assert site.refused(path, body, who=None).status_code == 401
    assert site.client.get("/v1/models", headers=bearer("acme")).status_code == 404


def test_credentials_and_routing_hints_go_and_other_headers_stay(site):
    removed = ["x-cache-new", "x-tenant-id", "x-data-parallel-rank", "endpoint-load-metrics-format"]
    headers = [*((name, "1") for name in removed * 2), ("x-api-key", KEYS["acme"]), ("x-mine", "1")]
    seen = site.passed(headers=headers)
    assert [name for name in [*removed, "authorization", "x-api-key", "x-mine"] if name in seen.headers] == ["x-mine"]


def test_vllm_gets_its_own_key_in_place_of_the_clients(own):
    own.start_sidecar(env={"VLLM_API_KEY": "engine-key"})
    own.open()
    assert own.passed().headers.getall("authorization") == ["Bearer engine-key"]
    assert own.passed(who=None, headers={"x-api-key": KEYS["acme"]}).headers["authorization"] == "Bearer engine-key"
    assert own.client.get("/v1/models", headers=bearer("acme")).is_success
    assert own.engine.one().headers["authorization"] == "Bearer engine-key"


def test_the_access_log_names_tenant_scope_and_key(site):
    request_id = site.passed(who="nurse").headers["x-request-id"]
    (line,) = eventually(lambda: [line for line in site.events("envoy") if line["request_id"] == request_id])
    assert (line["tenant"], line["scope"], line["key"]) == ("clinic", "user", HASHES["nurse"][:12])
