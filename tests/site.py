"""The product's own harness, with the tests' secret and tenants, a client and a recording engine."""

import json
import ssl

import httpx

from extproc.common.address import Address
from extproc.common.upstream import Upstream
from extproc.local.child import free_port
from extproc.local.gateway import Gateway
from extproc.local.state import State
from tests.common import SECRET, eventually
from tests.configs import EnvoyConfig
from tests.people import TENANTS, bearer
from tests.servers import Recorder, serving

PROMPT = {"prompt": "x"}
FORGED_CALLER = {"x-saltgate-caller": "tenant=forged&weight=9&scope=tenant", "x-llm-d-inference-fairness-id": "forged"}


def assert_called_by_acme(seen):
    """The engine got the sidecar's headers that name the caller, and no client's copy."""
    values = [seen.headers.getall(name) for name in FORGED_CALLER]
    assert values == [["tenant=acme&weight=1&scope=tenant"], ["acme"]]


class Site(Gateway):
    def __init__(self, folder):
        super().__init__(State(folder / "state"), logs=folder)
        self.state.prepare()
        self.state.secret.write_text(SECRET)
        self.state.tenants.write_text(TENANTS)

    def start_recorder(self):
        recorder = Recorder()
        recorder.address = Address("127.0.0.1", self.enter_context(serving(recorder.app)))
        return recorder

    def open(self, config=None, upstream=None, ca=None):
        """Starts what hasn't been started. `upstream` is a URL or a list of them; without it, `engine` records."""
        if records := upstream is None:
            self.engine = self.start_recorder()
            upstream = f"http://{self.engine.address}"
        upstreams = [Upstream.parse(str(url), ca) for url in (upstream if isinstance(upstream, list) else [upstream])]
        if not self.sidecar_addresses:  # tests name any model to the recorder
            self.start_sidecar(upstreams=() if records else upstreams)
        self.config = config or EnvoyConfig()
        self.config.set_upstream(*upstreams)
        self.port = free_port()
        self.start_envoy(self.config, Address("127.0.0.1", self.port))
        if len(upstreams) > 1:
            self.await_replicas(upstreams, seconds=60)
        self.client = self.new_client()
        return self

    def start_envoy(self, config, *arguments):
        config.point("saltgate", self.sidecar_addresses)
        super().start_envoy(config.model, *arguments)

    def tls(self):
        return ssl.create_default_context(cafile=self.state.ca)

    def new_client(self, **options):
        options = {"verify": self.tls(), "timeout": 60, **options}
        return self.enter_context(httpx.Client(base_url=self.url, trust_env=False, **options))

    def post(self, path="/v1/completions", body=PROMPT, who="acme", headers=(), client=None):
        """`headers` is a dict or, to repeat one, a list of pairs."""
        pairs = [*(bearer(who).items() if who else ()), *(headers.items() if isinstance(headers, dict) else headers)]
        if not any(name == "content-type" for name, _ in pairs):
            pairs.append(("content-type", "application/json"))
        content = json.dumps(body) if isinstance(body, dict) else body
        return (client or self.client).post(path, content=content, headers=pairs)

    def passed(self, *args, **options):
        """What the engine got of a request that must succeed."""
        response = self.post(*args, **options)
        assert response.status_code == 200, response.text
        return self.engine.one()

    def refused(self, *args, **options):
        """The reply to a request of which the engine must get nothing."""
        response = self.post(*args, **options)
        assert self.engine.take() == []
        assert response.status_code >= 400
        return response

    def log(self, name):
        return (self.logs / f"{name}.log").read_text()

    def events(self, name="sidecar"):
        *lines, _unfinished = (self.logs / f"{name}.log").read_bytes().split(b"\n")
        return [json.loads(line) for line in lines if line.startswith(b"{")]

    def line_of(self, response, log="envoy"):
        """The one line that a log has, or will soon have, on that request."""
        request_id = response.headers["x-request-id"]
        (line,) = eventually(lambda: [line for line in self.events(log) if line.get("request_id") == request_id])
        return line


def configured(**settings):
    config = EnvoyConfig()
    config.set_settings({name.replace("_", "-"): text for name, text in settings.items()})
    return config
