import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.isolation import rules
from extproc.isolation.body import LazyBody
from extproc.isolation.identity import Policy, Tenants
from extproc.isolation.refusal import Refusal
from tests.unit.agreement import ADMISSIONS, took_fast_path
from tests.unit.bodies import FAST, FOR_THE_REFERENCE, NOT_JSON, bodies, documents, encoded, scalars, spelled
from tests.unit.rules import SECRET, TENANTS, admission, decide
from tests.unit.test_body import expected

admissions = st.sampled_from(ADMISSIONS)


@settings(max_examples=300)
@given(encoded(documents(scalars).flatmap(spelled), ["utf-8"]), admissions)
def test_standard_json_takes_the_fast_path_and_agrees(content, admitted):
    assert took_fast_path(content, admitted)


@settings(max_examples=600)
@given(bodies, admissions, st.integers(0), st.binary(max_size=2))
def test_odd_encodings_and_damaged_bodies_agree(content, admitted, place, damage):
    place %= len(content)
    took_fast_path(content, admitted)
    took_fast_path(content[:place] + damage + content[place + 1 :], admitted)


@pytest.mark.parametrize("content", FAST + FOR_THE_REFERENCE, ids=lambda content: repr(content[:40]))
def test_where_parsers_differ_the_right_path_runs_and_the_body_keeps_its_meaning(content):
    assert took_fast_path(content, admission()) == (content in FAST)
    got = json.loads(decide(content, admission(), SECRET).body)
    assert repr(got) == repr(expected(json.loads(content), "/v1/chat/completions"))


@pytest.mark.parametrize("content", NOT_JSON, ids=lambda content: repr(content[:40]))
def test_the_fast_path_passes_nothing_that_vllm_could_not_parse(content):
    assert not took_fast_path(content, admission())
    with pytest.raises(Refusal, match="not_json"):
        decide(content, admission(), SECRET)


TEXT = {"type": "text", "text": "a"}
ONE_MODEL = admission(known=Tenants({"acme": Policy(models=("m",))}, TENANTS.keys))


@pytest.mark.parametrize(
    "name", ["type", "text", "uuid", "image_url", "content", "output", "cache_control", "tool_calls"]
)
@pytest.mark.parametrize(
    "value", ["input_text", "adapter", "data:,a", None, [{"uuid": "u"}], [["text"]], {"uuid": "u"}]
)
def test_a_text_chat_with_one_more_field_in_a_part_or_a_message_agrees_too(name, value):
    first, more = {"role": "user", "content": "x" * 2000}, {name: value}
    for message in ({"role": "user", "content": [TEXT | more]}, {"role": "user", "content": [TEXT]} | more):
        content = json.dumps({"model": "m", "messages": [first, message]}).encode()
        with patch("secrets.token_hex", return_value="the same"):  # the uuid of a URL is random
            assert all(took_fast_path(content, admitted) for admitted in (*ADMISSIONS, ONE_MODEL))


def test_a_chat_of_text_parts_is_never_parsed_whole():
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": [TEXT | {"cache_control": {}}]}]
    body = LazyBody(json.dumps({"messages": messages}).encode())
    assert rules.apply(body, admission(), SECRET).marker["admitted"]
    assert "messages" not in body._parsed


def test_media_at_the_end_of_a_long_chat_are_scoped():
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,a"}, "uuid": "mine"}]}
    content = json.dumps({"messages": [{"role": "user", "content": "x" * 40_000}, image]}).encode()
    assert took_fast_path(content, admission())
    assert b"mine" not in decide(content, admission(), SECRET).body


def test_a_member_that_no_rule_changes_keeps_its_bytes():
    messages = rb'[ {"content": "row[\"uuid\"] \u00e9", "n": 1.50} ]'
    assert messages in decide(b'{"messages":%s}' % messages, admission(), SECRET).body


@pytest.mark.parametrize(("rest", "fast"), [(b"", True), (b',"a":NaN', False)], ids=["fast path", "reference"])
def test_a_rule_on_a_new_field_is_one_entry_and_refuses_on_both_paths(monkeypatch, rest, fast):
    def no_shortcuts(draft):
        if draft.body.get("shortcut") == {"on": True}:
            raise Refusal(400, "refused_field", "No shortcuts.")

    monkeypatch.setattr(rules, "RULES", (no_shortcuts, *rules.RULES))
    content = b'{"shortcut":{"on":true}%s}' % rest
    assert took_fast_path(content, admission()) == fast
    with pytest.raises(Refusal, match="No shortcuts"):
        decide(content, admission(), SECRET)
    assert decide(content.replace(b"true", b"false"), admission(), SECRET).marker["admitted"]
