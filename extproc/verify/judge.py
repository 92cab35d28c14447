"""From measurements to verdicts. docs/verify.md gives the method."""

import math
from collections.abc import Sequence
from statistics import median, quantiles

from scipy import stats

from extproc.verify.results import Counts, Timings, Verdict

ALPHA = 1e-5
"""The chance that a whole audit's timings call a sound system leaky."""
MAX_SHARE = 0.25
"""To be isolated, the other tenant's speed-up must be shown to be under this share of the control's."""
_BOUND_CONFIDENCE = 0.999
_SLACK_TOKENS = 16  # two random prompts can share their first tokens, and those can complete a block
_CLEARLY_FASTER = 0.8


def by_counts(counts: Counts) -> Verdict:
    if counts.other > counts.never + _SLACK_TOKENS:
        return Verdict.LEAK
    if counts.own <= counts.never + 2 * _SLACK_TOKENS:  # the control missed, so a leak could not have shown
        return Verdict.INCONCLUSIVE
    return Verdict.ISOLATED


def shows_hits(timings: Timings) -> bool:
    """Whether the clock tells a hit from a miss, by the medians alone."""
    return median(timings.own) < _CLEARLY_FASTER * median(_cold(timings))


def lead_of_misses(timings: Timings, share: float) -> int:
    """The prober's requests that look like misses, less those that look like hits.

    A request looks like a hit if it saves `share` of the time that the owner's own hit saves.
    """
    never = median(timings.never)  # the prober's own miss: the owner, or its replica, may just be faster
    gain = median(_cold(timings)) - median(timings.own)
    like_a_hit = never - share * gain if shows_hits(timings) else _CLEARLY_FASTER * never
    return sum(-1 if time < like_a_hit else 1 for time in timings.other)


def shows_no_cache(timings: Timings) -> bool:
    """Whether the owner gains so little that more trials would be wasted. It needs the statistics of `by_timing`."""
    return (timings.p_control or 0) > 0.05 and not shows_hits(timings)


def by_timing(timings: Timings, tests: int) -> tuple[Verdict, str]:
    """The verdict and its reason. It fills in the statistics. `tests` is how often the audit may ask (Bonferroni)."""
    own, other, never, cold = timings.own, timings.other, timings.never, _cold(timings)
    timings.alpha = ALPHA / tests
    # A leak on some requests only, as from one replica of several, hardly moves the middle of a distribution.
    outlying = min((median(own) + median(never)) / 2, _far_below(never))
    quick, by_chance = (sum(time < outlying for time in arm) for arm in (other, never))
    timings.p_leak = min(1.0, 2 * min(_p_faster(other, never), _p_more_often(other, never, median(own))))
    timings.p_control = _p_faster(own, cold)
    control_gain = _shift_bounds(own, cold)[0]
    timings.share_bound = max(_shift_bounds(other, never)[1], 0) / control_gain if control_gain > 0 else None

    if timings.p_leak < timings.alpha:
        return Verdict.LEAK, f"Chance does not explain that gain (p = {timings.p_leak:.0e})."
    if timings.p_control >= ALPHA or timings.share_bound is None:
        return Verdict.INCONCLUSIVE, "The repeat was not clearly faster, so a leak could hide. Raise --prompt-words."
    bound = f"Any gain from the other's cache is at most {timings.share_bound:.0%} of the gain from one's own."
    if quick > 2 * by_chance:
        return Verdict.INCONCLUSIVE, f"{bound} But some probes were as quick as cache hits. Raise --trials."
    if timings.share_bound >= MAX_SHARE:
        return Verdict.INCONCLUSIVE, f"{bound} That bound is too loose. Raise --trials or --prompt-words."
    return Verdict.ISOLATED, bound


def _cold(timings: Timings) -> list[float]:
    """The times of requests that must have missed: the unsent prompts or the first sends, whichever are faster."""
    return min(timings.never, timings.first or timings.never, key=median)


def _far_below(times: Sequence[float]) -> float:
    """The time that is four deviations under the median, on a log scale."""
    middle = median(times)
    if middle <= 0:
        return 0
    one_deviation_under = max(quantiles(times, n=6)[0], 0)  # stalls only add time, so the lower half gives the spread
    return middle * (one_deviation_under / middle) ** 4


def _p_faster(sample: Sequence[float], reference: Sequence[float]) -> float:
    """One-sided two-sample Kolmogorov-Smirnov: the sample's distribution function lies above the reference's."""
    return float(stats.ks_2samp(sample, reference, alternative="greater").pvalue)


def _p_more_often(sample: Sequence[float], reference: Sequence[float], hit: float) -> float:
    """A sign test on the times that are nearer to a hit than to the middle. Without a leak, both arms have as many."""
    limit = (hit + median([*sample, *reference])) / 2
    quick, by_chance = (sum(time < limit for time in arm) for arm in (sample, reference))
    return float(stats.binom.sf(quick - 1, quick + by_chance, 0.5))


def _shift_bounds(sample: Sequence[float], reference: Sequence[float]) -> tuple[float, float]:
    """Lower and upper Hodges-Lehmann bounds on how much faster the sample is. They assume no distribution."""
    gains = sorted(slow - fast for slow in reference for fast in sample)
    deviation = math.sqrt(len(gains) * (len(sample) + len(reference) + 1) / 12)
    rank = max(int(len(gains) / 2 - stats.norm.ppf(_BOUND_CONFIDENCE) * deviation) - 1, 0)
    return gains[rank], gains[-1 - rank]
