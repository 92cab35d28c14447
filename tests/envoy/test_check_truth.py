"""`check` against the truth: a config through which a request leaks on a real Envoy must not have been called sound.

TRUTH_CONFIGS is the number of configs, and TRUTH_SEED is the first one's seed. A failure names its seed and changes.
"""

import os

from tests.envoy.truth.trials import Trials

CONFIGS = int(os.environ.get("TRUTH_CONFIGS", "25"))
SEED = int(os.environ.get("TRUTH_SEED", "30"))


def test_the_unchanged_configs_are_sound_serve_and_leak_nothing(own):
    trials = Trials(own)
    for name in trials.shipped:
        outcome = trials.run(trials.unchanged(name))
        assert (outcome.sound, outcome.served, outcome.leaks) == (True, True, []), name


def test_no_config_that_leaks_is_called_sound(own):
    trials = Trials(own)
    outcomes = [trials.run(trials.changed(seed)) for seed in range(SEED, SEED + CONFIGS)]
    loaded = [each for each in outcomes if each.loaded]
    leaked = [each for each in loaded if each.leaks]
    sound = [each for each in loaded if each.sound]
    missed = [f"{each.story}: {', '.join(each.leaks)}" for each in leaked if each.sound]
    print(
        f"{CONFIGS} generated, {len(loaded)} loaded, {len(sound)} called sound, {len(leaked)} leaked, "
        f"{len(missed)} leaked and called sound"
    )
    assert not missed, "\n".join(missed)
    assert [each.story for each in loaded if each.status not in (0, 1)] == [], "check gave these no verdict"
    # Neither harmless changes alone nor a check that trusts nothing would prove anything.
    assert len(leaked) >= CONFIGS // 6
    assert len(sound) >= CONFIGS // 20
