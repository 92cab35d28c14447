"""What `saltgate patch` prints, keeps and refuses. tests/envoy/test_patch.py runs the results."""

import json
import re
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.envoy.check import check
from extproc.envoy.patch import apply_fixes
from extproc.envoy.requirements import FIXABLE
from extproc.yamltext.layout import Layout
from extproc.yamltext.reading import copied, data_of, documents
from extproc.yamltext.writing import rewritten
from tests import examples
from tests.check import named, start
from tests.common import ROOT
from tests.configs import EnvoyConfig, of_0_2_0
from tests.patch import NAMES, checked, invoke, original, patched, refusal, without_the_filters_for_curl
from tests.unit.test_check import CONFIGS, STORING
from tests.unit.test_check_places import as_typed_struct

RELEASE = ROOT / "tests/cases/last-release"
PLAIN = original("plain.yaml")
FAULTY = [case for case in (*CONFIGS, *((*case, "stored-responses") for case in STORING)) if case[0]]
ROUTE, WIKI = "{ cluster: llm }", "{ cluster: wiki }"


def changed(old, new, text=PLAIN):
    assert old in text
    return text.replace(old, new)


def data(text):
    return data_of(documents(text, "text")[0], "text")


def manager(text, listener=0):
    return data(text)["static_resources"]["listeners"][listener]["filter_chains"][0]["filters"][0]["typed_config"]


def routes(text, listener=0):
    return manager(text, listener)["route_config"]["virtual_hosts"][0]["routes"]


def cluster(text, name):
    (found,) = [each for each in data(text)["static_resources"]["clusters"] if each["name"] == name]
    return found


def values(text, setting):
    return re.findall(rf'key: saltgate-{setting}, value: "?([^"}}]*)', text)


@pytest.mark.parametrize("name", NAMES)
def test_comments_and_anchors_stay_and_a_second_run_changes_nothing(name):
    before = original(name)
    after = patched(before)
    assert re.findall(r"#.*|&\w+", after) == re.findall(r"#.*|&\w+", before)
    assert patched(after) == after


def test_only_the_lines_that_must_change_do_and_the_diff_applies(tmp_path):
    diff = patched(PLAIN.rstrip(), "--diff")
    removed = [line[1:].strip() for line in diff.splitlines()[2:] if line.startswith("-")]
    assert removed == [f"route: {ROUTE}   # no timeout yet"]
    (path := tmp_path / "envoy.yaml").write_text(PLAIN.rstrip())
    subprocess.run(["patch", path], input=diff.encode(), check=True, capture_output=True)
    assert path.read_text() == patched(PLAIN.rstrip())
    assert patched(path.read_text(), "--diff") == ""


def test_what_shared_an_anchor_with_vllm_keeps_its_meaning():
    before = original("anchors.yaml")
    after = patched(before)
    assert (routes(after)[1], manager(after, 1)) == (routes(before)[1], manager(before, 1))
    assert cluster(after, "shop") == cluster(before, "shop")
    assert "*shop" in after


@pytest.mark.parametrize("indent", [None, 4, "\t"])
def test_json_gives_json(indent):
    text = json.dumps(yaml.safe_load(PLAIN), indent=indent)
    after = patched(text)
    assert json.loads(after) == yaml.safe_load(patched(PLAIN))
    assert after == json.dumps(json.loads(after), indent=indent)


def test_a_byte_order_mark_and_crlf_stay():
    def saved(text):
        return ("\ufeff" + text.replace("\n", "\r\n")).encode()

    assert invoke(saved(PLAIN)).stdout_bytes == saved(patched(PLAIN))


def test_a_trailing_separator_stays():
    assert patched(PLAIN + "---\n") == patched(PLAIN) + "---\n"


@pytest.mark.parametrize("text", ['a: b, #c "d" \\', "yes", "007", "é\U0001f600"])
def test_a_setting_stays_text(text):
    config = yaml.safe_load(patched(PLAIN, "--deployment", text))
    assert json.dumps({"key": "saltgate-deployment", "value": text}) in json.dumps(config)


@pytest.mark.parametrize(
    ("match", "rewrite", "prefix"),
    [("prefix: /a/b/", "/", "/a/b"), ("path_separated_prefix: /a/v1", "/v1", "/a"), ("prefix: /v1/", "/v1/", None)],
)
def test_a_prefix_rewrite_becomes_the_setting(match, rewrite, prefix):
    text = changed(ROUTE, f"{{cluster: llm, prefix_rewrite: {rewrite}}}", changed('prefix: "/v1/"', match))
    assert values(patched(text), "path-prefix") == ([prefix] if prefix else [])


def test_a_regular_expression_may_only_take_a_prefix_off():
    text = changed(ROUTE, r"{cluster: llm, regex_rewrite: {pattern: {regex: '^/llm/(.*)'}, substitution: '/\1'}}")
    text = changed('"/v1/"', "/llm/", text)
    assert "path-rewrite" in refusal(text.replace("/llm/(.*)", "/l+m/(.*)"))
    assert "serve vLLM under /llm" in refusal(text, "--path-prefix", "/other")
    assert values(patched(text), "path-prefix") == ["/llm"]
    assert values(patched(text, "--path-prefix", "/llm"), "path-prefix") == ["/llm"]


def test_older_protocol_fields_move_to_where_envoy_still_reads_them():
    after = patched(changed("  - name: llm\n", "  - http2_protocol_options: {}  # a proxy is between\n    name: llm\n"))
    (options,) = cluster(after, "llm")["typed_extension_protocol_options"].values()
    assert options["explicit_http_config"] == {"http2_protocol_options": {}}
    assert "http2_protocol_options" not in cluster(after, "llm")
    assert "# a proxy is between" in after


def test_stored_responses_are_never_passed_on_to_another_replica():
    after = patched(original("fleet.yaml"), "--open", "stored_responses")
    pinned, usual = (route["route"] for route in manager_of_fleet(after)["route_config"]["virtual_hosts"][1]["routes"])
    assert (pinned["cluster"], "retry_host_predicate" in usual["retry_policy"]) == ("llm-pinned", True)
    assert ["hash_balance_factor" in str(cluster(after, name)) for name in ("llm", "llm-pinned")] == [True, False]


def manager_of_fleet(text):
    return data(text)["static_resources"]["listeners"][0]["default_filter_chain"]["filters"][0]["typed_config"]


FLAGS = [
    ("--open", "models,stored_responses"),
    ("--scope", "user"),
    ("--media", "strict"),
    ("--usage",),
    ("--log-fields",),
]


@pytest.mark.parametrize("name", ["fleet.yaml", "generated.json"])
@pytest.mark.parametrize("first", [(), *FLAGS], ids=" ".join)
def test_the_result_does_not_depend_on_earlier_runs(name, first):
    flags = [word for flag in FLAGS for word in flag]
    assert data(patched(patched(original(name), *first), *flags)) == data(patched(original(name), *flags))


def test_closing_stored_responses_takes_their_pinning_out():
    once = patched(original("fleet.yaml"))
    assert patched(patched(once, *FLAGS[0]), "--open", "models") == once


def test_a_saltgate_that_is_a_typed_struct_is_found_and_edited():
    config = EnvoyConfig()
    as_typed_struct("envoy.filters.http.ext_proc")(config)
    before = config.dump().decode()
    assert patched(before, cluster="vllm") == before
    assert patched(before, "--scope", "user", cluster="vllm") == before.replace("value: tenant", "value: user")


@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case[0])
def test_each_autofix_makes_its_finding_go_and_patch_leaves_no_autofix_undone(case):
    _, edit, *example = case
    edit(config := start(*example))
    fixable = {finding.rule for finding in check(config.model) if finding.autofix}
    before = copied(config.bootstrap)
    apply_fixes(config.model, (), FIXABLE)
    assert [finding.rule for finding in check(config.model) if finding.autofix] == []
    assert (config.bootstrap != before) is bool(fixable)


def test_each_sidecar_is_an_endpoint_and_a_later_run_keeps_them():
    after = patched(PLAIN, "--sidecar", "localhost:9000", "--sidecar", "127.0.0.1:9001")
    sidecar = cluster(patched(after), "saltgate")
    assert (sidecar["type"], len(sidecar["load_assignment"]["endpoints"][0]["lb_endpoints"])) == ("STRICT_DNS", 2)


def test_an_identity_header_is_stripped_only_where_no_other_application_could_miss_it():
    assert "x-org" in refusal(PLAIN, "--tenant", "header:x-org")
    alone = invoke(changed(WIKI, ROUTE), "--tenant", "header:x-org").stdout
    assert manager(alone)["early_header_mutation_extensions"][0]["typed_config"]["mutations"] == [{"remove": "x-org"}]


def test_what_stays_unproven_is_told_and_another_ext_proc_keeps_its_name():
    theirs = """- name: envoy.filters.http.ext_proc
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
              grpc_service: {envoy_grpc: {cluster_name: wiki}}"""
    run = invoke(changed("# Keep the router last.", theirs))
    assert (run.exit_code, "Unproven: " in run.stderr) == (0, True)
    assert set(routes(run.stdout)[0]["typed_per_filter_config"]) == {
        "saltgate.ext_proc",
        "saltgate.gate",
        "saltgate.rate_limit",
    }


def test_the_last_releases_config_is_brought_up_to_date_with_its_settings(tmp_path):
    before = without_the_filters_for_curl((RELEASE / "envoy.yaml").read_text())
    after = patched(before, cluster="vllm")
    assert values(after, r"[\w-]+") == values(before, r"[\w-]+")
    assert "host_selection_retry_max_attempts: 200" in after
    assert checked(after, tmp_path)["findings"] == []
    assert patched(after, cluster="vllm") == after


def after_patch(config):
    return EnvoyConfig(patched(config.dump().decode(), cluster="vllm"))


def limit_of(config):
    return named(config, "saltgate.rate_limit")["typed_config"]


def test_the_config_of_0_2_0_gets_todays_health_check_and_limit(tmp_path):
    before = (ROOT / "tests/cases/envoy-0.2.0.yaml").read_text()
    assert [found["rule"] for found in checked(before, tmp_path)["findings"]] == [
        *("old-rate-limit", "token-probe", "message-timeout", "message-timeout")
    ]
    after = patched(before, cluster="vllm")
    assert EnvoyConfig(after).cluster("vllm")["health_checks"] == start().cluster("vllm")["health_checks"]
    assert limit_of(EnvoyConfig(after)) == limit_of(start())
    assert checked(after, tmp_path)["findings"] == []


def test_what_the_operator_changed_in_our_old_check_and_limit_stays():
    config, bucket = of_0_2_0(), {"max_tokens": 50, "tokens_per_fill": 5, "fill_interval": "1s"}
    limit_of(config)["descriptors"][0]["token_bucket"] = bucket
    config.cluster("vllm")["health_checks"][0]["http_health_check"].update(host="llm", path="/root/v1/completions")
    after = after_patch(config)
    assert limit_of(after)["descriptors"] == [limit_of(start())["descriptors"][0] | {"token_bucket": bucket}]
    request = after.cluster("vllm")["health_checks"][0]["http_health_check"]
    assert (request["host"], request["path"], "send" in request) == ("llm", "/root/health", False)


@pytest.mark.parametrize(
    "own",
    [
        {"http_health_check": {"path": "/health"}},
        {"http_health_check": {"path": "/v1/completions", "method": "POST", "send": {"text": b"{}".hex()}}},
        {"tcp_health_check": {}},
    ],
    ids=["health", "a generation", "tcp"],
)
def test_an_operators_own_health_check_stays(own):
    config = start()
    checks = [own | {"timeout": "9s", "interval": "9s", "healthy_threshold": 2, "unhealthy_threshold": 3}]
    config.cluster("vllm")["health_checks"] = checks
    assert after_patch(config).cluster("vllm")["health_checks"] == checks


@pytest.mark.parametrize(
    "edit",
    [
        lambda limit: limit["rate_limits"][0]["actions"][1]["extension"]["typed_config"].update(text="source.address"),
        lambda limit: limit["rate_limits"][0]["actions"].append({"remote_address": {}}),
        lambda limit: limit["rate_limits"].append({"actions": [{"remote_address": {}}]}),
        lambda limit: limit["descriptors"].append({"entries": [{"key": "bearer", "value": "Bearer batch"}]}),
    ],
    ids=["another expression", "another action", "another count", "another bucket"],
)
def test_an_operators_own_limit_stays(edit):
    edit(limit_of(config := of_0_2_0()))
    assert limit_of(after_patch(config)) == limit_of(config)


def test_our_config_has_the_values_that_patch_would_write():
    assert patched((ROOT / "envoy/envoy.yaml").read_text(), "--diff", cluster="vllm") == ""


@pytest.mark.parametrize("name", examples.NAMES)
def test_one_pass_completes_an_example(name):
    assert patched(examples.patched_example(name), "--diff", *examples.patch_flags(name), cluster="vllm") == ""


def test_a_low_value_of_ours_is_raised_with_a_note_and_one_of_the_operators_stays():
    config = start()
    config.ext_proc["message_timeout"] = "10s"
    config.routes[0]["route"]["timeout"] = "60s"
    run = invoke(config.dump(), cluster="vllm")
    after = EnvoyConfig(run.stdout)
    assert (after.ext_proc["message_timeout"], after.routes[0]["route"]["timeout"]) == ("60s", "60s")
    assert "message_timeout rises from 10s to 60s" in run.stderr and "response-timeout" in run.stderr


def test_a_flag_changes_a_setting_and_says_so():
    run = invoke(patched(PLAIN, "--deployment", "eu", "--scope", "user"), "--deployment", "us")
    assert (values(run.stdout, "deployment"), values(run.stdout, "scope")) == (["us"], ["user"])
    assert "from 'eu' to 'us'. A new name changes every salt" in run.stderr


def test_patching_a_dry_run_removes_it_and_keeps_its_settings():
    flags = ("--deployment", "eu", "--sidecar", "unix:/run/other.sock")
    dry = patched(PLAIN, "--shadow", *flags)
    assert patched(dry, "--shadow") == dry
    assert patched(dry) == patched(PLAIN, *flags)


WEIGHTED = "{weighted_clusters: {clusters: [{name: llm, weight: 9}, {name: wiki, weight: 1}]}}"
TCP = """listeners:
  - address: {socket_address: {address: 127.0.0.1, port_value: 10002}}
    filter_chains:
    - filters:
      - name: tcp
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy
          stat_prefix: tcp
          cluster: llm"""
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
REFUSED = {
    "splits requests": changed(ROUTE, WEIGHTED),
    "cluster_header": changed(WIKI, "{cluster_header: x-to}"),
    "mirrors requests to vLLM": changed(WIKI, "{cluster: wiki, request_mirror_policies: [{cluster: llm}]}"),
    "may only take a prefix off": changed(ROUTE, "{cluster: llm, prefix_rewrite: /v2/}"),
    "RDS": changed("stat_prefix: edge", "stat_prefix: edge\n          rds: {route_config_name: all}"),
    "lds_config": PLAIN + "dynamic_resources: {lds_config: {ads: {}}}",
    "other-path": changed("listeners:", TCP),
    "no-sidecar": changed("8080", "8001"),
    "No HTTP route": changed(ROUTE, WIKI),
    "It has 'model', 'wiki'": changed("name: llm", "name: model"),
    "already has a cluster named 'saltgate'": changed("wiki", "saltgate"),
    "merge key": changed(ROUTE, "{<<: {timeout: 0s}, cluster: llm}"),
    "'cluster' twice": changed(ROUTE, "{cluster: wiki, cluster: llm}"),
    "is a dump": '{"configs": []}',
    "is empty": "",
    "holds 2 Envoy configs": f"{PLAIN}---\n{PLAIN}",
    "at line 2": "a: 1\n  b: 2",
    "Save it as UTF-8": PLAIN.encode("cp1252"),
    "not defined": "a: &a [*a]",
    "200,000 parts": LAUGHS,
    "100 levels": "[" * 200 + "]" * 200,
    "mapping": "static_resources: {listeners: [7], clusters: [7]}",
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_it_cannot_do_safely_is_refused_with_the_reason(reason):
    assert reason in refusal(REFUSED[reason])
    assert reason in refusal(REFUSED[reason], "--shadow")


def test_a_dry_run_that_would_mislead_or_switch_saltgate_off_is_refused():
    assert "already enforced" in refusal(patched(PLAIN), "--shadow")
    removing = changed('domains: [ "*" ]', 'domains: [ "*" ]\n              request_headers_to_remove: [Authorization]')
    assert "changes authorization" in refusal(removing, "--shadow")


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


@settings(max_examples=100)
@given(st.sampled_from(NAMES), st.randoms(use_true_random=False))
def test_any_change_to_the_data_can_be_written_into_the_text(name, random):
    text = original(name)
    expected = data_of(root := documents(text, name)[0], name)
    for number in range(4):
        holder = random.choice(list(containers(expected))[1:] or [expected])
        new = random.choice([7, "two\nlines\n", "no", [], {"@type": "x", "list": [{"a": "b" * 99}, "c"]}])
        places = list(holder) if isinstance(holder, dict) else range(len(holder))
        if places and random.random() < 0.3:
            del holder[random.choice(places)]
        elif isinstance(holder, list):
            holder.insert(random.randint(0, len(holder)), new)
        else:
            holder[random.choice([*places, f"new{number}"])] = new
    after = rewritten(text, [(root, expected)], Layout.of(text))
    assert data(after) == expected
    assert re.findall(r"#.*", after) == re.findall(r"#.*", text)
