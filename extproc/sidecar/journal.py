"""What the log and the metrics say of each request."""

from dataclasses import dataclass
from time import perf_counter

from extproc.isolation.admission import Admission
from extproc.isolation.decision import Decision
from extproc.isolation.endpoints import Endpoint
from extproc.isolation.identity import Identity, Tenants
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.isolation.scope import Scope
from extproc.sidecar.log import log, log_fault
from extproc.sidecar.tally import Tally


@dataclass(slots=True)
class Call:
    """As much as is known of a request so far."""

    tenants: Tenants
    request: Request = Request({}, has_body=False)  # noqa: RUF009 (frozen)
    endpoint: Endpoint | None = None
    identity: Identity | None = None
    shadow: bool = False
    body_bytes: int = 0
    seconds: float = 0

    def start_clock(self) -> None:
        self.seconds -= perf_counter()

    def stop_clock(self) -> None:
        self.seconds += perf_counter()

    @property
    def request_id(self) -> str:
        return self.request.first("x-request-id")[:128].decode(errors="replace")

    @property
    def tenant_label(self) -> str:
        """The tenant for the metrics, or nothing if the file doesn't have it.

        An identity provider can name tenants without end, and the file can't.
        """
        return self.identity.tenant if self.identity and self.identity.tenant in self.tenants.policies else ""


@dataclass(frozen=True)
class Journal:
    tally: Tally
    by_tenant: bool = False

    def admitted(self, call: Call, admission: Admission, decision: Decision) -> None:
        scope = str(decision.marker.get("scope", ""))
        self._count(call, scope, "admitted")
        for name in decision.dropped:
            self.tally.count("fields_dropped", name)
        if decision.unscoped_media:
            self.tally.count("unscoped_media", by=decision.unscoped_media)
        if admission.scope is Scope.session and scope == Scope.request.name:
            self.tally.count("session_fallbacks")
        if call.body_bytes:
            call.stop_clock()
            self.tally.seconds.append(call.seconds)

    def answered(self, call: Call) -> None:
        self._count(call, "", "admitted")

    def refused(self, call: Call, refusal: Refusal) -> None:
        self._count(call, "", "refused")
        self.tally.count("refusals", refusal.reason)
        if refusal.reason == "tenant_rate":
            self.tally.count("rate_limited", call.tenant_label)
        if call.request.first(":method") == b"HEAD" and refusal.status == 404:  # some clients probe all the time
            return
        details = {"status": refusal.status, "reason": refusal.reason, "message": refusal.message}
        level = "error" if refusal.status == 500 else "info"
        tenant, key = (call.identity.tenant, call.identity.key_id) if call.identity else (None, None)
        event = "would_refuse" if call.shadow else "refused"
        method, path = (
            text[:256].decode(errors="replace") for text in (call.request.first(":method"), call.request.path)
        )
        log(level, event, request_id=call.request_id, method=method, path=path, tenant=tenant, key=key, **details)

    def fault(self, call: Call, error: Exception) -> None:
        log_fault(error, request_id=call.request_id)

    def _count(self, call: Call, scope: str, outcome: str) -> None:
        labels = [
            call.endpoint.path if call.endpoint else "other",
            scope,
            f"shadow_{outcome}" if call.shadow else outcome,
        ]
        if self.by_tenant:
            labels.append(call.tenant_label)
        self.tally.count("requests", *labels)
        if call.body_bytes:
            self.tally.body_bytes.append(call.body_bytes)
