"""docs/runbook.md: one line of one log, found by the request's id, says why a request was refused or slow."""

import time

from tests.common import eventually


def test_a_refusal_has_its_reason_and_its_path_in_both_logs(own):
    site = own.open()
    response = site.refused("/v1/v1/completions?private=1")
    access, sidecar = site.line_of(response), site.line_of(response, "sidecar")
    assert (access["details"], access["path"]) == ("saltgate_closed_endpoint", "/v1/v1/completions")
    assert (sidecar["reason"], sidecar["method"], sidecar["path"]) == ("closed_endpoint", "POST", "/v1/v1/completions")


def test_a_slow_upload_is_told_from_a_slow_engine(own):
    """Lower bounds only, which load can't break."""

    def slowly():
        yield b'{"prompt":'
        eventually(lambda: any(site.stats(r"^http\.https\.downstream_rq_active$").values()))
        time.sleep(0.5)
        yield b'"x"}'

    site = own.open()
    line = site.line_of(site.post(body=slowly()))
    assert (line["details"], line["attempts"], line["upload_ms"] > 300) == ("via_upstream", 1, True)
    assert int(line["gateway_ms"]) + int(line["first_byte_ms"]) <= line["duration_ms"] - line["upload_ms"] + 2
