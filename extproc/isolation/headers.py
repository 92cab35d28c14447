"""The request headers that vLLM, or something on the way to it, would act on. A client may set none of them.

They are listed by family, so that a router's next header is closed before we have heard of it. The sidecar sets three
of them, to say who is calling and in which conversation.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote, urlencode

from extproc.isolation.identity import KEY_HEADERS
from extproc.isolation.scope import Scope

AFFINITY = "x-saltgate-affinity"
"""It holds the conversation's name, by which Envoy chooses the replica."""
STEERING = re.compile(
    "x-cache-.*|x-tenant-id"  # in some routers these carry a salt that outranks the body's
    "|x-llm-d-.*|x-gateway-.*|x-ai-eg-.*"  # endpoint pickers and gateways: the model, the queue and the host
    "|x-prefiller-.*|x-encoder-.*|x-kv-.*"  # hosts that llm-d's sidecar calls
    "|x-aibrix-.*|target-pod.*|routing-.*"  # AIBrix
    "|x-dynamo-.*"
    "|x-data-parallel-.*|endpoint-load-metrics.*|x-vllm-(?!priority$).*"  # vLLM's own: pick a rank, or read its load
    "|upgrade"
)
_CREDENTIALS = frozenset((*KEY_HEADERS, "x-goog-api-key"))
_TWINS = {"x-vllm-priority": "priority", "x-session-id": "session_id"}
"""vLLM reads these in place of a field of the body, so they go where that field is dropped."""


@lru_cache(512)
def is_removed(name: str, dropped_fields: frozenset[str]) -> bool:
    return (
        name in _CREDENTIALS
        or name.startswith("x-saltgate-")
        or _TWINS.get(name) in dropped_fields
        or STEERING.fullmatch(name) is not None
    )


@lru_cache(4096)
def naming_the_caller(tenant: str, weight: float, scope: Scope) -> Mapping[str, str]:
    """The headers by which vLLM's plugin and llm-d's flow control share the engine among tenants."""
    return {
        "x-saltgate-caller": urlencode({"tenant": tenant, "weight": weight, "scope": scope.name}),
        "x-llm-d-inference-fairness-id": quote(tenant, safe=""),
    }
