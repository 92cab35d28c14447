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

_IGNORE_A_TRAILER = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")  # how PNG, JPEG, GIF and WebP start, in base64


def scope_media(draft: Draft) -> None:
    for name in draft.admission.endpoint.media_fields:
        if name in draft.body and (found := parts.candidates(value := draft.body.get(name))):
            own_salt = None if draft.admission.settings.media == "shared" else _salt(draft)
            for part in found:
                _scope_part(draft, part, own_salt)
            draft.body[name] = value
    if draft.unscoped_media and draft.admission.settings.media == "strict":
        remedy = "Send images inline as PNG, JPEG, GIF or WebP, one to a part, and no prompt_embeds."
        raise Refusal(400, "unscoped_media", f"This request has media that can't be kept from other tenants. {remedy}")


def _salt(draft: Draft) -> str | None:
    admission = draft.admission
    if admission.endpoint.scoped:
        return draft.salt
    # An opened endpoint fills the same caches, so it takes the scope that the caller has without x-cache-* headers.
    scopes = (admission.settings.scope, admission.identity.policy.scope)
    scope = Scope.request if Scope.user in scopes and not admission.identity.user else with_session(max(scopes), None)
    return salt.derive(draft.secret, admission.settings.deployment, scope, admission.identity, None)


def _scope_part(draft: Draft, part: Part, own_salt: str | None) -> None:
    had_uuid, theirs = "uuid" in part, part.pop("uuid", None)
    if own_salt and draft.admission.endpoint.carries_uuids:
        theirs = theirs if isinstance(theirs, str) else None
        if key := parts.media_key(part, has_uuid=bool(theirs)):
            draft.unscoped_media += not _set_uuid(draft, part, key, own_salt, theirs)
    elif own_salt and part.get("type") == "image" and isinstance(source := part.get("source"), dict):
        draft.unscoped_media += not _add_trailer(source, draft.secret.keyed("trailer", own_salt))
    if had_uuid and "uuid" not in part:
        draft.dropped.add("uuid")


def _set_uuid(draft: Draft, part: Part, key: str, own_salt: str, theirs: str | None) -> bool:
    # Once it has a uuid, vLLM reads the part by its first media key. That must not turn it into something else.
    earlier = [name for name in list(MODALITIES)[: list(MODALITIES).index(key)] if name in part]
    if (modality := MODALITIES[key]) is None or key not in part or any(part[name] is not None for name in earlier):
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


def _add_trailer(source: Part, trailer: bytes) -> bool:
    """Bytes after an image's end change its hash and none of its pixels."""
    key = "url" if source.get("type") == "url" else "data"
    if not isinstance(text := source.get(key), str) or (key == "url" and not _is_data_url(text)):
        return False
    start = text.find(",") + 1 if key == "url" else 0
    if (len(text) - start) % 4 or not text.startswith(_IGNORE_A_TRAILER, start):
        return False
    try:
        source[key] = text[:-4] + base64.b64encode(base64.b64decode(text[-4:], validate=True) + trailer).decode()
    except ValueError:
        return False
    return True


def _is_data_url(url: object) -> bool:
    return isinstance(url, str) and url[:5].lower() == "data:"
