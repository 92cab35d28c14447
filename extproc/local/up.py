"""`saltgate up`: checks, starts, reports and waits."""

import shlex
import shutil
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx

from extproc.address import Address
from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.envoy.patch import Wish, fulfil
from extproc.isolation.endpoints import STORED_RESPONSES
from extproc.isolation.settings import PREFIX, Settings, parse_setting
from extproc.local import demo, listener
from extproc.local.gateway import Gateway, find_envoy, is_current_envoy
from extproc.local.renewal import require_pair
from extproc.local.state import DEMO_TENANTS, State
from extproc.problem import Problem
from extproc.sidecar.log import log
from extproc.sidecar.secret import load_engine_key, load_secret
from extproc.tenants import file as tenants_file
from extproc.upstream import Upstream


@dataclass(frozen=True)
class Options:
    address: Address
    state: State
    upstreams: Sequence[Upstream]
    pair: tuple[Path, Path] | None
    settings: Mapping[str, str]
    demo: bool
    workers: int
    admin: Address | None
    metrics_by_tenant: bool
    usage: Address | None


class _Stop(BaseException):
    def __init__(self, signum: int) -> None:
        self.signum = signum


_DRAIN_SECONDS = 60
_HUNG_SECONDS = 15  # by then the sidecar would have replaced a hung worker itself
_START_SECONDS = 45
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _stop(signum: int, _frame: object) -> None:
    for each in _STOP_SIGNALS:  # a second signal must not cut the clean-up short
        signal.signal(each, signal.SIG_IGN)
    raise _Stop(signum)


def up(options: Options) -> None:
    _check(options)
    for signum in _STOP_SIGNALS:
        signal.signal(signum, _stop)
    with Gateway(options.state, children_ignore_sigterm=True) as gateway:
        serving = False
        try:
            _start(gateway, options)
            serving = True
            _watch(gateway, options)
        except _Stop as stop:
            if stop.signum == signal.SIGTERM and serving:
                _drain(gateway)


def _drain(gateway: Gateway) -> None:
    try:
        gateway.drain(_DRAIN_SECONDS)
    except httpx.TransportError:
        raise Problem("Envoy stopped answering during the drain, so requests in progress may have been cut.") from None


def _check(options: Options) -> None:
    """What can go wrong is found here, and said in one line, before any process starts."""
    find_envoy()
    options.address.require_free("--port")
    if options.admin:
        options.admin.require_free("--admin")
    if options.usage:
        if not is_current_envoy():
            raise Problem(f"--usage needs Envoy 1.40 or later, and {find_envoy()} is older.")
        options.usage.require_free("--usage-address")
    if options.pair:
        require_pair(*options.pair)
    _require_a_replica(options.upstreams)
    options.state.prepare()
    load_secret(options.state.secret_file)
    tenants_file.load(options.state.tenants)


def _require_a_replica(upstreams: Sequence[Upstream]) -> None:
    """Envoy takes the others into service when they come up."""
    engine_key = load_engine_key()
    with ThreadPoolExecutor() as pool:
        troubles = list(pool.map(lambda upstream: upstream.trouble(engine_key), upstreams))
    if troubles and all(troubles):
        raise Problem(troubles[0])
    for trouble in filter(None, troubles):
        log("warning", "replica_down", message=trouble)


def _start(gateway: Gateway, options: Options) -> None:
    state = options.state
    demo_keys = {tenant: state.demo_key(tenant) for tenant in DEMO_TENANTS} if options.demo else {}
    stores = STORED_RESPONSES in Settings().override((PREFIX + k, v) for k, v in options.settings.items()).open
    upstreams = options.upstreams or [gateway.start_stand_in(*["--store-responses"] * stores)]
    flags = [
        *(("--admin", options.admin) if options.admin else ()),
        *["--metrics-by-tenant"] * options.metrics_by_tenant,
    ]
    gateway.start_sidecar(*flags, workers=options.workers, upstreams=upstreams)
    config = render(upstreams, options.settings, gateway.admin_address, options.usage and _numeric(options.usage))
    gateway.start_envoy(config, _numeric(options.address), options.pair)
    gateway.await_replicas(upstreams)

    urls = ", ".join(str(upstream.url) for upstream in options.upstreams)
    engine = urls or "the stand-in engine (no model: its replies are canned)"
    _say(f"saltgate is serving {gateway.url} in front of {engine}")
    if not options.pair:
        _say(f"  CA certificate: {state.ca}")
    command = "saltgate" if shutil.which("saltgate") else str(Path(sys.executable).with_name("saltgate"))
    _say(f"  New key:        {shlex.quote(command)} keys add TENANT --tenants {shlex.quote(str(state.tenants))}")
    if options.usage:
        _say(f"  Token counts:   http://{options.usage}/stats/prometheus")
    if any(":" in options.settings.get(name, "") for name in ("tenant", "user")):
        _say("  This listener authenticates nobody, so its identity sources stay empty: see envoy/examples/.")
    if demo_keys:
        prefix = options.settings.get("path-prefix", "none").removeprefix("none").rstrip("/")
        _say(demo.run(gateway.url + prefix, None if options.pair else state.ca, demo_keys))


def render(upstreams: Sequence[Upstream], settings: Mapping[str, str], admin: Address, usage: Address | None) -> Config:
    """envoy/envoy.yaml with these replicas, and with all that the settings then require."""
    config = shipped.new_config()
    listener.set_admin(config, admin)
    if is_current_envoy():
        listener.shrink_buffers(config)
    if prefix := parse_setting("path-prefix", settings.get("path-prefix", "none")):
        listener.serve_under(config, prefix)
    listener.set_replicas(config, config.required_cluster(shipped.ENGINE.name), upstreams)
    fulfil(config, Wish([shipped.ENGINE.name], settings=settings, counts_usage=bool(usage), usage_address=usage))
    return config


def _numeric(address: Address) -> Address:
    """Envoy binds no names."""
    return Address(str(socket.getaddrinfo(address.host, None, address.family)[0][4][0]), address.port)


def _watch(gateway: Gateway, options: Options) -> None:
    essential = [gateway.envoy, *([] if options.upstreams else [gateway.stand_in])]
    last_served = time.monotonic()
    while True:
        for child in essential:
            if not child.running:
                raise Problem(f"The {child.name} process ended with status {child.process.returncode}.")
        if gateway.has_a_sidecar():
            last_served = time.monotonic()
        elif time.monotonic() > last_served + _HUNG_SECONDS:
            gateway.sidecar.kill()
        if not gateway.sidecar.running:
            log("error", "sidecar_restarted", status=gateway.sidecar.process.returncode)
            gateway.sidecar.start()
            last_served = time.monotonic() + _START_SECONDS
            time.sleep(1)  # one that can't start must not spin
        if options.pair:
            gateway.certificate.refresh()
        time.sleep(0.25)


def _say(text: str) -> None:
    print(text, flush=True)
