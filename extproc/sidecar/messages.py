"""Translates between Envoy's messages and our values."""

from collections.abc import Mapping
from functools import lru_cache
from typing import cast

from extproc.isolation.decision import Answer, Decision
from extproc.isolation.headers import AFFINITY
from extproc.isolation.identity import Identity
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.sidecar.wire import ext_proc_pb2 as wire

NAMESPACE = "saltgate"
_OVERWRITE = wire.HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD
SEND_THE_BODY = wire.ProcessingResponse(request_headers={}).SerializeToString()
"""The reply to the headers of a request with a body. It changes nothing, and has no marker."""
MORE_TIME = wire.ProcessingResponse(override_message_timeout={"seconds": 120}).SerializeToString()
"""Envoy grants it if its max_message_timeout is at least as long."""


def read_headers(data: bytes) -> tuple[Request, bool]:
    """The request, and whether Envoy is in the one mode in which it waits for us and sends the body whole."""
    message = wire.ProcessingRequest.FromString(data)
    head, attributes = message.request_headers, message.attributes
    headers: dict[str, list[bytes]] = {}
    for header in head.headers.headers[:]:  # a slice is quicker to go through
        headers.setdefault(header.key, []).append(header.raw_value)
    request = Request(
        headers,
        has_body=not head.end_of_stream,
        metadata=message.metadata_context.filter_metadata,
        attributes=cast("Mapping[str, object]", attributes["envoy.filters.http.ext_proc"]) if attributes else {},
    )
    buffered = message.protocol_config.request_body_mode == wire.ProtocolConfiguration.BUFFERED
    return request, buffered and bool(headers) and not message.observability_mode


def read_body(data: bytes) -> bytes:
    """The whole body, also where trailers follow. Any other kind of message reads as an empty one, which is refused."""
    return wire.ProcessingRequest.FromString(data).request_body.body


def decision_reply(decision: Decision, conversation: str | None, engine_key: str | None) -> bytes:
    """The new body, the header changes and the marker go in one message, so Envoy gets all of them or none."""
    has_body = decision.body is not None
    headers, marker = tuple(decision.set_headers.items()), tuple(decision.marker.items())
    reply = wire.ProcessingResponse.FromString(_callers_part(has_body, headers, marker, engine_key))
    response = (reply.request_body if has_body else reply.request_headers).response
    response.header_mutation.remove_headers.extend(decision.remove_headers)
    own_headers = {AFFINITY: conversation} if conversation else {}
    if decision.body is not None:
        own_headers["content-length"] = str(len(decision.body))
        response.body_mutation.body = decision.body
    _set(response.header_mutation, own_headers)
    return reply.SerializeToString()


@lru_cache(128)  # few, since a user's id can be as long as a header
def _callers_part(
    has_body: bool,
    headers: tuple[tuple[str, str], ...],
    marker: tuple[tuple[str, str | bool], ...],
    engine_key: str | None,
) -> bytes:
    """The part of a reply that is the same in a caller's next request. To parse it is quicker than to build it."""
    reply = wire.ProcessingResponse()
    mutation = (reply.request_body if has_body else reply.request_headers).response.header_mutation
    mutation.SetInParent()
    _set(mutation, dict(headers))
    if engine_key:
        _set(mutation, {"authorization": f"Bearer {engine_key}"})
    _mark(reply, dict(marker))
    return reply.SerializeToString()


def refusal_reply(refusal: Refusal, for_anthropic: bool, identity: Identity | None) -> bytes:
    reply = _own_reply(refusal.status, refusal.as_json(for_anthropic), refusal.reason, identity)
    extra = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": str(refusal.retry_after)}}
    _set(reply.immediate_response.headers, extra.get(refusal.status, {}))
    _mark(reply, {"refused": True})  # tells local_reply_config to leave the body alone
    return reply.SerializeToString()


def answer_reply(answer: Answer, identity: Identity) -> bytes:
    return _own_reply(200, answer.body, "answered", identity).SerializeToString()


def _own_reply(status: int, body: bytes, reason: str, identity: Identity | None) -> wire.ProcessingResponse:
    """A reply in vLLM's place. Its marker names the caller for the log, and admits nothing."""
    reply = wire.ProcessingResponse()
    response = reply.immediate_response
    response.status.code, response.body, response.details = status, body, f"saltgate_{reason}"
    _set(response.headers, {"content-type": "application/json"})
    _mark(reply, identity.for_the_marker() if identity else {})
    return reply


def _mark(reply: wire.ProcessingResponse, values: Mapping[str, str | bool]) -> None:
    fields = reply.dynamic_metadata.fields[NAMESPACE].struct_value.fields
    for name, value in values.items():
        if isinstance(value, str):
            fields[name].string_value = value
        else:
            fields[name].bool_value = value


def _set(mutation: wire.HeaderMutation, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        header = mutation.set_headers.add(append_action=_OVERWRITE).header
        header.key, header.raw_value = name, value.encode()
