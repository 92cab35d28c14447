"""How many sequences a request asks for. The shapes are those of vLLM's request models."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from extproc.isolation import body as bodies
from extproc.isolation.body import Body, LazyBody
from extproc.isolation.refusal import Refusal
from extproc.isolation.rules import apply
from tests.unit.rules import SECRET, admission

TURN = {"role": "user", "content": "x"}
PARTS = {"content": [{"type": "text", "text": "x"}]}
POOLING = ("/v1/embeddings", "/pooling", "/classify")


def is_refused(path, document):
    """On both parsers, and however the JSON is spaced."""
    outcomes = set()
    for kind, indent in ((Body, None), (LazyBody, None), (LazyBody, 1)):
        try:
            apply(kind(json.dumps(document, indent=indent).encode()), admission(path), SECRET)
            outcomes.add(None)
        except Refusal as refusal:
            outcomes.add((refusal.status, refusal.reason))
    assert outcomes in ({None}, {(400, "too_many_sequences")})
    return outcomes != {None}


SHAPES = [
    ("/v1/chat/completions", lambda count: {"messages": [TURN] * 3, "n": count}),
    ("/v1/chat/completions", lambda count: {"messages": [TURN], "n": count, "use_beam_search": True}),
    ("/v1/chat/completions/batch", lambda count: {"messages": [[TURN, TURN]] * count}),
    ("/v1/completions", lambda count: {"prompt": "x", "prompt_embeds": None, "n": count}),
    ("/v1/completions", lambda count: {"prompt": [1, 2, 3], "n": count}),
    ("/v1/completions", lambda count: {"prompt": ["x"] * count}),
    ("/v1/completions", lambda count: {"prompt": [[1, 2]] * count, "n": None}),
    ("/v1/completions", lambda count: {"prompt": ["x"] * count, "n": -1}),
    ("/v1/completions", lambda count: {"prompt": "x", "prompt_embeds": ["AAAA"] * (count - 1)}),
    ("/v1/completions", lambda count: {"prompt": None, "prompt_embeds": "AAAA", "n": count}),
    *((path, lambda count: {"input": ["x"] * count, "n": 2}) for path in POOLING),
    *((path, lambda count: {"input": [[1, 2]] * count}) for path in POOLING),
    ("/v1/embeddings", lambda count: {"input": [[TURN]] * count}),
    ("/v1/embeddings", lambda count: {"messages": [[TURN]] * count}),
    ("/score", lambda count: {"text_1": "x", "text_2": ["x"] * count}),
    ("/score", lambda count: {"data_1": ["x"] * count, "data_2": [PARTS] * count}),
    ("/v1/score", lambda count: {"queries": "x", "items": ["x"] * count}),
    ("/v1/score", lambda count: {"queries": ["x"], "documents": ["x"] * count}),
    *(
        (path, lambda count: {"query": "x", "documents": [PARTS] * count})
        for path in ("/rerank", "/v1/rerank", "/v2/rerank")
    ),
    ("/generative_scoring", lambda count: {"query": [1, 2], "items": [[1, 2]] * count}),
]


@pytest.mark.parametrize(("path", "shape"), SHAPES)
def test_ten_thousand_sequences_pass_and_one_more_is_refused(path, shape):
    assert [is_refused(path, shape(count)) for count in (10_000, 10_001)] == [False, True]


def test_prompts_and_choices_multiply():
    assert not is_refused("/v1/completions", {"prompt": ["x"] * 100, "n": 100})
    assert is_refused("/v1/completions", {"prompt": ["x"] * 100, "n": 101})
    assert is_refused("/v1/chat/completions/batch", {"messages": [[TURN]] * 100, "n": 101})


@pytest.mark.parametrize(
    ("path", "document"),
    [
        ("/v1/completions", {"prompt": [7] * 20_000, "n": 2}),
        ("/v1/embeddings", {"input": [7] * 20_000}),
        ("/v1/embeddings", {"input": [TURN] * 20_000}),
        ("/classify", {"messages": [TURN] * 20_000}),
        ("/v1/chat/completions", {"messages": [TURN] * 20_000, "documents": [{"text": "x"}] * 20_000}),
        ("/v1/responses", {"input": [TURN] * 20_000}),
        ("/generative_scoring", {"query": [7] * 20_000, "items": ["x"]}),
    ],
)
def test_a_long_prompt_is_one_sequence(path, document):
    assert not is_refused(path, document)


@pytest.mark.parametrize("n", [10_001.0, 1e30, 10**400, "10001", " +10_001.00\n", "0010001"])
def test_n_counts_however_it_is_spelled(n):
    assert is_refused("/v1/chat/completions", {"n": n})


@given(st.text("0_+-. \t\x1f\xa0", max_size=3), st.sampled_from(["7", "10001", "1_0001"]), st.text("0_. ", max_size=3))
def test_a_text_counts_as_the_number_that_pydantic_makes_of_it(before, digits, after):
    try:
        n = TypeAdapter(int).validate_python(before + digits + after)
    except ValidationError:
        return
    assert is_refused("/v1/completions", {"n": before + digits + after}) == (n > 10_000)


@pytest.mark.parametrize("prompt", ["x" * 100_000, [7] * 100_000], ids=["text", "ids"])
def test_counting_parses_no_single_prompt(prompt, monkeypatch):
    monkeypatch.setattr(bodies, "parsed", lambda value: pytest.fail("a member was parsed"))
    unnamed = admission("/v1/completions", headers={"x-cache-scope": "request"})  # so that no other rule reads it
    assert apply(LazyBody(json.dumps({"prompt": prompt}).encode()), unnamed, SECRET).body
