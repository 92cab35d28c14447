"""One gRPC call is one HTTP request. Every way out of it is a rewritten request with the marker, or a refusal."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from time import perf_counter
from typing import Protocol

from extproc.isolation import endpoints
from extproc.isolation.admission import NO_BODY, Admission, admit, headers_to_remove
from extproc.isolation.identity import Tenants
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.isolation.scope import Scope
from extproc.isolation.settings import Settings
from extproc.sidecar import messages
from extproc.sidecar.budget import Budget
from extproc.sidecar.log import log, log_fault
from extproc.sidecar.metrics import Metrics
from extproc.sidecar.rewriter import Rewriter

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


class TenantsSource(Protocol):
    current: Tenants


@dataclass(slots=True)
class Call:
    """As much as is known of a request so far, for its refusal, the log and the metrics."""

    request: Request = Request({}, has_body=False)  # noqa: RUF009 (frozen)
    endpoint: str = "other"
    tenant: str | None = None
    scope: Scope | None = None
    seconds: float = 0

    @property
    def request_id(self) -> str:
        return self.request.first("x-request-id")[:128].decode(errors="replace")


@dataclass
class Processor:
    defaults: Settings
    tenants: TenantsSource
    rewriter: Rewriter
    budget: Budget
    metrics: Metrics
    engine_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._settings = lru_cache(256)(self.defaults.override)

    async def process(self, stream: Stream) -> bytes:
        """Returns the last reply. It ends the call, so that the sidecar can restart during the response."""
        call = Call()
        try:
            last_reply = await self._decide(stream, call)
        except Refusal as refusal:
            return self._refuse(refusal, call)
        except Exception as error:
            log_fault(error, request_id=call.request_id)
            return self._refuse(Refusal(500, "fault", _FAULT), call)
        self._count(call, "admitted")
        return last_reply

    async def _decide(self, stream: Stream, call: Call) -> bytes:
        admission = self._on_headers(_message(await stream.read()), stream.invocation_metadata(), call)
        reply = messages.headers_reply(headers_to_remove(call.request, admission.identity), self.engine_key)
        if not call.request.has_body:  # only an opened GET gets here without one
            return messages.marked(reply, admission.identity)

        tenant, size = admission.identity.tenant, admission.size
        if size is None:
            size = await self.budget.take_unknown(tenant)
        else:
            self.budget.take(tenant, size)
        try:
            await stream.write(reply)
            return await self._on_body(messages.read_body(_message(await stream.read())), admission, call)
        finally:
            self.budget.give_back(tenant, size)

    def _on_headers(self, message: bytes, metadata: Iterable[tuple[str, str]], call: Call) -> Admission:
        started = perf_counter()
        call.request, safe_mode = messages.read_headers(message)
        if not safe_mode:  # in the other modes Envoy can forward bytes that we never saw, even past a gate
            raise Refusal(500, "wrong_mode", _WRONG_MODE)
        settings = self._settings(tuple(metadata))
        endpoint = endpoints.find(call.request, settings.path_prefix, settings.open)
        call.endpoint = endpoint.path
        admission = admit(call.request, endpoint, settings, self.tenants.current)
        call.tenant, call.seconds = admission.identity.tenant, perf_counter() - started
        return admission

    async def _on_body(self, content: bytes, admission: Admission, call: Call) -> bytes:
        started = perf_counter()
        self.metrics.body_bytes.observe(len(content))
        job = self.rewriter.rewrite(content, admission)
        del content  # up to 32 MiB, which must not be held here while a helper works on its own copy
        rewritten = await job
        call.scope = rewritten.scope
        for name in rewritten.dropped:
            self.metrics.dropped.labels(name).inc()
        if admission.scope is Scope.session and rewritten.scope is Scope.request:
            self.metrics.session_fallbacks.inc()
        reply = messages.body_reply(rewritten.body, admission.identity, rewritten.scope)
        self.metrics.seconds.observe(call.seconds + perf_counter() - started)
        return reply

    def _refuse(self, refusal: Refusal, call: Call) -> bytes:
        self._count(call, "refused")
        self.metrics.refusals.labels(refusal.reason).inc()
        details = {"status": refusal.status, "reason": refusal.reason, "message": refusal.message}
        level = "error" if refusal.status == 500 else "info"
        log(level, "refused", request_id=call.request_id, tenant=call.tenant, **details)
        return messages.refusal_reply(refusal, call.request.path)

    def _count(self, call: Call, outcome: str) -> None:
        labels = [call.endpoint, "" if call.scope is None else call.scope.name, outcome]
        if self.metrics.by_tenant:  # an identity provider can name tenants without end, and the file can't
            labels.append(call.tenant if call.tenant and call.tenant in self.tenants.current.policies else "")
        self.metrics.requests(*labels).inc()


def _message(message: object) -> bytes:
    if not isinstance(message, bytes):  # Envoy has closed its side. Ending quietly would tell it to carry on.
        raise Refusal(*NO_BODY)
    return message
