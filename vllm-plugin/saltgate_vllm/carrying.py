"""Carries the caller's header from the guard to the engine, which runs in another process.

The guard notes the header in a context variable, which every task that serves the request inherits. vLLM registers
each sequence with its `OutputProcessor` just before it sends it to the engine, whatever the route. There the header
joins the sequence's `trace_headers`, which reach the scheduler unchanged. Tracing reads only its own keys from them.

`AsyncLLM._add_request` would not do as the place, because the choices of a request with `n` above 1 go around it.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from inspect import signature
from typing import Any

from saltgate_vllm.caller import ANONYMOUS, HEADER, Caller, caller_of, parse

_header: ContextVar[str | None] = ContextVar("saltgate_caller")  # unset where a request has not passed the guard
_log = logging.getLogger("vllm.saltgate")


@contextmanager
def calling_as(header: str | None) -> Iterator[None]:
    """Names the caller of all that the block asks of the engine. The header must be one that `parse` accepts."""
    token = _header.set(header)
    try:
        yield
    finally:
        _header.reset(token)


def current_caller() -> Caller:
    header = _header.get(None)
    return ANONYMOUS if header is None else parse(header)


def install() -> None:
    from vllm.v1.engine.output_processor import OutputProcessor

    stock = OutputProcessor.add_request

    @wraps(stock)
    def add_request(processor: Any, request: Any, *arguments: Any, **options: Any) -> None:
        _name_the_caller(request)
        stock(processor, request, *arguments, **options)
        if state := processor.request_states.get(request.request_id):  # the end of a streamed input removes it
            state.saltgate_caller = caller_of(request)

    OutputProcessor.add_request = add_request


def _name_the_caller(request: Any) -> None:
    headers = {name: value for name, value in (request.trace_headers or {}).items() if name != HEADER}
    try:
        if header := _header.get():
            headers[HEADER] = header
    except LookupError:
        _warn_of_no_guard()
    request.trace_headers = headers or None


@cache
def _warn_of_no_guard() -> None:
    _log.warning(
        "Requests reach the engine without passing saltgate's guard, so they all count as one tenant: nothing is "
        "shared out fairly, and no prompt that lists tenants is shared. Start vLLM's HTTP server with "
        "--middleware saltgate_vllm.Guard."
    )


def spare_processor() -> Any:
    """An `OutputProcessor` for proofs, which belongs to no engine."""
    from vllm.v1.engine.output_processor import OutputProcessor

    stats = "collect_stats" if "collect_stats" in signature(OutputProcessor).parameters else "log_stats"
    return OutputProcessor(None, **{stats: False})


def register_sample(processor: Any, header: str) -> Any:
    """Registers a request of one token under this header, for proofs, and returns it."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

    name = str(len(processor.request_states))
    request = EngineCoreRequest(
        request_id=name,
        external_req_id=name,
        prompt_token_ids=[0],
        mm_features=None,
        sampling_params=SamplingParams(max_tokens=1),
        pooling_params=None,
        arrival_time=0.0,
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
    )
    with calling_as(header):
        processor.add_request(request, None)
    return request


def prove() -> None:
    """Registers a request, makes the engine's own request of it, and reads the caller from that."""
    from vllm.v1.request import Request

    sent = register_sample(spare_processor(), "tenant=one&weight=2&scope=user")
    if caller_of(Request.from_engine_core_request(sent, None)) != Caller("one", 2, "user"):
        raise AssertionError("a request reached the engine without its caller")
