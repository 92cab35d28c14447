"""gateway.yaml: what it refuses, what `render` makes of it, and what `check` says."""

import json
import re
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from extproc.commands.cli import main
from extproc.envoy.gateway.description import Tls
from extproc.envoy.gateway.reading import FIELDS, load
from extproc.local.gateway import find_envoy, is_current_envoy
from tests.check import invoke
from tests.common import ROOT
from tests.configs import EnvoyConfig

ONE = {"upstreams": ["http://vllm:8000"]}
POOL = {"name": "embed", "models": ["bge"], "upstreams": ["http://bge:8000"]}
ISSUER = {"issuer": "https://idp", "audiences": ["llm"], "jwksUri": "https://idp/keys", "tenantClaim": "org"}
STORES = {"open": "models,stored_responses"}


@pytest.fixture
def run(tmp_path):
    def run(command, fields, *flags):
        path = tmp_path / "gateway.yaml"
        path.write_text(fields if isinstance(fields, str) else yaml.safe_dump(ONE | fields))
        words = [*command.split(), path, *flags]
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)

    return run


def hosts(config, cluster):
    (locality,) = config.cluster(cluster)["load_assignment"]["endpoints"]
    return [host["endpoint"]["address"] for host in locality["lb_endpoints"]]


SOUND = {
    "plain": {},
    "behind a proxy": {"tls": False, "listen": "[::]:8080"},
    "prefix and pools": {"settings": {"path-prefix": "/llm"}, "pools": [POOL | {"models": ["a", "b"]}]},
    "stored beside a pool": {"settings": STORES, "pools": [POOL], "pinnedServices": True},
    "usage": {"usage": {"enabled": True, "listen": "0.0.0.0:9902"}, "pools": [POOL], "settings": STORES},
    "tls": {"upstreams": ["https://vllm:8000"], "ca": "/not/here.pem", "serverName": "vllm.llm.svc"},
    "tokens": {"jwt": ISSUER | {"ca": "/not/here.pem"}, "apiKeys": True, "pools": [POOL], "settings": STORES},
    "sidecar": {"sidecar": {"listen": "127.0.0.1:50051", "workers": 2}, "rateLimit": {"burst": 10}},
}


@pytest.mark.parametrize("fields", SOUND.values(), ids=SOUND)
def test_what_is_rendered_has_no_finding(run, fields):
    result = run("check", fields, "--json")
    assert (result.exit_code, json.loads(result.stdout)["findings"]) == (0, [])


def test_a_picker_must_be_accepted_and_nothing_else(run):
    fields = {"picker": {"host": "epp"}, "pools": [POOL], "settings": {"path-prefix": "/llm"}}
    assert run("check", fields).exit_code == 1
    result = run("check", fields, "--accept", "endpoint-picker", "--json")
    assert {finding["rule"] for finding in json.loads(result.stdout)["findings"]} == {"endpoint-picker"}
    assert result.exit_code == 0


REFUSED = [
    ({"upstream": []}, "the file has no field 'upstream'. Its fields are upstreams,"),
    ({"pools": [POOL | {"port": 1}]}, "pools[0] has no field 'port'"),
    ({"pools": [{"name": "a"}]}, "pools[0] needs the field models"),
    ({"pools": [POOL | {"models": []}]}, "in pools[0], models and upstreams must each list"),
    ({"pools": [POOL | {"models": [7]}]}, "pools[0].models[0] must be text. Put it in quotes"),
    ({"pools": [POOL | {"name": "pinned"}]}, "in pools[0], name must be"),
    ({"pools": [POOL, POOL | {"name": "b"}]}, "pools has the model 'bge' more than once"),
    ({"pools": [POOL, POOL | {"models": ["b"]}]}, "pools has the name 'embed' more than once"),
    ({"pools": [POOL | {"ca": "ca.pem"}]}, "in pools[0], ca has no effect"),
    ({"upstreams": "http://vllm:8000"}, "upstreams must be a list"),
    ({"upstreams": ["vllm:8000"]}, "upstreams must look like http://HOST:PORT"),
    ({"upstreams": ["http://a", "http://a:80"]}, "upstreams names a:80 twice"),
    ({"upstreams": []}, "upstreams must name at least one"),
    ({"serverName": "vllm"}, "serverName has no effect"),
    ({"listen": "8443"}, "listen must have the form HOST:PORT"),
    ({"listen": "localhost:8443"}, "listen must have an IP address"),
    ({"tls": {"cert": "a"}}, "tls needs the field key"),
    ({"settings": {"scop": "user"}}, "settings has no field 'scop'"),
    ({"settings": {"shadow": "true"}}, "settings has no field 'shadow'"),
    ({"settings": {"scope": "users"}}, "settings.scope must be"),
    ({"settings": {"open": ["models"]}}, "settings.open must be text"),
    ({"settings": {"deployment": "%REQ(x)%"}}, "settings.deployment must be printable"),
    ({"settings": {"user": "header:x-user"}}, "settings.user can only be none"),
    ({"settings": {"tenant": "api-key"}, "jwt": ISSUER}, "settings.tenant has no effect beside jwt"),
    ({"jwt": ISSUER | {"audience": "a"}}, "jwt[0] has no field 'audience'"),
    ({"settings": {"tenant": "api-key,token"}}, "settings.tenant can't take tokens without jwt"),
    ({"apiKeys": False}, "apiKeys can't be false without jwt"),
    ({"usage": {"listen": "0.0.0.0:9902"}}, "in usage, listen has no effect"),
    ({"usage": {"enabled": True, "listen": "127.0.0.1:8443"}}, "usage.listen and listen are both"),
    ({"picker": {"host": "epp"}, "settings": STORES}, "picker and stored_responses"),
    ({"picker": {"host": "epp"}, "upstreams": ["http://a", "https://b"]}, "upstreams beside picker must all"),
    ({"pinnedServices": True}, "pinnedServices has no effect"),
    ({"pinnedServices": True, "settings": STORES, "upstreams": ["http://10.0.0.1"]}, "pinnedServices needs"),
    ({"rateLimit": {"perSecond": 0}}, "rateLimit.perSecond must be a whole number >= 1"),
    ("listen: a:1\nlisten: b:1\n", "the key 'listen' twice"),
    ("```yaml\nlisten: a:1\n```\n", "Line 1 is a Markdown code fence"),
    ("tls:\n\tcert: a\n", "Line 2 is indented with a tab"),
    ("listen:\N{NO-BREAK SPACE}a\ntls: false\n", "Line 1 has a no-break space"),
    ("# nothing\n", "is empty"),
]


@pytest.mark.parametrize(("fields", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_value_that_cannot_take_effect_is_refused_by_name(run, fields, message):
    result = run("render", fields)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_the_values_arrive(run):
    fields = SOUND["stored beside a pool"] | {"sidecar": {"workers": 2}, "rateLimit": {"burst": 7, "perSecond": 3}}
    config = EnvoyConfig(run("render", fields | {"listen": "[::]:8443"}).stdout)
    assert config.listener["address"]["socket_address"] == {"address": "::", "port_value": 8443, "ipv4_compat": True}
    names = ("vllm", "vllm-pinned", "vllm-embed")
    addresses = [host["socket_address"]["address"] for name in names for host in hosts(config, name)]
    assert addresses == ["vllm", "vllm-pinned", "bge"]
    sockets = [host["pipe"]["path"] for host in hosts(config, "saltgate")]
    assert sockets == ["/run/saltgate/sidecar.sock", "/run/saltgate/sidecar.sock.1"]
    (shield,) = [each for each in config.manager["http_filters"] if each["name"] == "saltgate.rate_limit"]
    bucket = shield["typed_config"]["descriptors"][0]["token_bucket"]
    assert (bucket["max_tokens"], bucket["tokens_per_fill"]) == (7, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_start_at_the_file_however_it_was_saved(tmp_path, encoding):
    fields = {"tls": {"cert": "a.crt", "key": "/b.key"}, "jwt": ISSUER | {"ca": "idp.pem"}}
    fields |= {"upstreams": ["https://a"], "ca": "a.pem", "pools": [POOL | {"upstreams": ["https://b"], "ca": "b.pem"}]}
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(fields), encoding, newline="\r\n")
    found = load(tmp_path / "gateway.yaml")
    assert found.tls == Tls(str(tmp_path / "a.crt"), "/b.key")
    assert [found.ca, found.pools[0].ca, found.jwt[0].ca] == [str(tmp_path / f"{n}.pem") for n in ("a", "b", "idp")]


def test_names_stay_text_for_envoy(run, tmp_path):
    models = ["y", "N", "0X1F", "007", "null", "on", "1e3", "a: b # c", "*x", "'\"", "模型🙂"]
    text = json.dumps(ONE | {"tls": False, "pools": [POOL | {"models": models}], "settings": {"deployment": "y"}})
    config = EnvoyConfig(rendered := run("render", text.replace("\\ud83d\\ude42", "🙂")).stdout)
    matchers = [matcher for route in config.routes for matcher in route["match"].get("dynamic_metadata", ())]
    assert [matcher["value"]["string_match"]["exact"] for matcher in matchers] == models
    if not is_current_envoy():
        rendered = rendered.replace("request_body_buffer_limit", "per_request_buffer_limit_bytes")
    (tmp_path / "envoy.yaml").write_text(rendered, "utf-8")
    command = [find_envoy(), "--mode", "validate", "--config-path", tmp_path / "envoy.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-1000:]


def test_a_folder_gets_all_that_envoys_image_needs(run, tmp_path):
    out = tmp_path / "out"
    assert run("render", {"tls": {"cert": "/tls/a", "key": "/tls/b"}}, "--output", out).exit_code == 0
    (source,) = EnvoyConfig((out / "envoy.yaml").read_text()).tls["tls_certificate_sds_secret_configs"]
    assert source["sds_config"]["path_config_source"]["path"] == str(out / "certificate.yaml")
    (secret,) = yaml.safe_load((out / "certificate.yaml").read_text())["resources"]
    assert secret["tls_certificate"] == {
        "certificate_chain": {"filename": "/tls/a"},
        "private_key": {"filename": "/tls/b"},
    }
    assert (out / "run-envoy.sh").read_text() == (ROOT / "envoy/run-envoy.sh").read_text()


def config_map(name, **files):
    return {
        "kind": "ConfigMap",
        "metadata": {"name": name},
        "data": {f"{key}.yaml": text for key, text in files.items()},
    }


def test_check_finds_each_file_among_manifests():
    sound = config_map("one", gateway=yaml.safe_dump(ONE | SOUND["tls"]))
    others = [{"kind": "Service"}, config_map("theirs", gateway="routes: []"), {"kind": "ConfigMap"}]
    assert invoke(yaml.safe_dump_all([*others, sound])).exit_code == 0
    assert invoke(yaml.safe_dump_all(others)).exit_code == 2

    shares = config_map("two", gateway=yaml.safe_dump(ONE | {"settings": {"media": "shared"}}))
    result = invoke(yaml.safe_dump_all([sound, {"kind": "List", "items": [shares]}]))
    assert (result.exit_code, "gateway.yaml in the ConfigMap two, rendered:" in result.stdout) == (1, True)

    fails_open = (ROOT / "envoy/envoy.yaml").read_text().replace("mode: BUFFERED", "mode: STREAMED")
    assert invoke(yaml.safe_dump_all([sound, config_map("own", envoy=fails_open)])).exit_code == 1


@pytest.mark.parametrize("flag", ["--upstream=http://other", "--workers=2", "--listen=127.0.0.1:1"])
def test_the_sidecar_may_not_disagree_with_envoy(run, flag):
    result = run("serve --config", {}, flag)
    assert (result.exit_code, f"{flag.partition('=')[0]}, or its variable" in result.stderr) == (2, True)


def test_the_page_lists_exactly_the_fields_and_its_example_is_sound(run):
    page = (ROOT / "docs/gateway.md").read_text()
    assert set(re.findall(r"\n\| `(\w+)` ", page)) == set(FIELDS)
    assert run("check", re.search("```yaml\n(.*?)```", page, re.DOTALL)[1]).exit_code == 0
