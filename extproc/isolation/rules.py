"""From an admitted request and its body to one Decision. A rule changes the draft, or refuses."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from extproc.isolation import headers, media, models, parts, responses, salt, sequences
from extproc.isolation.admission import Admission, check_size
from extproc.isolation.body import Body
from extproc.isolation.connectors import LMCACHE_TAG, STORE_NOTHING
from extproc.isolation.decision import Decision, Draft
from extproc.isolation.endpoints import is_on
from extproc.isolation.refusal import Refusal
from extproc.isolation.salt import Secret
from extproc.isolation.scope import Scope, session_id, with_session

_DROPPED = (
    "cache_salt",
    "kv_transfer_params",  # its prompt_token_ids replaces a chat's whole prompt
    "ec_transfer_params",
    "vllm_xargs",  # can carry the two above
    "request_id",  # becomes a key in the response store
)


def _refuse(draft: Draft) -> None:
    for field in draft.admission.endpoint.refused:
        opened = field.unless_opened in draft.admission.settings.open
        if not opened and field.name in draft.body and field.when(draft.body.get(field.name)):
            raise Refusal(400, "refused_field", field.message)
    if isinstance(draft.body.get("nvext"), list):
        raise Refusal(*parts.ARRAY_FOR_OBJECT)
    # vLLM loses kv_transfer_params in a beam search.
    if not draft.admission.requested.store and is_on(draft.body.get("use_beam_search")):
        raise Refusal(400, "store_unsupported", "use_beam_search can't honour x-cache-store: false. Leave one out.")


def _settle_scope(draft: Draft) -> None:
    admission, session = draft.admission, draft.admission.requested.session
    if admission.scope is None:
        return
    if session is None and admission.settings.client_salt == "narrow":
        text = draft.body.get("cache_salt")
        session = session_id(text, "cache_salt") if isinstance(text, str) and text else None
    draft.scope = with_session(admission.scope, session)
    draft.marker["scope"] = draft.scope.name
    draft.salt = salt.derive(draft.secret, admission.settings.deployment, draft.scope, admission.identity, session)


def _drop(draft: Draft) -> None:
    body = draft.body
    for name in (*_DROPPED, *draft.admission.settings.dropped):
        if name in body:
            del body[name]
            draft.dropped.add(name)
    if isinstance(nvext := body.get("nvext"), dict) and "cache_salt" in nvext:
        body["nvext"] = {name: value for name, value in nvext.items() if name != "cache_salt"}
        draft.dropped.add("nvext.cache_salt")


def _salt(draft: Draft) -> None:
    if draft.salt:
        draft.body["cache_salt"] = draft.salt


def _name_the_caller(draft: Draft) -> None:
    identity = draft.admission.identity
    draft.headers.update(headers.naming_the_caller(identity.tenant, identity.weight, draft.scope or Scope.none))


def _steer_connectors(draft: Draft) -> None:
    params = dict(STORE_NOTHING) if draft.keep_out else {}
    carried, beam_search = draft.admission.endpoint.carries_kv_params, draft.body.get("use_beam_search")
    if draft.salt and draft.admission.settings.connector == "lmcache-v1":  # it ignores the salt, but keys on tags
        if not carried or is_on(beam_search):
            raise Refusal(
                400, "untagged", "This service's cache can't keep a pooling request or a beam search private."
            )
        params[LMCACHE_TAG] = draft.secret.keyed("lmcache", draft.salt)[:16].hex()
    if params and carried and beam_search is not True:
        draft.body["kv_transfer_params"] = params


def _seed_the_name(draft: Draft) -> None:
    """The salt goes into the seed, so that one scope's text can't steer another's request to a replica."""
    if draft.scope is None or draft.scope is Scope.request:
        return
    # Audit tenants leave the salt out, so that two of them meet on one replica.
    own_salt = "" if draft.admission.identity.policy.audit else draft.salt or ""
    draft.seed = _seed_of(draft.secret, own_salt, str(draft.marker.get("model", "")))


@lru_cache(4096)
def _seed_of(secret: Secret, own_salt: str, model: str) -> bytes:
    return secret.keyed("affinity", own_salt, model)


RULES: Sequence[Callable[[Draft], None]] = (
    _refuse,
    _settle_scope,
    _drop,
    models.check_model,
    models.check_part_types,
    sequences.check_sequences,
    _salt,
    _name_the_caller,
    _steer_connectors,
    _seed_the_name,
    media.scope_media,
    responses.settle_store,
)
"""Refuse, then drop, then set, so that no setting can undo a rule."""


def apply(body: Body, admission: Admission, secret: Secret, opening: bytes = b"") -> Decision:
    """Runs the rules. A request without a body goes through them too, with an empty one that isn't sent."""
    draft = Draft(body, admission, secret, opening, headers=dict(admission.set_headers))
    for rule in RULES:
        rule(draft)
    content = body.encode() if admission.endpoint.has_body else None
    check_size(len(content or b""))
    marker = {"admitted": True, **admission.identity.for_the_marker(), **draft.marker}
    if admission.identity.policy.audit:
        marker["audit"] = True
    return Decision(
        content,
        draft.headers,
        admission.remove_headers,
        marker,
        sorted(draft.dropped),
        draft.unscoped_media,
        draft.seed,
    )
