"""Makes a changed config from a seed, asks `check` about it, and runs it on a real Envoy."""

import asyncio
import json
import signal
import time
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from random import Random

import httpx
import jwt
from aiohttp import web
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec

from extproc.commands.cli import main
from extproc.common.address import Address
from extproc.local.child import Child, free_port
from extproc.local.gateway import find_envoy
from tests.common import ROOT, eventually
from tests.configs import EnvoyConfig
from tests.envoy.test_examples import example
from tests.envoy.truth import clients
from tests.envoy.truth.changes import CHANGES
from tests.patch import patched
from tests.people import KEYS, bearer
from tests.servers import serving

_ATTEMPTS = 2


@dataclass
class Outcome:
    story: str
    status: int
    """What `check` exited with."""
    loaded: bool = False
    served: bool = False
    leaks: list = field(default_factory=list)
    unfinished: int = 0
    """Requests that had no outcome, though they were sent again, or that Envoy was still passing on."""

    @property
    def sound(self):
        return self.status == 0

    @property
    def undecided(self):
        """A request without an outcome might have leaked, so it proves nothing."""
        return bool(self.unfinished) and not self.leaks


async def _authorize(request):
    if request.headers.get("authorization") != bearer("alice")["authorization"]:
        return web.Response(status=401)
    return web.Response(headers={"x-tenant": "acme", "x-user": "alice"})


class Trials:
    """All of them share the site's sidecar and these servers, which bind loopback."""

    def __init__(self, site, patience=15):
        """`patience` is the seconds that a request may take."""
        self.site, self.patience, self.count = site, patience, 0
        site.start_sidecar(env={"VLLM_API_KEY": clients.ENGINE_KEY})
        self.engine, self.chosen, self.website = (site.start_recorder() for _ in range(3))
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", _authorize)
        self.addresses = {
            "saltgate": site.sidecar_addresses,
            "website": [self.website.address],
            "other": [self.website.address],
            "authz": [Address("127.0.0.1", site.enter_context(serving(app)))],
        }
        key, jwks = ec.generate_private_key(ec.SECP256R1()), site.logs / "jwks.json"
        jwks.write_text(json.dumps({"keys": [jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)]}))
        claims = {"iss": "https://idp.example.com", "aud": "llm", "org": "acme", "sub": "alice"}
        self.token = jwt.encode(claims, key, "ES256")
        credentials = f"credentials: [{{key: {KEYS['alice']}, client: acme}}]"
        plain = ("browser", "ext-authz", "public-and-private", "shared-listener", "stored-responses", "two-models")
        self.shipped = {name: example(name) for name in plain} | {
            "envoy": EnvoyConfig(),
            "jwt": example("jwt", ("/etc/saltgate/jwks.json", jwks)),
            "api-key-auth": example("api-key-auth", ("credentials: []", credentials)),
            "rate-limits": example("rate-limits"),
            "moving": EnvoyConfig(
                patched(
                    (ROOT / "tests/cases/layouts/reroute-away.yaml").read_text().replace("hosted", "large"),
                    cluster="vllm",
                )
            ),
        }

    def unchanged(self, name):
        """On this host's addresses, and without TLS, which no change concerns."""
        config = deepcopy(self.shipped[name])
        config.bootstrap["admin"] = {"address": self.site.admin_address.for_envoy()}
        config.listener["address"] = Address("127.0.0.1", free_port()).for_envoy()
        config.listener["filter_chains"][0].pop("transport_socket", None)
        for cluster in config.bootstrap["static_resources"]["clusters"]:
            config.point(cluster["name"], self.addresses.get(cluster["name"], [self.engine.address]))
        config.base, config.story, config.chosen = name, name, self.chosen.address
        return config

    def changed(self, seed):
        random = Random(seed)
        config = self.unchanged(random.choice(sorted(self.shipped)))
        config.story = f"seed {seed}: {config.base}"

        def draw(options):
            choice = random.choice(list(options))
            drawn.append(str(choice))
            return options[choice] if isinstance(options, dict) else choice

        left = random.choice([1, 1, 2, 3])
        while left:
            change, attempt, drawn = random.choice(CHANGES), deepcopy(config), []
            # A change doesn't fit where the config lacks the part that it edits. Another is drawn.
            with suppress(LookupError, ValueError, StopIteration):
                change(attempt, draw)
                attempt.story += f" + {change.__name__}({', '.join(drawn)})"
                config, left = attempt, left - 1
        return config

    def run(self, config):
        path, log = self.site.logs / "envoy.yaml", self.site.logs / "envoy.log"
        path.write_bytes(config.dump())
        outcome = Outcome(config.story, CliRunner().invoke(main, ["check", str(path)]).exit_code)
        self.count += 1
        flags = ("--disable-hot-restart", "--concurrency", 1, "--log-level", "error")
        envoy = Child("envoy", (find_envoy(), "--config-path", path, *flags), log=log)
        transport = httpx.HTTPTransport(uds=self.site.admin_address.host, verify=False)
        try:
            with httpx.Client(transport=transport, base_url="http://envoy", timeout=60) as admin:
                eventually(lambda: not envoy.running or _ready(admin))
                outcome.loaded = envoy.running
                if outcome.loaded:
                    self._probe(config, admin, outcome)
        finally:
            envoy.stop(signal.SIGKILL)
        return outcome

    def _probe(self, config, admin, outcome):
        listeners = config.bootstrap["static_resources"].get("listeners", [])
        ports = [listener["address"]["socket_address"]["port_value"] for listener in listeners]
        credential = self.token if config.base == "jwt" else KEYS["alice"]
        requests = clients.requests(self.count, credential, self.chosen.address)
        unanswered, at_vllm, elsewhere = [(port, request) for request in requests for port in ports], [], []
        for _ in range(_ATTEMPTS):
            unanswered = asyncio.run(clients.send_all(unanswered, self.patience))
            outcome.unfinished = len(unanswered) + self._await_mirrors(admin)
            at_vllm += self.engine.take()
            elsewhere += self.chosen.take() + self.website.take()
            outcome.leaks, outcome.served = clients.leaks(self.count, at_vllm, elsewhere)
            if not outcome.undecided:
                return

    def _await_mirrors(self, admin):
        """A mirror's copy may arrive after the reply. Returns how many requests Envoy is still passing on."""
        deadline = time.monotonic() + self.patience
        while (in_flight := _in_flight(admin)) and time.monotonic() < deadline:
            time.sleep(0.02)
        return in_flight


def _in_flight(admin):
    gauges = admin.get("/stats", params={"filter": r"^cluster\..*\.upstream_rq_(pending_)?active$"}).text
    return sum(int(line.split()[-1]) for line in gauges.splitlines())


def _ready(admin):
    with suppress(httpx.TransportError):
        return admin.get("/ready").is_success
