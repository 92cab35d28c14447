"""Turns a probe into a row, with as few trials as will decide it.

One trial gives the counts, and they decide where they show a leak. Counts can also hide one, so a *quick probe* of the
clock follows: a few trials, which would show a request that is as quick as a hit. If that leaves doubt, the row is
timed in full, with statistics.
"""

from dataclasses import dataclass, field, replace

from extproc.verify import judge
from extproc.verify.results import Check, Verdict, worst
from extproc.verify.shortcuts import Shortcuts
from extproc.verify.trials import Probe, Trial, Trials, counted_leak, timings_of

LEAD = 3
"""A quick probe is content once this many more probes have looked like misses than like hits."""
_MOST_QUICK_TRIALS = 9
_MOST_BAD_TIMINGS = 4  # by then the audit can't end as isolated, and each takes minutes
_NO_CACHE = "Not even the repeat gained, so there was no cache here to test."


@dataclass
class SequentialTest:
    trials: Trials
    shortcuts: Shortcuts
    always_time: bool = False
    lead_with_counts: int = LEAD
    """The lead that a row with counts needs. It is less where several APIs put the same question to one cache."""
    clean: dict[Probe, list[Trial]] = field(default_factory=dict)
    """The trials of each probe that showed nothing, to be timed together."""
    _bad_timings: int = 0

    def both_ways(self, name: str, probe: Probe) -> Check:
        if (forward := self.one_way(name, probe)).verdict is Verdict.LEAK:
            return forward
        backward = self.one_way(name, probe.reversed())
        if forward.verdict is backward.verdict:
            return replace(forward, detail=f"{forward.detail} The same held with the tenants swapped.")
        return worst([forward, backward])

    def one_way(self, name: str, probe: Probe) -> Check:
        done, counted = [self.trials.run(probe)], None
        if counts := done[0].counts:
            check = probe.counted(name, counts)
            if check.verdict is Verdict.ISOLATED:
                counted = check
            elif check.verdict is Verdict.LEAK or not probe.may_lack_cache:
                return check

        quick = None if self.always_time else self._quick_probe(probe, done, bool(counted))
        if leak := counted_leak(done):
            return probe.counted(name, leak)
        if quick is Verdict.NOT_TESTED:
            return probe.timed(name, quick, _NO_CACHE, timings_of(done))
        if quick is Verdict.ISOLATED:
            self.clean[probe] = done
            return counted or probe.timed(name, quick, "", timings_of(done))
        if self.shortcuts.leave_out_timing():
            reason = "That may be a leak too. It was not timed further, since this replica had already shown one."
            return probe.timed(name, Verdict.INCONCLUSIVE, reason, timings_of(done))
        if self._bad_timings >= _MOST_BAD_TIMINGS and not self.always_time:
            reason = "That leaves doubt. It was not timed further, since other rows had already failed."
            return probe.timed(name, Verdict.INCONCLUSIVE, reason, timings_of(done))

        timed = self.trials.time(name, [probe])  # on new trials, since those so far were picked for their doubt
        if is_blind(timed) and counted:
            self.clean[probe] = done
            return counted
        if is_blind(timed) and probe.may_lack_cache:
            return probe.timed(name, Verdict.NOT_TESTED, _NO_CACHE, timed.timings or timings_of(done))
        if timed.verdict is Verdict.ISOLATED:
            self.clean[probe] = done
        else:
            self._bad_timings += 1
        return replace(timed, counts=timed.counts or counts)

    def _quick_probe(self, probe: Probe, done: list[Trial], has_counts: bool) -> Verdict | None:
        """Runs a few more trials, and adds them to `done`. It gives their verdict, or None if they leave doubt."""
        while True:
            timings = timings_of(done)
            lead = judge.lead_of_misses(timings, 0.5 if has_counts else judge.MAX_SHARE)
            if lead >= (self.lead_with_counts if has_counts else LEAD):
                if has_counts or judge.shows_hits(timings):
                    return Verdict.ISOLATED
                if probe.may_lack_cache and len(done) > LEAD:
                    return Verdict.NOT_TESTED
            if lead <= -LEAD or len(done) == _MOST_QUICK_TRIALS:
                return None
            done.append(self.trials.run(probe))


def is_blind(timed: Check) -> bool:
    """Whether a full timing ended because the clock can't tell a hit from a miss."""
    return timed.verdict is Verdict.INCONCLUSIVE and timed.timings is not None and judge.shows_no_cache(timed.timings)
