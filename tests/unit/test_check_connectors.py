"""`saltgate check --kv-transfer-config`."""

import json

import pytest

from extproc.check import kv_connectors as connector
from extproc.check.findings import is_sound
from extproc.envoy.survey import Survey
from tests.configs import EnvoyConfig
from tests.envoy.mistakes import edited, per_route, setting

PLAIN_MODE = {"lmcache.use_layerwise": False, "lmcache.enable_blending": False}
LMCACHE = "lmcache.integration.vllm."


def named(name, module=None, **extra):
    return {"kv_connector": name, "kv_connector_module_path": module, "kv_connector_extra_config": extra}


def adp(module="xkv_vllm_connector.fusionx_connector", **extra):
    return named("FusIOnXConnector", module, **extra)


def multi(*connectors, module=None):
    return named("MultiConnector", module, connectors=connectors)


def v1(**extra):
    return named("LMCacheConnectorV1", **PLAIN_MODE | extra)


def dynamic(module=LMCACHE + "lmcache_connector_v1"):
    return named("LMCacheConnectorV1Dynamic", module, **PLAIN_MODE)


def unsalted():
    return edited(setting("saltgate-scope", "none"))


def tagged():
    config = EnvoyConfig()
    config.set_settings({"connector": "lmcache-v1"})
    return config


def tagged_but_one_route(**settings):
    def build():
        config = tagged()
        config.routes.insert(0, json.loads(json.dumps(config.routes[0])))
        entries = [{"key": f"saltgate-{key}", "value": value} for key, value in settings.items()]
        per_route(config, overrides={"grpc_initial_metadata": entries})
        return config

    return build


SALTED = ("LMCacheMP", "Offloading", "MooncakeStore", "SimpleCPUOffload", "UMBPStore")
CONNECTORS = [
    ("returns-address transfer-proxy", named("NixlConnector", bidirectional_kv_xfer=True)),
    *(("", named(f"{name}Connector")) for name in SALTED),
    ("", {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}),
    ("", named("LMCacheMPConnector", LMCACHE + "lmcache_mp_connector")),
    *(("connector-ignores-salt", named(name), tagged) for name in ("HF3FSKVConnector", "ExampleConnector")),
    ("connector-ignores-salt", multi(named("OffloadingConnector"), multi(named("ExampleConnector")))),
    *(("transfer-proxy", named(f"{name}Connector")) for name in ("Nixl", "NixlPull", "NixlPush", "Mooncake")),
    *(("unknown-connector", named(name)) for name in ("MoRIIOConnector", "FlexKVConnectorV1", "Mine")),
    *(("unknown-connector", named(name, "mine")) for name in ("LMCacheMPConnector", "NixlConnector")),
    ("unknown-connector", multi(named("OffloadingConnector"), module="mine")),
    # LMCache's first connector
    *(("connector-ignores-salt", each) for each in (v1(), dynamic())),
    ("connector-ignores-salt", v1(), tagged_but_one_route(connector="salted")),
    ("connector-ignores-salt", v1(), tagged_but_one_route(connector="salted", scope="none")),
    *(("lmcache-storage", each, tagged) for each in (v1(), dynamic(), multi(v1(), named("OffloadingConnector")))),
    *(("lmcache-mode", v1(**{mode: True}), tagged) for mode in PLAIN_MODE),
    *(("unknown-lmcache-mode", v1(**{mode: value}), tagged) for mode in PLAIN_MODE for value in (None, "false")),
    ("unknown-lmcache-mode", named("LMCacheConnectorV1"), tagged),
    ("unknown-connector lmcache-storage", dynamic("mine"), tagged),
    ("unknown-connector transfer-proxy", multi(named("NixlConnector"), v1()), tagged),
    # The ADP connector
    ("", adp(require_cache_salt=True, key_namespace="x" * 64)),
    ("", adp(None, require_cache_salt=True)),
    ("", adp(), unsalted),
    ("unknown-connector", adp("mine", require_cache_salt=True)),
    ("key-namespace", adp(require_cache_salt=True, key_namespace="é" * 33)),
    ("require-cache-salt", adp()),
    ("unsalted-route", adp(require_cache_salt=True), unsalted),
]


@pytest.mark.parametrize("case", CONNECTORS, ids=lambda case: f"{case[1]['kv_connector']}: {case[0] or 'sound'}")
def test_a_connector_adds_exactly_its_findings(case):
    expected, kv, *build = case
    paths = Survey((build[0] if build else EnvoyConfig)().model).guarded
    added = [finding for part in connector.parse(json.dumps(kv)) for finding in connector.check(part, paths)]
    assert {finding.rule for finding in added} == set(expected.split())
    passes = set(expected.split()) <= {"transfer-proxy", "lmcache-storage", "require-cache-salt", "unsalted-route"}
    assert is_sound(list(added)) == passes
