import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.isolation.identity import Key, Policy, Tenants
from extproc.isolation.refusal import Refusal
from extproc.isolation.scope import Scope
from tests.common import salt_of
from tests.people import HASHES
from tests.unit.rules import SECRET, admission, decide, rewritten

ORDER = ["none", "tenant", "user", "session", "request"]
scopes = st.sampled_from(ORDER)


def maybe(value):
    return st.sampled_from([None, value])


@settings(max_examples=2000)
@given(
    scopes, scopes, st.none() | scopes, maybe("alice"), maybe("s1"), maybe("s2"), st.sampled_from(["drop", "narrow"])
)
def test_no_mix_of_choices_is_wider_than_any_of_them(listener, tenant, client, user, header, body_salt, client_salt):
    known = Tenants({"acme": Policy(Scope[tenant])}, {HASHES["acme"]: Key("acme", user)})
    headers = {name: text for name, text in {"x-cache-scope": client, "x-cache-session": header}.items() if text}
    session = header or (body_salt if client_salt == "narrow" else None)
    choices = [listener, tenant, client or "none", "session" if session else "none"]

    def run():
        admitted = admission(headers=headers, known=known, scope=listener, client_salt=client_salt)
        return decide(json.dumps({"cache_salt": body_salt}).encode(), admitted, SECRET)

    if "user" in choices and not user:
        with pytest.raises(Refusal) as caught:
            run()
        assert caught.value.status == 403
        return

    result = run()
    salt = json.loads(result.body).get("cache_salt")
    narrowest = max(choices, key=ORDER.index)
    assert result.marker["scope"] == ("request" if narrowest == "session" and not session else narrowest)
    if result.marker["scope"] == "request":
        assert len(salt) == 43
        assert salt != json.loads(run().body)["cache_salt"]
    else:
        ids = {"tenant": "acme", "user": f"acme/{user}", "session": f"acme/{user or ''}/{session}"}
        assert salt == (None if narrowest == "none" else salt_of(f"v1|prod|{narrowest}|{ids[narrowest]}"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, bad) for name in ("scope", "session", "store") for bad in ("", b"\xff")),
        ("scope", ["user", "user"]),
        ("session", ["a", "b"]),
        ("store", ["true", "true"]),
        ("scope", "everyone"),
        ("session", "é" * 129),
        ("store", "0"),
    ],
)
def test_a_bad_cache_header_is_a_400_that_names_it(name, value):
    with pytest.raises(Refusal, match=f"x-cache-{name}") as caught:
        admission(who="alice", headers={f"x-cache-{name}": value})
    assert caught.value.status == 400


def test_a_session_id_may_have_256_bytes():
    assert admission(headers={"x-cache-session": "é" * 128}).requested.session == "é" * 128


@pytest.mark.parametrize("value", ["", None, 7, ["a"]])
def test_a_client_salt_that_is_no_id_is_dropped(value):
    assert rewritten({"cache_salt": value}, client_salt="narrow") == {"cache_salt": salt_of("v1|prod|tenant|acme")}


@pytest.mark.parametrize("value", ["x" * 257, "\ud83d"], ids=["long", "half a pair"])
def test_a_client_salt_is_held_to_the_rules_for_a_session_id(value):
    with pytest.raises(Refusal, match="cache_salt names a session"):
        rewritten({"cache_salt": value}, client_salt="narrow")
