import asyncio

import pytest

from extproc.local.standin.cache import ExternalTier
from extproc.local.standin.engine import Engine, Job
from extproc.problem import Problem

TOKENS = [str(number) for number in range(50)]


def cached(engine, salt="a", tokens=TOKENS, **fields):
    return asyncio.run(engine.prefill(Job("/v1/completions", tokens, salt, 1, False, **fields)))


def test_a_hit_is_the_whole_blocks_of_a_shared_prefix_under_one_salt():
    engine = Engine(0)
    assert [cached(engine), cached(engine), cached(engine, "b"), cached(engine, None)] == [0, 48, 0, 0]
    assert cached(engine, tokens=[*TOKENS[:20], "other", *TOKENS[21:]]) == 16
    assert cached(engine, tokens=["other", *TOKENS[1:]]) == 0


@pytest.fixture
def restarted(tmp_path):
    return lambda **switches: Engine(0, external=ExternalTier(tmp_path, **switches))


def test_the_external_tier_outlives_a_restart_and_keeps_the_salt(restarted):
    assert [cached(restarted()), cached(restarted()), cached(restarted(), "b")] == [0, 48, 0]


def test_require_cache_salt_keeps_unsalted_requests_from_writing_and_reading(restarted):
    assert [cached(restarted(require_cache_salt=on), None) for on in (True, False, True, False)] == [0, 0, 0, 48]


def test_xkv_store_false_neither_writes_nor_reads(restarted):
    assert [cached(restarted(), xkv_store=store) for store in (False, True, False, True)] == [0, 0, 0, 48]


def test_a_key_namespace_keeps_deployments_apart(restarted):
    assert [cached(restarted(key_namespace=name)) for name in ("x", "y", "x")] == [0, 0, 48]
    with pytest.raises(Problem, match="64 bytes"):
        restarted(key_namespace="é" * 33)
