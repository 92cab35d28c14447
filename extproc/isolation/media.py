"""Media parts. Their `uuid` keys a cache that ignores the salt."""

from collections.abc import Iterator
from typing import Any

from extproc.isolation.decision import Draft

_HOLD_PARTS = ("content", "output", "reasoning", "reasoning_content")


def drop_uuids(draft: Draft) -> None:
    for name in draft.admission.endpoint.media_fields:
        for part in _objects(value := draft.body.get(name)):
            if "uuid" in part:  # its `type` is no guide: vLLM looks at its keys too
                del part["uuid"]
                draft.body[name] = value
                draft.dropped.add("uuid")


def _objects(value: object) -> Iterator[dict[str, Any]]:
    """Each object that vLLM could take for a part."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict):
            yield value
            pending += [value[name] for name in _HOLD_PARTS if name in value]
