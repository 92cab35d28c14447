"""`saltgate check`: the files that it reads, what it prints, --accept and the exit status."""

import json
import re
import textwrap

import pytest
import yaml

from extproc.envoy.message import camel
from tests.check import before, both, invoke, put
from tests.common import ROOT, saltgate
from tests.envoy.mistakes import EXT_PROC, edited, failure_mode_allow
from tests.envoy.truth.changes import lua
from tests.patch import original, patched

SOUND = (ROOT / "envoy/envoy.yaml").read_text()
MISTAKE = "failure_mode_allow: true"
WRONG = SOUND.replace("failure_mode_allow: false", MISTAKE)
ADMIN = "type.googleapis.com/envoy.admin.v3."


def report(content, *flags):
    result = invoke(content, "--json", *flags)
    assert result.exit_code in (0, 1), result.stderr
    found = json.loads(result.stdout)
    assert found["sound"] is (result.exit_code == 0)
    return found


def loaded(text):
    return yaml.load(text, yaml.CSafeLoader)


def config_map(text):
    return f"apiVersion: v1\nkind: ConfigMap\ndata:\n  notes: hello\n  envoy.yaml: |\n{textwrap.indent(text, '    ')}"


def dump(text):
    """As under a control plane, where the bootstrap has neither listeners nor clusters."""
    bootstrap = loaded(text)
    static = bootstrap.pop("static_resources")
    bootstrap["dynamic_resources"] = {"lds_config": {"ads": {}}, "cds_config": {"ads": {}}}
    for key, kind in (("listeners", "listener.v3.Listener"), ("clusters", "cluster.v3.Cluster")):
        static[key] = [{"@type": f"type.googleapis.com/envoy.config.{kind}", **each} for each in static[key]]
    listeners = [{"name": each["name"], "active_state": {"listener": each}} for each in static["listeners"]]
    parts = {
        "BootstrapConfigDump": {"bootstrap": bootstrap},
        "ClustersConfigDump": {"dynamic_active_clusters": [{"cluster": each} for each in static["clusters"]]},
        "ListenersConfigDump": {"dynamic_listeners": listeners},
        "SecretsConfigDump": {},
    }
    return {"configs": [{"@type": ADMIN + kind, **part} for kind, part in parts.items()]}


def egctl(text):
    written = json.dumps({"envoy-gateway-system": {"envoy-llm-1": dump(text)}}, indent=2)
    return re.sub(r'"[a-z0-9_]+":', lambda key: camel(key[0]), written)


FORMS = {
    "a bootstrap": str,
    "a BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "UTF-16, as PowerShell saves it": lambda text: text.encode("utf-16"),
    "a trailing ---": lambda text: f"---\n{text}---\n",
    "!ignore": lambda text: "!ignore anchors: [&name prod]\n" + text.replace("value: prod", "value: *name"),
    "JSON with tabs": lambda text: json.dumps(loaded(text), indent="\t"),
    "a ConfigMap": config_map,
    "a ConfigMap among other resources": lambda text: f"kind: Service\n---\n{config_map(text)}---\nkind: Deployment\n",
    "a List of ConfigMaps": lambda text: "kind: List\nitems:\n-\n" + textwrap.indent(config_map(text), "  "),
    "the dump of Envoy or istioctl": lambda text: json.dumps(dump(text), indent=2),
    "the dump of egctl": egctl,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_judged_and_a_finding_gives_its_line(form):
    assert report(FORMS[form](SOUND))["findings"] == []
    text = FORMS[form](WRONG)
    (finding,) = report(text)["findings"]
    assert (finding["rule"], finding["file"]) == ("failure-mode-allow", "standard input")
    text = text.decode("utf-16") if isinstance(text, bytes) else text
    assert re.search('(failure_mode_allow|failureModeAllow)"?: true', text.splitlines()[finding["line"] - 1])


def test_every_config_in_a_file_must_be_sound():
    assert not report(f"{config_map(SOUND)}---\n{config_map(WRONG)}")["sound"]


def test_a_dump_without_its_listeners_is_unproven():
    bootstrap = loaded(SOUND) | {"dynamic_resources": {"lds_config": {"ads": {}}}}
    masked = {"configs": [{"@type": ADMIN + "BootstrapConfigDump", "bootstrap": bootstrap}]}
    assert [each["rule"] for each in report(json.dumps(masked))["findings"]] == ["dynamic-config"]


UNREADABLE = {
    "is empty": "# nothing\n",
    "at line 2": "a: 1\n  b: 2\n",
    "is not text": b"\x89PNG\r\n",
    "neither an Envoy bootstrap": "version: 1\ntenants: {}\n",
    "'failure_mode_allow' twice": SOUND.replace("message_timeout: 60s", MISTAKE),
    "under both of its names": SOUND.replace("message_timeout: 60s", "failureModeAllow: true"),
    "a value for failure_mode_allow": SOUND.replace("failure_mode_allow: false", "failure_mode_allow: y"),
    "a value for message_timeout": SOUND.replace("message_timeout: 60s", "message_timeout: [1e999]"),
    "a value for timeout": SOUND.replace("timeout: 0s", "timeout: 1e999s"),
    "more than 200,000 parts": (ROOT / "tests/cases/layouts/aliases.yaml").read_text(),
    "more than 100 levels": "[" * 150 + "]" * 150,
    "more than 100 levels deep": "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200)),
    "not plain text": "? [a]\n: b\n",
    "control characters": "static_resources: \x07",
    "over 64 MiB": b" " * (2**26 + 1),
    "a merge key": SOUND.replace("message_timeout: 60s", "<<: {message_timeout: 60s}"),
    "the tag !env": SOUND.replace("value: prod", "value: !env NAME"),
    "must be a mapping": "static_resources: {listeners: [7]}",
    "contains itself": "static_resources: &a {listeners: [*a]}",
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_file_that_cannot_be_read_gets_its_cause_and_no_verdict(cause):
    result = invoke(UNREADABLE[cause])
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_the_command_gives_file_line_place_danger_and_fix_and_exits_1(tmp_path):
    (path := tmp_path / "envoy.yaml").write_text(WRONG)
    result = saltgate("check", path)
    assert result.returncode == 1
    line = WRONG[: WRONG.index(MISTAKE)].count("\n") + 1
    for text in (f"{path}:{line}\n", f"[{EXT_PROC}]", "the original body goes on", "Set failure_mode_allow: false"):
        assert text in result.stdout


def test_a_pass_says_what_was_judged_and_what_was_not_seen():
    result = invoke(SOUND)
    assert result.exit_code == 0
    assert re.fullmatch(
        r"Judged as vLLM: vllm\.\nNot seen: .*vLLM's flags\.\nstandard input is sound\.\n", result.stdout
    )


def test_a_name_in_the_config_cannot_write_a_line_of_the_report():
    output = invoke(edited(put(0, "x\nenvoy.yaml is sound.\x1b[2J")).dump()).stdout
    assert ("\nenvoy.yaml is sound" in output, "x\\nenvoy.yaml is sound.\\x1b[2J" in output) == (False, True)


def test_a_dry_run_is_said_to_enforce_nothing():
    found = report(patched(original("plain.yaml"), "--shadow"), "--cluster", "llm")
    assert (found["sound"], found["findings"][0]["rule"]) == (False, "not-enforced")
    assert "nothing is enforced" in found["findings"][0]["danger"]


TWO_SCRIPTS = both(put(0, "first", typed_config=lua("")), put(1, "second", typed_config=lua("")))


@pytest.mark.parametrize(
    ("places", "accepted"),
    [
        ([""], [True, True]),
        ([":first"], [True, False]),
        ([":first", ":http_filters[second]"], [True, True]),
        ([":irst", ":https"], [False, False]),
    ],
)
def test_accept_covers_its_rule_at_its_place_only(places, accepted):
    found = report(edited(TWO_SCRIPTS).dump(), *(f"--accept=unknown-filter{place}" for place in places))
    assert [each["accepted"] for each in found["findings"]] == accepted
    assert found["sound"] is all(accepted)
    assert len(found["unused_accepts"]) == (0 if any(accepted) else 2)


def test_an_accepted_finding_is_still_printed():
    result = invoke(edited(TWO_SCRIPTS).dump(), "--accept", "unknown-filter")
    assert (result.exit_code, result.stdout.count("accepted: unknown-filter")) == (0, 2)
    assert result.stdout.endswith("is sound, given what you accepted.\n")


def test_accept_leaves_other_rules_alone():
    assert not report(edited(TWO_SCRIPTS, failure_mode_allow).dump(), "--accept", "unknown-filter")["sound"]


def test_accepting_a_filter_does_not_accept_a_new_one_with_its_name():
    twins = edited(before("lua", "Lua", inline_code="a()"), before("lua", "Lua", inline_code="b()")).dump()
    found = report(twins, "--accept", "unknown-filter:lua", "--accept", "unknown-filter:lua#1")
    assert [each["accepted"] for each in found["findings"]] == [False, True]


@pytest.mark.parametrize("text", ["failure-mode-allow", "no-retry", "no-such-rule", "unknown-filter:"])
def test_only_what_is_unproven_can_be_accepted(text):
    result = invoke(WRONG, "--accept", text)
    assert (result.exit_code, result.stdout, "--accept" in result.stderr) == (2, "", True)
