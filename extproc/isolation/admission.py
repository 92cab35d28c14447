"""Everything that can be settled from the headers, so that a stranger is refused before the upload."""

from msgspec import Struct

from extproc.isolation.catalog import Access
from extproc.isolation.endpoints import Endpoint
from extproc.isolation.headers import is_removed
from extproc.isolation.identity import Identity
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.isolation.scope import Requested, Scope, narrowest, read_requested
from extproc.isolation.settings import Settings

MAX_BODY_BYTES = 32 * 2**20
NO_BODY = (400, "no_body", "This endpoint needs a JSON object as its body.")


class Admission(Struct, frozen=True):
    settings: Settings
    endpoint: Endpoint
    identity: Identity
    models: Access
    scope: Scope | None
    """The narrowest choice so far; a session id has yet to be applied. None on an endpoint without a salt."""
    requested: Requested
    size: int | None
    """The body's length, where the client declared it."""
    remove_headers: list[str]
    set_headers: dict[str, str]
    path_id: str | None
    """What stands for {id} in the endpoint's path."""
    conversation: str | None
    """The session id in the headers. Unlike x-cache-session, the others leave the scope alone."""


def admit(request: Request, endpoint: Endpoint, identity: Identity, models: Access, settings: Settings) -> Admission:
    _check_caller(identity)
    size = _check_body(request, endpoint)
    dropped = settings.dropped
    remove = [name for name in request.headers if name in identity.headers or is_removed(name, dropped)]
    # vLLM doesn't understand a repeated content type.
    headers = {"content-type": "application/json"} if size != 0 and b"," in request.first("content-type") else {}
    scope, requested = None, Requested()
    if endpoint.scoped:
        requested = read_requested(request)
        scope = narrowest(settings.scope, identity.scope, requested.scope, has_user=identity.user is not None)
        if not requested.store and not endpoint.carries_kv_params:
            raise Refusal(400, "store_unsupported", "This endpoint can't honour x-cache-store: false. Leave it out.")
    path_id = endpoint.id_in(request.path, settings.path_prefix)
    conversation = requested.session or request.text("x-session-id") or request.text("x-claude-code-session-id")
    return Admission(
        settings, endpoint, identity, models, scope, requested, size, remove, headers, path_id, conversation
    )


def _check_caller(identity: Identity) -> None:
    if identity.is_expired:
        raise Refusal(401, "key_expired", "This API key has expired. Ask the operator of this service for a new one.")
    if identity.policy.disabled:
        raise Refusal(403, "tenant_disabled", "This tenant is disabled. Ask the operator of this service.")
    if identity.is_unwelcome:
        raise Refusal(403, "tenant_unlisted", "This service has no entry for your tenant. Ask its operator.")
    if ":path" in identity.headers:  # vLLM would log it
        raise Refusal(400, "key_in_url", "The URL holds your API key or token. Send it in a header only.")


def _check_body(request: Request, endpoint: Endpoint) -> int | None:
    size = int(request.first("content-length")) if "content-length" in request.headers else None
    if not endpoint.has_body:
        if request.has_body and size != 0:
            raise Refusal(400, "unexpected_body", f"Send this {endpoint.method} without a body.")
        return 0
    if not request.has_body or size == 0:
        raise Refusal(*NO_BODY)
    if _words(request, "content-type") != {b"application/json"}:
        raise Refusal(415, "content_type", "Send the body with 'content-type: application/json', and no other type.")
    if "content-encoding" in request.headers and _words(request, "content-encoding") != {b"identity"}:
        raise Refusal(415, "content_encoding", "Send the body uncompressed, without a content-encoding.")
    check_size(size or 0)
    return size


def _words(request: Request, name: str) -> set[bytes]:
    """Each value without its parameters. Envoy joins a repeated header with commas, and one may follow a parameter."""
    return {value.partition(b";")[0].strip().lower() for value in b",".join(request.headers.get(name, ())).split(b",")}


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, "too_large", "The body is over 32 MiB, as sent or with its salt added. Send less.")
