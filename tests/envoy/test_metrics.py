import json
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from extproc.common.files import write_atomically
from extproc.local.child import free_port
from tests.common import SECRET, eventually
from tests.site import configured


def start(site, *flags, **options):
    admin = f"127.0.0.1:{free_port()}"
    site.start_sidecar("--admin", admin, *flags, **options)
    client = site.enter_context(httpx.Client(base_url=f"http://{admin}", trust_env=False))
    eventually(lambda: site.log("sidecar").count("serving") == len(site.sidecar_addresses))
    return client


def scrape(admin, name):
    """A sample's label values, in the order of their names, and its value."""
    families = text_string_to_metric_families(admin.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"saltgate_{name}"]
    return {tuple(value for _, value in sorted(sample.labels.items())): sample.value for sample in samples}


def test_metrics_add_up_over_workers_and_hold_nothing_of_a_clients(own):
    admin = start(own, workers=2)
    own.open()
    for _ in range(4):
        own.post(body={"cache_salt": "private", "messages": [{"uuid": "private"}], "private": 1})
        own.post(headers={"x-cache-scope": "session"})
        own.post("/private")
        own.post(who=None)
    own.state.tenants.write_text("broken")
    eventually(lambda: scrape(admin, "tenants_reload_failures_total") == {(): 1})

    assert scrape(admin, "requests_total") == {
        ("/v1/completions", "admitted", "tenant"): 4,
        ("/v1/completions", "admitted", "request"): 4,
        ("/v1/completions", "refused", ""): 4,
        ("other", "refused", ""): 4,
    }
    assert scrape(admin, "refusals_total") == {("closed_endpoint",): 4, ("no_key",): 4}
    assert scrape(admin, "fields_dropped_total") == {("cache_salt",): 4, ("uuid",): 4}
    assert scrape(admin, "session_fallbacks_total") == {(): 4}
    assert scrape(admin, "processing_seconds_count") == scrape(admin, "body_bytes_count") == {(): 8}
    page = admin.get("/metrics").text
    assert not any(text in page for text in ("private", "acme", SECRET, *(seen.salt for seen in own.engine.take())))
    assert (admin.get("/healthz").status_code, admin.get("/").status_code) == (200, 404)


def test_the_fingerprint_shows_a_replica_with_another_secret(own):
    admins = [start(own), start(own)]
    own.state.secret = own.logs / "another-secret"
    own.state.secret.write_text("ff" * 32)
    admins.append(start(own))
    first, second, third = (scrape(admin, "secret_info") for admin in admins)
    assert first == second != third


def test_the_tenant_is_a_label_by_choice_and_only_from_the_file(own):
    odd = 'a"b\\c{d}é'
    own.state.tenants.write_text(f"version: 1\ntenants: {{{json.dumps(odd)}: {{}}}}")
    admin = start(own, "--metrics-by-tenant")
    config = configured(tenant="header:x-tenant")
    del config.manager["early_header_mutation_extensions"]  # the test plays the trusted hop
    own.open(config)
    for tenant in (odd, "one", "another"):
        own.passed(headers={"x-tenant": tenant.encode()})
    assert {labels[-1]: count for labels, count in scrape(admin, "requests_total").items()} == {odd: 1, "": 2}
    eventually(lambda: odd in [line["tenant"] for line in own.events("envoy")])


def test_a_refusal_is_logged_under_envoys_request_id(site):
    response = site.refused(body=b"[", who="globex-alice")
    ours, envoys = site.line_of(response, "sidecar"), site.line_of(response)
    assert (ours["status"], ours["tenant"]) == (400, "globex")
    assert (envoys["status"], envoys["details"]) == (400, "saltgate_not_json")


def test_the_gauge_stays_up_for_as_long_as_the_file_on_disk_is_not_in_force(own):
    admin, good = start(own), own.state.tenants.read_text()
    for number, spoil in enumerate([lambda path: path.write_text("a typo"), Path.unlink], 1):
        eventually(lambda: scrape(admin, "tenants_stale") == {(): 0})
        spoil(own.state.tenants)
        eventually(lambda number=number: scrape(admin, "tenants_reload_failures_total")[()] >= number)
        assert scrape(admin, "tenants_stale") == {(): 1}
        write_atomically(own.state.tenants, good.encode())
