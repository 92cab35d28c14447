"""The one claim about the fast path, for the tests and the fuzzer."""

import json

from msgspec.structs import astuple

from extproc.isolation.body import Body, LazyBody, Unusual
from extproc.isolation.refusal import Refusal
from extproc.sidecar.rewrite import rewrite_as
from tests.unit.bodies import PATHS
from tests.unit.rules import SECRET, admission

ADMISSIONS = [
    *map(admission, PATHS),
    admission(client_salt="narrow", drop="tools,input"),
    admission(headers={"x-cache-store": "false"}),
    admission("/tokenize", open="tokenize"),
]


def outcome(kind, content, admitted):
    try:
        result = rewrite_as(kind, content, admitted, SECRET)
    except Unusual:
        return None
    except Refusal as refusal:
        return refusal.args
    # repr tells 1 from 1.0 and True, and keeps the order of keys.
    return repr(json.loads(result.decision.body)), *astuple(result.decision)[1:], result.name, result.starts


def took_fast_path(content, admitted):
    """Fails unless the fast path steps aside, or gives what the reference gives."""
    fast = outcome(LazyBody, content, admitted)
    assert fast is None or fast == outcome(Body, content, admitted)
    return fast is not None
