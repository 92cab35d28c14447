import json

import pytest

from extproc.isolation.refusal import Refusal
from extproc.sidecar.bounds.complexity import MAX_COMMAS, MAX_PARTS, check_complexity

CODE = '{"a": [1, "\\\\", {"b": "\\""}]}, ' * 250_000
TOO_MANY = [{}] * MAX_PARTS


@pytest.mark.parametrize(
    "document",
    [{"prompt": [1] * (MAX_COMMAS + 1)}, {"a": [{}] * (MAX_PARTS - 3)}, {"prompt": CODE, "stop": ["", "\\", CODE]}],
    ids=["values at the limit", "parts at the limit", "any amount of JSON as text"],
)
def test_within_the_limits(document):
    assert check_complexity(json.dumps(document).encode()) is None


@pytest.mark.parametrize(
    ("document", "encoding"),
    [
        ({"prompt": [1] * (MAX_COMMAS + 2)}, "utf-8"),
        ({"prompt": [""] * MAX_PARTS}, "utf-8"),
        ({"a": [{}] * (MAX_PARTS - 2)}, "utf-8"),
        (dict.fromkeys(range(MAX_PARTS)), "utf-8"),
        *(({"a": hiding, "b": TOO_MANY}, "utf-8") for hiding in ('"', "\\", '\\"', CODE)),
        ({"a": "\u2200", "b": TOO_MANY}, "utf-16"),  # one of its two bytes is a quote
    ],
    ids=lambda value: repr(value)[:16],
)
def test_past_the_limits_however_it_is_hidden(document, encoding):
    with pytest.raises(Refusal, match="too_complex"):
        check_complexity(json.dumps(document, ensure_ascii=False).encode(encoding))


@pytest.mark.parametrize(("value", "count"), [(b"1", MAX_COMMAS + 2), (b"[]", MAX_PARTS), (b'""', MAX_PARTS)])
def test_the_shortest_spelling_is_past_the_limits_too(value, count):
    with pytest.raises(Refusal, match="too_complex"):
        check_complexity(b"[%s]" % b",".join([value] * count))
