"""The chart's modes envoy-gateway and istio, translated by hand and run on a real Envoy. No control plane runs here."""

import json
from copy import deepcopy
from functools import cache
from string import Template

import httpx
import pytest
import yaml
from click.testing import CliRunner

from extproc.cli import main
from tests.chart.helm import objects, rendered
from tests.common import ROOT
from tests.configs import EnvoyConfig, cel_tree
from tests.envoy.audited import MESSAGES, SMALL, Faulty, app_of, modelled_time  # noqa: F401
from tests.people import TENANTS
from tests.servers import serving
from tests.site import FORGED_CALLER, Site, assert_called_by_acme
from tests.verify import verify

OPTIONS = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"


GATEWAY = {"name": "gateway", "hostname": "llm.example.com", "allowedCIDRs": ["127.0.0.1/32"]}


@cache
def manifests(plane):
    return rendered(mode=plane, gateway=GATEWAY)


def shipped(plane):
    """Each resource's spec by its kind."""
    return {found["kind"]: found.get("spec") or found["data"] for found in objects(manifests(plane))}


def merge(target, patch):
    """As protobuf merges: lists are appended to."""
    for key, value in patch.items():
        if isinstance(value, dict):
            merge(target.setdefault(key, {}), value)
        else:
            target[key] = target.get(key, []) + value if isinstance(value, list) else value


def size(quantity):
    return int(quantity.removesuffix("Mi")) * 2**20


class Plane(EnvoyConfig):
    def __init__(self, **values):
        template = Template((ROOT / f"tests/cases/planes/{self.name}.yaml").read_text())
        super().__init__(template.substitute({key: json.dumps(value) for key, value in values.items()}, name=""))
        self.clusters = self.bootstrap["static_resources"]["clusters"]

    def cluster(self, name):
        return super().cluster(self.aliases.get(name, name))

    @property
    def ext_proc(self):
        return next(found for found in self.manager["http_filters"] if "ext_proc" in found["name"])["typed_config"]

    @property
    def upstream_options(self):
        return self.cluster("vllm")["typed_extension_protocol_options"][OPTIONS]


class EnvoyGateway(Plane):
    name = "envoy-gateway"

    def __init__(self):
        specs = shipped(self.name)
        (rule,), (processor,) = specs["HTTPRoute"]["rules"], specs["EnvoyExtensionPolicy"]["extProc"]
        client, backend = specs["ClientTrafficPolicy"], specs["BackendTrafficPolicy"]
        headers, gate = rule["filters"][0]["responseHeaderModifier"], specs["SecurityPolicy"]["authorization"]
        super().__init__(
            buffer=size(client["connection"]["bufferLimit"]),
            stream_window=size(client["http2"]["initialStreamWindowSize"]),
            connection_window=size(client["http2"]["initialConnectionWindowSize"]),
            body_mode=processor["processingMode"]["request"]["body"].upper(),
            fail_open=processor["failOpen"],
            status_on_error=processor["statusOnError"],
            message_timeout=processor["messageTimeout"],
            namespaces=processor["metadata"]["writableNamespaces"],
            sidecar_retry_on=",".join(processor["backendSettings"]["retry"]["retryOn"]["triggers"]),
            timeout=rule["timeouts"]["request"],
            affinity=backend["loadBalancer"]["consistentHash"]["headers"][0]["name"],
            retry_on=",".join(backend["retry"]["retryOn"]["triggers"]),
            set_headers=[
                {"header": {"key": each["name"], "value": each["value"]}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}
                for each in headers["set"]
            ],
            allowed=gate["rules"][0]["principal"]["clientCIDRs"][0].partition("/")[0],
            removed_headers=headers["remove"],
            gate=cel_tree(*(each["cel"] for each in gate["rules"])),
            otherwise=gate["defaultAction"].upper(),
        )
        self.aliases = {"vllm": self.clusters[0]["name"], "saltgate": self.clusters[1]["name"]}
        for patch in specs["EnvoyPatchPolicy"]["jsonPatches"]:
            assert patch["operation"]["op"] == "add"
            target, (*steps, last) = self.cluster(patch["name"]), patch["operation"]["path"].split("/")[1:]
            for step in steps:
                target = target[int(step) if step.isdecimal() else step]
            target[last] = patch["operation"]["value"]
        (self.container,) = specs["EnvoyProxy"]["provider"]["kubernetes"]["envoyDeployment"]["initContainers"]
        self.socket = specs["Backend"]["endpoints"][0]["unix"]["path"]


class Istio(Plane):
    name = "istio"

    def __init__(self):
        specs = shipped(self.name)
        (rule,), balanced = specs["VirtualService"]["http"], specs["DestinationRule"]
        to = rule["route"][0]["destination"]
        assert to["host"] == balanced["host"]
        self.aliases = {"vllm": f"outbound|{to['port']['number']}||{to['host']}"}
        super().__init__(
            route=rule["name"],
            cluster=self.aliases["vllm"],
            retry_on=rule["retries"]["retryOn"],
            affinity=balanced["trafficPolicy"]["loadBalancer"]["consistentHash"]["httpHeaderName"],
        )
        for each in specs["EnvoyFilter"]["configPatches"]:
            self.apply(each["applyTo"], each["match"], **each["patch"])
        (self.container,) = yaml.safe_load(specs["ConfigMap"]["values.yaml"])["initContainers"]
        (endpoint,) = self.cluster("saltgate")["load_assignment"]["endpoints"][0]["lb_endpoints"]
        self.socket = endpoint["endpoint"]["address"]["pipe"]["path"]

    def apply(self, kind, where, operation, value):
        match kind, operation:
            case "CLUSTER", "ADD":
                self.clusters.append(value)
            case "HTTP_FILTER", "INSERT_FIRST":
                self.manager["http_filters"].insert(0, value)
            case "CLUSTER", "MERGE":
                merge(*(each for each in self.clusters if each["name"].endswith(where["cluster"]["service"])), value)
            case "HTTP_ROUTE", "MERGE":
                wanted = where["routeConfiguration"]["vhost"]
                for host in self.manager["route_config"]["virtual_hosts"]:
                    for route in host["routes"] if wanted.get("name") in (None, host["name"]) else ():
                        if route["name"] == wanted["route"]["name"]:
                            merge(route, value)
            case "LISTENER", "MERGE":
                merge(self.listener, value)
            case "NETWORK_FILTER", "MERGE":
                merge(self.manager, value["typed_config"])
            case _:
                raise NotImplementedError((kind, operation))


def start(site, config, upstream=None):
    site.shop = site.start_recorder()
    config.point("shop", [site.shop.address])
    return site.open(config, upstream)


@pytest.fixture(scope="module", params=[EnvoyGateway, Istio])
def running(request, tmp_path_factory):
    """The sidecar has the shipped flags. The harness's own paths come after them, and so win."""
    with Site(tmp_path_factory.mktemp("plane")) as site:
        site.state.tenants.write_text(
            TENANTS.replace("acme:\n", "acme:\n    audit: true\n").replace("globex:\n", "globex:\n    audit: true\n")
        )
        config = request.param()
        site.start_sidecar(*(flag for flag in config.container["args"][1:] if not flag.startswith("--upstream")))
        yield start(site, config)


@pytest.fixture
def another(running, own):
    """A site on the same sidecar, and a fresh config to change."""
    own.sidecar_addresses = running.sidecar_addresses
    return own, type(running.config)()


def test_the_resources_agree_with_envoy_yaml_and_with_each_other(running):
    config, ours = running.config, EnvoyConfig()
    assert config.upstream_options == ours.cluster("vllm")["typed_extension_protocol_options"][OPTIONS]
    (host,) = ours.manager["route_config"]["virtual_hosts"]
    headers = [[each["header"] for each in holder["response_headers_to_add"]] for holder in (host, config.routes[0])]
    assert headers[0] == headers[1]
    assert f"--listen=unix:{config.socket}" in config.container["args"]


@pytest.mark.parametrize("http2", [False, True])
def test_a_long_prompt_is_salted_for_its_sender(running, http2):
    body = {"prompt": "word " * 2**19, "cache_salt": None}
    client = running.new_client(http2=http2)
    acme, globex = (running.passed(body=body, who=who, client=client) for who in ("acme", "globex"))
    assert acme.json["prompt"] == body["prompt"]
    assert len({acme.salt, globex.salt, None}) == 3
    assert running.refused(who=None).status_code == 401


def test_vllm_learns_who_calls(running):
    assert_called_by_acme(running.passed(headers=FORGED_CALLER))


def test_replies_give_the_scope_and_only_audit_tenants_the_replica(running):
    running.engine.reply_headers = {"x-cache-replica": "its own"}
    audit, other = (running.post(who=who).headers for who in ("acme", "nurse"))
    running.engine.take()
    assert (audit["x-cache-scope"], audit["x-cache-replica"]) == ("tenant", str(running.engine.address))
    assert (other["x-cache-scope"], other.get("x-cache-replica")) == ("user", None)
    assert "x-envoy-upstream-service-time" not in other


def test_the_other_application_is_untouched(running):
    reply = running.post(body=b"not json", headers={"host": "shop.example.com"}, who="former")
    seen = running.shop.one()
    assert (reply.status_code, seen.body, "authorization" in seen.headers) == (200, b"not json", True)
    assert "x-cache-scope" not in reply.headers


def test_a_websocket_gets_nowhere(running):
    headers = {"connection": "upgrade", "upgrade": "websocket"}
    assert running.client.get("/v1/realtime", headers=headers).status_code >= 400
    assert running.engine.take() == []


def test_the_first_gate_holds_alone(another):
    site, config = another
    config.ext_proc["processing_mode"] |= {"request_header_mode": "SKIP", "request_body_mode": "NONE"}
    del config.upstream_options["http_filters"]
    assert start(site, config).refused().status_code == 403


def test_the_second_gate_holds_where_the_route_has_lost_saltgate(another):
    site, config = another
    del config.routes[0]["typed_per_filter_config"]
    assert start(site, config).refused().status_code == 403


def test_check_calls_it_sound_and_not_once_the_route_has_lost_saltgate(running, tmp_path):
    config, path = deepcopy(running.config), tmp_path / "envoy.yaml"

    def check():
        path.write_bytes(config.dump())
        return CliRunner().invoke(main, ["check", str(path), "--cluster", config.aliases["vllm"]])

    assert (verdict := check()).exit_code == 0, verdict.output
    del config.routes[0]["typed_per_filter_config"], config.upstream_options["http_filters"]
    assert check().exit_code == 1


def test_verify_finds_two_replicas_isolated(another):
    site, config = another
    replicas = [f"http://127.0.0.1:{site.enter_context(serving(app_of(Faulty())))}" for _ in range(2)]
    start(site, config, replicas)
    result = verify(site.url, "--ca", site.state.ca, *SMALL, *MESSAGES)
    assert (result["verdict"], result["saltgate_seen"]) == ("isolated", True)


def test_on_envoy_gateway_the_allow_list_holds_beside_the_gate(own):
    site = start(own, EnvoyGateway())
    outsider = site.new_client(transport=httpx.HTTPTransport(verify=site.tls(), local_address="127.0.0.2"))
    assert (site.refused(client=outsider).status_code, site.post().status_code) == (403, 200)


def test_the_resources_replace_nothing_of_the_operators_and_let_generations_finish():
    proxy, values = shipped("envoy-gateway")["EnvoyProxy"], yaml.safe_load(shipped("istio")["ConfigMap"]["values.yaml"])
    assert (proxy["mergeType"], proxy["shutdown"]["drainTimeout"]) == ("StrategicMerge", "600s")
    assert values["podAnnotations"]["proxy.istio.io/config"] == "terminationDrainDuration: 590s"


@pytest.mark.parametrize(("plane", "gate"), [("envoy-gateway", "EnvoyPatchPolicy"), ("istio", "EnvoyFilter")])
def test_the_gates_outlive_the_route_and_the_policy_guards_the_operators_pods(plane, gate):
    assert objects(manifests(plane), gate)[0]["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    assert shipped(plane)["NetworkPolicy"]["podSelector"]["matchLabels"] == {"app": "llama"}
