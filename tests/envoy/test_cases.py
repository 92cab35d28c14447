"""tests/cases/requests.jsonl, through a real Envoy over TLS."""

import base64
import json
import re

import pytest

from tests.common import KEYED, ROOT, salt_of
from tests.envoy import raw
from tests.people import KEYS

TRAILER = base64.b64encode(bytes.fromhex(KEYED["trailer"]))
CASES = [json.loads(line) for line in (ROOT / "tests/cases/requests.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_client_and_the_engine_see_what_the_case_says(site, case):
    body = case["body"].encode()
    headers = raw.HEADERS | {"content-length": str(len(body))} | case.get("headers", {})
    headers = {name: text.replace("$KEY", KEYS["acme"]) for name, text in headers.items() if text is not None}

    response = raw.http1(site, case.get("method", "POST"), case["path"], headers, body)

    assert response.status == case["status"]
    if case["status"] != 200:
        assert site.engine.take() == []
        assert response.headers["content-type"] == "application/json"
        error = json.loads(response.content)
        assert error["error"]["message"]
        assert error.get("type") == ("error" if case["path"].startswith("/v1/messages") else None)
        return
    seen = site.engine.one()
    got = json.loads(re.sub(rb',"uuid":"[0-9a-f]{64}"', b"", seen.body).replace(TRAILER, b""))  # both are our own
    assert got.pop("cache_salt") == salt_of("v1|prod|tenant|acme")
    # As text, so that the order of keys and the type of numbers count.
    assert json.dumps(got) == json.dumps(json.loads(case.get("engine_gets", case["body"]).encode()))
    assert seen.path == case["path"]
    assert int(seen.headers["content-length"]) == len(seen.body)
    assert not {"authorization", *case.get("headers", ())} & {name.lower() for name in seen.headers} - {"content-type"}
