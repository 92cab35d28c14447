"""The one claim about the fast path, for the tests and the fuzzer."""

import json

from extproc.isolation import body
from extproc.isolation.refusal import Refusal
from tests.unit.bodies import PATHS
from tests.unit.rules import SECRET, admission

ADMISSIONS = [
    *map(admission, PATHS),
    admission(client_salt="narrow", drop="tools,input"),
    admission(headers={"x-cache-store": "false"}),
    admission("/tokenize", open="tokenize"),
]


def outcome(path, content, admitted):
    try:
        result = path(content, admitted, SECRET)
    except Refusal as refusal:
        return refusal.args
    # repr tells 1 from 1.0 and True, and keeps the order of keys.
    return result and (repr(json.loads(result.body)), result.scope, result.dropped)


def took_fast_path(content, admitted):
    """Fails unless the fast path steps aside, or gives what the reference gives."""
    fast = outcome(body.fast, content, admitted)
    assert fast is None or fast == outcome(body.reference, content, admitted)
    return fast is not None
