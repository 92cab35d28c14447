"""Each query of deploy/grafana, on a real Prometheus that scrapes two gateways with the docs' config.

Both gateways have tenants of the same names and different loads, so a query that mixed them would give wrong values.
A series must exist before a rate can see it grow, so each load runs twice, and the queries cover the second run.
"""

import asyncio
import json
import os
import re
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

import httpx
import pytest
import yaml
from aiohttp import web

from extproc.common.address import Address
from extproc.local.child import free_port
from extproc.local.standin.engine import Engine
from extproc.local.standin.server import make_app
from tests.common import ROOT, eventually
from tests.configs import EnvoyConfig, count_usage
from tests.people import bearer
from tests.servers import serving
from tests.site import Site

pytestmark = pytest.mark.load

DASHBOARD = json.loads((ROOT / "deploy/grafana/saltgate.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
BUCKETS = (0, 0.5, 1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000)
SIDECAR, ENVOY = "saltgate", "saltgate-envoy"
NUMBERS = count()


@dataclass(frozen=True)
class Call:
    tenant: str | None
    stream: bool = False
    delay: float = 0
    """Seconds for which the stand-in holds the request."""
    repeats_its_prompt: bool = False
    is_json: bool = True


LOADS = {
    "eu": [
        *[Call("acme", stream=True, repeats_its_prompt=True)] * 40,
        *[Call("acme", delay=0.3)] * 10,
        *[Call("globex", stream=True, delay=0.6)] * 12,
        *[Call("globex", stream=True, delay=2.8)] * 3,
        *[Call("globex", is_json=False)] * 7,
        *[Call(None)] * 5,
    ],
    "us": [*[Call("acme", stream=True, delay=1.2)] * 8, *[Call("acme", delay=1.2)] * 4, *[Call(None)] * 2],
}
DEAD_REPLICAS = {"eu": 1, "us": 0}


@web.middleware
async def delayed(request, handler):
    await asyncio.sleep(float(request.headers.get("x-delay", 0)))
    return await handler(request)


class Deployment(Site):
    """A gateway before the stand-in, and its clients' own record of what they got."""

    def __init__(self, folder, name):
        super().__init__(folder)
        self.name = name
        self.targets = {job: Address("127.0.0.1", free_port()) for job in (SIDECAR, ENVOY)}
        self.state.secret.write_text(os.urandom(32).hex())

    def begin(self):
        app = make_app(Engine(prefill_seconds=0, word_seconds=0))
        app.middlewares.append(delayed)
        ports = [self.enter_context(serving(app)), *(free_port() for _ in range(DEAD_REPLICAS[self.name]))]
        self.start_sidecar("--admin", self.targets[SIDECAR])
        config = EnvoyConfig()
        config.bootstrap["stats_flush_interval"] = "0.25s"
        count_usage(config, self.targets[ENVOY], self.admin_address)
        self.open(config, [f"http://127.0.0.1:{port}" for port in ports])

    def run_load(self):
        self.tokens, self.waits = defaultdict(Counter), defaultdict(list)
        with ThreadPoolExecutor(16) as pool:
            calls = sorted(LOADS[self.name], key=lambda call: -call.delay)
            for call, (status, reply, seconds) in zip(calls, pool.map(self.send, calls), strict=True):
                assert (status == 200) == bool(call.tenant and call.is_json), reply
                if status == 200:
                    self.record(call, reply["usage"], seconds)

    def send(self, call):
        prompt = f"{'again' if call.repeats_its_prompt else next(NUMBERS)} " + "some words " * 100
        body = {"prompt": prompt, "max_tokens": 5, "stream": call.stream, "stream_options": {"include_usage": True}}
        headers = {"x-delay": str(call.delay), **(bearer(call.tenant) if call.tenant else {})}
        start = time.monotonic()
        response = self.post(body=body if call.is_json else "{", who=None, headers=headers)
        seconds = time.monotonic() - start
        last = re.findall(r"(?m)^(?:data: )?(\{.*)", response.text)[-1]
        return response.status_code, json.loads(last), seconds

    def record(self, call, usage, seconds):
        self.tokens["prompt"][call.tenant] += usage["prompt_tokens"]
        self.tokens["cached"][call.tenant] += usage["prompt_tokens_details"]["cached_tokens"]
        self.tokens["completion"][call.tenant] += usage["completion_tokens"]
        self.waits[call.tenant, call.stream].append((call.delay * 1000, seconds * 1000))


class Prometheus:
    def __init__(self, folder, deployments):
        (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL)
        config = yaml.safe_load(example)
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(ROOT / "deploy/prometheus" / name) for name in config["rule_files"]]
        for job in config["scrape_configs"]:
            (label,) = job["static_configs"][0]["labels"]
            job["static_configs"] = [
                {"targets": [str(each.targets[job["job_name"]])], "labels": {label: each.name}} for each in deployments
            ]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        address = Address("127.0.0.1", free_port())
        flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
        self.child = deployments[0].start("prometheus", ["prometheus", *flags, f"--web.listen-address={address}"], None)
        self.client = deployments[0].enter_context(
            httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30)
        )
        self.child.wait_until(lambda: address.accepts() and self.client.get("/-/ready").is_success)

    def get(self, path, **params):
        response = self.client.get(f"/api/v1/{path}", params=params)
        assert response.is_success, response.text
        return response.json()["data"]

    def query(self, expression, **params):
        return self.get("query", query=expression, **params)["result"]

    def settle(self):
        """Waits until each target has two more good scrapes, and gives the last one's time by deployment and job.

        Envoy's histograms and the sidecar's counters lag a little, which the first of the two allows for.
        """
        now = time.time()

        def scrapes():
            times = {}
            for series in self.query("up[1m]"):
                later = [at for at, up in series["values"] if at > now + 0.25 and up == "1"]
                if len(later) >= 2:
                    times[series["metric"]["deployment"], series["metric"]["job"]] = later[-1]
            return len(times) == 2 * len(LOADS) and times

        return eventually(scrapes, 60)


@dataclass
class Page:
    """The dashboard, with a deployment chosen."""

    prometheus: Prometheus
    deployment: Deployment
    starts: dict
    ends: dict

    def values(self, title):
        """By legend. The range runs from one scrape to another, so that Prometheus has nothing to extrapolate."""
        found = {}
        for target in PANELS[title]["targets"]:
            key = self.key(title)
            expression = target["expr"].replace("$deployment", self.deployment.name)
            expression = expression.replace("$__rate_interval", f"{round(self.seconds(title) * 1000) + 2}ms")
            for series in self.prometheus.query(expression, time=self.ends[key] + 0.001):
                legend = target["legendFormat"].replace("{{", "{").replace("}}", "}").format(**series["metric"])
                assert legend not in found
                found[legend] = float(series["value"][1])
        return found

    def totals(self, title):
        """A panel of rates, each times the length of the range."""
        return {legend: rate * self.seconds(title) for legend, rate in self.values(title).items()}

    def key(self, title):
        return self.deployment.name, ENVOY if "envoy_" in PANELS[title]["targets"][0]["expr"] else SIDECAR

    def seconds(self, title):
        return self.ends[self.key(title)] - self.starts[self.key(title)]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    with Deployment(folder("eu"), "eu") as eu, Deployment(folder("us"), "us") as us, ThreadPoolExecutor() as pool:
        prometheus = Prometheus(folder("prometheus"), [eu, us])
        eu.begin()
        us.begin()
        times = []
        for _ in range(2):
            list(pool.map(Deployment.run_load, [eu, us]))
            times.append(prometheus.settle())
        yield {each.name: Page(prometheus, each, *times) for each in (eu, us)}


@pytest.fixture(params=LOADS)
def page(pages, request):
    return pages[request.param]


def about(values):
    return pytest.approx(dict(values), rel=0.002)


def test_every_panel_is_tested_here():
    source = (ROOT / "tests/dashboard/test_dashboard.py").read_text()
    assert [title for title in PANELS if f'"{title}"' not in source] == []


def test_the_variable_offers_each_deployment(pages):
    (variable,) = [each for each in DASHBOARD["templating"]["list"] if each["name"] == "deployment"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert pages["eu"].prometheus.get(f"label/{label}/values", **{"match[]": metric}) == ["eu", "us"]


def test_tokens_are_those_that_the_clients_were_told_of(page):
    tokens = page.deployment.tokens
    assert page.totals("Prompt tokens computed") == about(tokens["prompt"] - tokens["cached"])
    assert page.totals("Tokens generated") == about(tokens["completion"])


def test_the_hit_rate_is_that_of_the_clients(page):
    tokens = page.deployment.tokens
    rates = {tenant: tokens["cached"][tenant] / prompt for tenant, prompt in tokens["prompt"].items()}
    assert (rates["acme"] > 0.7) == (page.deployment.name == "eu")
    assert page.values("Cache hit rate") == about(rates)


def test_requests_errors_and_refusals_are_those_that_were_sent(page):
    requests, errors, refusals = {
        "eu": ({"acme": 50, "globex": 22}, {"globex 400": 7}, {"not_json": 7, "no_key": 5}),
        "us": ({"acme": 12}, {}, {"no_key": 2}),
    }[page.deployment.name]
    assert page.totals("Requests") == about(requests)
    assert page.totals("Errors by tenant") == about(errors)
    assert page.totals("Refusals by reason") == about(refusals)


@pytest.mark.parametrize(("title", "stream"), [("Wait for a stream", True), ("Wait for a whole reply", False)])
def test_a_wait_lies_between_the_engines_delay_and_the_clients_time(page, title, stream):
    """Each bound is widened to the edge of its bucket."""
    bounds = {}
    for (tenant, is_stream), waits in page.deployment.waits.items():
        delays, times = (sorted(column) for column in zip(*waits, strict=True))
        for name, share in {"median": 0.5, "p95": 0.95}.items() if is_stream == stream else ():
            rank = int(share * len(waits))
            least = max(edge for edge in BUCKETS if edge <= delays[rank - 1])
            bounds[f"{tenant} {name}"] = least, min(edge for edge in BUCKETS if edge >= times[rank] * 1.1)
    values = page.values(title)
    assert values.keys() == bounds.keys() != set()
    for legend, (least, most) in bounds.items():
        assert least <= values[legend] <= most, legend


def test_a_dead_replica_is_shown(page):
    assert page.values("Replicas") == {"vllm healthy": 1, "vllm in all": 1 + DEAD_REPLICAS[page.deployment.name]}


def test_the_rules_keep_the_deployments_apart(pages):
    query = pages["eu"].prometheus.query
    assert len({series["metric"]["fingerprint"] for series in query("saltgate_secret_info")}) == 2
    assert query("ALERTS") == []  # not even a pending one

    def tenants_with_hits():
        return [series["metric"]["deployment"] for series in query("tenant:saltgate_cache_hits:ratio_rate5m > 0")]

    assert eventually(tenants_with_hits) == ["eu"]
    assert len(query('tenant:saltgate_cache_hits:ratio_rate5m{tenant="acme"}')) == 2
