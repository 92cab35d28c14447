"""What `saltgate verify` leaves out after a leak, and that it leaves out nothing otherwise."""

import json
import random

import pytest
from aiohttp import web

from extproc.verify.long_prompt import MOST_WORDS
from tests.envoy.audited import (
    MESSAGES,
    ONE_REPLICA,
    Clock,
    Faulty,
    app_of,
    modelled_time,  # noqa: F401
    plain,
)
from tests.servers import serving
from tests.verify import named, verify


class OnACpu(Faulty):
    """No salt and no counts. It computes 400 tokens a second, and a quarter of that at 8,000, with some jitter."""

    def __init__(self):
        super().__init__(lambda job: True, hide_counts=True, prefill_seconds=1 / 400)
        self.jitter = random.Random(0)
        self.longest = 0

    async def prefill(self, job):
        self.longest = max(self.longest, len(job.tokens))
        self.slowdown = (1 + 3 * len(job.tokens) / 8000) * self.jitter.lognormvariate(0, 0.1)
        return await super().prefill(job)

    async def spend(self, seconds):
        await super().spend((0.1 + seconds) * self.slowdown)


def test_the_plainest_leak_on_a_slow_engine_is_found_in_minutes(monkeypatch):
    monkeypatch.setattr("extproc.verify.long_prompt.MOST_WORDS", MOST_WORDS)
    monkeypatch.setattr("extproc.local.standin.server.MAX_TOKENS", 8192)
    with serving(app_of(engine := OnACpu())) as port:
        result = verify(f"http://127.0.0.1:{port}", "--endpoint", "chat", *ONE_REPLICA)
    print(f"{result['requests']} requests in {Clock.seconds:.0f} modelled seconds")
    assert (result["verdict"], named(result, "leak")) == ("leak", ["chat, not streamed"])
    assert (named(result, "isolated"), len(named(result, "inconclusive"))) == ([], 4)
    assert Clock.seconds < 5 * 60
    assert (engine.longest < 500, result["long_prompt_words"]) == (True, 0)
    left_out = ["the full timing of rows in doubt", "the long prompt"]
    assert result["gaps"][-1] == f"Once a leak was shown, costly probes were left out: {', '.join(left_out)}."
    assert set(left_out) < {each["name"] for each in result["untested"]}


def test_an_embedding_model_that_leaks_short_prompts_gets_no_long_one(own):
    result = plain(own, engine := OnACpu())("--endpoint", "embeddings")
    assert (named(result, "leak"), engine.longest < 100) == (["embeddings"], True)


def test_with_the_timing_flag_a_leak_leaves_nothing_out(own):
    result = plain(own, Faulty(lambda job: True, hide_counts=True))("--endpoint", "chat", "--timing")
    assert len(named(result, "leak")) == len(result["cache"]) == 6
    assert "left out" not in " ".join(result["gaps"])


@pytest.mark.parametrize("leaks", [False, True])
def test_sharing_that_is_allowed_leaves_nothing_out(own, leaks):
    """The shared grammar cache comes first. The embeddings after it can only be judged by a full timing."""
    compiled = set()

    @web.middleware
    async def grammars(request, handler):
        response = await handler(request)
        if request.method == "POST" and (form := json.loads(await request.read() or "{}").get("response_format")):
            Clock.seconds += 0.3 * (json.dumps(form) not in compiled)
            compiled.add(json.dumps(form))
        return response

    run = plain(own, Faulty(lambda job: leaks and job.path == "/v1/embeddings"), grammars)
    result = run(*MESSAGES, "--endpoint", "schemas", "--endpoint", "embeddings", "--no-strict")
    assert (named(result, "shared"), named(result, "leak")) == (["schemas"], ["embeddings"] * leaks)
    assert (result["verdict"], result["long_prompt_words"]) == ("leak" if leaks else "isolated", 400)
    assert "left out" not in " ".join(result["gaps"])
