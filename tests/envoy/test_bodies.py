"""Sizes and framings of a body."""

import json

import pytest

from tests.common import salt_of
from tests.envoy import raw

SALT = salt_of("v1|prod|tenant|acme")
MIB = 2**20
versions = pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
framings = pytest.mark.parametrize("chunked", [False, True], ids=["with a length", "chunked"])


def send(site, size, version, chunked, path="/v1/completions"):
    body = b'{"prompt":"' + b"x" * (size - 13) + b'"}'
    content = (body[start : start + 16000] for start in range(0, size, 16000))
    length = {} if chunked else {"content-length": str(size)}
    response = site.post(path, content, headers=length, client=site.new_client(http2=version == "HTTP/2"))
    assert response.http_version == version
    return response


@versions
@framings
@pytest.mark.parametrize("size", [33 * 1024, 6 * MIB, 31 * MIB])
def test_a_large_body_arrives_whole_and_salted(site, size, version, chunked):
    assert send(site, size, version, chunked).status_code == 200
    assert site.engine.one().json == {"prompt": "x" * (size - 13), "cache_salt": SALT}


@versions
@framings
@pytest.mark.parametrize("size", [33 * MIB, 32 * MIB - 10], ids=["as sent", "once salted"])
def test_a_body_over_32_mib_is_a_413(site, size, version, chunked):
    response = send(site, size, version, chunked)
    assert response.status_code == 413
    assert "32 MiB" in response.json()["error"]["message"]
    assert site.engine.take() == []


def test_envoys_own_413_has_anthropics_shape_under_messages(site):
    error = send(site, 33 * MIB, "HTTP/1.1", chunked=True, path="/v1/messages").json()
    assert (error["type"], error["error"]["type"]) == ("error", "request_too_large")


def test_a_body_with_http1_trailers_is_salted(site):
    payload = b'e\r\n{"prompt":"x"}\r\n0\r\nx-tenant-id: globex\r\n\r\n'
    response = raw.http1(site, "POST", "/v1/completions", raw.HEADERS | {"transfer-encoding": "chunked"}, payload)
    assert response.status == 200
    assert site.engine.one().json == {"prompt": "x", "cache_salt": SALT}


def test_a_body_with_http2_trailers_is_salted(site):
    assert raw.http2_with_trailers(site, b'{"prompt":"x","cache_salt":"mine"}') == 200
    assert site.engine.one().json == {"prompt": "x", "cache_salt": SALT}


def test_a_stranger_is_refused_before_the_upload(site):
    headers = {"content-type": "application/json", "content-length": 20 * MIB}
    assert raw.http1(site, "POST", "/v1/completions", headers).status == 401


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "utf-8-sig"])
def test_other_encodings_mean_what_they_mean_to_vllm(site, encoding):
    body = json.dumps({"prompt": "né", "cache_salt": "mine"}, ensure_ascii=False).encode(encoding)
    assert site.passed(body=body).json == {"prompt": "né", "cache_salt": SALT}


def test_200_levels_pass_and_a_bottomless_body_is_a_400(site):
    assert site.passed(body=b'{"messages":' + b"[" * 199 + b"]" * 199 + b"}").salt == SALT
    response = site.refused(body=b'{"messages":' + b"[" * 200_000 + b"]" * 200_000 + b"}")
    assert (response.status_code, response.json()["error"]["code"]) == (400, "too_deep")
