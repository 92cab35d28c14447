"""Turns probes into rows. Counts decide where there are some, but the clock is always looked at too."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from extproc.verify import judge
from extproc.verify.results import Check, Verdict
from extproc.verify.trials import Probe, Trial, Trials, counted_leak, timings_of

LEAD = 3
"""A glance is content once this many more probes have looked like misses than like hits."""
_MOST_GLANCES = 9
_MOST_BAD_TIMINGS = 4  # on one replica; by then the audit can't end as isolated, and each takes minutes
_WORST_FIRST = (Verdict.LEAK, Verdict.INCONCLUSIVE, Verdict.NOT_TESTED, Verdict.ISOLATED)


@dataclass
class Inquiry:
    trials: Trials
    always_time: bool = False
    lead_with_counts: int = LEAD
    """Less where several APIs put the same question to one cache."""
    clean: dict[Probe, list[Trial]] = field(default_factory=dict)
    """The trials of each probe that showed nothing, to be timed together."""
    _bad_timings: dict[str | None, int] = field(default_factory=lambda: defaultdict(int))

    def both_ways(self, name: str, probe: Probe, may_lack_cache: bool = False) -> Check:
        checks = [self.one_way(name, probe, may_lack_cache)]
        if checks[0].verdict is not Verdict.LEAK:
            checks.append(self.one_way(name, probe.reversed(), may_lack_cache))
        worst = min(checks, key=lambda check: _WORST_FIRST.index(check.verdict))
        if {check.verdict for check in checks} == {Verdict.ISOLATED}:
            return replace(worst, detail=f"both ways; {worst.detail}")
        return replace(worst, detail=f"{(probe if worst is checks[0] else probe.reversed()).direction}: {worst.detail}")

    def one_way(self, name: str, probe: Probe, may_lack_cache: bool = False) -> Check:
        """`may_lack_cache` is for caches that a sound deployment need not have. Without one, nothing was tested."""
        done, replica = [self.trials.run(probe)], probe.spot.replica
        counted = None
        if counts := done[0].counts:
            counted = Check(name, *judge.by_counts(counts), counts=counts, replica=replica)
            if counted.verdict is Verdict.LEAK or (counted.verdict is Verdict.INCONCLUSIVE and not may_lack_cache):
                return counted
            counted = counted if counted.verdict is Verdict.ISOLATED else None

        glance = None if self.always_time else self._glance(probe, done, bool(counted), may_lack_cache)
        if leak := counted_leak(done):
            return Check(name, *judge.by_counts(leak), counts=leak, replica=replica)
        if glance:
            timings = timings_of(done)
            if glance is Verdict.NOT_TESTED:
                detail = f"no cache showed, even to the owner; {judge.medians(timings)}"
                return Check(name, glance, detail, timings=timings, replica=replica)
            self.clean[probe] = done
            detail = f"{len(done)} probes looked like misses; {judge.medians(timings)}"
            return counted or Check(f"{name}, timed", glance, detail, timings=timings, replica=replica)

        if self._bad_timings[replica] >= _MOST_BAD_TIMINGS:
            detail = f"{judge.medians(timings_of(done))}. That is in doubt, and was not timed further"
            return Check(f"{name}, timed", Verdict.INCONCLUSIVE, detail, timings=timings_of(done), replica=replica)
        timed = self.time(name, [probe])  # on new trials, since those so far were picked for their doubt
        if timed.verdict is Verdict.INCONCLUSIVE and timed.timings and judge.shows_no_cache(timed.timings):
            if counted:
                self.clean[probe] = done
                return counted
            if may_lack_cache:
                return replace(
                    timed, name=name, verdict=Verdict.NOT_TESTED, detail="no cache showed, even to the owner"
                )
        if timed.verdict is Verdict.ISOLATED:
            self.clean[probe] = done
        else:
            self._bad_timings[replica] += 1
        return replace(timed, counts=counts)

    def time(self, name: str, probes: Sequence[Probe]) -> Check:
        verdict, detail, timings = self.trials.time(
            probes, [each for probe in probes for each in self.clean.get(probe, ())]
        )
        return Check(f"{name}, timed", verdict, detail, timings=timings, replica=probes[0].spot.replica)

    def _glance(self, probe: Probe, done: list[Trial], counted: bool, may_lack_cache: bool) -> Verdict | None:
        """A few trials, added to `done`, which would show a probe that is as quick as a hit. None leaves doubt."""
        while True:
            timings = timings_of(done)
            lead = judge.lead_of_misses(timings, 0.5 if counted else judge.MAX_SHARE)
            if lead >= (self.lead_with_counts if counted and not may_lack_cache else LEAD):
                if counted or judge.shows_hits(timings):
                    return Verdict.ISOLATED
                if may_lack_cache and len(done) > LEAD:
                    return Verdict.NOT_TESTED
            if lead <= -LEAD or len(done) == _MOST_GLANCES:
                return None
            self.trials.announce(self.trials.requests(probe.spot), "")
            done.append(self.trials.run(probe))
