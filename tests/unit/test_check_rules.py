"""The rules of `saltgate check`: their levels, their cases and their list in the docs."""

import re

from extproc.check.findings import RULES, Level
from tests.common import ROOT
from tests.unit.test_check import CONFIGS, STORING
from tests.unit.test_check_connectors import CONNECTORS
from tests.unit.test_check_engine import COMMANDS
from tests.unit.test_check_places import CASES

LEVELS = {
    "error": """
        not-enforced no-vllm-route no-sidecar other-path upgrade-bypass sidecar-exposed upstream-chosen route-refused
        failure-mode-allow observability-mode body-mode header-mode replies-ignored headers-hidden bad-setting
        no-gate gate-misplaced no-cluster-gate marker-not-received marker-forged
        header-not-stripped source-not-sent source-not-set unverified-identity
        path-rewrite reroute-after body-change-after marker-route-unused route-settings-ignored
        reroute-before picker-first
        connector-ignores-salt lmcache-mode key-namespace returns-address audio-in-video grammar-cache
        priority-scheduling
    """,
    "unproven": """
        dynamic-config unknown-field unknown-filter unknown-gate unknown-source unknown-path unknown-cluster
        unknown-connector unknown-lmcache-mode unknown-argument unscoped-media endpoint-picker
    """,
    "warning": """
        scope-none route-wider priority-open shared-namespace closed-route not-loopback
        require-cache-salt unsalted-route lmcache-storage transfer-proxy
        kv-events weak-hash media-cache media-urls suffix-corpus
        buffer-limit message-timeout response-timeout circuit-breakers no-retry
        response-headers-sent no-health-check cors-after decompressor
        route-by-body reply-headers refusals-wrapped usage-uncounted unused-pinning
        no-affinity unpinned-responses panic-threshold no-replica-retry service-time
        no-rate-limit old-rate-limit bodies-kept no-replica-check token-probe
    """,
}


def test_each_rule_keeps_its_level():
    pinned = {name: Level(level) for level, names in LEVELS.items() for name in names.split()}
    assert {name: rule.level for name, rule in RULES.items()} == pinned


def test_each_rule_has_a_case():
    cases = (*CONFIGS, *STORING, *CONNECTORS, *COMMANDS, *CASES.values())
    assert {rule for case in cases for rule in case[0].split()} == set(RULES)


def test_the_docs_list_each_rule_once_under_its_level():
    listing = (ROOT / "docs/check.md").read_text().partition("\n## Rules\n")[2]
    listed = [
        (name, section.split()[0].lower().removesuffix("s"))
        for section in listing.split("\n### ")[1:]
        for cell in re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
        for name in re.findall("`(.*?)`", cell)
    ]
    assert sorted(listed) == sorted((name, rule.level) for name, rule in RULES.items())
