"""`saltgate verify` ends, whatever it is answered, and a failure is never taken for a verdict."""

import asyncio
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading

import pytest
from aiohttp import web
from click.testing import CliRunner

from extproc.commands.cli import main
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
from tests.people import KEYS
from tests.servers import serving
from tests.verify import invoke, named, verify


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
    assert (result["verdict"], result["models"]) == ("isolated", ["m?", "?"])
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
    assert "no whole reply in 120 s" in row(result, "the audit runs")["detail"]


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
    (only,) = result["cache"]
    assert (result["verdict"], "B got status 401" in only["detail"]) == ("inconclusive", True)


@pytest.mark.parametrize(("a", "b"), [("", ""), ("a", ""), ("a", "a")])
def test_two_different_keys_are_needed(a, b):
    assert invoke(f"http://127.0.0.1:{free_port()}", a=a, b=b).exit_code == 2


def test_a_deployment_that_does_not_answer_is_inconclusive_in_the_table():
    run = invoke(f"http://127.0.0.1:{free_port()}")
    assert run.exit_code == 3
    assert re.search(
        r"the audit runs to its end +inconclusive +A got no reply.*Verdict: inconclusive", run.stdout, re.DOTALL
    )


def expiring(expires, on_expiry=lambda: None):
    """A front end that takes A's first token until `expires` says so of a request, and a second token for good."""
    expired = []

    @web.middleware
    async def tokens(request, handler):
        if request.headers.get("authorization") == "Bearer first":
            if not expired and expires(request):
                expired.append(on_expiry())
            if expired:
                return web.Response(status=401)
        if request.headers.get("authorization") == "Bearer second":
            request = request.clone(headers={"authorization": "Bearer first"})
        return await handler(request)

    return tokens


def after(requests):
    numbers = itertools.count()
    return lambda _: next(numbers) >= requests


def test_an_expired_token_stops_the_run_with_one_message(own):
    result = plain(own, Faulty(), expiring(after(20)))(*MESSAGES, a="first")
    assert (result["verdict"], named(result, "inconclusive")) == ("inconclusive", ["the audit runs to its end"])
    assert "A's key or token worked at first, and has since expired" in result["gaps"][0]


@pytest.mark.parametrize(("expires", "verdict"), [(False, "leak"), (True, "inconclusive")])
def test_a_401_for_an_expired_token_does_not_pass_for_a_closed_endpoint(own, expires, verdict):
    tokens = expiring(lambda request: expires and "nowhere" in request.path)
    assert plain(own, Faulty(), tokens, answering("/metrics", "hits 7"))(*MESSAGES, b="first")["verdict"] == verdict


def test_a_front_end_may_close_an_endpoint_with_a_401(own):
    @web.middleware
    async def strict(request, handler):
        return await handler(request) if request.path in ("/v1/messages", "/v1/models") else web.Response(status=401)

    assert plain(own, Faulty(), strict)(*MESSAGES)["verdict"] == "isolated"


def test_a_token_that_is_renewed_in_its_file_carries_the_run_on(own, tmp_path):
    (file := tmp_path / "token").write_text("\ufefffirst\r\n")
    run = plain(own, Faulty(), expiring(after(20), lambda: file.write_text("second\n")))
    assert run(*MESSAGES, "--key-file-a", file, a="")["verdict"] == "isolated"
    assert file.read_text() == "second\n"


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_writes_its_report_without_waiting_for_a_reply(own, tmp_path, interruption):
    hangs, is_late = threading.Event(), after(40)

    @web.middleware
    async def hanging(request, handler):
        if is_late(request):
            hangs.set()
            while request.transport and not request.transport.is_closing():
                await asyncio.sleep(0.05)
        return await handler(request)

    url = f"http://127.0.0.1:{own.enter_context(serving(app_of(Faulty(), hanging, front)))}"
    command = [sys.executable, "-m", "extproc", "verify", url, *MESSAGES, "--json", "--report", tmp_path / "page.html"]
    keys = {"KEY_TENANT_A": KEYS["alice"], "KEY_TENANT_B": KEYS["globex"]}
    command = ["env", "--default-signal=INT", *command]  # a job in the background starts with that signal ignored
    with subprocess.Popen(command, env=os.environ | keys, stdout=subprocess.PIPE) as process:
        assert hangs.wait(120)
        process.send_signal(interruption)
        result = json.loads(process.communicate(timeout=100)[0])
    assert (process.returncode, result["verdict"]) == (3, "inconclusive")
    assert "The audit stopped early. It was interrupted." in (tmp_path / "page.html").read_text()
