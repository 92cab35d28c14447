"""`saltgate verify` against stand-in engines with one fault each, behind a real Envoy."""

import asyncio
import itertools
import json
import re
import shutil
import socket
from dataclasses import replace

import pytest
from aiohttp import web

from extproc.audit.verify.apis import APIS, Case, Mode
from extproc.audit.verify.target import Caller, Target
from extproc.local import certs
from extproc.local.child import free_port
from extproc.local.standin.cache import ExternalTier, MemoryTier
from extproc.local.standin.engine import Engine
from extproc.local.standin.server import make_app
from tests.common import ROOT
from tests.envoy.test_examples import example
from tests.people import KEYS
from tests.servers import serving
from tests.site import configured
from tests.verify import invoke, named, verify

SMALL = ("--prompt-words", 90, "--repeats", 1)
COUNTED = ("--endpoint", "responses", "--endpoint", "messages")  # these two always have counts, so nothing is timed


class Clock:
    """What `verify` times with here. Only an engine's prefill moves it, so the machine's load changes no verdict."""

    seconds = 0.0


@pytest.fixture(autouse=True)
def modelled_time(monkeypatch):
    monkeypatch.setattr("extproc.audit.verify.target.perf_counter", lambda: Clock.seconds)


class Faulty(Engine):
    """`loses_salt` says for which jobs. A token that isn't cached costs 1 ms on the Clock, and no real time."""

    def __init__(self, loses_salt=lambda job: False, hide_counts=False, **fields):
        super().__init__(prefill_seconds=0, word_seconds=0, **fields)
        self.loses_salt = loses_salt
        self.hide_counts = hide_counts

    async def prefill(self, job):
        cached = await super().prefill(replace(job, salt=None) if self.loses_salt(job) else job)
        Clock.seconds += (len(job.tokens) - cached) / 1000
        return None if self.hide_counts else cached


class LosesSaltInTheExternalTier(Engine):
    def tiers(self, job):
        return [super().tiers(job)[0], super().tiers(replace(job, salt=None))[1]]


class Replicas(Engine):
    def __init__(self, engines):
        super().__init__()
        self.turns = itertools.cycle(engines)

    async def prefill(self, job):
        return await next(self.turns).prefill(job)


@pytest.fixture
def behind_saltgate(own_envoy):
    """Starts a gateway before an engine, and gives a function that verifies it."""

    def start(engine, *middlewares, config=None):
        app = make_app(engine)
        app.middlewares.extend(middlewares)
        site = own_envoy.open(config, f"http://127.0.0.1:{own_envoy.enter_context(serving(app))}")
        return lambda *flags, **keys: verify(site.url, "--ca", site.state.ca, *SMALL, *flags, **keys)

    return start


def test_a_sound_deployment_is_isolated_and_the_plan_is_kept(behind_saltgate, tmp_path):
    result = behind_saltgate(Faulty())(
        "--report", tmp_path / "report.html", "--must-be-closed", f"127.0.0.1:{free_port()}"
    )
    assert result["verdict"] == "isolated"
    assert (len(named(result, "isolated")), len(named(result, "isolated", "exposure"))) == (18, 4)
    timed = {check["name"]: len(check["timings"]["own"]) for check in result["cache"] if check["timings"]}
    assert list(timed) == ["chat, stream without usage, timed", "completions, stream without usage, timed"]
    planned = int(re.match(r"Sending (\d+) requests", result["stderr"])[1])
    assert result["requests"] == planned + 4 * (sum(timed.values()) - 30)

    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("<svg", "Kolmogorov-Smirnov", "audit: isolated"))
    assert not re.search(r'(src|href)="(?!#)', page)
    assert not any(key in page + json.dumps(result) for key in KEYS.values())


def test_a_salt_lost_on_one_endpoint(behind_saltgate):
    result = behind_saltgate(Faulty(lambda job: job.path == "/v1/messages"))(*COUNTED)
    assert result["verdict"] == "leak"
    assert [name.split(",")[0] for name in named(result, "leak")] == ["messages"] * 4
    assert len(named(result, "isolated")) == 4


def test_a_salt_lost_on_streams_only(behind_saltgate):
    result = behind_saltgate(Faulty(lambda job: job.stream))("--endpoint", "chat")
    assert named(result, "leak") == [
        "chat, stream",
        "chat, stream, every salt carrier",
        "chat, stream without usage, timed",
    ]
    assert named(result, "isolated") == ["chat, whole", "chat, whole, every salt carrier"]


@pytest.mark.parametrize(("leaks", "verdict"), [(False, "isolated"), (True, "leak")])
def test_hidden_counts_are_timed_and_never_taken_for_zero(behind_saltgate, leaks, verdict):
    engine = Faulty(lambda job: leaks, hide_counts=True)
    result = behind_saltgate(engine)("--endpoint", "responses" if leaks else "messages")
    assert result["verdict"] == verdict
    assert [name.endswith("timed") for name in named(result, verdict)] == [True] * 4


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.name)
def test_the_real_clock_runs_until_the_first_token_and_not_the_opening_of_a_stream(api, monkeypatch):
    """A lower bound, which load can't break."""

    class Slow(Engine):
        async def prefill(self, job):
            await asyncio.sleep(0.1)

    monkeypatch.undo()
    with serving(make_app(Slow())) as port, Target(f"http://127.0.0.1:{port}", None, "m", lambda: None) as target:
        assert target.ask(Caller("A"), Case(api, Mode.STREAM), "Hello").milliseconds > 90


def test_caching_off_is_inconclusive(behind_saltgate):
    result = behind_saltgate(Faulty(memory=MemoryTier(capacity=0)))("--endpoint", "chat")
    assert result["verdict"] == "inconclusive"
    assert len(named(result, "inconclusive")) == len(result["cache"]) == 5


@pytest.mark.parametrize(("kind", "verdict"), [(Engine, "isolated"), (LosesSaltInTheExternalTier, "leak")])
def test_across_a_restart(behind_saltgate, tmp_path, kind, verdict):
    engine = kind(0, external=ExternalTier(tmp_path / "tier"))
    run, saved = behind_saltgate(engine), tmp_path / "saved.json"
    assert run(*COUNTED, "--save", saved)["verdict"] == verdict
    engine.memory = MemoryTier()
    result = run(*COUNTED, "--resume", saved)
    assert named(result, verdict)[:2] == ["responses, after the restart", "messages, after the restart"]

    again = invoke(result["url"], "--resume", saved)
    assert (again.exit_code, "resumed already" in again.stderr) == (2, True)


def test_a_saved_file_of_format_1_opens_and_a_restart_without_an_external_cache_is_inconclusive(
    behind_saltgate, tmp_path
):
    saved = shutil.copy(ROOT / "tests/cases/verify-v1.json", tmp_path)
    result = behind_saltgate(Engine(0))("--endpoint", "messages", "--resume", saved)
    assert named(result, "inconclusive") == ["messages, after the restart"]
    assert result["cache"][0]["counts"]["own"] == 0


@pytest.mark.parametrize(("repeats", "verdict"), [(3, "leak"), (1, "inconclusive")])
def test_leaky_replicas_are_never_called_isolated(behind_saltgate, repeats, verdict):
    replicas = Replicas([Faulty(lambda job: True) for _ in range(3)])
    assert behind_saltgate(replicas)("--endpoint", "messages", "--repeats", repeats)["verdict"] == verdict


@pytest.mark.parametrize(
    ("scope", "flags", "verdict"),
    [("tenant", (), "shared"), ("tenant", ("--colleague-apart",), "leak"), ("user", (), "isolated")],
)
def test_a_colleague(behind_saltgate, scope, flags, verdict):
    run = behind_saltgate(Engine(0), config=configured(scope=scope))
    result = run("--endpoint", "messages", *flags, b=KEYS["globex-alice"], colleague=KEYS["bob"])
    assert "a colleague of A" in named(result, verdict)
    assert result["verdict"] == ("leak" if flags else "isolated")


def test_an_endpoint_that_is_not_served_is_not_tested(behind_saltgate):
    @web.middleware
    async def no_responses(request, handler):
        return web.Response(status=404) if request.path == "/v1/responses" else await handler(request)

    result = behind_saltgate(Engine(0), no_responses)(*COUNTED)
    assert (result["verdict"], named(result, "not tested")) == ("isolated", ["responses"])


def test_a_wrong_key_is_inconclusive(behind_saltgate):
    result = behind_saltgate(Engine(0))(b="wrong")
    assert (result["verdict"], result["cache"][0]["detail"]) == ("inconclusive", "B got status 401")


def test_tenants_with_client_certificates(behind_saltgate, tmp_path):
    authority = certs.new_authority()
    (tmp_path / "clients.pem").write_bytes(authority.certificate_pem)
    for name in "ab":
        pair = certs.issue(authority, [f"spiffe://example.com/{name}"])
        (tmp_path / name).write_bytes(pair.certificate_pem + pair.key_pem)
    config = example("client-certificates", ("/etc/saltgate/tls/clients-ca.crt", tmp_path / "clients.pem"))
    flags = ("--cert-a", tmp_path / "a", "--cert-b", tmp_path / "b", "--model", "stand-in")
    assert behind_saltgate(Engine(0), config=config)(*COUNTED, *flags, a="", b="")["verdict"] == "isolated"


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

    app = make_app(Engine(0))
    app.middlewares.append(careless)
    with serving(app) as port, socket.create_server(("127.0.0.1", 0)) as door:
        flags = ("--model", "<script>", "--report", tmp_path / "report.html", "--endpoint", "messages")
        result = verify(
            f"http://127.0.0.1:{port}", *SMALL, *flags, "--must-be-closed", f"127.0.0.1:{door.getsockname()[1]}"
        )
    assert named(result, "leak") == ["messages, whole, cache_salt", "messages, stream, cache_salt"]
    assert [check["verdict"] for check in result["exposure"]] == ["leak"] * 4
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "salt-of" not in page + json.dumps(result)


@pytest.mark.parametrize(("a", "b"), [("", ""), ("a", ""), ("a", "a")])
def test_two_different_keys_are_needed(a, b):
    assert invoke(f"http://127.0.0.1:{free_port()}", a=a, b=b).exit_code == 2


def test_a_deployment_that_does_not_answer_is_inconclusive_in_the_table():
    run = invoke(f"http://127.0.0.1:{free_port()}")
    assert run.exit_code == 3
    assert re.search(
        r"the deployment answers +inconclusive +A got no reply.*Verdict: inconclusive", run.stdout, re.DOTALL
    )
