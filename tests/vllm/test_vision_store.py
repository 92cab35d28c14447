"""Stored Responses on a real vLLM whose store is on."""

import json

import pytest

from tests.people import bearer
from tests.site import configured

RESPONSES = "/v1/responses"
ENDLESS = {"background": True, "max_output_tokens": 3000, "ignore_eos": True}


@pytest.fixture
def client(own, vision_url):
    return own.open(configured(open="stored_responses"), upstream=vision_url).client


@pytest.fixture
def create(client, vision):
    def create(who, text="Go on.", **fields):
        body = {"model": vision.model, "input": text, "max_output_tokens": 4, **fields}
        return client.post(RESPONSES, json=body, headers=bearer(who))

    return create


@pytest.fixture
def assert_closed_to_b(client, create):
    def check(response_id):
        path, headers = f"{RESPONSES}/{response_id}", bearer("globex")
        ways = [
            client.get(path, headers=headers),
            client.get(f"{path}?stream=true&starting_after=0", headers=headers),
            client.post(f"{path}/cancel", headers=headers),
            create("globex", previous_response_id=response_id),
            create("globex", previous_response_id=response_id, stream=True),
            create("globex", previous_response_id=response_id, background=True),
        ]
        assert [(way.status_code, way.json()["error"]["code"]) for way in ways] == [(404, "response_not_found")] * 6
        assert client.get(path.replace("resp_", "resp%5F"), headers=headers).status_code == 404

    return check


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def test_only_the_owner_retrieves_and_continues(client, vision, create, assert_closed_to_b):
    first = ok(create("acme", "The quarterly figures are private until the board has met."))
    path = f"{RESPONSES}/{first['id']}"
    assert ok(vision.get(path))["output"] == first["output"], "vLLM itself gives it to anyone"
    assert_closed_to_b(first["id"])
    assert ok(client.get(path, headers=bearer("acme")))["output"] == first["output"]
    second = ok(create("acme", previous_response_id=first["id"]))
    assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
    assert_closed_to_b(second["id"])


def test_only_the_owner_cancels(client, create, assert_closed_to_b):
    response_id = ok(create("acme", **ENDLESS))["id"]
    path, headers = f"{RESPONSES}/{response_id}", bearer("acme")
    try:
        assert_closed_to_b(response_id)
        assert ok(client.get(path, headers=headers))["status"] in ("queued", "in_progress")
    finally:
        assert ok(client.post(f"{path}/cancel", headers=headers))["status"] == "cancelled"
    assert ok(client.get(path, headers=headers))["status"] == "cancelled"


def test_only_the_owner_resumes_a_background_stream(client, create, assert_closed_to_b):
    def events(response):
        assert response.status_code == 200, response.text
        return [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]

    whole = events(create("acme", background=True, stream=True))
    response_id = whole[0]["response"]["id"]
    assert_closed_to_b(response_id)
    resumed = client.get(f"{RESPONSES}/{response_id}?stream=true&starting_after=1", headers=bearer("acme"))
    assert events(resumed) == whole[2:] != []


def test_b_cannot_overwrite_a_response_by_naming_its_id(client, create):
    first = ok(create("acme"))
    assert ok(create("globex", request_id=first["id"]))["id"] != first["id"]
    assert ok(client.get(f"{RESPONSES}/{first['id']}", headers=bearer("acme")))["output"] == first["output"]


def test_nothing_is_stored_until_the_store_is_opened(own, vision_url, vision):
    body = {"model": vision.model, "input": "Go on.", "max_output_tokens": 1, "store": True}
    response_id = ok(own.open(upstream=vision_url).post(RESPONSES, body))["id"]
    assert vision.get(f"{RESPONSES}/{response_id}").status_code == 404
