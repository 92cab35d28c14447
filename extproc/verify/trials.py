"""The experiment. It has three arms: the owner's own prompt, that prompt from another tenant, and one never sent."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from extproc.verify import judge
from extproc.verify.apis import Case
from extproc.verify.fleet import Spot
from extproc.verify.prompts import shuffler
from extproc.verify.results import Counts, Timings, Verdict
from extproc.verify.target import Caller, Failure, Sample, Target, retrying

LOOKS = (1, 2, 3, 4, 6, 8, 12, 16)
"""The timings are judged after these multiples of --trials, until they decide."""
_TESTS = 20 * len(LOOKS)  # an audit times about twenty things in full at most, for each replica
_TRIES_TO_MEET = 5


@dataclass(frozen=True)
class Probe:
    """One question: can `prober` hit what `owner` has sent?"""

    case: Case
    owner: Caller
    prober: Caller
    words: int
    spot: Spot = Spot()  # noqa: RUF009 (frozen)
    planted_on: Spot | None = None
    """Another replica, for a cache that replicas share."""

    @property
    def direction(self) -> str:
        return f"{self.prober.name} on {self.owner.name}'s"

    def reversed(self) -> "Probe":
        return replace(self, owner=self.prober, prober=self.owner)


@dataclass(frozen=True)
class Trial:
    first: Sample
    own: Sample
    other: Sample
    never: Sample

    @property
    def counts(self) -> Counts | None:
        """None also for zeros alone, which is how some servers say "unknown"."""
        own, other, never = self.own.cached, self.other.cached, self.never.cached
        return None if own is None or other is None or never is None or own == other == 0 else Counts(own, other, never)


def counted_leak(trials: Iterable[Trial]) -> Counts | None:
    """One is enough: where we can't steer, a leaking replica shows in some trials only."""
    counted = (each.counts for each in trials)
    return next((counts for counts in counted if counts and judge.by_counts(counts)[0] is Verdict.LEAK), None)


def timings_of(trials: Iterable[Trial]) -> Timings:
    arms = zip(*((each.own, each.other, each.never, each.first) for each in trials), strict=True)
    own, other, never, first = ([sample.milliseconds for sample in arm] for arm in arms)
    return Timings(own, other, never, first)


@dataclass(frozen=True)
class Trials:
    target: Target
    repeats: int
    trials: int
    announce: Callable[[int, str], None]
    replicas: int = 1

    def requests(self, spot: Spot) -> int:
        return 3 + (1 if spot.replica else self.repeats)

    def warm(self, probe: Probe) -> None:
        """Under each salt and on each replica, or a tenant's own hit on the chat template would pass for a leak."""
        self.announce(2 * (times := self.requests(probe.spot) - 3), "")
        for caller in [probe.owner] * times + [probe.prober] * times:
            self.target.greet(caller, probe.case, probe.spot.key)

    def run(self, probe: Probe) -> Trial:
        """A trial that fails is begun anew. To repeat one request would let the prober hit its own first try."""
        home = probe.planted_on or probe.spot
        for _ in range(_TRIES_TO_MEET):
            trial = retrying(lambda: self._once(probe))
            on_the_spot = {each.replica for each in (trial.own, trial.other, trial.never)} == {probe.spot.replica}
            if probe.spot.replica is None or (on_the_spot and trial.first.replica == home.replica):
                return trial
        raise Failure(f"the two tenants could not be kept on {probe.spot.replica}: it may be busy, or gone")

    def _once(self, probe: Probe) -> Trial:
        api, home = probe.case.api, probe.planted_on or probe.spot

        def ask(caller: Caller, subject: str, spot: Spot = probe.spot) -> Sample:
            return self.target.ask(caller, probe.case, subject, spot.key)

        subject = api.fresh(probe.words)
        # Where we can't steer, the owner sends it often enough to reach each replica of a round robin.
        first, *_ = [ask(probe.owner, subject, home) for _ in range(self.requests(home) - 3)]
        arms = [("other", probe.prober, subject), ("never", probe.prober, api.sibling(subject, probe.words))]
        shuffler.shuffle(arms)  # so that drift and load favour neither
        # Across replicas the control comes last, or it would bring the prompt along. Unsteered it comes first: in a
        # round robin, a hit there shows that the prompt has been all the way round.
        arms.insert(
            2 if probe.planted_on else shuffler.randrange(3) if home.replica else 0, ("own", probe.owner, subject)
        )
        trial = Trial(first, **{name: ask(caller, text) for name, caller, text in arms})
        if counted_leak([trial]):
            # The later of two siblings may hit the earlier one's opening, which can complete a large block.
            later = ask(probe.prober, api.sibling(subject, probe.words)).cached or 0
            return replace(trial, never=replace(trial.never, cached=max(later, trial.never.cached or 0)))
        return trial

    def time(self, probes: Sequence[Probe], done: Sequence[Trial] = ()) -> tuple[Verdict, str, Timings]:
        """Takes the probes in turn until the statistics decide, so that trials go where the doubt is."""
        trials, turns = list(done), cycle(probes)
        for look in LOOKS:
            if (more := look * self.trials - len(trials)) > 0:
                self.announce(more * self.requests(probes[0].spot), "")
                trials += [self.run(next(turns)) for _ in range(more)]
            verdict, detail = judge.by_timing(timings := timings_of(trials), _TESTS * self.replicas)
            if counts := counted_leak(trials):
                verdict, detail = judge.by_counts(counts)
            if verdict is not Verdict.INCONCLUSIVE or judge.shows_no_cache(timings):
                break
        return verdict, detail, timings
