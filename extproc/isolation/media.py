"""vLLM caches processed media by their content or their `uuid`, and ignores the salt. So the salt goes into both.

External caches hold data under these ids and trailers, so tests/cases/keyed.json pins them.
"""

import base64
import json
import secrets

from extproc.isolation import parts, salt
from extproc.isolation.decision import Draft
from extproc.isolation.parts import MODALITIES, Part
from extproc.isolation.refusal import Refusal
from extproc.isolation.scope import Scope, with_session

_EMBEDDINGS = tuple(key for key in MODALITIES if key.endswith("_embeds"))
_UNSCOPED = (
    "This request has media that can't be kept from other tenants. Send images inline as base64, one to a part, and "
    "no prompt_embeds beside other media."
)


def scope_media(draft: Draft) -> None:
    found: list[Part] = []
    for name in draft.admission.endpoint.media_fields:
        if name not in draft.body or draft.body.text_chat(name):
            continue
        if in_field := parts.candidates(value := draft.body.get(name)):
            found += in_field
            draft.body[name] = value
    if not found:
        return
    own_salt = None if draft.admission.settings.media == "shared" else _salt(draft)
    kinds = [_scope_part(draft, part, own_salt) for part in found]
    # On their own, prompt_embeds count as tokens and are salted. Beside other media they get a key without the salt.
    if set(kinds) - {None, "prompt_embeds"}:
        draft.unscoped_media += kinds.count("prompt_embeds")
    if draft.unscoped_media and draft.admission.settings.media == "strict":
        raise Refusal(400, "unscoped_media", _UNSCOPED)


def _salt(draft: Draft) -> str | None:
    admission = draft.admission
    if admission.endpoint.scoped:
        return draft.salt
    # An opened endpoint fills the same caches, so it takes the scope that the caller has without x-cache-* headers.
    scopes = (admission.settings.scope, admission.identity.scope)
    scope = Scope.request if Scope.user in scopes and not admission.identity.user else with_session(max(scopes), None)
    return salt.derive(draft.secret, admission.settings.deployment, scope, admission.identity, None)


def _scope_part(draft: Draft, part: Part, own_salt: str | None) -> str | None:
    """Gives the key that holds the part's media, or None if there are none to scope."""
    had_uuid, theirs = "uuid" in part, part.pop("uuid", None)
    theirs = theirs if isinstance(theirs, str) else None
    endpoint, key, is_scoped = draft.admission.endpoint, None, True
    if own_salt and endpoint.carries_uuids:
        key = parts.media_key(part, has_uuid=bool(theirs))
        if sum(part.get(name) is not None for name in _EMBEDDINGS) > 1:  # vLLM would give them all one uuid
            is_scoped = False
        elif key and key != "prompt_embeds":
            is_scoped = _set_uuid(draft, part, key, own_salt, theirs)
    if own_salt and endpoint.needs_trailers and (place := parts.image_file(part)):
        is_scoped &= _add_trailer(*place, draft.secret.keyed("trailer", own_salt))
    draft.unscoped_media += not is_scoped
    if had_uuid and "uuid" not in part:
        draft.dropped.add("uuid")
    return key


def _set_uuid(draft: Draft, part: Part, key: str, own_salt: str, theirs: str | None) -> bool:
    # Once it has a uuid, vLLM reads the part by its first media key. That must not turn it into something else.
    earlier = [name for name in list(MODALITIES)[: list(MODALITIES).index(key)] if name in part]
    modality = MODALITIES[key]
    if key not in part or any(part[name] is not None for name in earlier):
        return False
    for name in earlier:
        del part[name]
    data = part[key].get("url") if key.endswith("_url") and isinstance(part[key], dict) else part[key]
    if theirs:
        part["uuid"] = draft.secret.keyed("media", own_salt, modality, "uuid", theirs).hex()
    elif key.endswith("_url") and not _is_data_url(data):
        part["uuid"] = secrets.token_hex(32)  # what a URL serves can change
    else:
        text = data if isinstance(data, str) else json.dumps(data, sort_keys=True)
        part["uuid"] = draft.secret.keyed("media", own_salt, modality, "data", text).hex()
    return True


def _add_trailer(holder: Part, key: str, trailer: bytes) -> bool:
    """Bytes after an image's end change its hash and none of its pixels, in every format that vLLM opens."""
    text = holder.get(key)
    if not isinstance(text, str) or (key != "data" and not _is_data_url(text)):
        return False
    start = 0 if key == "data" else text.find(",") + 1
    if len(text) == start or (len(text) - start) % 4:
        return False
    try:
        holder[key] = text[:-4] + base64.b64encode(base64.b64decode(text[-4:], validate=True) + trailer).decode()
    except ValueError:
        return False
    return True


def _is_data_url(url: object) -> bool:
    return isinstance(url, str) and url[:5].lower() == "data:"
