import asyncio
import json

import pytest

from extproc.isolation.refusal import Refusal
from extproc.sidecar.budget import MIB, Budget
from extproc.sidecar.complexity import MAX_COMMAS, MAX_PARTS, check_complexity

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


def test_a_tenant_has_a_share_and_small_bodies_a_pool_of_their_own():
    budget = Budget(256 * MIB)
    for tenant in "aaabbbcc":
        budget.take(tenant, 32 * MIB)
    for tenant, reason in (("a", "tenant_uploads"), ("d", "all_uploads")):
        with pytest.raises(Refusal, match=reason):
            budget.take(tenant, 2 * MIB)
    for _ in range(32):
        budget.take("a", MIB)
    with pytest.raises(Refusal, match="tenant_uploads"):
        budget.take("a", 1)
    budget.take("d", MIB)
    budget.give_back("a", 32 * MIB)
    budget.take("d", 32 * MIB)


def test_an_upload_of_unknown_length_waits_for_room():
    async def run():
        budget = Budget(32 * MIB)
        size = await budget.take_unknown("a")
        waiting = asyncio.create_task(budget.take_unknown("a"))
        await asyncio.sleep(0)
        assert not waiting.done()
        budget.give_back("a", size)
        return await waiting

    assert asyncio.run(run()) == 32 * MIB
