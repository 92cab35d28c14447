"""GET /v1/models and /v1/models/{id}. vLLM's own list has every tenant's adapters, so the sidecar answers for it."""

import json
from datetime import UTC, datetime
from urllib.parse import unquote

from extproc.isolation.admission import Admission
from extproc.isolation.catalog import Access, AllBut, Catalog, Model, Only
from extproc.isolation.decision import Answer
from extproc.isolation.models import no_such_model
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request

_LAST_SECOND = 253_402_300_799  # of the year 9999


def answer(request: Request, admission: Admission, catalog: Catalog | None) -> Answer | None:
    """Our own reply to a request for the list of models, or for one of them.

    None leaves the request to vLLM: it is for something else, or we have no list and the caller may see all.
    """
    access, wanted = admission.models, admission.path_id
    if admission.endpoint.opened_by != "models":
        return None
    if catalog is None and isinstance(access, AllBut):
        if not access.names and wanted is None:
            return None
        raise Refusal(404, "closed_endpoint", "The models are not listed here. The operator can give serve --upstream.")

    shape = _for_anthropic if request.speaks_anthropic else _for_openai
    entries = {model.id: shape(model, catalog) for model in _visible(access, catalog)}
    if wanted is not None:
        if (entry := entries.get(unquote(wanted))) is None:
            raise no_such_model(access)
        return Answer(json.dumps(entry).encode())
    if not entries and catalog and not catalog.is_complete:
        raise no_such_model(Only((), may_be_more=True))
    page = {"has_more": False, "first_id": next(iter(entries), None), "last_id": next(reversed(entries), None)}
    envelope = page if request.speaks_anthropic else {"object": "list"}
    return Answer(json.dumps({**envelope, "data": list(entries.values())}).encode())


def _visible(access: Access, catalog: Catalog | None) -> list[Model]:
    known = catalog.models if catalog else {}
    if isinstance(access, AllBut):
        return [model for name, model in known.items() if name not in access.names]
    if catalog and catalog.is_complete:
        return [known[name] for name in access.names if name in known]
    return [known.get(name, Model(name)) for name in access.names]


def _context_length(model: Model, catalog: Catalog | None) -> int | None:
    """A model's context length. vLLM gives none for an adapter, which has its base model's."""
    base = catalog.models.get(model.parent or "") if catalog else None
    return model.max_model_len or (base.max_model_len if base else None)


def _for_openai(model: Model, catalog: Catalog | None) -> dict[str, object]:
    return {
        "id": model.id,
        "object": "model",
        "created": model.created,
        "owned_by": model.owned_by,
        "root": model.parent or model.id,  # vLLM's is a path on its disk. Clients take it for the tokenizer's name.
        "parent": model.parent,
        "max_model_len": _context_length(model, catalog),
    }


def _for_anthropic(model: Model, catalog: Catalog | None) -> dict[str, object]:
    created = datetime.fromtimestamp(min(max(model.created, 0), _LAST_SECOND), UTC)
    return {
        "id": model.id,
        "type": "model",
        "display_name": model.id,
        "created_at": created.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": _context_length(model, catalog),
    }
