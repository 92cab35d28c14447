"""Translates between Envoy's messages and our values."""

from collections.abc import Mapping
from functools import lru_cache
from typing import cast

from extproc.isolation.identity import Identity
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.isolation.scope import Scope
from extproc.sidecar.wire import ext_proc_pb2 as wire

NAMESPACE = "saltgate"
_FRAME_FROM_BYTES = 64 * 1024
_BODY_FIELDS = (
    wire.BodyMutation.BODY_FIELD_NUMBER,
    wire.CommonResponse.BODY_MUTATION_FIELD_NUMBER,
    wire.BodyResponse.RESPONSE_FIELD_NUMBER,
    wire.ProcessingResponse.REQUEST_BODY_FIELD_NUMBER,
)
_BUFFERED = wire.ProtocolConfiguration.BUFFERED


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
    buffered = message.protocol_config.request_body_mode == _BUFFERED
    return request, buffered and bool(headers) and not message.observability_mode


def read_body(data: bytes) -> bytes:
    """The whole body, also where trailers follow. Any other kind of message reads as an empty one, which is refused."""
    return wire.ProcessingRequest.FromString(data).request_body.body


@lru_cache(64)
def headers_reply(remove: tuple[str, ...], engine_key: str | None) -> bytes:
    reply = wire.ProcessingResponse()
    mutation = reply.request_headers.response.header_mutation
    mutation.remove_headers.extend(remove)
    if engine_key:
        _set(mutation, {"authorization": f"Bearer {engine_key}"})
    return reply.SerializeToString()


def body_reply(body: bytes, identity: Identity, scope: Scope | None) -> bytes:
    """The new body, its length and the marker, in one message."""
    reply = wire.ProcessingResponse.FromString(_blank_body_reply(identity.tenant, identity.key_id, scope))
    response = reply.request_body.response
    response.header_mutation.set_headers[0].header.raw_value = b"%d" % len(body)
    if len(body) < _FRAME_FROM_BYTES:
        response.body_mutation.body = body
        return reply.SerializeToString()
    return b"".join((reply.SerializeToString(), _body_frame(len(body)), body))


def _body_frame(size: int) -> bytes:
    """What precedes a body on the wire, as request_body.response.body_mutation.body. It spares three copies of it."""
    frame = b""
    for number in _BODY_FIELDS:
        rest = size + len(frame)
        # Wire type 2, then the length as a varint of four bytes, which holds up to 256 MiB.
        frame = (
            bytes((number << 3 | 2, rest & 127 | 128, rest >> 7 & 127 | 128, rest >> 14 & 127 | 128, rest >> 21))
            + frame
        )
    return frame


@lru_cache(4096)
def _blank_body_reply(tenant: str, key_id: str | None, scope: Scope | None) -> bytes:
    reply = wire.ProcessingResponse.FromString(_marker(tenant, key_id, scope))
    _set(reply.request_body.response.header_mutation, {"content-length": ""})
    return reply.SerializeToString()


def marked(reply: bytes, identity: Identity) -> bytes:
    """For a request without a body. protobuf merges messages that are joined."""
    return reply + _marker(identity.tenant, identity.key_id, None)


def _marker(tenant: str, key_id: str | None, scope: Scope | None) -> bytes:
    """What the gates look for."""
    values = {"tenant": tenant, "scope": None if scope is None else scope.name, "key": key_id}
    reply = wire.ProcessingResponse()
    reply.dynamic_metadata[NAMESPACE] = {"admitted": True, **{name: text for name, text in values.items() if text}}
    return reply.SerializeToString()


def refusal_reply(refusal: Refusal, path: bytes) -> bytes:
    reply = wire.ProcessingResponse()
    response = reply.immediate_response
    response.status.code = refusal.status
    response.body = refusal.as_json(path)
    response.details = f"saltgate_{refusal.reason}"
    extra = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(refusal.status, {})
    _set(response.headers, {"content-type": "application/json", **extra})
    reply.dynamic_metadata[NAMESPACE] = {"refused": True}  # tells local_reply_config to leave the body alone
    return reply.SerializeToString()


def _set(mutation: wire.HeaderMutation, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        option = mutation.set_headers.add(append_action=wire.HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD)
        option.header.key = name
        option.header.raw_value = value.encode()
