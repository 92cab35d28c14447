"""SIGTERM, to `saltgate up` and to the script that runs Envoy under Compose and Kubernetes."""

import http.client
import os
import time
from pathlib import Path

import pytest

from extproc.common.address import Address
from extproc.envoy.gateway import listener
from extproc.envoy.gateway.render import dump
from extproc.local.child import free_port
from extproc.local.gateway import find_envoy
from tests.common import ROOT, eventually
from tests.envoy import raw
from tests.envoy.test_up import running

POST = raw.HEADERS | {"content-length": 2}


def start_up(site):
    site.engine = site.start_recorder()
    up = site.enter_context(running(site.state.folder, "--upstream", f"http://{site.engine.address}"))
    site.port = int(up.url.rpartition(":")[2])
    return up


def start_script(site):
    site.open().envoy.stop()
    config, admin = site.config.model, Address("127.0.0.1", free_port())
    listener.set_admin(config, admin)
    (path := site.logs / "envoy.yaml").write_bytes(dump(config))
    programs = f"{Path(find_envoy()).parent}:{os.environ['PATH']}"
    env = os.environ | {"ENVOY_CONFIG": str(path), "ADMIN_PORT": str(admin.port), "PATH": programs}
    script = site.start("script", ("bash", ROOT / "envoy/run-envoy.sh"), env)
    site.callback(script.kill)
    script.wait_until(Address("127.0.0.1", site.port).accepts)
    return script


@pytest.mark.parametrize("start", [start_up, start_script])
@pytest.mark.load
def test_a_stream_that_an_idle_connection_brings_late_is_not_cut_and_a_silent_one_holds_up_nothing(own, start):
    gateway = start(own)
    with raw.connect(own) as late, raw.connect(own) as silent:
        for connection in (late, silent):
            connection.sendall(raw.head("POST", "/v1/completions", POST) + b"{}")
            assert raw.read_response(connection).status == 200
        gateway.process.terminate()
        eventually(lambda: not Address("127.0.0.1", own.port).accepts())
        time.sleep(1.5)

        late.sendall(raw.head("POST", "/v1/completions", POST | {"x-hold": 1}) + b"{}")
        response = http.client.HTTPResponse(late)
        response.begin()
        time.sleep(8)  # longer than a silent connection is waited for
        own.engine.release.set()
        assert response.read() == b"first\nlast\n"
        assert gateway.process.wait(40) == 0
