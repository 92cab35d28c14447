"""Which models a tenant may call. A LoRA adapter is a model too, and can hold a tenant's own data."""

import json

from extproc.isolation.decision import Answer, Draft
from extproc.isolation.refusal import Refusal

MAX_NAME_BYTES = 256


def is_name(text: str) -> bool:
    return (
        len(text) <= MAX_NAME_BYTES
        and len(data := text.encode(errors="replace")) <= MAX_NAME_BYTES
        and data.decode() == text
    )


def check(draft: Draft) -> Answer | None:
    """It comes after the drops, so that it judges the name which vLLM gets."""
    endpoint, allowed = draft.admission.endpoint, draft.admission.identity.policy.models
    model = draft.body.get("model")
    if isinstance(model, str) and model and is_name(model):
        draft.marker["model"] = model
    if allowed is None:
        return None
    if endpoint.path == "/v1/models":
        entries = [{"id": name, "object": "model", "created": 0, "owned_by": "vllm"} for name in allowed]
        return Answer(json.dumps({"object": "list", "data": entries}).encode())
    if endpoint.has_body and not (isinstance(model, str) and model):  # vLLM would pick its default
        raise Refusal(400, "no_model", "Name a model in the field model. GET /v1/models lists yours.")
    if endpoint.has_body and model not in allowed:
        raise Refusal(404, "model_not_found", "This model does not exist, or you may not use it. Check its name.")
    return None
