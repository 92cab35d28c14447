"""Stored Responses. vLLM's store has no owner check, so each id carries its owner's signature.

    id = "resp_" + place (16 hex digits) + nonce (16) + signature (24)

`place` is the affinity that leads to its replica. Clients store ids, so tests/cases/keyed.json pins them.
"""

import hashlib
import hmac
import re
import secrets

from extproc.isolation.decision import Draft
from extproc.isolation.endpoints import STORED_RESPONSES, is_on
from extproc.isolation.headers import AFFINITY
from extproc.isolation.refusal import Refusal
from extproc.isolation.scope import Scope

_ID = re.compile(r"resp_([0-9a-f]{16})([0-9a-f]{16})([0-9a-f]{24})")


def settle_store(draft: Draft) -> None:
    body, admission = draft.body, draft.admission
    if admission.endpoint.opened_by == STORED_RESPONSES:
        _pin(draft, _own_place(draft, admission.path_id))
    if not admission.endpoint.stores:
        return
    is_open = STORED_RESPONSES in admission.settings.open
    if not is_open or draft.keep_out:
        body["store"] = False
    if not is_open:
        return
    _refuse_other_references(draft)
    if (previous := body.get("previous_response_id")) is not None:
        _pin(draft, _own_place(draft, previous))
    if "store" not in body or is_on(body.get("store")) or is_on(body.get("background")):
        _pin(draft, place := draft.headers.get(AFFINITY) or _new_place(draft))
        user = admission.identity.user if (draft.scope or Scope.none) >= Scope.user else None
        nonce = secrets.token_hex(8)
        body["request_id"] = f"resp_{place}{nonce}{_signature(draft, user, place, nonce)}"


def _new_place(draft: Draft) -> str:
    """Conversations that open alike get one place, so a client that sends all its turns again hits the cache."""
    if draft.seed and draft.opening:
        return hashlib.sha256(draft.seed + draft.opening).hexdigest()[:16]
    return secrets.token_hex(8)


def _refuse_other_references(draft: Draft) -> None:
    """Refuses OpenAI's other ways to name something stored. vLLM follows none yet, and we could check none."""
    items = value if isinstance(value := draft.body.get("input"), list) else []
    if any(draft.body.get(name) is not None for name in ("conversation", "prompt")) or any(
        isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"})
        for item in items
    ):
        names = "conversation, prompt and item references"
        raise Refusal(400, "refused_field", f"The fields {names} are not available here. Use previous_response_id.")


def _own_place(draft: Draft, response_id: object) -> str:
    """The place of a stored response, or a 404 unless the caller owns it.

    A caller owns what is signed for its tenant, and what is signed for its user.
    """
    if isinstance(response_id, str) and (match := _ID.fullmatch(response_id)):
        place, nonce, signature = match.groups()
        owners = (None, draft.admission.identity.user)
        if any(hmac.compare_digest(signature, _signature(draft, user, place, nonce)) for user in owners):
            return place
    raise Refusal(404, "response_not_found", "You have no stored response with this id.")


def _signature(draft: Draft, user: str | None, place: str, nonce: str) -> str:
    identity, deployment = draft.admission.identity, draft.admission.settings.deployment
    owner = (deployment, identity.tenant, str(identity.policy.epoch), user or "")
    return draft.secret.keyed("response", *owner, place, nonce)[:12].hex()


def _pin(draft: Draft, place: str) -> None:
    """The store is in one replica's memory, so the marker tells Envoy not to pass this request on under load."""
    draft.headers[AFFINITY], draft.seed = place, None
    draft.marker["pinned"] = True
