"""`check` against the truth: a config through which a request leaks on a real Envoy must not have been called sound.

TRUTH_CONFIGS is the number of configs, and TRUTH_SEED is the first one's seed. A failure names its seed and changes.
A config that shows no leak is undecided if any of its requests had no outcome, and then it counts for nothing.
"""

import os

import pytest

from extproc.envoy.check import check
from extproc.envoy.config import ConfigFile
from extproc.envoy.patch import apply_fixes
from extproc.envoy.requirements import FIXABLE
from tests.envoy.truth import clients
from tests.envoy.truth.trials import Trials
from tests.provider import Provider, with_tokens

CONFIGS = int(os.environ.get("TRUTH_CONFIGS", "25"))
SEED = int(os.environ.get("TRUTH_SEED", "30"))


def test_the_unchanged_configs_are_sound_serve_and_leak_nothing(own):
    trials = Trials(own)
    for name in trials.shipped:
        outcome = trials.run(trials.unchanged(name))
        assert (outcome.sound, outcome.served, outcome.leaks, outcome.undecided) == (True, True, [], False), name


@pytest.mark.timeout(max(300, 10 * CONFIGS))
def test_no_config_with_keys_and_tokens_that_leaks_is_called_sound(own):
    trials, provider = Trials(own), Provider("idp")
    issuers = provider.inline(tenant_claim="org"), Provider("other").inline(tenant="globex")
    trials.shipped, trials.token = {"jwt": with_tokens(*issuers)}, provider.token(org="acme")
    outcome = trials.run(trials.unchanged("jwt"))
    assert (outcome.sound, outcome.served, outcome.leaks, outcome.undecided) == (True, True, [], False)
    outcomes = [trials.run(trials.changed(seed)) for seed in range(SEED, SEED + CONFIGS // 3)]
    leaked = [each for each in outcomes if each.leaks]
    print(f"{len(outcomes)} generated, {sum(each.sound for each in outcomes)} called sound, {len(leaked)} leaked")
    assert leaked
    assert [each.story for each in leaked if each.sound] == []


def test_one_pass_of_patch_does_all_that_check_says_it_does(own):
    trials, undone = Trials(own), []
    for changed in map(trials.changed, range(120)):
        (config,) = ConfigFile(changed.dump(), "envoy.yaml").configs
        apply_fixes(config, (), FIXABLE)
        undone += [f"{finding.rule}: {changed.story}" for finding in check(config, ()) if finding.autofix]
    assert undone == []


def test_a_config_whose_requests_time_out_is_undecided(own):
    trials = Trials(own, patience=1)
    trials.engine.is_queueing = True
    outcome = trials.run(trials.unchanged("envoy"))
    assert (outcome.sound, outcome.leaks, outcome.undecided) == (True, [], True)


def test_a_leak_that_a_timeout_hid_is_found_at_the_next_attempt(own, monkeypatch):
    trials, send_all = Trials(own), clients.send_all
    config = trials.unchanged("envoy")
    config.set_settings({"scope": "none"})

    def with_no_time_at_first(sends, _seconds):
        monkeypatch.setattr(clients, "send_all", send_all)
        return send_all(sends, 0)

    monkeypatch.setattr(clients, "send_all", with_no_time_at_first)
    outcome = trials.run(config)
    assert ("no salt" in outcome.leaks, outcome.undecided) == (True, False)


@pytest.mark.timeout(max(300, 20 * CONFIGS))
def test_no_config_that_leaks_is_called_sound(own):
    trials = Trials(own)
    outcomes = [trials.run(trials.changed(seed)) for seed in range(SEED, SEED + CONFIGS)]
    loaded = [each for each in outcomes if each.loaded]
    leaked = [each for each in loaded if each.leaks]
    undecided = [each for each in loaded if each.undecided]
    sound = [each for each in loaded if each.sound and not each.undecided]
    missed = [f"{each.story}: {', '.join(each.leaks)}" for each in leaked if each.sound]
    print(
        f"{CONFIGS} generated, {len(loaded)} loaded, {len(undecided)} undecided, of which "
        f"{sum(each.sound for each in undecided)} called sound; of the others {len(sound)} called sound, "
        f"{len(leaked)} leaked, {len(missed)} leaked and called sound"
    )
    for each in undecided:
        print(f"undecided, with status {each.status}: {each.story}")
    assert not missed, "\n".join(missed)
    assert [each.story for each in loaded if each.status not in (0, 1)] == [], "check gave these no verdict"
    assert len(undecided) <= CONFIGS // 10, "too many requests had no outcome"
    # Neither harmless changes alone nor a check that trusts nothing would prove anything.
    assert len(leaked) >= CONFIGS // 6
    assert len(sound) >= CONFIGS // 20
