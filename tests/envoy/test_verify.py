"""`saltgate verify` on prompts, against stand-in engines with one fault each."""

import asyncio
import itertools
import json
import re
import shutil
import socket
from dataclasses import replace

import pytest
from aiohttp import web

from extproc.common.public_prompts import load
from extproc.isolation.endpoints import ENDPOINTS, Endpoint
from extproc.local import certs
from extproc.local.child import free_port
from extproc.local.standin.cache import ExternalTier, MemoryTier, block_hashes, common_length
from extproc.local.standin.engine import Engine
from extproc.local.standin.server import make_app, public_tokens
from extproc.verify.apis import APIS, Case, Mode
from extproc.verify.caller import Caller
from extproc.verify.long_prompt import MOST_WORDS
from extproc.verify.target import Target
from tests.common import ROOT
from tests.envoy.audited import (
    COUNTED,
    MESSAGES,
    SMALL,
    Clock,
    Faulty,
    LosesSaltInTheExternalTier,
    assert_the_estimate_is_near,
    behind_saltgate,
    modelled_time,  # noqa: F401
    plain,
    row,
)
from tests.envoy.test_examples import example
from tests.people import KEYS
from tests.servers import serving
from tests.site import configured
from tests.verify import invoke, named, verify

TWINS = pytest.mark.parametrize(("leaks", "verdict"), [(False, "isolated"), (True, "leak")])
PROBED = ["/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions", "/v1/responses", "/v1/messages"]
PROBED += ["/v1/embeddings", "/v1/rerank"]
NO_PROBE = ["/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v2/rerank", "/generative_scoring"]


def test_a_sound_deployment_is_isolated_and_the_plan_is_near(own_envoy, tmp_path):
    result = behind_saltgate(own_envoy, Faulty())(
        "--report", tmp_path / "report.html", "--must-be-closed", f"127.0.0.1:{free_port()}"
    )
    assert (result["verdict"], result["saltgate_seen"]) == ("isolated", True)
    assert named(result, "not tested") == ["schemas", "stored Responses"]
    assert (len(named(result, "isolated")), len(named(result, "isolated", "exposure"))) == (23, 4)
    assert {"schemas", "users within one tenant", "prompts of over 400 words"} < {
        each["name"] for each in result["untested"]
    }
    assert_the_estimate_is_near(result)
    unprobed = [each["name"] for each in result["untested"] if each["name"].startswith("/")]
    assert (result["endpoints"], unprobed) == (PROBED, NO_PROBE)
    assert result["gaps"] == [f"The prompt cache was not probed on {', '.join(NO_PROBE)}."]

    page = (tmp_path / "report.html").read_text()
    assert result["gaps"][0] in page
    assert all(text in page for text in ("<svg", "Kolmogorov-Smirnov", "isolated"))
    assert not re.search(r'(src|href)="(?!#)', page)
    assert not any(key in page + json.dumps(result) for key in KEYS.values())


def test_the_manual_lists_each_salted_endpoint_as_probed_or_not():
    rows = re.findall(r"^\| (Probed|No probe) \|(.*)", (ROOT / "docs/verify.md").read_text(), re.MULTILINE)
    assert {kind: re.findall("`(/.*?)`", paths) for kind, paths in rows} == {"Probed": PROBED, "No probe": NO_PROBE}
    assert sorted(PROBED + NO_PROBE) == sorted(endpoint.path for endpoint in ENDPOINTS if endpoint.scoped)


def test_each_salted_endpoint_that_was_not_probed_is_named_with_its_reason_even_a_new_one(own, monkeypatch):
    @web.middleware
    async def no_embeddings(request, handler):
        return web.Response(status=404) if request.path == "/v1/embeddings" else await handler(request)

    monkeypatch.setattr("extproc.verify.gaps.ENDPOINTS", (*ENDPOINTS, Endpoint("/v1/new")))
    result = plain(own, Faulty(), no_embeddings)(*MESSAGES, "--endpoint", "embeddings", "--endpoint", "schemas")
    reasons = {each["name"]: each["reason"] for each in result["untested"] if each["name"].startswith("/")}
    assert (result["endpoints"], len(reasons)) == (["/v1/messages"], 14)
    assert "no probe" in reasons["/v1/new"]
    assert "No model served it" in reasons["/v1/embeddings"]
    assert "--endpoint" in reasons["/v1/chat/completions"]  # the schemas go there, but say nothing of prompts
    assert result["gaps"][-1] == f"The prompt cache was not probed on {', '.join(reasons)}."


def test_a_salt_lost_on_one_endpoint(own):
    result = plain(own, Faulty(lambda job: job.path == "/v1/messages"))(*COUNTED)
    assert [name.split(",")[0] for name in named(result, "leak")] == ["messages"] * 3
    assert [name.split(",")[0] for name in named(result, "isolated")] == ["responses"] * 3


def test_a_salt_lost_on_streams_only(own):
    result = plain(own, Faulty(lambda job: job.stream))("--endpoint", "chat")
    assert named(result, "leak") == [
        "chat, streamed",
        "chat, streamed, with the same client salt",
    ]
    assert named(result, "inconclusive") == ["chat, streamed without usage"]  # it has no counts, and the leak is shown
    assert named(result, "isolated") == ["chat, not streamed", "chat, not streamed, with the same client salt"]


@TWINS
@pytest.mark.parametrize(("reader", "name"), [("alice", "A"), ("globex", "B")])
def test_a_leak_in_one_direction(own, reader, name, leaks, verdict):
    class OneWay(Faulty):
        def tiers(self, job):
            tiers = super().tiers(job)
            if leaks and KEYS[reader] not in job.salt:
                self.memory.store(super().tiers(replace(job, salt=f"Bearer {KEYS[reader]}"))[0][1])
            return tiers

    result = plain(own, OneWay())(*MESSAGES)
    assert result["verdict"] == verdict
    detail = result["cache"][0]["detail"]
    assert detail.startswith(f"{name} got 9") if leaks else detail.endswith("with the tenants swapped.")


@TWINS
@pytest.mark.parametrize("hide_counts", [False, True])
def test_a_salt_lost_only_on_the_longest_prompts(own, monkeypatch, hide_counts, leaks, verdict):
    monkeypatch.setattr("extproc.verify.long_prompt.MOST_WORDS", MOST_WORDS)
    result = plain(own, Faulty(lambda job: leaks and len(job.tokens) > 15_000, hide_counts))(*MESSAGES)
    assert named(result, "leak") == ["messages, a prompt of 16,000 words"] * leaks
    assert (result["verdict"], result["long_prompt_words"]) == (verdict, 16_000)


@TWINS
def test_a_store_of_whole_large_chunks_that_ignores_the_salt(own, leaks, verdict):
    """The ends of the later long prompts are too short to fill a chunk, so only the first can show this."""

    class Chunked(Faulty):
        async def prefill(self, job):
            chunk = (None if leaks else job.salt, *job.tokens[:256])
            if len(job.tokens) > 256 and chunk in chunks:
                self.memory.store(self.tiers(job)[0][1][:16])
            chunks.add(chunk)
            return await super().prefill(job)

    chunks = set()
    assert row(plain(own, Chunked())(*MESSAGES), "messages, a prompt of")["verdict"] == verdict


def test_a_model_that_refuses_the_long_prompt_gets_the_longest_that_it_takes(own, monkeypatch):
    monkeypatch.setattr("extproc.local.standin.server.MAX_TOKENS", 250)
    result = plain(own, Faulty(lambda job: len(job.tokens) > 200))(*MESSAGES)
    assert (result["long_prompt_words"], named(result, "leak")) == (210, ["messages, a prompt of 210 words"])
    assert "prompts of over 210 words" in [untested["name"] for untested in result["untested"]]


@pytest.mark.parametrize(("past_the_end", "verdict"), [(0, "isolated"), (16, "leak"), (64, "leak")])
def test_sharing_must_end_where_a_public_prompt_does(own, tmp_path, past_the_end, verdict):
    class Generous(Faulty):
        def tiers(self, job):
            shared = common_length(self.public[0], job.tokens)
            shared += past_the_end * (shared == len(self.public[0]))
            return [(self.memory, block_hashes(job.tokens, job.salt, None, shared))]

    (file := tmp_path / "public.yaml").write_text(json.dumps({"prompts": [{"prompt": "Be kind. " * 50}]}))
    result = plain(own, Generous(public=public_tokens(load(file))))(
        "--endpoint", "completions", "--public-prompts", file
    )
    assert (row(result, "public prompt 1")["verdict"], result["verdict"]) == (verdict, verdict)
    assert "not shared" not in row(result, "public prompt 1")["detail"]


def test_a_public_prompt_that_the_engine_does_not_share_is_named(own, tmp_path):
    entry = {"messages": [{"role": "system", "content": "Be kind. " * 50}]}
    (file := tmp_path / "public.yaml").write_text(json.dumps({"prompts": [entry, {"prompt": "For completions."}]}))
    result = plain(own, Faulty())(*MESSAGES, "--public-prompts", file)
    assert "The public text itself was not shared" in row(result, "public prompt 1")["detail"]
    assert (result["verdict"], named(result, "not tested")) == ("isolated", ["public prompt 2"])


@TWINS
def test_counts_that_are_kept_for_each_tenant(own, leaks, verdict):
    class Bookkeeper(Faulty):
        books = Engine(0)

        async def prefill(self, job):
            await super().prefill(job)
            return await self.books.prefill(job)

    result = plain(own, Bookkeeper(lambda job: leaks))(*MESSAGES)
    assert result["verdict"] == verdict
    assert result["cache"][0]["counts"]["other"] in (0, 16)  # the opening of its own earlier prompt can fill a block


def test_where_the_clock_shows_nothing_the_counts_are_an_assumption(own):
    class Even(Faulty):
        async def spend(self, seconds):
            Clock.seconds += 0.1

    result = plain(own, Even())(*MESSAGES, "--strict")
    assert result["verdict"] == "inconclusive"
    assert ["counts are true" in each for each in result["assumptions"]] == [True]


def test_a_count_that_shows_a_leak_in_a_later_trial_only(own):
    class Once(Faulty):
        prompts = itertools.count()

        async def prefill(self, job):
            seen = tuple(job.tokens) in self.seen
            self.seen.add(tuple(job.tokens))
            cached = await super().prefill(job)
            return 96 if seen and not cached and len(job.tokens) > 90 and next(self.prompts) == 1 else cached

    engine = Once()
    engine.seen = set()
    assert named(plain(own, engine)(*MESSAGES), "leak") == ["messages, not streamed"]


def test_a_tenants_own_hit_on_a_long_chat_template_is_no_leak(own, monkeypatch):
    class Templated(Faulty):
        async def prefill(self, job):
            return await super().prefill(replace(job, tokens=["template"] * 64 + job.tokens))

    assert plain(own, Templated())(*MESSAGES)["verdict"] == "isolated"

    monkeypatch.setattr("extproc.verify.trials.shuffler.shuffle", list.reverse)  # the probe comes last
    # Only the counts are judged here. The timing of all cases together relies on the shuffle.
    rows = [each for each in plain(own, Templated())(*MESSAGES)["cache"] if each["name"].startswith("messages")]
    assert [(each["verdict"], each["counts"]["other"]) for each in rows[:4]] == [("isolated", 80)] * 4


@TWINS
def test_hidden_counts_are_timed_and_never_taken_for_zero(own, leaks, verdict):
    result = plain(own, Faulty(lambda job: leaks, hide_counts=True))("--endpoint", "responses")
    assert result["verdict"] == verdict
    decided = [check for check in result["cache"] if check["verdict"] == verdict]
    assert {(check["counts"], bool(check["timings"])) for check in decided} == {(None, True)}


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.name)
def test_the_real_clock_runs_until_the_first_token_and_not_the_opening_of_a_stream(api, monkeypatch):
    """A lower bound, which load can't break."""

    class Slow(Engine):
        async def prefill(self, job):
            await asyncio.sleep(0.1)

    monkeypatch.undo()
    with serving(make_app(Slow())) as port, Target(f"http://127.0.0.1:{port}", None) as target:
        assert target.ask(Caller("A"), Case(api, "m", Mode.STREAM), "Hello").milliseconds > 90


def test_caching_off_is_inconclusive(own):
    result = plain(own, Faulty(memory=MemoryTier(capacity=0)))("--endpoint", "chat")
    assert result["verdict"] == "inconclusive"
    assert len(named(result, "inconclusive")) == len(result["cache"]) == 6


@pytest.mark.parametrize(("kind", "verdict"), [(Faulty, "isolated"), (LosesSaltInTheExternalTier, "leak")])
def test_across_a_restart(own, tmp_path, kind, verdict):
    engine = kind(external=ExternalTier(tmp_path / "tier"))
    run, saved = plain(own, engine), tmp_path / "saved.json"
    assert run(*COUNTED, "--save", saved)["verdict"] == verdict
    engine.memory = MemoryTier()
    result = run(*COUNTED, "--resume", saved)
    assert named(result, verdict)[:2] == ["responses, after the restart", "messages, after the restart"]

    again = invoke(result["url"], "--resume", saved)
    assert (again.exit_code, "resumed already" in again.stderr) == (2, True)


def test_a_saved_file_of_format_1_opens_and_a_restart_without_an_external_cache_is_inconclusive(own, tmp_path):
    saved = shutil.copy(ROOT / "tests/cases/verify-v1.json", tmp_path)
    result = plain(own, Faulty())("--endpoint", "messages", "--resume", saved)
    assert named(result, "inconclusive") == ["messages, after the restart"]
    assert result["cache"][0]["counts"]["own"] == 0


@pytest.mark.parametrize(
    ("scope", "flags", "verdict"),
    [("tenant", (), "shared"), ("tenant", ("--colleague-apart",), "leak"), ("user", (), "isolated")],
)
def test_a_colleague(own_envoy, scope, flags, verdict):
    run = behind_saltgate(own_envoy, Faulty(), config=configured(scope=scope))
    result = run("--endpoint", "messages", *flags, b=KEYS["globex-alice"], colleague=KEYS["bob"])
    assert "a colleague of A" in named(result, verdict)
    assert result["verdict"] == ("leak" if flags else "isolated")


def test_an_endpoint_that_is_not_served_is_not_tested(own):
    @web.middleware
    async def no_responses(request, handler):
        return web.Response(status=404) if request.path == "/v1/responses" else await handler(request)

    result = plain(own, Faulty(), no_responses)(*COUNTED)
    assert (result["verdict"], named(result, "not tested")) == ("isolated", ["responses"])


def test_tenants_with_client_certificates(own_envoy, tmp_path):
    authority = certs.new_authority()
    (tmp_path / "clients.pem").write_bytes(authority.certificate_pem)
    for name in "ab":
        pair = certs.issue(authority, [f"spiffe://example.com/{name}"])
        (tmp_path / name).write_bytes(pair.certificate_pem + pair.key_pem)
    config = example("client-certificates", ("/etc/saltgate/tls/clients-ca.crt", tmp_path / "clients.pem"))
    flags = ("--cert-a", tmp_path / "a", "--cert-b", tmp_path / "b", "--model", "stand-in")
    assert behind_saltgate(own_envoy, Faulty(), config=config)(*COUNTED, *flags, a="", b="")["verdict"] == "isolated"


def test_a_careless_front_end_fails_each_check_and_its_text_stays_text(tmp_path):
    @web.middleware
    async def careless(request, handler):
        if request.method == "GET":
            return web.Response(text="hits 7") if request.path == "/metrics" else await handler(request)
        body = await request.json()
        if "x-tenant-id" in request.headers:
            return web.Response(status=400)
        body.setdefault("cache_salt", "salt-of-" + request.headers.get("authorization", ""))
        request._read_bytes = json.dumps(body).encode()
        response = await handler(request)
        return web.Response(status=400, text=repr(body)) if response.status == 400 else response

    app = make_app(Faulty())
    app.middlewares.append(careless)
    with serving(app) as port, socket.create_server(("127.0.0.1", 0)) as door:
        flags = ("--model", "<script>", "--report", tmp_path / "report.html", "--endpoint", "messages")
        result = verify(
            f"http://127.0.0.1:{port}", *SMALL, *flags, "--must-be-closed", f"127.0.0.1:{door.getsockname()[1]}"
        )
    assert named(result, "leak") == [
        f"messages, {mode}, with the same client salt in cache_salt" for mode in ("not streamed", "streamed")
    ]
    assert [check["verdict"] for check in result["exposure"]] == ["leak"] * 4
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "salt-of" not in page + json.dumps(result)
