"""Bounds the sequences that one request asks for: its prompts or inputs, times its choices or beams.

vLLM makes a request of its own for each sequence, all at once. It limits the prompts and the choices, but not their
product, so a body of a few kilobytes could ask for millions.
"""

from extproc.isolation.body import Body
from extproc.isolation.decision import Draft
from extproc.isolation.endpoints import Batching
from extproc.isolation.refusal import Refusal

MAX_SEQUENCES = 10_000
_TOO_MANY = (
    f"The request asks for over {MAX_SEQUENCES:,} sequences, which is its prompts or inputs times n. "
    "Split it into smaller requests."
)


def check_sequences(draft: Draft) -> None:
    if _sequences(draft.body, draft.admission.endpoint.batching) > MAX_SEQUENCES:
        raise Refusal(400, "too_many_sequences", _TOO_MANY)


def _sequences(body: Body, batching: Batching) -> float:
    match batching:
        case Batching.NONE:
            return 1
        case Batching.CHOICES:
            return _choices(body)
        case Batching.CONVERSATIONS:
            return _items(body, "messages") * _choices(body)
        case Batching.PROMPTS:
            return max(_items(body, "prompt") + _items(body, "prompt_embeds"), 1) * _choices(body)
        case Batching.INPUTS:
            return max(_inputs(body, "input"), _inputs(body, "messages"))
        case Batching.PAIRS:  # one query for all documents, or one for each
            return max(_items(body, name) for name in ("documents", "items", "text_2", "data_2"))


def _items(body: Body, name: str) -> int:
    if batch := body.batch(name):
        return len(batch)
    return 1 if body.is_given(name) else 0


def _inputs(body: Body, name: str) -> int:
    """Texts, lists of token ids or conversations. A list of messages is one conversation."""
    batch = body.batch(name)
    return len(batch) if batch and isinstance(batch[0], str | list) else 1


def _choices(body: Body) -> float:
    """`n`, which is also the width of a beam search. vLLM reads 5.0, "5" and " 0_5.0" as 5."""
    n = body.get("n")
    if isinstance(n, str):
        try:
            n = float(n.replace("_", ""))
        except ValueError:
            return 1
    return n if isinstance(n, int | float) and n > 1 else 1  # vLLM refuses what is no count
