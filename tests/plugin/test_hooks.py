"""The plugin on vLLM's own functions, without a server. `make test-plugin` runs it on each vLLM that we support."""

import asyncio
import json
import logging
import resource
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, patch

import httpx
import pytest
import torch
from fastapi import FastAPI
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.engine.protocol import StreamingInput
from vllm.entrypoints.serve.instrumentator import health
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.exceptions import MaxQueuedTokensError, QueueOverflowError
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.multimodal.parse import MultiModalDataParser, parse_mm_uuids
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.platforms import current_platform
from vllm.pooling_params import PoolingParams
from vllm.renderers.base import BaseRenderer
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

import saltgate_vllm
from saltgate_vllm import CannotStart, carrying, grammars, public_prompts
from saltgate_vllm.caller import ANONYMOUS, HEADER, Caller, caller_of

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


@pytest.fixture(autouse=True)
def no_prompts_are_left_declared():
    yield
    public_prompts.declared.clear()
    public_prompts.declared_for.clear()


@pytest.fixture
def warnings():
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("vllm.saltgate").addHandler(handler)
    yield said
    logging.getLogger("vllm.saltgate").removeHandler(handler)


def header(tenant, scope="user", weight=1):
    return f"tenant={tenant}&weight={weight}&scope={scope}"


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


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(cases(), st.integers(0, 3), st.integers(-1, 1))
def test_a_prompt_that_lists_tenants_is_shared_within_each_of_them_alone(case, public_blocks, off):
    prompts, tokens, block, lookahead, generated, fields, listed = case
    public = min(max(public_blocks * block + off, 0), listed)
    public_prompts.declared[:] = [tokens[:public]]
    public_prompts.declared_for.update(clinic=prompts, lab=prompts)

    def hashes_of(salt, *caller):
        headers = {HEADER: header(*caller)} if caller else None
        return hashes(tokens, salt, block, lookahead, generated, trace_headers=headers, **fields)

    def assert_shared(length, theirs):
        ours = hashes_of("a", "clinic")
        assert [ours_one for ours_one in ours if ours_one in theirs] == ours[: max(length - lookahead, 0) // block]

    assert_shared(listed, hashes_of("b", "clinic", "session"))
    assert_shared(0, hashes_of("b", "clinic", "request"))
    for stranger in (hashes_of("b", "lab"), hashes_of("b", "globex"), hashes_of("b"), hashes_of("clinic")):
        assert_shared(public, stranger)
    assert_shared(public, hashes_of(None, "globex", "none"))


def test_a_prompt_that_is_not_public_keeps_vllms_own_hashes(monkeypatch):
    public_prompts.declared[:] = [[1] * 40]
    ours = hashes([1] * 3 + [2] * 60, "a", 16)
    monkeypatch.setattr(kv_cache_utils, "generate_block_hash_extra_keys", STOCK_KEYS)
    assert ours == hashes([1] * 3 + [2] * 60, "a", 16)


def test_a_salt_that_vllm_has_added_to_shares_nothing():
    public_prompts.declared[:] = [[1] * 40]
    assert set(hashes([1] * 40, "prefix-lm:1:a", 16)).isdisjoint(hashes([1] * 40, "prefix-lm:2:a", 16))


def test_entries_are_rendered_with_the_models_template_and_a_short_one_is_named(config, warnings):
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


def test_an_entry_with_tenants_is_declared_for_them_and_not_for_all(config):
    public_prompts.declare([{"prompt": "Hi", "tenants": ["clinic", "lab"]}], config)
    assert (public_prompts.declared, list(public_prompts.declared_for)) == ([], ["clinic", "lab"])


@pytest.mark.parametrize(
    ("holder", "name", "value", "cause"),
    [
        (kv_cache_utils, "generate_block_hash_extra_keys", STOCK_KEYS, "block hashes"),
        (kv_cache_utils, "generate_block_hash_extra_keys", lambda *_: (None, 0), "block hashes"),
        (XgrammarBackend, "compile_grammar", STOCK_COMPILE, "grammars"),
        (BaseRenderer, "_process_tokens", BaseRenderer._process_tokens.__wrapped__, "media hashes"),
        (BaseRenderer, "_process_tokens_async", BaseRenderer._process_tokens_async.__wrapped__, "media hashes"),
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

    def compile_as(salt, backend="xgrammar", tenant=None, **wish):
        params = StructuredOutputsParams(**wish)
        params._backend = backend
        request = Request("r", [0], SamplingParams(max_tokens=1, structured_outputs=params), None, cache_salt=salt)
        request.trace_headers = tenant and {HEADER: header(tenant)}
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


@pytest.mark.parametrize("megabytes", ["512", "1"])
def test_one_tenants_many_salts_push_out_only_its_own_grammars(engine, monkeypatch, megabytes):
    monkeypatch.setenv("VLLM_XGRAMMAR_CACHE_MB", megabytes)
    engine.compile("quiet", tenant="quiet", regex="ab")
    for number in range(grammars.MOST_SALTS + 10):
        engine.compile(f"salt-{number}", tenant="noisy", regex="[a-c]b")
    by_salt = engine.backend().saltgate_caches.by_salt
    assert "quiet" in by_salt and "salt-0" not in by_salt and f"salt-{number}" in by_salt


def test_nothing_about_a_tools_schema_is_cached_for_everyone():
    if find_spec("vllm.parser.response_template_grammar"):  # vLLM 0.32 has no such caches
        from vllm.parser import response_template_grammar as module

        with patch("xgrammar.Grammar") as grammar:
            for _ in range(2):
                assert module._json_compiles("{}") and module._regex_compiles("a")
        assert grammar.from_json_schema.call_count == grammar.from_regex.call_count == 2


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


def image_hash(salt, scope="tenant", uuid=None, colour="red"):
    def hash_media(tokens, media, mm_uuids, **_):
        inputs = ProcessorInputs(tokens, MultiModalDataParser().parse_mm_data(media), parse_mm_uuids(mm_uuids))
        return {"type": "multimodal", "hashes": inputs.get_mm_hashes("model", "blake3")}

    chunk = {"type": "image", "image": Image.new("RGB", (4, 4), colour), "uuid": uuid}
    prompt = {"prompt_token_ids": [0], "cache_salt": salt}
    prompt |= {"multi_modal_data": {"vision_chunk": [chunk]}, "multi_modal_uuids": {"vision_chunk": [uuid]}}
    with carrying.calling_as(header("acme", scope)):
        return BaseRenderer._process_tokens(SimpleNamespace(_process_multimodal=hash_media), prompt)["hashes"]


def test_a_vision_chunk_is_found_again_only_within_its_scope():
    assert image_hash("b") != image_hash("a") == image_hash("a") != image_hash("a", colour="blue")
    assert image_hash(None) != image_hash(None)
    assert image_hash(None, "none") == image_hash(None, "none")
    assert image_hash("a", uuid="keyed") == image_hash("a", uuid="keyed", colour="blue")


@pytest.fixture
def llm(config, monkeypatch):
    """vLLM's own API side, with a stand-in for the engine. `sent` has what reached that, and nothing ever ends."""
    sent, core = [], MagicMock(get_supported_tasks_async=AsyncMock(return_value=("generate", "embed")))
    core.resources.engine_dead = False
    core.add_request_async = AsyncMock(side_effect=lambda it: sent.append(Request.from_engine_core_request(it, None)))
    monkeypatch.setattr("vllm.v1.engine.async_llm.EngineCoreClient.make_async_mp_client", lambda **_: core)
    monkeypatch.setattr(AsyncLLM, "_run_output_handler", lambda _: None)
    llm = AsyncLLM(config, None, log_stats=False, log_requests=False)
    llm.sent = sent
    return llm


def send(llm, caller, tokens=1, params=None, **options):
    prompt = {"type": "token", "prompt_token_ids": [1] * tokens}
    with carrying.calling_as(caller):
        asyncio.run(llm.add_request("r", prompt, params or SamplingParams(max_tokens=1), **options))


def test_every_kind_of_request_reaches_the_engine_with_its_caller(llm):
    async def stream():
        async def pieces():
            yield StreamingInput({"prompt_token_ids": [1]})

        queue = await llm.add_request("s", pieces(), SamplingParams(max_tokens=1, output_kind=RequestOutputKind.DELTA))
        await queue._input_stream_task

    send(llm, header("one"))
    send(llm, header("choices", "request", 4), params=SamplingParams(max_tokens=1, n=3))
    with patch.object(llm.input_processor, "_validate_params"):  # this model doesn't embed
        send(llm, header("pooling"), params=PoolingParams(task="embed"))
    with carrying.calling_as(header("stream")):
        asyncio.run(stream())
    send(llm, None)
    assert [caller_of(request) for request in llm.sent] == [
        Caller("one", 1, "user"),
        *[Caller("choices", 4, "request")] * 3,
        Caller("pooling", 1, "user"),
        *[Caller("stream", 1, "user")] * 2,
        ANONYMOUS,
    ]


def test_trace_headers_are_kept_and_cannot_name_the_caller(llm, monkeypatch):
    monkeypatch.setattr(llm.observability_config, "otlp_traces_endpoint", "set")
    for caller in (header("acme"), None):
        send(llm, caller, trace_headers={"traceparent": "00", HEADER: header("globex")})
    assert [request.trace_headers for request in llm.sent] == [
        {"traceparent": "00", HEADER: header("acme")},
        {"traceparent": "00"},
    ]


def test_the_log_says_once_that_the_guard_is_missing(llm, warnings):
    carrying._warn_of_no_guard.cache_clear()
    send(llm, None)
    assert warnings == []
    for _ in range(2):
        asyncio.run(llm.add_request("r", {"type": "token", "prompt_token_ids": [1]}, SamplingParams(max_tokens=1)))
    assert ["--middleware saltgate_vllm.Guard" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("root_path", ["", "/", "/llm"])
def test_the_guard_works_in_front_of_vllms_own_key_check_and_health_route(llm, monkeypatch, root_path):
    monkeypatch.setenv("VLLM_API_KEY", "the-key")
    monkeypatch.setenv("SALTGATE_OPEN_PATHS", "/v1/models")
    llm.engine_core.is_sleeping_async = AsyncMock(side_effect=[False, True])
    app = FastAPI(root_path=root_path)
    app.state.engine_client = llm
    app.include_router(health.router)
    app.get("/v1/models")(lambda: {"data": []})
    app.add_middleware(AuthenticationMiddleware, tokens=["the-key"])
    app.add_middleware(saltgate_vllm.Guard)

    async def statuses():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://vllm" + root_path)
        return [(await client.get(path)).status_code for path in ("/health", "/health", "/v1/models", "/docs")]

    assert asyncio.run(statuses()) == [200, 503, 200, 401]


def admitted(llm, caller, error, **options):
    """How many such requests in a row get in."""
    for count in range(100):
        try:
            send(llm, caller, **options)
        except error:
            return count
    raise AssertionError("the queue has no bound")


@pytest.mark.parametrize(
    ("limit", "error"), [("max_num_queued_reqs", QueueOverflowError), ("max_num_queued_tokens", MaxQueuedTokensError)]
)
def test_a_full_queue_refuses_the_tenant_that_filled_it(llm, monkeypatch, limit, error):
    monkeypatch.setattr(llm.scheduler_config, limit, 12)
    llm.logger_manager = MagicMock()
    callers = [header("noisy"), header("quiet", weight=3), header("noisy"), None]
    assert [admitted(llm, caller, error) for caller in callers] == [12, 9, 0, 1]
    assert llm.logger_manager.record_admission_rejection.call_count == 4


def test_a_requests_choices_all_count_against_its_tenants_share(llm, monkeypatch):
    monkeypatch.setattr(llm.scheduler_config, "max_num_queued_reqs", 12)
    params = SamplingParams(max_tokens=1, n=5)
    assert [admitted(llm, header(name), QueueOverflowError, params=params) for name in "ab"] == [2, 1]


def test_one_prompt_far_over_the_limit_on_tokens_does_not_shut_others_out(llm, monkeypatch):
    monkeypatch.setattr(llm.scheduler_config, "max_num_queued_tokens", 12)
    assert admitted(llm, header("noisy"), MaxQueuedTokensError, tokens=2000) == 1
    assert admitted(llm, header("quiet"), MaxQueuedTokensError, tokens=4) == 2


def test_a_tenant_gains_nothing_from_a_second_api_server(llm, monkeypatch):
    monkeypatch.setattr(llm.scheduler_config, "max_num_queued_reqs", 12)
    llm.admission_stats = SimpleNamespace(get_num_requests=lambda: 6 + len(llm.sent))
    assert admitted(llm, header("noisy"), QueueOverflowError) == 6
    assert admitted(llm, header("quiet"), QueueOverflowError) > 1


@pytest.mark.parametrize(
    ("holder", "name", "cause"), [(OutputProcessor, "add_request", "requests"), (AsyncLLM, "check_admission", "queue")]
)
def test_a_server_in_which_a_hook_is_not_in_force_does_not_get_its_guard(monkeypatch, holder, name, cause):
    monkeypatch.setenv("VLLM_API_KEY", "the-key")
    monkeypatch.setattr("vllm.plugins.plugins_loaded", True)
    assert saltgate_vllm.Guard
    monkeypatch.setattr(holder, name, getattr(holder, name).__wrapped__)
    with pytest.raises(CannotStart, match=cause):
        saltgate_vllm.Guard  # noqa: B018
