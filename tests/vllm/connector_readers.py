"""Runs in vLLM's venv. Shows what the connectors' own code makes of each request on stdin, as JSON in a file."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from lmcache.integration.vllm import vllm_v1_adapter as lmcache_v1
from lmcache.integration.vllm.lmcache_mp_metadata import LMCacheMPRequestTracker
from lmcache.v1.token_database import ChunkedTokenDatabase
from vllm.distributed.kv_transfer.kv_connector.v1.offloading import scheduler as offloading
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest, ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

TOKENS, BLOCK, CHUNK = list(range(512)), 16, 256
PARSERS = {
    "/v1/chat/completions": lambda body: ChatCompletionRequest(**body),
    "/v1/chat/completions/batch": lambda body: (batch := BatchChatCompletionRequest(**body)).to_chat_completion_request(
        batch.messages[0]
    ),
    "/v1/completions": lambda body: CompletionRequest(**body),
    "/v1/responses": lambda body: ResponsesRequest(**body),
    "/v1/messages": lambda body: AnthropicServingMessages.to_chat_completion_request(AnthropicMessagesRequest(**body)),
}


def offloaded_tokens(request):
    config = SimpleNamespace(kv_group_configs=(), offload_prompt_only=False)
    state = offloading.RequestOffloadState(config, request, None, None)
    count = offloading.OffloadingConnectorScheduler._calc_num_offloadable_tokens
    return count(SimpleNamespace(config=config), state, len(TOKENS))


def lmcache_v1_saves(configs):
    blocks = list(range(len(TOKENS) // BLOCK))
    tracker = lmcache_v1.RequestTracker("id", len(TOKENS), TOKENS, blocks, request_configs=configs)
    plan = lmcache_v1.ReqMeta.from_request_tracker(tracker, BLOCK, CHUNK)
    return plan is not None and plan.save_spec.can_save


def lmcache_v1_keys(configs):
    database = ChunkedTokenDatabase()
    database.metadata = SimpleNamespace(model_name="model", world_size=1, worker_id=0, kv_dtype=torch.bfloat16)
    return [key.to_string() for _, _, key in database.process_tokens(TOKENS, request_configs=configs)]


def read(path, body):
    parsed = PARSERS[path](body)
    sampling = parsed.to_sampling_params(16, {})
    init_none_hash(sha256)  # LMCache replaces the first hash with its own
    hasher = get_request_block_hasher(BLOCK, sha256)
    request = Request("id", TOKENS, sampling, None, cache_salt=parsed.cache_salt, block_hasher=hasher)
    configs, multiprocess = lmcache_v1.extract_request_configs(sampling), LMCacheMPRequestTracker(request)
    return {
        "block_hashes": [each.hex() for each in request.block_hashes],
        "offloaded_tokens": offloaded_tokens(request),
        "lmcache_mp_salt": multiprocess.cache_salt,
        "lmcache_mp_limit": multiprocess.max_offload_tokens,
        "lmcache_v1_saves": lmcache_v1_saves(configs),
        "lmcache_v1_keys": lmcache_v1_keys(configs),
    }


Path(sys.argv[1]).write_text(json.dumps([read(path, body) for path, body in json.load(sys.stdin)]))
