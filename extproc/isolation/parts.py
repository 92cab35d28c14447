"""Where vLLM finds content parts, and which of them it takes for media, as its parsers in 0.32 and 0.35 have it.

A part without a `uuid` is read by its `type`. A part with a `uuid`, or with no `type`, is read by the first key of
MODALITIES that it has. So a new `uuid` could turn a part into something else, which media.py must prevent.
"""

from typing import Any

from extproc.isolation.refusal import Refusal

Part = dict[str, Any]

# vLLM's Rust front end reads an array as an object's fields in order, so a uuid or a salt could come without its name.
# Real arrays inside arrays hold conversations or token ids, and never a string.
ARRAY_FOR_OBJECT = (400, "not_object", "A message, a content part or nvext is written as an array. Write an object.")
_HOLD_PARTS = ("content", "output", "reasoning", "reasoning_content")
MODALITIES = {
    "image_url": "image",
    "image_pil": "image",
    "image_embeds": "image",
    "audio_embeds": "audio",
    "video_embeds": "video",
    "prompt_embeds": "prompt",  # vLLM ignores its uuid
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
}
"""By the key that holds the media, in the order in which vLLM looks for them."""
_TELLING_KEYS = frozenset((*MODALITIES, "uuid", "source", "data"))
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")


def candidates(value: object) -> list[Part]:
    """Each object in `value` that vLLM could take for a part, and that has a uuid or may hold media."""
    found, pending = [], [value]
    for value in pending:
        if isinstance(value, dict):
            if not _TELLING_KEYS.isdisjoint(value):
                found.append(value)
            for name in _HOLD_PARTS:
                if name in value and not isinstance(value[name], str):
                    pending.append(value[name])
        elif isinstance(value, list) and (dict in (kinds := set(map(type, value))) or list in kinds):
            if list in kinds and any(isinstance(item, list) and str in map(type, item) for item in value):
                raise Refusal(*ARRAY_FOR_OBJECT)
            pending += value
    return found


def media_key(part: Part, has_uuid: bool) -> str | None:
    """The key under which vLLM would find this part's media, if it has any.

    Without a uuid, vLLM goes by the part's type. With one, or without a type, it goes by the keys.
    """
    kind = None if has_uuid else part.get("type")
    if isinstance(kind, str) and (kind := {"input_image": "image_url"}.get(kind, kind)) in MODALITIES:
        return str(kind)
    return None if kind in _TEXT_TYPES else next((key for key in MODALITIES if key in part), None)


def image_file(part: Part) -> tuple[Part, str] | None:
    """The object and the key that hold an image's URL or its base64, in Anthropic's shape or in OpenAI's."""
    if part.get("type") == "image" and isinstance(source := part.get("source"), dict):
        return source, "url" if source.get("type") == "url" else "data"
    url = part.get("image_url")
    holder, key = (url, "url") if isinstance(url, dict) else (part, "image_url")
    return (holder, key) if holder.get(key) else None  # a part may name a uuid alone
