"""From measurements to verdicts. docs/verify.md gives the method."""

import math
from collections.abc import Sequence
from statistics import median

from scipy import stats

from extproc.audit.verify.results import Counts, Timings, Verdict

ALPHA = 1e-5
"""The chance that a whole audit's timings call a sound system leaky."""
MAX_SHARE = 0.25
"""To be isolated, the other tenant's speed-up must be shown to be under this share of the control's."""
_BOUND_CONFIDENCE = 0.999
_SLACK_TOKENS = 16  # two random prompts can share their first tokens, and those can complete a block

NO_CONTROL = "A did not hit its own prompt, so a leak could not have shown"


def by_counts(counts: Counts) -> tuple[Verdict, str]:
    figures = f"cached tokens: own {counts.own}, other's {counts.other}, never sent {counts.never}"
    if counts.other > counts.never + _SLACK_TOKENS:
        return Verdict.LEAK, figures
    if counts.own <= counts.never + 2 * _SLACK_TOKENS:
        return Verdict.INCONCLUSIVE, f"{figures}. {NO_CONTROL}"
    return Verdict.ISOLATED, figures


def by_timing(timings: Timings, tests: int) -> tuple[Verdict, str]:
    """Fills in the statistics. `tests` is the number of times that the audit may ask, for Bonferroni's correction."""
    own, other, never = timings.own, timings.other, timings.never
    timings.alpha = ALPHA / tests
    timings.p_leak = _p_faster(other, never)
    cold = min(never, timings.first or never, key=median)
    timings.p_control = _p_faster(own, cold)
    control_gain = _shift_bounds(own, cold)[0]
    timings.share_bound = max(_shift_bounds(other, never)[1], 0) / control_gain if control_gain > 0 else None

    figures = f"median ms: own {median(own):.0f}, other's {median(other):.0f}, never sent {median(never):.0f}"
    if timings.p_leak < timings.alpha:
        return Verdict.LEAK, f"{figures}; p = {timings.p_leak:.0e}"
    if timings.p_control >= timings.alpha or timings.share_bound is None:
        return Verdict.INCONCLUSIVE, f"{figures}. A was not clearly faster on its own prompt: raise --prompt-words"
    figures += f"; speed-up at most {timings.share_bound:.0%} of the control's"
    # A leak on some requests only, as from one replica of several, hardly moves the middle of a distribution.
    like_a_hit = (median(own) + median(never)) / 2
    if sum(time < like_a_hit for time in other) > 2 * sum(time < like_a_hit for time in never):
        return Verdict.INCONCLUSIVE, f"{figures}, but some probes were as quick as hits: raise --trials"
    if timings.share_bound >= MAX_SHARE:
        return Verdict.INCONCLUSIVE, f"{figures}, which is too loose: raise --trials or --prompt-words"
    return Verdict.ISOLATED, figures


def _p_faster(sample: Sequence[float], reference: Sequence[float]) -> float:
    """One-sided two-sample Kolmogorov-Smirnov: the sample's distribution function lies above the reference's."""
    return float(stats.ks_2samp(sample, reference, alternative="greater").pvalue)


def _shift_bounds(sample: Sequence[float], reference: Sequence[float]) -> tuple[float, float]:
    """Lower and upper Hodges-Lehmann bounds on how much faster the sample is. They assume no distribution."""
    gains = sorted(slow - fast for slow in reference for fast in sample)
    deviation = math.sqrt(len(gains) * (len(sample) + len(reference) + 1) / 12)
    rank = max(int(len(gains) / 2 - stats.norm.ppf(_BOUND_CONFIDENCE) * deviation) - 1, 0)
    return gains[rank], gains[-1 - rank]
