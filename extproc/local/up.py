"""`saltgate up`: checks, starts, reports and waits."""

import shlex
import shutil
import signal
import socket
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import msgspec
from msgspec.structs import replace

from extproc.common.address import Address
from extproc.common.files import write_atomically
from extproc.common.problem import Problem
from extproc.common.upstream import Upstream
from extproc.envoy.gateway.description import Description, Tls
from extproc.local import demo
from extproc.local.gateway import Gateway, find_envoy, is_current_envoy
from extproc.local.renewal import require_authorities, require_pair
from extproc.local.state import DEMO_TENANTS, State
from extproc.sidecar.log import log
from extproc.sidecar.secret import load_engine_key, load_secret
from extproc.tenants import file as tenants_file


@dataclass(frozen=True)
class Options:
    description: Description
    state: State
    demo: bool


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
            running = _start(gateway, options)
            serving = True
            _watch(gateway, options, running)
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
    description = options.description
    find_envoy()
    if description.sidecar.listen:
        raise Problem("sidecar.listen has no effect under `up`, which gives the sidecar a private socket. Remove it.")
    if options.demo and not description.takes_keys:
        raise Problem("--demo sends API keys, so it needs apiKeys: true.")
    description.address.require_free("--port or listen")
    if admin := description.sidecar.admin_address:
        admin.require_free("--admin or sidecar.admin")
    if usage := description.usage.address:
        if not is_current_envoy():
            raise Problem(f"--usage needs Envoy 1.40 or later, as does usage.enabled, and {find_envoy()} is older.")
        usage.require_free("--usage-address or usage.listen")
    if isinstance(description.tls, Tls):
        require_pair(Path(description.tls.cert), Path(description.tls.key))
    for issuer in description.jwt:
        if issuer.ca:
            require_authorities(Path(issuer.ca), "jwt's ca")
    _require_a_replica([replica for group in description.clusters.values() for replica in group.replicas()])
    options.state.prepare()
    load_secret(options.state.secret_file)
    tenants_file.load(options.state.tenants)


def _require_a_replica(upstreams: Sequence[Upstream]) -> None:
    """Raises a Problem if no replica can serve. Envoy takes the others into service when they come up."""
    engine_key = load_engine_key()
    with ThreadPoolExecutor() as pool:
        troubles = list(pool.map(lambda upstream: upstream.trouble(engine_key), upstreams))
    if troubles and all(troubles):
        raise Problem(troubles[0])
    for trouble in filter(None, troubles):
        log("warning", "replica_down", message=trouble)


def _start(gateway: Gateway, options: Options) -> Description:
    """Starts all the processes, and returns the description as it runs."""
    demo_keys = {tenant: options.state.demo_key(tenant) for tenant in DEMO_TENANTS} if options.demo else {}
    description = _for_this_host(options.description, gateway)
    sidecar_file = _write_sidecar_file(gateway, description)
    gateway.start_sidecar("--config", sidecar_file, workers=description.sidecar.workers)
    gateway.start_described(description)
    _report(gateway, options, demo_keys)
    return description


def _for_this_host(description: Description, gateway: Gateway) -> Description:
    """Fills in what `up` decides: the sidecar's socket, numeric addresses and, without upstreams, the stand-in."""
    if not description.upstreams:
        stand_in = gateway.start_stand_in(*["--store-responses"] * description.stores_responses)
        description = replace(description, upstreams=(str(stand_in.url),))
    if usage := description.usage.address:
        description = replace(description, usage=replace(description.usage, listen=_numeric(usage)))
    sidecar = replace(description.sidecar, listen=str(gateway.next_sidecar))
    return replace(description, listen=_numeric(description.address), sidecar=sidecar)


def _numeric(address: Address) -> str:
    """The address with an IP address for its host, since Envoy binds no names."""
    return str(Address(str(socket.getaddrinfo(address.host, None, address.family)[0][4][0]), address.port))


def _write_sidecar_file(gateway: Gateway, description: Description) -> Path:
    """The sidecar's part of the description, with the flags laid over it."""
    part = Description(
        upstreams=description.upstreams,
        ca=description.ca,
        server_name=description.server_name,
        pools=description.pools,
        sidecar=description.sidecar,
    )
    path = gateway.sockets / "gateway.yaml"
    write_atomically(path, msgspec.yaml.encode(part))
    return path


def _report(gateway: Gateway, options: Options, demo_keys: dict[str, Path]) -> None:
    description, state = options.description, options.state
    own_ca = state.ca if description.tls is True else None
    engine = ", ".join(description.upstreams) or "the stand-in engine (no model: its replies are canned)"
    _say(f"saltgate is serving {gateway.url} in front of {engine}")
    for pool in description.pools:
        _say(f"  Pool {pool.name}: {', '.join(pool.models)} on {', '.join(pool.upstreams)}")
    if own_ca:
        _say(f"  CA certificate: {own_ca}")
    command = "saltgate" if shutil.which("saltgate") else str(Path(sys.executable).with_name("saltgate"))
    if description.takes_keys:
        _say(f"  New key:        {shlex.quote(command)} keys add TENANT --tenants {shlex.quote(str(state.tenants))}")
    if usage := description.usage.address:
        _say(f"  Token counts:   http://{usage}/stats/prometheus")
    for number, issuer in enumerate(description.jwt):
        if 0 in gateway.stats(rf"^cluster\.issuer-{number}-probe\.membership_healthy$").values():
            _say(f"  Not ready:      there are no keys at {issuer.jwks_uri!r} yet. Check jwksUri and its ca.")
    if any(":" in description.settings.get(name, "") for name in ("tenant", "user")):
        _say("  This listener authenticates nobody, so its identity sources stay empty: see envoy/examples/.")
    if demo_keys:
        _say(demo.run(gateway.url + description.path_prefix, own_ca, demo_keys))


def _watch(gateway: Gateway, options: Options, running: Description) -> None:
    essential = [gateway.envoy, *([] if options.description.upstreams else [gateway.stand_in])]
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
            _write_sidecar_file(gateway, running)  # hosts clear old temporary files away
            gateway.sidecar.start()
            last_served = time.monotonic() + _START_SECONDS
            time.sleep(1)  # one that can't start must not spin
        if isinstance(running.tls, Tls):
            gateway.certificate.refresh()
        time.sleep(0.25)


def _say(text: str) -> None:
    print(text, flush=True)
