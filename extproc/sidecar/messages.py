"""Translates between Envoy's messages and our values."""

from collections.abc import Iterable, Mapping
from typing import cast

from extproc.isolation.admission import NO_BODY
from extproc.isolation.identity import Identity
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.isolation.scope import Scope
from extproc.sidecar.wire import ext_proc_pb2 as wire

NAMESPACE = "saltgate"


def read_headers(data: bytes) -> tuple[Request, bool]:
    """The request, and whether Envoy is in the one mode in which it waits for us and sends the body whole."""
    message = wire.ProcessingRequest.FromString(data)
    headers: dict[str, list[bytes]] = {}
    for header in message.request_headers.headers.headers:
        headers.setdefault(header.key, []).append(header.raw_value)
    request = Request(
        headers,
        has_body=not message.request_headers.end_of_stream,
        metadata=message.metadata_context.filter_metadata,
        attributes=cast(Mapping[str, object], message.attributes.get("envoy.filters.http.ext_proc", {})),
    )
    buffered = message.protocol_config.request_body_mode == wire.ProtocolConfiguration.BUFFERED
    return request, buffered and bool(headers) and not message.observability_mode


def read_body(data: bytes) -> bytes:
    """In BUFFERED mode this is the whole body, also where trailers follow and end_of_stream is false."""
    message = wire.ProcessingRequest.FromString(data)
    if not message.HasField("request_body"):
        raise Refusal(*NO_BODY)
    return message.request_body.body


def headers_reply(remove: Iterable[str], engine_key: str | None) -> bytes:
    reply = wire.ProcessingResponse()
    mutation = reply.request_headers.response.header_mutation
    mutation.remove_headers.extend(remove)
    if engine_key:
        _set(mutation, {"authorization": f"Bearer {engine_key}"})
    return reply.SerializeToString()


def body_reply(body: bytes) -> bytes:
    reply = wire.ProcessingResponse()
    response = reply.request_body.response
    response.body_mutation.body = body
    _set(response.header_mutation, {"content-length": str(len(body))})
    return reply.SerializeToString()


def marker(identity: Identity, scope: Scope | None) -> bytes:
    """What the gates look for. Append it to a reply: protobuf merges messages that are joined."""
    values = {"tenant": identity.tenant, "scope": None if scope is None else scope.name, "key": identity.key_id}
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
