"""The media in a prompt, keyed as vLLM keys them: by the part's `uuid`, or else by content, and never by the salt."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

_KEYS = ("image_url", "image_embeds", "audio_embeds", "video_embeds", "audio_url", "input_audio", "video_url")


@dataclass(frozen=True)
class Medium:
    key: str
    has_data: bool = True
    """False for a part that names a uuid alone."""


def take_media(value: Any, found: list[Medium], reads_uuids: bool) -> Any:
    """`value` with each media part's key in the part's place. The media are added to `found`."""
    if isinstance(value, list):
        return [take_media(item, found, reads_uuids) for item in value]
    if not isinstance(value, dict):
        return value
    if medium := _medium(value, value.get("uuid") if reads_uuids else None):
        found.append(medium)
        return medium.key
    return value | {key: take_media(value[key], found, reads_uuids) for key in ("content", "output") if key in value}


def _medium(part: dict[str, Any], uuid: object) -> Medium | None:
    name = "source" if part.get("type") == "image" else next((key for key in _KEYS if key in part), None)
    if name is None:
        return None
    data = part.get(name)
    if isinstance(data, dict):
        data = data.get("url") or data.get("data")
    if isinstance(data, str) and data.startswith("data:"):
        data = data.partition(",")[2]
    named = ["uuid", uuid] if uuid else ["content", data]
    return Medium(hashlib.sha256(json.dumps(named).encode()).hexdigest(), bool(data))
