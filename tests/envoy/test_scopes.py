"""Scopes and settings, from the listener and the client to the engine."""

import pytest

from tests.common import eventually, salt_of
from tests.envoy.mistakes import edited, per_route, setting
from tests.site import configured


@pytest.mark.parametrize(
    ("who", "headers", "scope", "message"),
    [
        ("alice", {}, "tenant", "v1|prod|tenant|acme"),
        ("alice", {"x-cache-scope": "user"}, "user", "v1|prod|user|acme/alice"),
        ("globex-alice", {"x-cache-scope": "user"}, "user", "v1|prod|user|globex/alice"),
        ("alice", {"x-cache-session": "chat 7/é".encode()}, "session", "v1|prod|session|acme/alice/chat%207%2F%C3%A9"),
        ("acme", {"x-cache-session": "chat-7"}, "session", "v1|prod|session|acme//chat-7"),
        ("nurse", {"x-cache-scope": "tenant"}, "user", "v1|prod|user@1|clinic/nurse"),
        ("app", {"x-cache-scope": "user", "x-openwebui-user-id": "u1"}, "user", "v1|prod|user|acme/u1"),
    ],
)
def test_the_engine_gets_the_scopes_salt_and_the_client_its_name(site, who, headers, scope, message):
    response = site.post(who=who, headers=headers)
    seen = site.engine.one()
    assert (response.headers["x-cache-scope"], seen.salt) == (scope, salt_of(message))
    assert not any(name in seen.headers for name in headers)


def test_session_scope_without_an_id_becomes_request_scope(site):
    responses = [site.post(headers={"x-cache-scope": "session"}) for _ in range(2)]
    first, second = site.engine.take()
    assert [response.headers["x-cache-scope"] for response in responses] == ["request", "request"]
    assert first.salt != second.salt
    assert first.json["kv_transfer_params"]["xkv_store"] is False


@pytest.mark.parametrize(
    ("who", "headers", "status"),
    [
        ("former", {}, 403),
        ("clinic", {"x-cache-session": "narrower"}, 403),
        ("app", [("x-cache-scope", "user"), ("x-openwebui-user-id", "a"), ("x-openwebui-user-id", "b")], 403),
        ("acme", {"x-cache-session": ""}, 400),
        ("acme", {"x-cache-session": b"\xff"}, 400),
        ("acme", [("x-cache-scope", "request"), ("x-cache-scope", "none")], 400),
    ],
)
def test_nothing_falls_back_to_a_wider_scope(site, who, headers, status):
    assert site.refused(who=who, headers=headers).status_code == status


def test_scope_none_authenticates_and_drops_the_clients_salt(own_envoy):
    site = own_envoy.open(configured(scope="none", drop="priority"))
    assert site.passed(body={"prompt": "x", "cache_salt": "mine", "priority": -1}).json == {"prompt": "x"}
    assert site.post().headers["x-cache-scope"] == "none"
    site.engine.take()
    assert site.refused(who=None).status_code == 401


def test_a_client_cannot_send_settings_or_a_stripped_identity(own_envoy):
    site = own_envoy.open(configured(user="header:x-user"))
    assert site.passed(headers={"saltgate-scope": "none"}).salt == salt_of("v1|prod|tenant|acme")
    assert site.refused(headers={"x-cache-scope": "user", "x-user": "alice"}).status_code == 403


def test_a_route_overrides_the_listener_which_overrides_the_flags(own):
    own.start_sidecar("--client-salt", "narrow", "--deployment", "from-flag")
    config = configured(deployment="from-listener", scope="user")
    per_route(config, overrides={"grpc_initial_metadata": [{"key": "saltgate-scope", "value": "tenant"}]})
    own.open(config)
    assert own.passed().salt == salt_of("v1|from-listener|tenant|acme")
    assert own.passed(body={"cache_salt": "mine"}).salt == salt_of("v1|from-listener|session|acme//mine")


def test_a_deployment_name_need_not_be_ascii(own_envoy):
    assert own_envoy.open(configured(deployment="zürich")).passed().salt == salt_of("v1|zürich|tenant|acme")


def test_a_bad_setting_refuses_every_request_and_the_log_names_it(own_envoy, shared_site):
    assert own_envoy.open(edited(setting("saltgate-scope", "users"))).refused().status_code == 500
    eventually(lambda: "saltgate-scope must be one of" in shared_site.log("sidecar"))
