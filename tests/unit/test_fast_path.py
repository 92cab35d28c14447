import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.isolation import body
from tests.unit.agreement import ADMISSIONS, took_fast_path
from tests.unit.bodies import TRICKY, bodies, documents, encoded, scalars, spelled
from tests.unit.rules import SECRET, admission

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


@pytest.mark.parametrize("content", TRICKY, ids=lambda content: repr(content[:40]))
def test_known_differences_between_parsers_agree(content):
    took_fast_path(content, ADMISSIONS[0])


def test_a_prompt_that_mentions_uuid_is_not_parsed_and_keeps_its_bytes():
    messages = rb'[ {"content": "row[\"uuid\"] \u00e9", "n": 1.50} ]'
    assert messages in body.rewrite(b'{"messages":%s}' % messages, admission(), SECRET, may_parse=0).body


@pytest.mark.parametrize("content", [b'{"messages":[{"uuid":1}]}', b'{"nvext":{}}', b'{"a":NaN}'])
def test_parsing_past_the_allowance_is_left_to_the_caller(content):
    with pytest.raises(body.Heavy):
        body.rewrite(content, admission(), SECRET, may_parse=1)


def test_an_image_with_a_uuid_is_light_but_long_integers_are_not():
    def rewrite(value):
        return body.rewrite(b'{"messages":[{"uuid":1,"a":%s}]}' % value, admission(), SECRET, may_parse=500)

    assert b"uuid" not in rewrite(b'"%s"' % (b"x" * 2000)).body
    with pytest.raises(body.Heavy):
        rewrite(b"1" * 2000)
