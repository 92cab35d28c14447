"""What the last release made public is all still there, and its listener works with today's sidecar."""

import json
import re

import click
import httpx
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from extproc.commands.cli import main
from extproc.local.child import free_port
from extproc.local.standin.server import make_app
from tests.common import ROOT, eventually, salt_of
from tests.configs import EnvoyConfig, of_0_2_0
from tests.envoy.audited import Clock, Faulty
from tests.patch import without_the_filters_for_curl
from tests.people import TENANTS, bearer
from tests.servers import serving
from tests.site import FORGED_CALLER, Site, assert_called_by_acme
from tests.verify import verify

RELEASE = ROOT / "tests/cases/last-release"
SURFACE = json.loads((RELEASE / "surface.json").read_bytes())
AUDITED = TENANTS.replace("  acme:\n", "  acme:\n    audit: true\n").replace("user: bob", "expires: 2999-01-01")


def old_config():
    return EnvoyConfig((RELEASE / "envoy.yaml").read_text())


def missing(part, today):
    assert SURFACE[part]
    return set(SURFACE[part]) - set(today)


def key_paths(value, prefix=""):
    """Every key in a JSON value, with dots between the levels. A list counts as its items."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in (prefix + key, *key_paths(item, f"{prefix}{key}."))}
    return set()


def check(path):
    return CliRunner().invoke(main, ["check", str(path), "--json"], catch_exceptions=False)


@pytest.fixture(scope="module")
def old_site(tmp_path_factory):
    """The old listener before today's sidecar. Only the access log differs: it also shows the whole marker."""
    with Site(tmp_path_factory.mktemp("last-release")) as site:
        site.metrics = f"127.0.0.1:{free_port()}"
        site.state.tenants.write_text(AUDITED)
        site.start_sidecar("--admin", site.metrics, "--metrics-by-tenant")
        config = old_config()
        config.set_settings({"open": "models,stored_responses"})
        log_format = config.manager["access_log"][0]["typed_config"]["log_format"]
        log_format["json_format"]["marker"] = "%DYNAMIC_METADATA(saltgate)%"
        yield site.open(config)


@pytest.fixture
def old(old_site):
    old_site.engine.take()
    return old_site


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"])
def test_the_old_listener_salts(old, path):
    for who in ("acme", "globex"):
        response = old.post(path, {"model": "m", "cache_salt": "mine"}, who)
        assert (response.status_code, response.headers["x-cache-scope"]) == (200, "tenant")
        seen = old.engine.one()
        assert (seen.json["model"], seen.salt) == ("m", salt_of(f"v1|prod|tenant|{who}"))
        assert "authorization" not in seen.headers


@pytest.mark.parametrize("config", [old_config, of_0_2_0])
def test_an_old_listener_tells_vllm_who_calls(own_envoy, config):
    assert_called_by_acme(own_envoy.open(config()).passed(headers=FORGED_CALLER))


def test_the_old_listener_serves_models_and_health(old):
    assert old.client.get("/healthz").status_code == 200
    assert old.client.get("/v1/models").status_code == 401
    assert old.client.get("/v1/models", headers=bearer("acme")).status_code == 200
    assert old.engine.one().path == "/v1/models"


@pytest.mark.parametrize(
    ("request_", "status", "reason"),
    [({"who": None}, 401, "no_key"), ({"body": b"["}, 400, "not_json"), ({"path": "/metrics"}, 404, "closed_endpoint")],
)
def test_the_old_listener_refuses(old, request_, status, reason):
    response = old.refused(**request_)
    assert (response.status_code, response.json()["error"]["code"]) == (status, reason)
    assert not missing("refusal_keys_openai", key_paths(response.json()))


def test_a_refusal_in_anthropics_shape(old):
    assert not missing("refusal_keys_anthropic", key_paths(old.refused("/v1/messages", who=None).json()))


def test_the_old_listener_is_sound_after_its_upgrade_step(tmp_path):
    (tmp_path / "envoy.yaml").write_text(without_the_filters_for_curl((RELEASE / "envoy.yaml").read_text()))
    run = check(tmp_path / "envoy.yaml")
    assert run.exit_code == 0, run.output


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_flags_and_their_variables(name):
    command = main
    for word in name.split()[1:]:
        command = command.get_command(click.Context(command), word)
    today = {flag: each.envvar for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    assert {flag: today.get(flag, "gone") for flag in SURFACE["commands"][name]} == SURFACE["commands"][name]


def test_every_old_value_of_a_setting_is_taken(own_envoy):
    """Each value has a route of its own. A value that the sidecar doesn't know is a 500, as the last one shows."""
    pairs = [(key, value) for key, values in SURFACE["settings"].items() for value in values]
    pairs.append(("saltgate-scope", "unknown"))
    config = old_config()
    (route,) = config.routes
    for number, (key, value) in enumerate(pairs):
        override = {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute",
            "overrides": {"grpc_initial_metadata": [{"key": key, "value": value}]},
        }
        match = {"prefix": "/", "headers": [{"name": "x-case", "string_match": {"exact": str(number)}}]}
        filters = {"envoy.filters.http.ext_proc": override}
        config.routes.insert(0, route | {"match": match, "typed_per_filter_config": filters})
    site = own_envoy.open(config)
    statuses = [site.post(who="alice", headers={"x-case": str(number)}).status_code for number in range(len(pairs))]
    assert [pair for pair, status in zip(pairs, statuses, strict=True) if status >= 500] == pairs[-1:]


def test_metrics_and_their_labels(old):
    old.passed(body={"prompt": "x", "cache_salt": "mine"})
    old.refused(who=None)
    page = httpx.get(f"http://{old.metrics}/metrics", trust_env=False).text
    today = {each.name: set(each.labels) for family in text_string_to_metric_families(page) for each in family.samples}
    assert not missing("metrics", today)
    assert [name for name, labels in SURFACE["metrics"].items() if not today[name].issuperset(labels)] == []


def test_the_marker(old):
    old.passed("/v1/responses", {"model": "m", "input": "x"}, "alice")
    old.refused("/last")
    eventually(lambda: '"/last"' in old.log("envoy"))
    assert not missing("marker_keys", key_paths([line["marker"] for line in old.events("envoy")]))


def test_todays_access_log(site):
    site.passed()
    lines = eventually(lambda: [line for line in site.events("envoy") if line["status"] == 200])
    assert not missing("access_log_keys", key_paths(lines))


def test_the_json_of_verify(own_envoy, monkeypatch):
    monkeypatch.setattr("extproc.verify.target.perf_counter", lambda: Clock.seconds)
    port = own_envoy.enter_context(serving(make_app(Faulty())))
    site = own_envoy.open(old_config(), f"http://127.0.0.1:{port}")
    flags = ("--endpoint", "chat", "--prompt-words", 80, "--repeats", 1)
    assert not missing("verify_keys", key_paths(verify(site.url, "--ca", site.state.ca, *flags)))


def test_the_json_of_check(tmp_path):
    config = old_config()
    config.ext_proc["failure_mode_allow"] = True
    del config.manager["http_filters"][-2]
    (tmp_path / "envoy.yaml").write_bytes(config.dump())
    run = check(tmp_path / "envoy.yaml")
    assert run.exit_code == 1
    assert not missing("check_keys", key_paths(json.loads(run.stdout)))


@pytest.mark.parametrize("file", SURFACE["compose_variables"])
def test_compose_variables(file):
    assert set(re.findall(r"\$\{(\w+)", (ROOT / file).read_text())) >= set(SURFACE["compose_variables"][file])
