"""A config as plain data, so that a test can break it in ways that the product's model has no words for."""

import json

import yaml

from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.envoy.gateway import listener
from extproc.envoy.gateway.render import dump
from extproc.envoy.gateway.replicas import set_replicas
from extproc.envoy.patch import Options, apply_fixes, apply_options
from extproc.envoy.requirements import identity, pinning, settings
from extproc.envoy.survey import Survey
from extproc.isolation.settings import parse_setting
from extproc.local.gateway import is_current_envoy
from tests.common import ROOT


def _named(items, name):
    return next(item for item in items if item["name"] == name)


class EnvoyConfig:
    def __init__(self, text=None):
        # Through JSON, so that parts which share a YAML anchor become separate and can be changed alone.
        self.bootstrap = json.loads(json.dumps(yaml.load(text or shipped.read("envoy.yaml"), yaml.CSafeLoader)))

    @property
    def model(self):
        return Config.of(self.bootstrap, "envoy.yaml")

    @property
    def listener(self):
        return self.bootstrap["static_resources"]["listeners"][0]

    @property
    def tls(self):
        return self.listener["filter_chains"][0]["transport_socket"]["typed_config"]["common_tls_context"]

    @property
    def manager(self):
        return self.listener["filter_chains"][0]["filters"][0]["typed_config"]

    @property
    def routes(self):
        return self.manager["route_config"]["virtual_hosts"][0]["routes"]

    @property
    def ext_proc(self):
        return _named(self.manager["http_filters"], "envoy.filters.http.ext_proc")["typed_config"]

    def cluster(self, name):
        return _named(self.bootstrap["static_resources"]["clusters"], name)

    def point(self, cluster, addresses):
        endpoints = [{"endpoint": {"address": address.for_envoy()}} for address in addresses]
        self.cluster(cluster)["load_assignment"]["endpoints"] = [{"lb_endpoints": endpoints}]

    def fix_replicas(self, cluster, addresses):
        """With DNS, Envoy is ready before all have joined, and conversations then move."""
        self.point(cluster, addresses)
        self.cluster(cluster)["type"] = "STATIC"

    def set_upstream(self, *upstreams):
        set_replicas(model := self.model, model.required_cluster(self.cluster("vllm")["name"]), upstreams)

    def set_settings(self, texts):
        """With what the identity and the path prefix need, as `up` writes them, and no more."""
        list(settings.apply(Survey(self.model), texts))
        if prefix := parse_setting("path-prefix", texts.get("path-prefix", "none")):
            listener.serve_under(self.model, prefix)
        apply_fixes(self.model, (), [identity.sources])

    def shrink_buffers(self):
        listener.shrink_buffers(self.model)

    def dump(self):
        return dump(self.model)


def of_0_2_0():
    return EnvoyConfig((ROOT / "tests/cases/envoy-0.2.0.yaml").read_text())


def fit_to_envoy(config):
    if is_current_envoy():
        config.shrink_buffers()


def pin_responses(config):
    apply_fixes(config.model, (), pinning.REQUIREMENTS)


def count_usage(config, address, admin):
    listener.set_admin(config.model, admin)
    apply_options(config.model, Options(["vllm"], counts_usage=True, usage_address=address))


def cel_tree(expression):
    """CEL's tree for `a.b.c == true`."""
    path, constant = expression.split(" == ")
    root, *fields = path.split(".")
    tree = {"id": 1, "ident_expr": {"name": root}}
    for field in fields:
        tree = {"id": tree["id"] + 1, "select_expr": {"operand": tree, "field": field}}
    right = {"id": tree["id"] + 2, "const_expr": {"bool_value": json.loads(constant)}}
    return {"id": tree["id"] + 1, "call_expr": {"function": "_==_", "args": [tree, right]}}
