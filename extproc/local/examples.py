"""The examples that are envoy/envoy.yaml with one change. `python -m extproc.local.examples FOLDER` writes them."""

import json
import sys
from pathlib import Path

import yaml

from extproc.address import Address
from extproc.local.listener import EnvoyConfig
from extproc.local.pinning import CLUSTER, pin_responses
from extproc.local.usage import count_usage

_USAGE_ADDRESS = Address("127.0.0.1", 9902)
_USAGE_NOTE = f"""\
# envoy/envoy.yaml, with tokens counted by tenant and model. It needs Envoy 1.40. See "Usage" in docs/fleet.md.
# Prometheus scrapes http://{_USAGE_ADDRESS}/stats/prometheus, which shows every tenant's name and use.
#
# It adds the filter saltgate.usage, the logger envoy.access_loggers.stats, the listener metrics and the cluster
# envoy_admin. `make examples` writes this file. The comments are in envoy/envoy.yaml and
# extproc/local/usage.yaml.
"""
_STORED_NOTE = f"""\
# envoy/envoy.yaml, with stored Responses open on a fleet. See "Stored Responses" in docs/caches.md.
#
# It adds stored_responses to saltgate-open, route_cache_action: CLEAR, a route on the marker's `pinned`, and the
# cluster {CLUSTER}. List the same replicas in vllm and in {CLUSTER}.
# `make examples` writes this file. The comments are in envoy/envoy.yaml.
"""


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        """Scripts keep their lines."""
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def examples() -> dict[str, str]:
    """The text of each, by its file's name."""
    usage, stored = EnvoyConfig(), EnvoyConfig()
    count_usage(usage, _USAGE_ADDRESS)
    stored.set_settings({"open": "models,stored_responses"})
    pin_responses(stored)
    return {"usage.yaml": _USAGE_NOTE + _dump(usage), "stored-responses.yaml": _STORED_NOTE + _dump(stored)}


def _dump(config: EnvoyConfig) -> str:
    unshared = json.loads(json.dumps(config.bootstrap))
    return yaml.dump(unshared, Dumper=_Dumper, sort_keys=False, width=200)


if __name__ == "__main__":
    for name, text in examples().items():
        Path(sys.argv[1], name).write_text(text)
