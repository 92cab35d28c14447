"""Media through a real Envoy, to a stand-in that notes what each request cost."""

import base64
import os

import psutil
import pytest

from extproc.local.standin.engine import Engine
from extproc.local.standin.server import make_app
from tests.envoy.test_metrics import scrape, start
from tests.servers import serving
from tests.site import Site, configured

CHAT, RESPONSES, MESSAGES = PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
REMOTE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}  # the stand-in fetches none


class Metered(Engine):
    spent = 0

    async def spend(self, seconds):
        self.spent += seconds


def image(size=3000):
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + os.urandom(size)).decode()


def part(path, data):
    url = f"data:image/png;base64,{data}"
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    }[path]


def send(site, path, content, who="acme"):
    return site.post(
        path, {"input" if path == RESPONSES else "messages": [{"role": "user", "content": [content]}]}, who
    )


def misses(site, *args):
    site.engine.spent = 0
    reply = send(site, *args)
    assert reply.status_code == 200, reply.text
    return site.engine.spent


def before_a_stand_in(site, **settings):
    site.engine = Metered(0, 0, media_seconds=1)
    return site.open(configured(**settings), f"http://127.0.0.1:{site.enter_context(serving(make_app(site.engine)))}")


@pytest.fixture(scope="module")
def scoped(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("media")) as site:
        site.metrics = start(site)
        yield before_a_stand_in(site, media="scoped")


@pytest.mark.parametrize("path", PATHS)
def test_a_tenant_hits_its_own_image_and_another_does_not(scoped, path):
    content = part(path, image())
    assert [misses(scoped, path, content, who) for who in ("acme", "globex", "acme")] == [1, 1, 0]


def test_a_uuid_alone_names_an_image_only_for_its_sender(scoped):
    alone = {"type": "image_url", "image_url": None, "uuid": "scan"}
    assert [misses(scoped, CHAT, content) for content in (part(CHAT, image()) | {"uuid": "scan"}, alone)] == [1, 0]
    assert send(scoped, CHAT, alone, "globex").json()["error"]["code"] == "no_media"


def test_shared_media_leak(own_envoy):
    site = before_a_stand_in(own_envoy, media="shared")
    for path in PATHS:
        content = part(path, image())
        assert [misses(site, path, content, who) for who in ("acme", "globex")] == [1, 0]


def test_by_default_only_what_cannot_be_scoped_is_refused(site):
    remote = {"type": "input_image", "image_url": REMOTE["source"]["url"]}
    for path, content in ((MESSAGES, REMOTE), (RESPONSES, remote)):
        reply = send(site, path, content)
        assert (reply.status_code, "can't be kept from other tenants" in reply.text) == (400, True)
    assert site.engine.take() == []
    assert [send(site, path, part(path, image())).status_code for path in PATHS] == [200] * 3


def test_what_passes_unscoped_is_counted(scoped):
    before = scrape(scoped.metrics, "unscoped_media_total")[()]
    for content in (REMOTE, part(MESSAGES, image()), REMOTE):
        misses(scoped, MESSAGES, content)
    assert scrape(scoped.metrics, "unscoped_media_total")[()] == before + 2


def test_an_image_of_30_mib_is_scoped_in_a_helper_process(scoped):
    sidecar = psutil.Process(scoped.sidecar.process.pid)
    before = set(sidecar.children(recursive=True))
    content = part(RESPONSES, image(30 * 2**20 * 3 // 4))
    assert [misses(scoped, RESPONSES, content, who) for who in ("acme", "globex")] == [1, 1]
    assert len(set(sidecar.children(recursive=True)) - before) == 1  # a helper starts on its first job
