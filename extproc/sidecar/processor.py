"""One gRPC call is one HTTP request. Every way out of it is a rewritten request with the marker, or a refusal."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from extproc.isolation import body, endpoints
from extproc.isolation.admission import NO_BODY, Admission, admit, headers_to_remove
from extproc.isolation.identity import Tenants
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.isolation.salt import Secret
from extproc.isolation.settings import Settings
from extproc.sidecar import messages
from extproc.sidecar.log import log, log_fault

_WRONG_MODE = (
    "Envoy is set up wrongly: ext_proc needs request_header_mode SEND and request_body_mode BUFFERED, "
    "without observability_mode."
)
_FAULT = "saltgate failed on this request and did not forward it. Its log has the place."


class Stream(Protocol):
    """What we use of grpc.aio's context. Messages stay bytes, so that a malformed one is refused like the rest."""

    async def read(self) -> object: ...
    async def write(self, message: bytes) -> None: ...
    def invocation_metadata(self) -> Iterable[tuple[str, str]]: ...


@dataclass(slots=True)
class Call:
    """As much as is known of a request so far, for its refusal and the log."""

    request: Request = field(default_factory=lambda: Request({}, has_body=False))
    admission: Admission | None = None

    @property
    def request_id(self) -> str:
        return self.request.first("x-request-id")[:128].decode(errors="replace")


@dataclass
class Processor:
    secret: Secret
    defaults: Settings
    tenants: Tenants
    engine_key: str | None = field(default=None, repr=False)

    async def process(self, stream: Stream) -> None:
        """Returning ends the call, so that the sidecar plays no part in the response and can restart during it."""
        call = Call()
        try:
            last_reply = await self._decide(stream, call)
        except Refusal as refusal:
            last_reply = self._refuse(refusal, call)
        except Exception as error:
            log_fault(error, request_id=call.request_id)
            last_reply = self._refuse(Refusal(500, "fault", _FAULT), call)
        await stream.write(last_reply)

    async def _decide(self, stream: Stream, call: Call) -> bytes:
        admission = self._on_headers(await _read(stream), stream.invocation_metadata(), call)
        reply = messages.headers_reply(headers_to_remove(call.request, admission.identity), self.engine_key)
        if not call.request.has_body:  # only an opened GET gets here without one
            return reply + messages.marker(admission.identity, None)
        await stream.write(reply)
        return self._on_body(messages.read_body(await _read(stream)), admission)

    def _on_headers(self, message: bytes, metadata: Iterable[tuple[str, str]], call: Call) -> Admission:
        call.request, safe_mode = messages.read_headers(message)
        if not safe_mode:  # in the other modes Envoy can forward bytes that we never saw, even past a gate
            raise Refusal(500, "wrong_mode", _WRONG_MODE)
        settings = self.defaults.override(metadata)
        endpoint = endpoints.find(call.request, settings.path_prefix, settings.open)
        call.admission = admit(call.request, endpoint, settings, self.tenants)
        return call.admission

    def _on_body(self, content: bytes, admission: Admission) -> bytes:
        rewritten = body.rewrite(content, admission, self.secret)
        return messages.body_reply(rewritten.body) + messages.marker(admission.identity, rewritten.scope)

    def _refuse(self, refusal: Refusal, call: Call) -> bytes:
        log(
            "error" if refusal.status == 500 else "info",
            "refused",
            request_id=call.request_id,
            tenant=call.admission and call.admission.identity.tenant,
            status=refusal.status,
            reason=refusal.reason,
            message=refusal.message,
        )
        return messages.refusal_reply(refusal, call.request.path)


async def _read(stream: Stream) -> bytes:
    message = await stream.read()
    if not isinstance(message, bytes):  # Envoy has closed its side. Ending quietly would tell it to carry on.
        raise Refusal(*NO_BODY)
    return message
