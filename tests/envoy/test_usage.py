"""Each tenant's tokens, statuses and waits, through a real Envoy.

On an Envoy that can't count, each test asserts the refusal instead.
"""

import asyncio
import json
import re
import socket
import threading
import time
from collections import Counter
from datetime import date
from functools import cache, wraps

import httpx
import pytest
import yaml
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from extproc.common.address import Address
from extproc.isolation.endpoints import ENDPOINTS
from extproc.isolation.identity import Key
from extproc.local.child import free_port
from extproc.local.gateway import is_current_envoy
from extproc.local.standin.apis import APIS
from extproc.local.standin.engine import Engine
from extproc.local.standin.server import make_app
from extproc.tenants import keys
from tests.common import ROOT, eventually, saltgate
from tests.configs import EnvoyConfig, count_usage, fit_to_envoy
from tests.examples import patched_example
from tests.patch import checked, patched
from tests.people import TENANTS, bearer
from tests.servers import serving
from tests.site import Site

OLDEST = not is_current_envoy()
ODD = 'a.b "c" \\n{d="e"},%REQ(x)% é'
DOTTED = {"a.b": "a.b", "a.b.": "a.b%2E", ".a.b": "%2Ea.b", "a..b": "a..b", "a.b..": "a.b.%2E", "a.b%2E": "a.b%252E"}
USAGE = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 64}}
COUNTED = {"prompt_tokens": 100, "completion_tokens": 7, "cached_tokens": 64, "replies": 1}


class Tallying(Engine):
    """The stand-in, with its own record of what it did."""

    def __init__(self):
        super().__init__(prefill_seconds=0, word_seconds=0)
        self.tally = Counter()

    async def prefill(self, job):
        cached = await super().prefill(job)
        self.tally.update(prompt_tokens=len(job.tokens), cached_tokens=cached, replies=1)
        return cached

    async def generate(self, job):
        async for word in super().generate(job):
            self.tally.update(completion_tokens=1)
            yield word


class Counting(Site):
    """The example, before the stand-in. Under x-script the engine sends `pieces` instead, and waits at an Event."""

    def begin(self):
        @web.middleware
        async def scripted(request, handler):
            if "x-script" not in request.headers:
                response = await handler(request)
                if not response.prepared:
                    response.enable_compression()  # for a client that takes it
                return response
            if request.headers["x-script"] == "hang up":
                request.transport.close()
                return web.Response()
            if request.headers["x-script"] == "no headers":
                self.arrived.set()
                await asyncio.to_thread(self.pieces[0].wait, 60)
                return web.Response()
            response = web.StreamResponse(status=int(request.headers["x-script"]))
            response.content_type = request.headers.get("x-type", "application/json")
            await response.prepare(request)
            for piece in self.pieces:
                if isinstance(piece, threading.Event):
                    await asyncio.to_thread(piece.wait, 60)
                else:
                    await response.write(piece)
                    await asyncio.sleep(0.002)
            return response

        self.tallying, self.arrived = Tallying(), threading.Event()
        app = make_app(self.tallying)
        app.middlewares.append(scripted)
        self.sidecar_metrics, self.metrics = (Address("127.0.0.1", free_port()) for _ in range(2))
        self.state.tenants.write_text(TENANTS.replace("globex:", json.dumps(ODD) + ":"))
        keys.add(self.state.tenants, "a-key-that-expires", Key("acme", expires=date.max))
        for number, tenant in enumerate(DOTTED):
            keys.add(self.state.tenants, f"dotted-{number}", Key(tenant))
        self.start_sidecar("--admin", self.sidecar_metrics)
        config = EnvoyConfig()
        config.bootstrap["stats_flush_interval"] = "0.2s"  # histograms change only then
        fit_to_envoy(config)
        config.set_settings({"open": "tokenize"})
        count_usage(config, self.metrics, self.admin_address)
        self.scraper = self.enter_context(httpx.Client(base_url=f"http://{self.metrics}", trust_env=False))
        return self.open(config, f"http://127.0.0.1:{self.enter_context(serving(app))}")

    def scripted(self, *pieces, path="/v1/completions", status=200, **options):
        self.pieces = pieces
        response = self.post(path, headers={"x-script": str(status)}, **options)
        assert (response.status_code, response.content == b"".join(pieces)) == (status, True)

    def scrape(self):
        eventually(lambda: not any(self.stats(r"^http\.https\.downstream_rq_active$").values()))
        return samples(self.scraper.get("/stats/prometheus").text)

    def counts(self):
        """By tenant, model and name."""
        return Counter({
            (sample.labels["tenant"], sample.labels["model"], name[1]): sample.value
            for sample in self.scrape()
            if (name := re.fullmatch("envoy_saltgate_(.*)_total", sample.name)) and "model" in sample.labels
        })  # fmt: skip

    def by_tenant(self, name, label):
        found = [sample for sample in self.scrape() if sample.name == f"envoy_saltgate_{name}"]
        return Counter({(sample.labels["tenant"], sample.labels[label]): sample.value for sample in found})

    def statuses(self):
        return self.by_tenant("requests_total", "status")

    def waits(self):
        """Their number and their sum, by tenant and by whether the reply was a stream."""
        begun = self.scrapes("rq_total")
        eventually(lambda: self.scrapes("rq_time_count") > begun)
        return [self.by_tenant(f"first_byte_milliseconds_{part}", "stream") for part in ("count", "sum")]

    def scrapes(self, name):
        """Envoy merges all histograms at once. When that of the scrapes has a later scrape in it, ours are current."""
        page = [sample for sample in self.scrape() if sample.labels.get("envoy_http_conn_manager_prefix") == "metrics"]
        return sum(sample.value for sample in page if sample.name == f"envoy_http_downstream_{name}")


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def under(tenant, model, counts):
    return Counter({(tenant, model, name): count for name, count in counts.items()})


def whole(**fields):
    return json.dumps({"model": "m", **fields}, ensure_ascii=False, separators=(",", ":")).encode()


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    with Counting(tmp_path_factory.mktemp("usage")) as site:
        yield None if OLDEST else site.begin()


@cache
def refusal_of_up():
    return saltgate("up", "--usage", "--port", free_port()).stderr


def or_refused(test):
    @wraps(test)
    def run(**fixtures):
        if OLDEST:
            assert "--usage needs Envoy 1.40 or later" in refusal_of_up()
        else:
            test(**fixtures)

    return run


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
@or_refused
def test_each_tenants_sums_are_the_engines_own(counting, path, stream):
    before, expected = counting.counts(), Counter()
    for who, turns in (("acme", 3), ("clinic", 2)):
        counting.tallying.tally.clear()
        for turn in range(1, turns + 1):
            body = {APIS[path].prompt_fields[-1]: "some words " * 100 * turn, "max_tokens": 3 + turn, "stream": stream}
            if path.endswith(("/messages", "/chat/completions")):
                body["messages"] = [{"role": "user", "content": body["messages"]}]
            body["stream_options"] = {"include_usage": True}
            assert counting.post(path, body, who="nurse" if who == "clinic" else who).status_code == 200
        assert counting.tallying.tally["cached_tokens"] > 0
        expected += under(who, "stand-in", counting.tallying.tally)
    assert counting.counts() - before == expected


@pytest.mark.parametrize("path", [endpoint.path for endpoint in ENDPOINTS if endpoint.scoped])
@or_refused
def test_every_endpoint_that_runs_the_model_is_counted(counting, path):
    before = counting.counts()
    counting.scripted(whole(usage=USAGE), path=path + "?beta=true")
    assert counting.counts() - before == under("acme", "m", COUNTED)


@or_refused
def test_a_stream_without_usage_is_counted_as_such(counting):
    before = counting.counts()
    counting.post(body={"prompt": "x", "stream": True})
    assert counting.counts() - before == under("acme", "stand-in", {"replies": 1, "replies_without_usage": 1})


DECOY = {"model": "made-up", "usage": {"prompt_tokens": 1, "input_tokens": 1}}
CACHE = {"cache_read_input_tokens": 64, "cache_creation_input_tokens": 32}
SHAPES = {
    "running totals": b"".join(
        [
            *(event(model="m", usage={"prompt_tokens": 100, "completion_tokens": count}) for count in range(3)),
            event(model="m", choices=[], usage=USAGE),
            event(model="m", usage=None),
            b"data: [DONE]\n\n",
        ]
    ),
    "messages, whose last event splits the prompt in three": b"".join(
        [
            event(message={"model": "m", "usage": {"input_tokens": 100, "output_tokens": 0}}),
            event(usage={"input_tokens": 4, "output_tokens": 7, **CACHE}),
        ]
    ),
    "echoed fields": whole(tools=[DECOY], usage=USAGE, metadata=DECOY, user='\\"},' + json.dumps(DECOY) + "\\"),
}


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("shape", SHAPES)
@or_refused
def test_only_the_engines_last_counts_are_taken_wherever_chunks_end(counting, shape, size):
    before, reply = counting.counts(), SHAPES[shape]
    counting.scripted(*(reply[start : start + size] for start in range(0, len(reply), size)))
    assert counting.counts() - before == under("acme", "m", COUNTED)


@or_refused
def test_a_reply_larger_than_any_buffer_arrives_whole_and_is_counted(counting):
    before = counting.counts()
    reply = whole(data=[{"embedding": [0.123456789] * 4096}] * 1000, usage={"prompt_tokens": 3_000_000_000})
    assert len(reply) > 45 * 2**20
    counting.scripted(reply, path="/v1/embeddings", body={"input": "x"})
    assert counting.counts() - before == under("acme", "m", {"prompt_tokens": 3_000_000_000, "replies": 1})


@or_refused
def test_a_stream_is_not_held_back_and_counts_as_far_as_the_client_stayed(counting):
    before, first, rest = counting.counts(), event(model="m", usage=USAGE), threading.Event()
    counting.pieces = [first, rest]
    headers = bearer("acme") | {"x-script": "200"}
    with counting.client.stream("POST", "/v1/completions", json={"prompt": "x"}, headers=headers, timeout=20) as reply:
        assert next(reply.iter_raw()) == first
    assert counting.counts() - before == under("acme", "m", COUNTED)
    rest.set()


@or_refused
def test_a_client_adds_no_label(counting):
    counting.post()
    before = counting.counts()
    for index in range(5):
        body = {"prompt": "x", "model": f"made-up-{index}"}
        assert counting.post(body=body).status_code == 200
        assert counting.post(body=body, who=None).status_code == 401
        counting.scripted(whole(**body, usage=USAGE), body=body, status=404)
        counting.scripted(whole(**body, usage=USAGE), body=body, path="/tokenize")
    assert set(counting.counts()) == set(before)


@or_refused
def test_a_client_that_takes_gzip_is_counted(counting):
    before = counting.counts()
    tokens = counting.post(headers={"accept-encoding": "gzip"}).json()["usage"]["completion_tokens"]
    assert (counting.counts() - before)["acme", "stand-in", "completion_tokens"] == tokens


@or_refused
def test_names_that_differ_by_a_dot_have_counters_of_their_own(counting):
    for number, label in enumerate(DOTTED.values()):
        before, counting.pieces = counting.counts(), [whole(usage=USAGE)]
        counting.post(who=None, headers={"x-script": "200", "api-key": f"dotted-{number}"})
        assert counting.counts() - before == under(label, "m", COUNTED)


@or_refused
def test_odd_names_stay_text(counting):
    before = counting.counts()
    counting.scripted(whole(model=ODD, usage=USAGE), who="globex")
    assert counting.counts() - before == under(ODD, ODD, COUNTED)


@or_refused
def test_requests_are_counted_by_status_wherever_the_tenant_is_known(counting):
    before, (waits, _) = counting.statuses(), counting.waits()
    assert counting.post().status_code == 200
    counting.scripted(b"{}", path="/tokenize")  # it doesn't run the model, and so has no wait
    assert counting.post(body="{").status_code == 400  # the sidecar's, at the body
    assert counting.post(who="clinic").status_code == 403  # the sidecar's, at the headers
    assert counting.post(who=None).status_code == 401
    assert counting.post(headers={"x-script": "hang up"}).status_code == 503  # Envoy's
    counting.scripted(b"{}", status=500, who="nurse")  # the engine's
    by_acme = {("acme", "200"): 2, ("acme", "400"): 1, ("acme", "503"): 1}
    assert counting.statuses() - before == {**by_acme, ("clinic", "403"): 1, ("clinic", "500"): 1}
    assert counting.waits()[0] - waits == {("acme", "false"): 1}


@or_refused
def test_a_tenant_has_one_label_in_all_metrics_even_when_it_is_refused(counting):
    keys_by_label = {label: {"api-key": f"dotted-{number}"} for number, label in enumerate(DOTTED.values())}
    keys_by_label[ODD] = bearer("globex")
    before, (waits, _) = counting.statuses(), counting.waits()
    for key in keys_by_label.values():
        counting.post(who=None, headers=key)
        counting.post(who=None, headers=key, body="{")
    assert counting.statuses() - before == {(label, code): 1 for label in keys_by_label for code in ("200", "400")}
    assert counting.waits()[0] - waits == {(label, "false"): 1 for label in keys_by_label}


def assert_one_wait(counting, before, stream, least, most):
    """The bounds are in seconds. Envoy keeps two digits of each value."""
    counts, sums = (now - earlier for now, earlier in zip(counting.waits(), before, strict=True))
    assert counts == {("acme", stream): 1}
    assert least * 0.9 <= sums["acme", stream] / 1000 <= most * 1.1


@pytest.mark.parametrize("stays", [True, False])
@or_refused
def test_a_streams_wait_ends_at_the_first_byte_of_its_body_or_when_the_client_leaves(counting, stays):
    before, first, rest = counting.waits(), threading.Event(), threading.Event()
    counting.pieces = [first, event(model="m"), rest]
    headers, start = bearer("acme") | {"x-script": "200", "x-type": "text/event-stream"}, time.monotonic()
    with counting.client.stream("POST", "/v1/completions", json={"prompt": "x"}, headers=headers) as reply:
        time.sleep(0.5)  # the headers have come
        if stays:
            first.set()
            next(chunks := reply.iter_raw())
            waited = time.monotonic() - start
            time.sleep(waited)
            rest.set()
            list(chunks)
    if not stays:
        counting.scrape()
        waited = time.monotonic() - start
    first.set()
    rest.set()
    assert_one_wait(counting, before, "true", 0.5, waited)


@or_refused
def test_a_client_that_leaves_before_the_headers_has_status_0_and_its_wait_counts(counting):
    statuses, before, start = counting.statuses(), counting.waits(), time.monotonic()
    counting.pieces = [done := threading.Event()]
    head = f"authorization: {bearer('acme')['authorization']}\r\nx-script: no headers\r\ncontent-type: application/json"
    request = f'POST /v1/completions HTTP/1.1\r\nhost: x\r\n{head}\r\ncontent-length: 14\r\n\r\n{{"prompt":"x"}}'
    plain = socket.create_connection(("127.0.0.1", counting.port))
    with counting.tls().wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        connection.sendall(request.encode())
        assert counting.arrived.wait(30)
        time.sleep(0.5)
    assert counting.statuses() - statuses == {("acme", "0"): 1}
    done.set()
    assert_one_wait(counting, before, "false", 0.5, time.monotonic() - start)


@or_refused
def test_past_their_limits_no_more_series_appear_and_requests_are_still_served(own_envoy):
    config = EnvoyConfig()
    count_usage(config, None, own_envoy.admin_address)
    for logger in config.manager["access_log"][-2:]:
        scope = logger["typed_config"]["stats_scope"]
        (limit,) = set(scope) - {"prefix"}
        scope[limit] = 1
    site = own_envoy.open(config, f"http://127.0.0.1:{own_envoy.enter_context(serving(make_app(Tallying())))}")

    def tenants(name):
        page = samples(site.admin.get("/stats/prometheus").text)
        return [sample.labels["tenant"] for sample in page if sample.name == f"envoy_saltgate_{name}"]

    for who in ("acme", "globex", "nurse"):
        assert site.post(who=who).status_code == 200
        eventually(lambda: not any(site.stats(r"^http\.https\.downstream_rq_active$").values()))
    assert len(tenants("replies_total")) == 3
    assert tenants("requests_total") == tenants("first_byte_milliseconds_count") == ["acme"]


OF_0_2_0 = (ROOT / "tests/cases/usage-0.2.0.yaml").read_text()


def usage_parts(text):
    manager = EnvoyConfig(text).manager
    return manager["http_filters"][-2], manager["access_log"]


def test_the_script_of_0_2_0_passes_check_unless_it_was_changed(tmp_path):
    def failures(text):
        return [finding["rule"] for finding in checked(text, tmp_path)["findings"] if finding["level"] != "warning"]

    assert failures(OF_0_2_0) == []
    assert "unknown-filter" in failures(OF_0_2_0.replace("local seen = {}", "local seen = {1}"))


def test_patch_brings_the_usage_of_0_2_0_up_to_date():
    today = patched_example("usage")
    assert usage_parts(OF_0_2_0) != usage_parts(today)
    assert usage_parts(patched(OF_0_2_0, "--usage", cluster="vllm")) == usage_parts(today)


def test_patch_keeps_an_operators_own_stats_logger():
    theirs = OF_0_2_0.replace("{prefix: saltgate,", "{prefix: theirs,")
    assert usage_parts(patched(theirs, "--usage", cluster="vllm"))[1][0] == usage_parts(theirs)[1][0]


@or_refused
def test_the_config_of_0_2_0_still_counts_tokens(own_envoy):
    config = EnvoyConfig(OF_0_2_0.replace("port_value: 9902", f"port_value: {free_port()}"))
    config.point("envoy_admin", [own_envoy.admin_address])
    port = own_envoy.enter_context(serving(make_app(Tallying())))
    tokens = own_envoy.open(config, f"http://127.0.0.1:{port}").post().json()["usage"]["completion_tokens"]
    line = f'envoy_saltgate_completion_tokens_total{{tenant="acme",model="stand-in"}} {tokens}\n'
    eventually(lambda: line in own_envoy.admin.get("/stats/prometheus").text)


@or_refused
def test_the_scrape_address_has_none_of_the_admins_powers(counting):
    for method, target in [
        ("POST", "/stats/prometheus"),
        ("POST", "/reset_counters"),
        ("GET", "/config_dump"),
        ("GET", "/stats"),
        ("GET", "/stats/prometheus/../../config_dump"),
    ]:
        response = counting.scraper.request(method, "/", extensions={"target": target.encode()})
        assert (response.status_code, response.text) == (404, ""), target


@or_refused
def test_every_metric_in_the_rules_is_exported(counting):
    counting.post()
    counting.post(who=None)
    counting.counts()
    pages = (f"http://{counting.metrics}/stats/prometheus", f"http://{counting.sidecar_metrics}/metrics")
    text = "".join(httpx.get(page, trust_env=False).text for page in pages)
    groups = yaml.safe_load((ROOT / "deploy/prometheus/rules.yaml").read_text())["groups"]
    expressions = " ".join(rule["expr"] for group in groups for rule in group["rules"])
    named = set(re.findall(r"(?<![\w:])\w*saltgate_\w+", expressions))
    assert len(named) == 12
    assert named - set(re.findall(r"(?m)^\w+", text)) == set()
