"""Media parts. Their `uuid` keys a cache that ignores the salt."""

from typing import Any

from extproc.isolation.decision import Draft
from extproc.isolation.refusal import Refusal

# vLLM's Rust front end reads an array as an object's fields in order, so a uuid or a salt could come without its name.
# Real arrays inside arrays hold conversations or token ids, and never a string.
ARRAY_FOR_OBJECT = (400, "not_object", "A message, a content part or nvext is written as an array. Write an object.")
_HOLD_PARTS = ("content", "output", "reasoning", "reasoning_content")


def drop_uuids(draft: Draft) -> None:
    for name in draft.admission.endpoint.media_fields:
        for part in _objects(value := draft.body.get(name)):
            if "uuid" in part:  # its `type` is no guide: vLLM looks at its keys too
                del part["uuid"]
                draft.body[name] = value
                draft.dropped.add("uuid")


def _objects(value: object) -> list[dict[str, Any]]:
    """Each object that vLLM could take for a part."""
    found, pending = [], [value]
    for value in pending:
        if isinstance(value, dict):
            found.append(value)
            for name in _HOLD_PARTS:
                if name in value and not isinstance(value[name], str):
                    pending.append(value[name])
        elif isinstance(value, list) and (dict in (kinds := set(map(type, value))) or list in kinds):
            if list in kinds and any(isinstance(item, list) and str in map(type, item) for item in value):
                raise Refusal(*ARRAY_FOR_OBJECT)
            pending += value
    return found
