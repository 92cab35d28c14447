"""The probe with the longest prompt that a model takes, for a system that loses the salt only on long ones.

Such a prompt is costly, so each tenant computes it only once. That is the first trial. Both tenants then have it in
their own caches, and further trials keep its start and change only its end, which makes them as cheap as short ones.
The owner's repeat in the first trial must hit: its count says how much of a later hit is only that start.
"""

from dataclasses import replace

from extproc.verify import judge
from extproc.verify.results import Check
from extproc.verify.sequential_test import LEAD, SequentialTest
from extproc.verify.target import Failure
from extproc.verify.trials import Probe, counted_leak, timings_of

MOST_WORDS = 16_000
TRIALS = 1 + 2 * LEAD


def check(test: SequentialTest, short: Probe) -> tuple[Check | None, int]:
    """The row, and the length that it covers. There is none if the model takes no more than the short prompt."""
    words = MOST_WORDS
    while words > short.words:
        try:
            return _at_length(test, short, words), words
        except Failure as failure:
            if not failure.is_refusal:
                raise
        words = words * 9 // 10
    return None, short.words


def _at_length(test: SequentialTest, short: Probe, words: int) -> Check:
    name, whole = f"{short.case.api.name}, a prompt of {words:,} words", replace(short, words=words)
    opening = test.trials.run(replace(whole, unsent_words=short.words))
    if counts := counted_leak([opening]):
        return whole.counted(name, counts)
    timings = replace(timings_of([opening]), never=[opening.first.milliseconds])
    has_control_hit = opening.own.cached > words // 2 if opening.own.cached else judge.shows_hits(timings)
    if not has_control_hit or judge.lead_of_misses(timings, judge.MAX_SHARE) < 0:
        return test.both_ways(name, whole)  # it proved nothing or looked like a hit, so it is worth the full price
    start = " ".join(opening.subject.split()[: -short.words]) + " "
    known_tokens = max((opening.own.cached or 0) - short.words, 0)
    row = test.both_ways(name, replace(short, case=replace(short.case, preamble=start), known_tokens=known_tokens))
    story = (
        f"{short.prober.name} gained nothing from {short.owner.name}'s first prompt of this length. "
        f"Further prompts differed from that one only in their last {short.words} words."
    )
    return replace(row, detail=f"{story} {row.detail}")
