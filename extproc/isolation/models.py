"""Holds a request to the models that its sender may use. catalog.py says which those are."""

from extproc.isolation.catalog import Access, Only, allows, is_model_name
from extproc.isolation.decision import Draft
from extproc.isolation.refusal import Refusal

_STANDARD_PARTS = frozenset(
    ("text", "output", "refusal", "thinking", "tool", "file", "image", "audio", "video", "prompt")
)


def check_model(draft: Draft) -> None:
    """Refuses a model that the caller may not use. It runs after the drops, so it judges the name that vLLM gets."""
    admission, model = draft.admission, draft.body.get("model")
    if not admission.endpoint.has_body:
        return
    if isinstance(model, str) and is_model_name(model):
        draft.marker["model"] = model
    if model in (None, "") and admission.models.has_default:  # vLLM picks its first base model
        return
    if not (isinstance(model, str) and model):
        raise Refusal(400, "no_model", "Name a model in the field model. GET /v1/models lists yours.")
    if not allows(admission.models, model):
        raise no_such_model(admission.models)


def no_such_model(access: Access) -> Refusal:
    """The refusal of a model. It is the same for someone else's as for one that doesn't exist."""
    if isinstance(access, Only) and access.may_be_more:
        return Refusal(503, "models_unknown", "The model server has not yet said which models it has. Try again.")
    return Refusal(404, "model_not_found", "This model does not exist, or you may not use it. Check its name.")


def check_part_types(draft: Draft) -> None:
    """Refuses a content part whose type could name an adapter that is closed to the caller.

    In a chat, vLLM also applies any adapter that has the name of a content part's type, whatever `model` says.
    """
    if not draft.admission.endpoint.picks_adapter_by_part or draft.body.text_chat("messages"):
        return
    for kind in _part_types(draft.body.get("messages")):
        name = kind.removeprefix("input_") if kind.startswith("input_") else kind.partition("_")[0]
        if name not in _STANDARD_PARTS and not allows(draft.admission.models, name):
            raise Refusal(400, "unknown_part", "A content part has a type that vLLM doesn't know. Remove that part.")


def _part_types(messages: object) -> set[str]:
    """The types of the content parts in a conversation, or in a batch of them."""
    types: set[str] = set()
    for item in messages if isinstance(messages, list) else ():
        for message in item if isinstance(item, list) else (item,):
            if isinstance(message, dict) and isinstance(content := message.get("content"), list):
                for part in content:
                    if isinstance(part, dict) and isinstance(kind := part.get("type"), str):
                        types.add(kind)
    return types
