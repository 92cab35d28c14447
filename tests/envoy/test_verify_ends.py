"""`saltgate verify` ends, whatever it is answered, and a failure is never taken for a verdict."""

import asyncio
import itertools
import re

import pytest
from aiohttp import web
from click.testing import CliRunner

from extproc.cli import main
from extproc.local.child import free_port
from tests.common import ROOT
from tests.envoy.audited import (
    MESSAGES,
    SMALL,
    Clock,
    Faulty,
    app_of,
    behind_saltgate,
    front,
    modelled_time,  # noqa: F401
    plain,
    row,
)
from tests.servers import serving
from tests.verify import invoke, verify


def answering(path, text):
    @web.middleware
    async def middleware(request, handler):
        return web.Response(text=text) if request.path == path else await handler(request)

    return middleware


@pytest.mark.parametrize("path", ["/v1/models", "/v1/messages"])
def test_a_reply_of_5000_brackets(own, path):
    assert plain(own, Faulty(), answering(path, "[" * 5000))(*MESSAGES)["verdict"] == "inconclusive"


def test_a_model_id_with_half_a_surrogate_pair(own, tmp_path):
    run = plain(own, Faulty(), answering("/v1/models", r'{"data": [{"id": "m\ud83d"}, {"id": "\ud83d"}]}'))
    result = run(*MESSAGES)
    assert (result["verdict"], result["model"]) == ("isolated", "m?")
    assert "prompts to the other models" in [each["name"] for each in result["untested"]]
    flags = ("--report", tmp_path / "report.html", "--save", tmp_path / "saved.json")
    assert run(*MESSAGES, *flags, run=invoke).exit_code == 0
    assert "m?" in (tmp_path / "report.html").read_text()


def test_a_stream_of_only_pings(own, monkeypatch):
    async def pings(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while request.transport and not request.transport.is_closing():
            Clock.seconds += 15
            await response.write(b": ping\n\n")
            await asyncio.sleep(0.001)
        return response

    @web.middleware
    async def on_streams(request, handler):
        streams = request.method == "POST" and (await request.json()).get("stream")
        return await (pings(request) if streams else handler(request))

    monkeypatch.setattr("extproc.verify.target.monotonic", lambda: Clock.seconds)
    port = own.enter_context(serving(app_of(Faulty(), front, on_streams)))
    result = verify(f"http://127.0.0.1:{port}", *SMALL, *MESSAGES)
    assert result["verdict"] == "inconclusive"
    assert "no whole reply in 120 s" in row(result, "the deployment answers")["detail"]


@pytest.mark.parametrize(("every", "verdict"), [(11, "isolated"), (1, "inconclusive")])
def test_a_503_after_the_prefill_is_retried_and_makes_no_false_leak(own, every, verdict):
    numbers = itertools.count(1)

    @web.middleware
    async def flaky(request, handler):
        response = await handler(request)
        return web.Response(status=503) if not response.prepared and next(numbers) % every == 0 else response

    assert plain(own, Faulty(), flaky)(*MESSAGES, "--model", "m")["verdict"] == verdict


@pytest.mark.parametrize("error", [ZeroDivisionError, OSError, KeyboardInterrupt])
def test_a_crash_is_no_verdict(monkeypatch, error):
    def crash(*_):
        raise error

    monkeypatch.setattr("extproc.verify.audit.Audit.run", crash)
    monkeypatch.setattr("extproc.envoy.check.check", crash)
    assert invoke(f"http://127.0.0.1:{free_port()}").exit_code not in (0, 1, 3)
    assert CliRunner().invoke(main, ["check", str(ROOT / "envoy/envoy.yaml")]).exit_code not in (0, 1)


def test_a_closed_pipe_is_no_verdict(monkeypatch):
    def as_rich_does(_):
        try:
            raise BrokenPipeError
        except BrokenPipeError:
            raise SystemExit(1) from None

    monkeypatch.setattr("extproc.verify.terminal.print_table", as_rich_does)
    assert invoke(f"http://127.0.0.1:{free_port()}").exit_code == 74


def test_a_wrong_key_is_inconclusive(own_envoy):
    result = behind_saltgate(own_envoy, Faulty())(*MESSAGES, b="wrong")
    assert (result["verdict"], result["cache"][0]["detail"]) == ("inconclusive", "B got status 401")


@pytest.mark.parametrize(("a", "b"), [("", ""), ("a", ""), ("a", "a")])
def test_two_different_keys_are_needed(a, b):
    assert invoke(f"http://127.0.0.1:{free_port()}", a=a, b=b).exit_code == 2


def test_a_deployment_that_does_not_answer_is_inconclusive_in_the_table():
    run = invoke(f"http://127.0.0.1:{free_port()}")
    assert run.exit_code == 3
    assert re.search(
        r"the deployment answers +inconclusive +A got no reply.*Verdict: inconclusive", run.stdout, re.DOTALL
    )
