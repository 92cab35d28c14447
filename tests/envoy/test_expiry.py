"""Keys with an end date, and the `tenants` commands, while requests flow."""

from datetime import UTC, date, datetime

import httpx

from extproc.isolation.identity import Key, key_hash, today
from extproc.local.child import free_port
from extproc.tenants import keys
from tests.common import eventually, salt_of, saltgate
from tests.envoy.test_metrics import scrape


def test_an_expired_key_is_refused_and_the_next_expiry_is_a_metric(own):
    odd = 'a"b\\c'
    for secret, key in {
        "old": Key("acme", label="first", expires=today()),
        "soon": Key("acme", label="second", expires=date(2998, 1, 1)),
        "late": Key("acme", expires=date(2999, 1, 1)),
        "odd": Key(odd, expires=date(2999, 1, 1)),
        "disabled": Key("former", expires=date(2999, 1, 1)),
    }.items():
        keys.add(own.state.tenants, secret, key)
    own.start_sidecar("--admin", admin := f"127.0.0.1:{free_port()}")
    own.open()

    refused = own.refused(who=None, headers={"authorization": "Bearer old"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (401, "key_expired")
    eventually(lambda: key_hash(b"old")[:12] in own.log("sidecar"))
    both = {"authorization": "Bearer old", "x-api-key": "soon"}
    assert own.passed(who=None, headers=both).salt == salt_of("v1|prod|tenant|acme")

    metrics = own.enter_context(httpx.Client(base_url=f"http://{admin}", trust_env=False))
    soon, late = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (2998, 2999))
    assert scrape(metrics, "key_next_expiry_timestamp_seconds") == {("acme",): soon, (odd,): late}
    keys.revoke(own.state.tenants, key_hash(b"soon"))
    eventually(lambda: scrape(metrics, "key_next_expiry_timestamp_seconds")["acme",] == late)


def test_rotate_and_disable_take_effect_without_a_restart(own):
    own.open()
    saltgate("tenants", "rotate", "acme", "--tenants", own.state.tenants)
    eventually(lambda: own.passed().salt == salt_of("v1|prod|tenant@1|acme"))
    saltgate("tenants", "set", "acme", "--disable", "--tenants", own.state.tenants)
    eventually(lambda: own.post().status_code == 403)
