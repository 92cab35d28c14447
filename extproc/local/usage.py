"""Has Envoy count tokens by tenant and model."""

import re
import subprocess
from importlib import resources

import yaml

from extproc.address import Address
from extproc.local.gateway import find_envoy
from extproc.local.listener import EnvoyConfig
from extproc.problem import Problem


def require_stats_logger() -> None:
    banner = subprocess.run([find_envoy(), "--version"], capture_output=True, text=True).stdout
    version = re.search(r"/(\d+)\.(\d+)\.", banner)
    if version and (int(version[1]), int(version[2])) < (1, 40):
        raise Problem(f"--usage needs Envoy 1.40 or later, and {find_envoy()} is {version[1]}.{version[2]}.")


def count_usage(config: EnvoyConfig, address: Address, admin: Address | None = None) -> None:
    """Prometheus scrapes `address`. `admin` is where Envoy's admin will listen, if not where the config has it now."""
    blocks = yaml.safe_load(resources.files(__package__).joinpath("usage.yaml").read_text())
    filters = config.manager["http_filters"]
    # Before ext_proc, since `check` trusts no script after it. Replies pass every filter all the same.
    filters.insert([each["name"] for each in filters].index("envoy.filters.http.ext_proc"), blocks["filter"])
    config.manager.setdefault("access_log", []).append(blocks["logger"])
    static = config.bootstrap["static_resources"]
    static["listeners"].append(blocks["listener"] | {"address": address.for_envoy()})
    endpoint = {"address": admin.for_envoy() if admin else config.bootstrap["admin"]["address"]}
    blocks["cluster"]["load_assignment"]["endpoints"] = [{"lb_endpoints": [{"endpoint": endpoint}]}]
    static["clusters"].append(blocks["cluster"])
