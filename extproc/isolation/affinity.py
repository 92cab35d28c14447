"""Names the conversation, so that Envoy can send all its turns to the replica that has them cached.

A client's own name for it comes first. Otherwise the name is the hash of a *start*, which is the prompt up to the end
of one of its pieces. This rule gives the shortest start that will do, and lists the longer ones. crowds.py turns to
those where many conversations begin alike.

Every hash starts from the salt, so one scope's text can't affect another's name. A wrong name costs cache hits and
nothing else.
"""

import hashlib
from bisect import bisect_left
from itertools import accumulate

from extproc.isolation import prompt as prompts
from extproc.isolation.decision import Draft, Opening, Starts
from extproc.isolation.prompt import PIECE_BYTES, Prompt
from extproc.isolation.scope import Scope

HEADER = "x-saltgate-affinity"
_NAME_BYTES = 8
_FIXED_TURN_PIECES = 4


def name_conversation(draft: Draft) -> None:
    if draft.scope is None or draft.scope is Scope.request:
        return
    # Audit tenants leave the salt out, so that two of them meet on one replica.
    is_audit = draft.admission.identity.policy.audit
    space = ("" if is_audit else draft.salt or "", str(draft.marker.get("model", "")))
    if own_name := _clients_name(draft):
        draft.headers[HEADER] = draft.secret.keyed("affinity", *space, own_name)[:_NAME_BYTES].hex()
        return
    prompt = prompts.read(draft.body, draft.admission.endpoint.prompt_fields)
    if not prompt.pieces:
        return
    seed = draft.secret.keyed("affinity", *space)
    if is_audit or draft.stores_response:  # every worker must give these the same name, whatever it has seen
        opening = min(prompt.opening_pieces, prompt.system_pieces + _FIXED_TURN_PIECES)
        draft.headers[HEADER] = _chain(seed, prompt.pieces[: opening or 1])[-1]
        return
    draft.starts = _starts(seed, prompt)
    draft.headers[HEADER] = draft.starts.names[0]


def _clients_name(draft: Draft) -> str | None:
    for name in (draft.body.get("prompt_cache_key"), draft.admission.conversation, draft.body.get("session_id")):
        if isinstance(name, str) and name:
            return name
    return None


def _chain(seed: bytes, pieces: list[bytes]) -> list[str]:
    names, running = [], hashlib.sha256(seed)
    for piece in pieces:
        running.update(piece + b"\xff")  # no text has this byte
        names.append(running.hexdigest()[: 2 * _NAME_BYTES])
    return names


def _starts(seed: bytes, prompt: Prompt) -> Starts:
    """The first ends at 2 KiB, or in the first turn if that comes sooner or the turns outgrow half of the rest."""
    system, turns = prompt.pieces[: prompt.system_pieces], prompt.pieces[prompt.system_pieces :]
    sizes = [0, *accumulate(map(len, system))]
    head = system[: bisect_left(sizes, PIECE_BYTES)]
    last_piece = len(prompt.pieces[-1]) if prompt.is_whole else None
    if turns and sizes[-1] < PIECE_BYTES:
        return Starts(_chain(seed, prompt.pieces)[len(system) :], last_piece)
    # The rest of a system prompt may hold a clock or notes, so a name that reaches into the turns leaves it out.
    growth = sum(map(len, turns)) / sizes[-1]
    by_turns = _chain(seed, head + (turns if growth > 0.5 else turns[:1]))
    opening = Opening(by_turns[len(head) - 1], by_turns[len(head)]) if 0 < growth <= 1 else None
    names = by_turns[len(head) :] if growth > 0.5 else _chain(seed, prompt.pieces)[len(head) - 1 :]
    return Starts(names, last_piece, opening)
