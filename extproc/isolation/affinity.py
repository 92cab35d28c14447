"""Names the conversation, so that Envoy can send all its turns to the replica that has them cached.

A wrong name costs cache hits and nothing else. A shape without an opening gets none: vLLM judges it.
"""

from collections.abc import Iterator

from extproc.isolation.body import FIRST_IDS, Body
from extproc.isolation.decision import Draft
from extproc.isolation.scope import Scope

HEADER = "x-saltgate-affinity"
_TURN_BYTES = 8192
_BILLING_LINE = "x-anthropic-billing-header"  # Claude Code changes it from request to request
_REMINDER = "<system-reminder>"  # its notes on a repository can fill the 8 KiB, and are the same for every task


def name_conversation(draft: Draft) -> None:
    if draft.scope is None or draft.scope is Scope.request:
        return
    key = draft.body.get("prompt_cache_key")
    opening = [key] if isinstance(key, str) and key else _opening(draft.body, draft.admission.endpoint.prompt_fields)
    if any(opening):
        # Audit tenants leave the salt out, so that two of them meet on one replica.
        salt = "" if draft.admission.identity.policy.audit else draft.salt or ""
        model = str(draft.marker.get("model", ""))
        draft.headers[HEADER] = draft.secret.keyed("affinity", salt, model, *opening)[:8].hex()


def _opening(body: Body, fields: tuple[str, ...]) -> list[str]:
    """What all turns of one conversation share, and two conversations don't: the system prompt and the first turn."""
    system, turn = [body.get(name) for name in ("system", "instructions") if name in body], None
    for name in fields:
        if name in body and (turn := body.start(name)) is not None:
            break
    if isinstance(turn, list) and turn and isinstance(turn[0], list):  # a batch goes where its first member would
        turn = turn[0]
    if isinstance(turn, list) and turn and isinstance(turn[0], dict):
        messages, turn = turn, None
        for message in messages:
            if (role := message.get("role") if isinstance(message, dict) else None) in ("system", "developer"):
                system.append(message.get("content"))
            elif role == "user":
                turn = message.get("content")
                break
    instructions = ""
    for text in _texts(system) if system else ():
        instructions += text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text
    start = ""
    texts = [turn] if isinstance(turn, str) else list(_texts(turn))
    for text in [text for text in texts if not text.startswith(_REMINDER)] or texts:
        if len(start := start + text[:_TURN_BYTES]) >= _TURN_BYTES:
            break
    return [instructions, start.encode(errors="replace")[:_TURN_BYTES].decode(errors="ignore")]


def _texts(content: object) -> Iterator[str]:
    """In order: the text of each text part, all the values of any other part, and token ids."""
    pending = [content]
    while pending:
        if isinstance(value := pending.pop(), str):
            yield value
        elif isinstance(value, dict):
            if isinstance(value.get("text"), str):
                yield value["text"]
            else:
                pending += [item for name, item in reversed(value.items()) if name != "cache_control"]
        elif isinstance(value, list) and value:
            if isinstance(value[0], int):
                yield ",".join([str(item) for item in value[:FIRST_IDS] if isinstance(item, int)])
            else:
                pending += reversed(value)
