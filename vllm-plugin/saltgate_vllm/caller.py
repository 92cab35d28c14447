"""Who sent a request, as the gateway names them in one header: `tenant=acme&weight=4&scope=user`."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl

HEADER = "x-saltgate-caller"


@dataclass(frozen=True)
class Caller:
    tenant: str
    weight: float
    scope: str
    """The kind of scope in force for the request, such as tenant, user or request."""


ANONYMOUS = Caller("", 1.0, "")
"""The one caller of all requests without the header."""


def caller_of(request: Any) -> Caller:
    """The caller of a request in vLLM's engine. The guard has refused any header that can't be parsed."""
    header = (request.trace_headers or {}).get(HEADER)
    return ANONYMOUS if header is None else parse(header)


@lru_cache(maxsize=4096)
def parse(header: str) -> Caller:
    """Reads the header's value, or raises a ValueError. It ignores fields that a later gateway may add."""
    pairs = parse_qsl(header, keep_blank_values=True, strict_parsing=True, errors="strict")
    fields = dict(pairs)
    if len(fields) != len(pairs) or not all(fields.get(name) for name in ("tenant", "weight", "scope")):
        raise ValueError("it must have one tenant, one weight and one scope")
    weight = float(fields["weight"])
    if not 0 < weight < math.inf:
        raise ValueError("its weight must be a number above 0")
    return Caller(fields["tenant"], weight, fields["scope"])
