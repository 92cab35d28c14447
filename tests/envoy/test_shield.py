"""Envoy's limit on each credential shields the sidecar from a flood, and lets an honest burst through."""

import pytest

from tests.check import named
from tests.configs import EnvoyConfig
from tests.people import KEYS, bearer

ALLOWANCE = 3


@pytest.fixture
def tight(own_envoy):
    config = EnvoyConfig()
    limit = named(config, "saltgate.rate_limit")["typed_config"]
    for bucket in (limit["token_bucket"], limit["descriptors"][0]["token_bucket"]):
        bucket.update(max_tokens=ALLOWANCE, tokens_per_fill=1, fill_interval="1000s")
    return own_envoy.open(config)


def ways_to_send(key):
    """The sidecar finds the key in each."""
    junk = (f"sg-{number:043}" for number in range(100))
    return [
        {"authorization": f"Bearer {key}"},
        {"authorization": f"bEARER {key}"},
        {"authorization": f"Bearer    {key}"},
        {"authorization": f"Bearer \t {key}"},
        {"authorization": f"Bearer {key}", "api-key": "junk"},
        {"authorization": f"Bearer {key}", "api-key": next(junk)},
        {"authorization": f"Bearer {key}", "x-api-key": next(junk), "api-key": next(junk)},
        {"authorization": f"Bearer {key}", "x-api-key": b"\xff" * 20},
        {"x-api-key": key},
        {"x-api-key": key, "authorization": f"Bearer {next(junk)}"},
        {"x-api-key": key, "authorization": f"Basic {key}"},
        {"api-key": key},
        {"api-key": key, "x-api-key": next(junk), "authorization": f"Bearer {next(junk)}"},
    ]


def status(site, headers, **options):
    return site.post(who=None, headers=headers, **options).status_code


def test_the_sidecar_takes_a_key_in_each_of_these_ways(site):
    assert {status(site, headers) for headers in ways_to_send(KEYS["acme"])} == {200}


def test_a_key_has_one_allowance_however_it_is_sent(tight):
    assert [tight.post().status_code for _ in range(ALLOWANCE + 1)] == [200] * ALLOWANCE + [429]
    for headers in ways_to_send(KEYS["acme"]):
        assert status(tight, headers, client=tight.new_client()) == 429, headers
    assert tight.stats("saltgate.upstream_rq_total") == {"cluster.saltgate.upstream_rq_total": ALLOWANCE}

    response = tight.post()
    assert (response.headers["retry-after"], response.json()["error"]["code"]) == ("1", "rate_limited")
    assert tight.post("/v1/messages").json()["error"]["type"] == "rate_limit_error"


def test_callers_who_share_a_connection_and_a_placeholder_share_no_allowance(tight):
    callers = [
        *({"x-api-key": KEYS[who], "authorization": "Bearer EMPTY"} for who in ("acme", "alice")),
        *({"api-key": KEYS[who], "authorization": "Bearer <missing API key>"} for who in ("bob", "globex-alice")),
        *(bearer(who) | {"x-api-key": "EMPTY"} for who in ("globex", "nurse")),
    ]
    for headers in callers:
        assert [status(tight, headers) for _ in range(ALLOWANCE + 1)] == [200] * ALLOWANCE + [429], headers


def test_requests_without_a_key_count_by_their_connection(tight):
    for client in (tight.new_client(), tight.new_client()):
        statuses = [status(tight, {"api-key": str(number)}, client=client) for number in range(ALLOWANCE + 1)]
        assert statuses == [401] * ALLOWANCE + [429]
        assert tight.post(client=client).status_code == 200
