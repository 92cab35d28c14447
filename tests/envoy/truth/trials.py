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

from extproc.address import Address
from extproc.cli import main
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


@dataclass
class Outcome:
    story: str
    status: int
    """What `check` exited with."""
    loaded: bool = False
    served: bool = False
    leaks: list = field(default_factory=list)

    @property
    def sound(self):
        return self.status == 0


async def _authorize(request):
    if request.headers.get("authorization") != bearer("alice")["authorization"]:
        return web.Response(status=401)
    return web.Response(headers={"x-tenant": "acme", "x-user": "alice"})


class Trials:
    """All of them share the site's sidecar and these servers, which bind loopback."""

    def __init__(self, site):
        self.site, self.count = site, 0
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
            with httpx.Client(transport=transport, base_url="http://envoy") as admin:
                eventually(lambda: not envoy.running or _ready(admin))
                outcome.loaded = envoy.running
            if outcome.loaded:
                outcome.leaks, outcome.served = self._probe(config)
        finally:
            envoy.stop(signal.SIGKILL)
        return outcome

    def _probe(self, config):
        listeners = config.bootstrap["static_resources"].get("listeners", [])
        ports = [listener["address"]["socket_address"]["port_value"] for listener in listeners]
        credential = self.token if config.base == "jwt" else KEYS["alice"]
        asyncio.run(clients.send_all(ports, clients.requests(self.count, credential, self.chosen.address)))
        time.sleep(0.05)  # a mirror's copy may arrive after the reply
        return clients.leaks(self.count, self.engine.take(), self.chosen.take() + self.website.take())


def _ready(admin):
    with suppress(httpx.TransportError):
        return admin.get("/ready").is_success
