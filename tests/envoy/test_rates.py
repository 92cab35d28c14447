"""A tenant's rate, through a real Envoy. The rates are so low that no allowance comes back during a test."""

import psutil
import pytest

from extproc.tenants import edits
from tests.common import eventually
from tests.envoy.test_metrics import scrape, start
from tests.people import KEYS
from tests.site import configured


def statuses(site, count, **how):
    return [site.post(**how).status_code for _ in range(count)]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_tenant_past_its_rate_gets_a_429_that_names_it_however_many_workers_there_are(own, workers):
    edits.set_policy(own.state.tenants, "acme", rate=0.001)
    admin = start(own, workers=workers)
    own.open()
    assert statuses(own, 7) == [200] + [429] * 6
    assert statuses(own, 7, who="globex") == [200] * 7
    assert len(own.engine.take()) == 8

    respelled = [{"authorization": f"Bearer   {KEYS['acme']}"}, {"x-api-key": KEYS["alice"], "api-key": "junk"}]
    for headers in respelled:
        response = own.refused(who=None, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (429, "tenant_rate")
        assert 900 < int(response.headers["retry-after"]) <= 1000
    line = own.line_of(response, "sidecar")
    assert (line["tenant"], line["reason"], own.line_of(response)["tenant"]) == ("acme", "tenant_rate", "acme")
    assert scrape(admin, "rate_limited_total") == {("acme",): 8}


def test_the_count_outlasts_a_reload_and_a_worker(own):
    edits.set_policy(own.state.tenants, "acme", rate=0.001)
    own.open()
    assert statuses(own, 2) == [200, 429]

    edits.set_policy(own.state.tenants, "globex", disabled=True)
    eventually(lambda: own.post(who="globex").status_code == 403)
    assert statuses(own, 1) == [429]

    children = psutil.Process(own.sidecar.process.pid).children()
    (worker,) = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
    worker.kill()
    eventually(lambda: own.log("sidecar").count('"serving"') == 2 and own.post(who="globex").status_code == 403)
    assert statuses(own, 1) == [429]


def test_tenants_that_only_envoy_names_each_get_the_defaults(own):
    edits.set_defaults(own.state.tenants, rate=0.001, weight=2)
    edits.set_policy(own.state.tenants, "acme", rate=float("inf"))
    config = configured(tenant="header:x-tenant")
    del config.manager["early_header_mutation_extensions"]  # the test plays the trusted hop
    own.open(config)
    for tenant in ("one", "another"):
        assert statuses(own, 2, headers={"x-tenant": tenant}) == [200, 429]
        assert own.engine.one().headers["x-saltgate-caller"] == f"tenant={tenant}&weight=2&scope=tenant"
    assert statuses(own, 3, headers={"x-tenant": "acme"}) == [200] * 3
