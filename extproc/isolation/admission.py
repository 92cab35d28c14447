"""Everything that can be settled from the headers, so that a stranger is refused before the upload."""

from msgspec import Struct

from extproc.isolation.endpoints import Endpoint
from extproc.isolation.identity import Identity, Tenants, identify
from extproc.isolation.limits import check_size
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.isolation.scope import Scope, Wishes, narrowest, read_wishes
from extproc.isolation.settings import Settings

# Credentials; a salt carrier that outranks the body's in some routers; and ways to pick a replica or read its load.
_REMOVED_HEADERS = frozenset(
    ("authorization", "x-api-key", "x-tenant-id", "x-data-parallel-rank", "endpoint-load-metrics-format")
)

NO_BODY = (400, "no_body", "This endpoint needs a JSON object as its body.")


class Admission(Struct, frozen=True):
    settings: Settings
    endpoint: Endpoint
    identity: Identity
    scope: Scope | None
    """The narrowest choice so far; a session id has yet to be applied. None on an endpoint without a salt."""
    wishes: Wishes
    size: int | None
    """The body's length, where the client declared it."""


def admit(request: Request, endpoint: Endpoint, settings: Settings, tenants: Tenants) -> Admission:
    identity = identify(request, tenants, settings.tenant, settings.user)
    size = _check_body(request, endpoint)
    if endpoint.opened_by:
        return Admission(settings, endpoint, identity, None, Wishes(), size)

    wishes = read_wishes(request)
    scope = narrowest(settings.scope, identity.policy.scope, wishes.scope, has_user=identity.user is not None)
    if not wishes.store and not endpoint.carries_kv_params:
        raise Refusal(400, "store_unsupported", "This endpoint can't honour x-cache-store: false. Leave it out.")
    return Admission(settings, endpoint, identity, scope, wishes, size)


def _check_body(request: Request, endpoint: Endpoint) -> int | None:
    if endpoint.method == "GET":
        if request.has_body:
            raise Refusal(400, "unexpected_body", "Send this GET without a body.")
        return 0
    size = int(request.first("content-length")) if "content-length" in request.headers else None
    if not request.has_body or size == 0:
        raise Refusal(*NO_BODY)
    # Envoy joins repeated content types with a comma, which could hide behind a parameter.
    content_type = request.first("content-type")
    if content_type.partition(b";")[0].strip().lower() != b"application/json" or b"," in content_type:
        raise Refusal(415, "content_type", "Send the body with one 'content-type: application/json' header.")
    if any(value.lower() != b"identity" for value in request.headers.get("content-encoding", ())):
        raise Refusal(415, "content_encoding", "Send the body uncompressed, without a content-encoding.")
    check_size(size or 0)
    return size


def headers_to_remove(request: Request, identity: Identity) -> tuple[str, ...]:
    named = _REMOVED_HEADERS | {identity.user_header} if identity.user_header else _REMOVED_HEADERS
    return tuple([name for name in request.headers if name in named or name[:8] == "x-cache-"])
