"""A tenant is removed, and a new customer gets its name."""

import pytest

from extproc.isolation.identity import Key
from extproc.tenants import edits, keys
from tests.common import eventually, salt_of, saltgate
from tests.people import KEYS, bearer
from tests.site import configured

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CHAT = {"model": "base", "messages": [{"role": "user", "content": [IMAGE]}]}


def traces(site, key):
    """The salt and the media id that the engine gets, and the id of a stored response."""
    how = {"who": None, "headers": {"x-api-key": key}}
    chat = site.passed("/v1/chat/completions", CHAT, **how)
    stored = site.passed("/v1/responses", {"model": "base", "input": "x"}, **how)
    return chat.salt, chat.json["messages"][0]["content"][0]["uuid"], stored.json["request_id"]


def test_the_next_owner_of_a_name_gets_nothing_of_the_last(own):
    edits.set_policy(own.state.tenants, "acme", models=("base", "acme-lora"))
    edits.set_defaults(own.state.tenants, models=("base",))
    own.open(configured(open="stored_responses"))
    old_salt, old_media, old_response = traces(own, KEYS["acme"])
    assert own.client.get(f"/v1/responses/{old_response}", headers=bearer("acme")).status_code == 200

    result = saltgate("tenants", "remove", "acme", "--tenants", own.state.tenants)
    assert (result.returncode, "revoked 4 keys" in result.stderr) == (0, True)
    key = saltgate("keys", "add", "acme", "--tenants", own.state.tenants).stdout.strip()
    newcomer = {"x-api-key": key}
    eventually(lambda: own.post(body={"model": "base"}, who=None, headers=newcomer).status_code == 200)
    own.engine.take()

    assert [own.refused(who=who).status_code for who in ("acme", "alice", "bob", "app")] == [401] * 4
    salt, media, _ = traces(own, key)
    assert (old_salt, salt) == (salt_of("v1|prod|tenant|acme"), salt_of("v1|prod|tenant@1|acme"))
    assert media != old_media
    assert own.client.get(f"/v1/responses/{old_response}", headers=newcomer).status_code == 404
    assert own.refused(body={"model": "acme-lora"}, who=None, headers=newcomer).status_code == 404


@pytest.mark.parametrize("is_reused", [False, True])
def test_without_vllms_list_a_removed_tenants_adapter_stays_closed(own, is_reused):
    edits.set_policy(own.state.tenants, "acme", models=("acme-lora",))
    edits.remove(own.state.tenants, "acme")
    if is_reused:
        keys.add(own.state.tenants, KEYS["acme"], Key("acme"))
    own.open()
    assert own.refused(body={"model": "acme-lora"}, who="acme" if is_reused else "globex").status_code == 404


def test_a_token_that_names_a_removed_tenant_is_refused_until_the_name_is_in_use_again(own):
    edits.remove(own.state.tenants, "acme")
    config = configured(tenant="header:x-tenant")
    del config.manager["early_header_mutation_extensions"]  # the test plays the trusted hop
    own.open(config)
    assert own.passed(headers={"x-tenant": "never-listed"})
    response = own.refused(headers={"x-tenant": "acme"})
    assert (response.status_code, response.json()["error"]["code"]) == (403, "tenant_unlisted")

    assert saltgate("tenants", "set", "acme", "--tenants", own.state.tenants).returncode == 0
    eventually(lambda: own.post(headers={"x-tenant": "acme"}).status_code == 200)
    assert own.engine.one().salt == salt_of("v1|prod|tenant@1|acme")
