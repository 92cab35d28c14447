"""Bytes in, bytes out. A body means what json.loads makes of it, because that is vLLM's parser."""

import json
from dataclasses import dataclass, field

from extproc.isolation import fields
from extproc.isolation.admission import NO_BODY, Admission
from extproc.isolation.limits import check_size
from extproc.isolation.refusal import Refusal
from extproc.isolation.salt import Secret
from extproc.isolation.scope import Scope


@dataclass(frozen=True, slots=True)
class Rewritten:
    body: bytes = field(repr=False)
    scope: Scope | None
    dropped: list[str]


def rewrite(body: bytes, admission: Admission, secret: Secret) -> Rewritten:
    if not body:
        raise Refusal(*NO_BODY)
    check_size(len(body))
    try:
        rewritten = reference(body, admission, secret)
    except RecursionError:
        raise Refusal(400, "too_deep", "The body is nested too deeply. Keep it within 200 levels.") from None
    check_size(len(rewritten.body))
    return rewritten


def reference(body: bytes, admission: Admission, secret: Secret) -> Rewritten:
    try:
        document = json.loads(body)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise Refusal(400, "not_json", f"The body is not valid JSON. Check it at {where}.") from None
    except UnicodeDecodeError:
        raise Refusal(400, "not_json", "The body is not valid JSON. Encode it as UTF-8.") from None
    except ValueError:
        raise Refusal(400, "not_json", "The body holds an integer of over 4,300 digits. Shorten it.") from None
    if not isinstance(document, dict):
        raise Refusal(400, "not_object", "The body must be a JSON object.")
    scope, dropped = fields.apply(document, admission, secret)
    return Rewritten(json.dumps(document, separators=(",", ":")).encode(), scope, dropped)
