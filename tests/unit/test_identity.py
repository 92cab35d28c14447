import pytest

from extproc.isolation.refusal import Refusal
from tests.people import KEYS, bearer
from tests.unit.rules import admission


def who(**how):
    identity = admission(**how).identity
    return identity.tenant, identity.user


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": f"bEaReR  {KEYS['alice']}"},
        {"x-api-key": KEYS["alice"]},
        {"x-api-key": "unknown", **bearer("alice")},
        {"x-api-key": KEYS["alice"], "authorization": "Basic YTpi"},
        {"x-api-key": KEYS["alice"], **bearer("alice")},
    ],
)
def test_the_known_key_counts(headers):
    assert who(who=None, headers=headers) == ("acme", "alice")


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"authorization": KEYS["alice"]},
        {"authorization": "Bearer "},
        {"authorization": b"Bearer \xff"},
        {"authorization": f"Bearer {KEYS['alice']},Bearer {KEYS['globex']}"},
        {"x-api-key": [KEYS["alice"], KEYS["alice"]]},
        {"x-api-key": KEYS["globex"], **bearer("acme")},
        {"x-api-key": KEYS["bob"], **bearer("alice")},
    ],
)
def test_no_key_or_two_callers_is_a_401(headers):
    with pytest.raises(Refusal) as caught:
        admission(who=None, headers=headers)
    assert caught.value.status == 401


def test_a_keys_own_user_wins_over_the_listeners_source():
    how = {"headers": {"x-user": "mallory"}, "user": "header:X-User"}
    assert [who(who=key, **how)[1] for key in ("alice", "app", "acme")] == ["alice", None, "mallory"]


def test_only_an_apps_key_can_name_its_user():
    headers = {"x-openwebui-user-id": "carol"}
    assert [who(who=key, headers=headers)[1] for key in ("app", "alice", "acme")] == ["carol", "alice", None]


def test_a_tenants_policy_also_holds_when_envoy_names_the_tenant():
    assert admission(who=None, tenant="header:x-t", headers={"x-t": "newcomer"}).identity.tenant == "newcomer"
    for tenant, reason in (("former", "tenant_disabled"), ("clinic", "no_user")):
        with pytest.raises(Refusal, match=reason):
            admission(who=None, tenant="header:x-t", headers={"x-t": tenant})


@pytest.mark.parametrize("value", [[], "", ["a", "b"], b"\xff"])
def test_a_missing_source_never_falls_back_to_a_key(value):
    with pytest.raises(Refusal, match="no_identity"):
        admission(who="acme", tenant="header:x-t", headers={"x-t": value})
