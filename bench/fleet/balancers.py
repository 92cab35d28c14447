"""Starts the replicas, and the balancers in front of them. All of it is on loopback."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from bench.fleet.workloads import MANY_TENANTS
from bench.rig import HERE, Rig, unlimited_config
from extproc.common.address import Address
from extproc.common.upstream import Upstream
from extproc.envoy.gateway.replicas import set_replicas
from extproc.local.child import free_port
from extproc.local.gateway import PYTHON

HOST = "127.0.0.1"


@dataclass
class Front:
    urls: list[str]
    """Each request takes one at random."""
    tls: ssl.SSLContext | None = None
    salts: bool = False  # if it doesn't, the clients salt their own bodies


class Fleet(Rig):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.ports = [free_port() for _ in range(size)]
        control, pool = free_port(), free_port()
        command = [*PYTHON, "-m", "bench.fleet.replicas", control, pool, *self.ports]
        self._server("replicas", command, control, PYTHONPATH=str(HERE.parent))
        self.control = self.enter_context(httpx.Client(base_url=f"http://{HOST}:{control}", trust_env=False))
        self.pool = Front([f"http://{HOST}:{pool}"])

    def tell(self, order: str, **values: float) -> httpx.Response:
        return self.control.post(f"/{order}", params=values).raise_for_status()

    def gateway(
        self, round_robin: bool = False, balance_factor: int | None = None, workers: int = 1
    ) -> tuple[Front, Rig]:
        """A sidecar and an Envoy, on envoy/envoy.yaml as it is unless told otherwise."""
        rig, config = self.enter_context(Rig()), unlimited_config()
        rig.state.secret.write_bytes(self.state.secret.read_bytes())
        rig.add_tenants(len(MANY_TENANTS))
        upstreams = [Upstream.parse(f"http://{HOST}:{port}") for port in self.ports]
        set_replicas(config, cluster := config.required_cluster("vllm"), upstreams)
        if round_robin:
            cluster.lb_policy = "ROUND_ROBIN"
        if balance_factor:
            cluster.common_lb_config.consistent_hashing_lb_config.hash_balance_factor = balance_factor
        rig.start_sidecar(workers=workers)
        rig.start_envoy(config, Address(HOST, free_port()))
        rig.await_replicas(upstreams)
        return Front([rig.url], ssl.create_default_context(cafile=rig.state.ca), salts=True), rig

    def two_gateways(self) -> Front:
        """With two workers each, and one secret."""
        (one, _), (other, rig) = (self.gateway(workers=2) for _ in range(2))
        assert one.tls
        one.tls.load_verify_locations(rig.state.ca)
        return Front(one.urls + other.urls, one.tls, salts=True)

    @contextmanager
    def router(self, program: Path) -> Iterator[Front]:
        """It remembers the prompts that it has seen, so each workload gets a new one."""
        address = Address(HOST, free_port())
        command = [program, "--policy", "cache_aware", "--host", HOST, "--port", address.port]
        command += ["--prometheus-host", HOST, "--prometheus-port", free_port()]
        command += ["--worker-urls", *(f"http://{HOST}:{port}" for port in self.ports)]
        child = self.start("vllm-router", command, os.environ | {"NO_PROXY": HOST, "no_proxy": HOST})
        child.wait_until(address.accepts)
        try:
            yield Front([f"http://{address}"])
        finally:
            child.process.kill()
