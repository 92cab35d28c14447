"""One gRPC call is one HTTP request. Every way out of it is a Decision, or a reply in vLLM's place."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from time import monotonic
from typing import Protocol

from extproc.isolation import endpoints, model_list
from extproc.isolation.admission import NO_BODY, Admission, admit, check_size
from extproc.isolation.catalog import Catalog, access_of
from extproc.isolation.decision import Answer
from extproc.isolation.identity import Tenants, identify
from extproc.isolation.refusal import Refusal
from extproc.isolation.salt import Secret
from extproc.isolation.settings import Settings
from extproc.routing.names import Names
from extproc.sidecar import messages
from extproc.sidecar.bounds.rates import Rates
from extproc.sidecar.bounds.scheduler import Scheduler
from extproc.sidecar.bounds.uploads import Upload, Uploads
from extproc.sidecar.journal import Call, Journal
from extproc.sidecar.rewrite import Rewritten

_WRONG_MODE = (
    "Envoy is set up wrongly: ext_proc needs request_header_mode SEND and request_body_mode BUFFERED, "
    "without observability_mode."
)
_OUT_OF_DATE = "This sidecar can't tell whether its tenants file is current, so it admits nobody. Try again."
_FAULT = "saltgate failed on this request and did not forward it. Its log has the place."


class Stream(Protocol):
    """What we use of grpc.aio's context. Messages stay bytes, so that a malformed one is refused like the rest."""

    async def read(self) -> object: ...
    async def write(self, message: bytes) -> None: ...
    def invocation_metadata(self) -> Iterable[tuple[str, str]]: ...


@dataclass(frozen=True)
class Snapshot:
    """What the supervisor has told us."""

    secret: Secret
    tenants: Tenants
    catalog: Catalog | None
    expires: float
    """On the monotonic clock. After it, a key could have been revoked without our hearing of it."""

    @property
    def is_current(self) -> bool:
        return monotonic() < self.expires


@dataclass
class Processor:
    defaults: Settings
    scheduler: Scheduler
    uploads: Uploads
    rates: Rates
    journal: Journal
    engine_key: str | None = field(default=None, repr=False)
    names: Names = field(default_factory=Names)
    snapshot: Snapshot = field(init=False)
    """Set before the first call, and replaced whenever it changes."""

    def __post_init__(self) -> None:
        self._settings = lru_cache(256)(self.defaults.override)

    async def process(self, stream: Stream) -> bytes:
        """Returns the last reply. It ends the call, so that the sidecar can restart during the response."""
        call = Call(self.snapshot.tenants)
        try:
            admission = self._on_headers(await stream.read(), stream.invocation_metadata(), call)
            if answer := model_list.answer(call.request, admission, self.snapshot.catalog):
                self.journal.answered(call)
                return messages.answer_reply(answer, admission.identity)
            rewritten = await self._on_body(stream, admission, call)
            if call.shadow:  # a dry run gets no marker, no salt and no key
                reply = messages.answer_reply(Answer(b"{}"), admission.identity)
            else:
                name = self._name(admission.identity.tenant, rewritten)
                reply = messages.decision_reply(rewritten.decision, name, self.engine_key)
            self.journal.admitted(call, admission, rewritten.decision)
            return reply
        except Refusal as error:
            refusal = error.with_traceback(None)  # its frames hold the body
        except Exception as error:
            self.journal.fault(call, error)
            refusal = Refusal(500, "fault", _FAULT)
        self.journal.refused(call, refusal)
        return messages.refusal_reply(refusal, call.request.speaks_anthropic, call.identity)

    def _on_headers(self, message: object, metadata: Iterable[tuple[str, str]], call: Call) -> Admission:
        call.start_clock()
        call.request, safe_mode = messages.read_headers(_present(message))
        if not safe_mode:  # in the other modes Envoy can forward bytes that we never saw, even past a gate
            raise Refusal(500, "wrong_mode", _WRONG_MODE)
        if not self.snapshot.is_current:
            raise Refusal(503, "out_of_date", _OUT_OF_DATE)
        settings = self._settings(tuple(metadata))
        call.shadow = settings.shadow
        call.endpoint = endpoints.find(call.request, settings.path_prefix, settings.open)
        call.identity = identify(call.request, call.tenants, *settings.sources())
        models = access_of(call.identity, call.tenants, self.snapshot.catalog)
        admission = admit(call.request, call.endpoint, call.identity, models, settings)
        self.rates.charge(call.identity.tenant, call.identity.rate, call.shadow)
        return admission

    async def _on_body(self, stream: Stream, admission: Admission, call: Call) -> Rewritten:
        ask_for_time = partial(stream.write, messages.MORE_TIME)
        if not admission.endpoint.has_body:
            return await self.scheduler.rewrite(b"{}", admission, self.snapshot.secret, ask_for_time)
        call.stop_clock()
        upload = self.uploads.join(admission.identity.tenant, admission.size)
        try:
            await self.uploads.wait(upload, ask_for_time)
            await stream.write(messages.SEND_THE_BODY)
            # The body gets no name here, so that the scheduler can free it early.
            return await self.scheduler.rewrite(
                self._content(await stream.read(), upload, call), admission, self.snapshot.secret, ask_for_time
            )
        finally:
            self.uploads.end(upload)

    def _name(self, tenant: str, rewritten: Rewritten) -> str | None:
        return self.names.choose(tenant, rewritten.starts) if rewritten.starts else rewritten.name

    def _content(self, message: object, upload: Upload, call: Call) -> bytes:
        call.start_clock()
        content = _present(messages.read_body(_present(message)))
        call.body_bytes = len(content)
        check_size(len(content))
        self.uploads.arrived(upload, len(content))
        return content


def _present(data: object) -> bytes:
    if not isinstance(data, bytes) or not data:  # Envoy may have closed its side. Silence would tell it to carry on.
        raise Refusal(*NO_BODY)
    return data
