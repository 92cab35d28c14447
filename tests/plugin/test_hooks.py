"""The plugin on vLLM's own functions, without a server. `make test-plugin` runs it on each vLLM that we support."""

import json
import logging
import resource
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

import saltgate_vllm
from saltgate_vllm import CannotStart, grammars, public_prompts

STOCK_KEYS, STOCK_COMPILE = kv_cache_utils.generate_block_hash_extra_keys, XgrammarBackend.compile_grammar
saltgate_vllm.register()
saltgate_vllm.register()
kv_cache_utils.init_none_hash(sha256)
LOOKAHEADS = [0, 1, 3] if hasattr(kv_cache_utils, "generate_lookahead_block_hash_extra_keys") else [0]


@pytest.fixture(scope="module")
def config():
    model = ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_model_len=2048, enforce_eager=True)
    with patch.object(current_platform, "check_and_update_config"):  # it asks for kernels, and we run none
        return VllmConfig(model_config=model, device_config=DeviceConfig("cpu"))


def hashes(tokens, salt, block, lookahead=0, generated=(), **fields):
    hasher = kv_cache_utils.get_request_block_hasher(block, sha256, *filter(None, [lookahead]))
    request = Request("r", tokens, SamplingParams(max_tokens=1), None, cache_salt=salt, block_hasher=hasher, **fields)
    for token in generated:
        request.append_output_token_ids(token)
    return request.block_hashes


def common(one, other):
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


@st.composite
def cases(draw):
    block = draw(st.sampled_from([4, 16, 128, 528]))  # hybrid models have blocks of several hundred tokens
    lengths = st.builds(
        lambda blocks, off: max(blocks * block + off, 1), st.integers(0, 3), st.sampled_from([-1, 0, 1, 2])
    )
    base = [n % 7 for n in range(4 * block)]
    prompts = [base[: draw(lengths)] + [10 + n] * draw(lengths) for n in range(draw(st.integers(1, 3)))]
    tokens = draw(st.sampled_from(prompts))[: draw(lengths) + draw(lengths)] + [
        draw(st.sampled_from([0, 10, 99]))
    ] * draw(lengths)
    fields, offset = {}, draw(st.integers(0, len(tokens) - 1))
    match draw(st.sampled_from(["", "", "adapter", "media", "embeddings"])):
        case "adapter":
            fields, offset = {"lora_request": LoRARequest("a", 1, "/a")}, 0
        case "media":
            position = PlaceholderRange(offset=offset, length=1)
            fields = {
                "mm_features": [
                    MultiModalFeatureSpec(data=None, modality="image", identifier="i", mm_position=position)
                ]
            }
        case "embeddings":
            fields, offset = {"prompt_embeds": torch.zeros(len(tokens), 2)}, 0
        case _:
            offset = len(tokens)
    generated = [] if fields else draw(st.sampled_from(prompts))[len(tokens) :][: 2 * block]
    public = min(max(common(tokens, prompt) for prompt in prompts), offset)
    return prompts, tokens, block, draw(st.sampled_from(LOOKAHEADS)), generated, fields, public


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(cases())
def test_exactly_the_blocks_inside_the_declared_text_are_shared(case):
    public_prompts.declared[:], tokens, block, lookahead, generated, fields, public = case
    ours, again, theirs = (hashes(tokens, salt, block, lookahead, generated, **fields) for salt in ("a", "a", "b"))
    shared = max(public - lookahead, 0) // block
    assert ours == again
    assert ours[:shared] == theirs[:shared]
    assert set(ours[shared:]).isdisjoint([*theirs, *hashes(tokens, None, block, lookahead, generated, **fields)])


def test_a_prompt_that_is_not_public_keeps_vllms_own_hashes(monkeypatch):
    public_prompts.declared[:] = [[1] * 40]
    ours = hashes([1] * 3 + [2] * 60, "a", 16)
    monkeypatch.setattr(kv_cache_utils, "generate_block_hash_extra_keys", STOCK_KEYS)
    assert ours == hashes([1] * 3 + [2] * 60, "a", 16)


def test_a_salt_that_vllm_has_added_to_shares_nothing():
    public_prompts.declared[:] = [[1] * 40]
    assert set(hashes([1] * 40, "prefix-lm:1:a", 16)).isdisjoint(hashes([1] * 40, "prefix-lm:2:a", 16))


def test_entries_are_rendered_with_the_models_template_and_a_short_one_is_named(config):
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("vllm.saltgate").addHandler(handler)
    text = "You are the clinic's assistant. " * 40
    public_prompts.declare([{"messages": [{"role": "system", "content": text}]}, {"prompt": "Hi"}], config)
    decode = StructuredOutputManager(config).tokenizer.decode
    assert list(map(decode, public_prompts.declared)) == [
        f"<|im_start|>system\n{text}<|im_end|>\n<|im_start|>user\n",
        "Hi",
    ]
    assert [warning[:15] for warning in warnings] == ["Public prompt 2"]
    with pytest.raises(CannotStart, match="Entry 1"):
        public_prompts.declare([{"messages": [{"role": "system", "content": text}], "tools": [{"name": "x"}]}], config)


@pytest.mark.parametrize(
    ("holder", "name", "value", "cause"),
    [
        (kv_cache_utils, "generate_block_hash_extra_keys", STOCK_KEYS, "block hashes"),
        (kv_cache_utils, "generate_block_hash_extra_keys", lambda *_: (None, 0), "block hashes"),
        (XgrammarBackend, "compile_grammar", STOCK_COMPILE, "grammars"),
    ],
)
def test_an_engine_in_which_a_hook_is_not_in_force_does_not_start(config, monkeypatch, holder, name, value, cause):
    monkeypatch.setattr(holder, name, value)
    with pytest.raises(CannotStart, match=cause):
        StructuredOutputManager(config)


@pytest.fixture
def engine(config):
    manager = StructuredOutputManager(config)
    manager._use_async_grammar_compilation = False

    def compile_as(salt, backend="xgrammar", **wish):
        params = StructuredOutputsParams(**wish)
        params._backend = backend
        request = Request("r", [0], SamplingParams(max_tokens=1, structured_outputs=params), None, cache_salt=salt)
        manager.grammar_init(request)
        assert request.structured_output_request.grammar.is_terminated() is False

    def backend(name="xgrammar"):
        return manager._get_backend(name) if hasattr(manager, "_get_backend") else manager.backend

    return SimpleNamespace(compile=compile_as, backend=backend)


def schema(name):
    return json.dumps({"type": "object", "properties": {name: {"type": "string", "pattern": "^[a-f]{3}-[0-9]{4}$"}}})


def test_each_salt_compiles_for_itself_and_leaves_nothing_in_the_shared_compiler(engine):
    engine.compile("first", regex="a")
    shared = {name: compiler.get_cache_size_bytes() for name, compiler in grammars._compilers(engine.backend()).items()}
    by_salt = engine.backend().saltgate_caches.by_salt
    engine.compile("a", json=schema("x"))
    size = by_salt["a"].size
    engine.compile("a", json=schema("x"))
    engine.compile("b", json=schema("x"))
    assert by_salt["a"].size == by_salt["b"].size == size > 0
    assert shared == {name: each.get_cache_size_bytes() for name, each in grammars._compilers(engine.backend()).items()}


def test_outlines_keeps_nothing(engine):
    engine.compile("a", "outlines", regex="ab")
    assert len(engine.backend("outlines").cache) == 0


def test_ten_thousand_salts_stay_within_the_bound(engine, monkeypatch):
    monkeypatch.setenv("VLLM_XGRAMMAR_CACHE_MB", "1")
    engine.compile("first", regex="ab")
    caches, before = engine.backend().saltgate_caches, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for number in range(10_000):
        engine.compile(f"salt-{number}", regex="[a-c]b")
        assert caches.size <= caches.bound == 2**20
    assert 0 < len(caches.by_salt) <= grammars.MOST_SALTS
    assert caches.size == sum(scoped.size for scoped in caches.by_salt.values())
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000  # KiB
