"""The rules for a body's fields: refuse, then drop, then set, so that no setting can undo a rule."""

from typing import Any

from extproc.isolation import salt
from extproc.isolation.admission import Admission
from extproc.isolation.endpoints import ENDPOINTS, is_on
from extproc.isolation.refusal import Refusal
from extproc.isolation.salt import Secret
from extproc.isolation.scope import Scope, session_id, with_session

DROPPED = (
    "cache_salt",
    "kv_transfer_params",  # its prompt_token_ids replaces a chat's whole prompt
    "ec_transfer_params",
    "vllm_xargs",  # can carry the two above
    "request_id",  # becomes a key in the response store
)
READ = ("cache_salt", "nvext", "use_beam_search", *{rule.name for each in ENDPOINTS for rule in each.refused})
"""The fields whose values the rules read, besides those with media. The fast path parses no others."""
_HOLDS_MEDIA = ("content", "output", "reasoning", "reasoning_content")


def apply(fields: dict[str, Any], admission: Admission, secret: Secret) -> tuple[Scope | None, list[str]]:
    """Rewrites `fields` in place. Returns the scope in force and the names of what was dropped."""
    _refuse(fields, admission)
    session = _session(fields, admission)
    dropped = _drop(fields, admission)
    fields.update(admission.endpoint.forced)
    if admission.scope is None:
        return None, dropped

    scope = with_session(admission.scope, session)
    if value := salt.derive(secret, admission.settings.deployment, scope, admission.identity, session):
        fields["cache_salt"] = value
    keep_out = scope is Scope.request or not admission.wishes.store
    if keep_out and admission.endpoint.carries_kv_params and fields.get("use_beam_search") is not True:
        fields["kv_transfer_params"] = {"xkv_store": False}
    return scope, dropped


def _refuse(fields: dict[str, Any], admission: Admission) -> None:
    for rule in admission.endpoint.refused:
        if rule.name in fields and rule.when(fields[rule.name]):
            raise Refusal(400, "refused_field", rule.message)
    # vLLM loses kv_transfer_params in a beam search.
    if not admission.wishes.store and is_on(fields.get("use_beam_search")):
        raise Refusal(400, "store_unsupported", "use_beam_search can't honour x-cache-store: false. Leave one out.")


def _session(fields: dict[str, Any], admission: Admission) -> str | None:
    if admission.wishes.session is None and admission.settings.client_salt == "narrow" and admission.scope is not None:
        client_salt = fields.get("cache_salt")
        if isinstance(client_salt, str) and client_salt:
            return session_id(client_salt, "cache_salt")
    return admission.wishes.session


def _drop(fields: dict[str, Any], admission: Admission) -> list[str]:
    dropped = []
    for name in (*DROPPED, *admission.settings.drop):
        if name in fields:
            del fields[name]
            dropped.append(name)
    if isinstance(nvext := fields.get("nvext"), dict) and "cache_salt" in nvext:
        del nvext["cache_salt"]
        dropped.append("nvext.cache_salt")
    if _drop_media_uuids([fields[name] for name in admission.endpoint.media_fields if name in fields]):
        dropped.append("uuid")
    return dropped


def _drop_media_uuids(pending: list[Any]) -> bool:
    """A media uuid keys a cache that ignores the salt. A part's `type` is no guide: vLLM looks at its keys too."""
    found = False
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            if "uuid" in value:
                del value["uuid"]
                found = True
            pending += [value[name] for name in _HOLDS_MEDIA if name in value]
    return found
