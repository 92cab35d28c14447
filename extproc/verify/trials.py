"""The experiment. It has three arms: the owner's own prompt, that prompt from another tenant, and one never sent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from statistics import median

from extproc.verify import judge
from extproc.verify.apis import Case
from extproc.verify.caller import Caller
from extproc.verify.fleet import UNSTEERED, Replica
from extproc.verify.optional_apis import OPTIONAL_APIS
from extproc.verify.prompts import shuffler
from extproc.verify.results import Check, Counts, Timings, Verdict
from extproc.verify.target import Failure, Sample, Target, retrying

LOOKS = (1, 2, 3, 4, 6, 8, 12, 16)
"""The timings are judged after these multiples of --trials, until they decide."""
ARMS = 3
_TESTS = 20 * len(LOOKS)  # an audit times about twenty things in full at most, for each replica
_TRIES_TO_MEET = 5
_MOST_SPARES = 3  # an older one may have left a busy cache


@dataclass(frozen=True)
class Probe:
    """One question: can `prober` hit what `owner` has sent? Its rows answer in sentences, for a reviewer."""

    case: Case
    owner: Caller
    prober: Caller
    words: int
    replica: Replica = UNSTEERED
    planted_on: Replica | None = None
    """The replica that gets the owner's first send, if that is another one. This tests a cache that replicas share."""
    unsent_words: int | None = None
    """The length of the prompt that nobody sent, if that is shorter. It then serves the counts, and not the clock."""
    known_tokens: int = 0
    """The length of a start that the prober has sent itself. To hit that is no leak."""

    @property
    def may_lack_cache(self) -> bool:
        """Whether a sound deployment may be without this cache. If it is, the row counts as not tested."""
        return self.case.api in OPTIONAL_APIS or self.planted_on is not None

    def reversed(self) -> "Probe":
        return replace(self, owner=self.prober, prober=self.owner)

    def counted(self, name: str, counts: Counts) -> Check:
        owner, verdict = self.owner.name, judge.by_counts(counts)
        detail = (
            f"{self.prober.name} got {counts.other} tokens from the cache for {self.case.api.noun} that {owner} had "
            f"sent, and {counts.never} for a new one. {owner}'s own repeat got {counts.own}."
        )
        if verdict is Verdict.INCONCLUSIVE:
            detail += " So the cache did not work even for its owner, and a leak could not have shown."
        return Check(name, verdict, detail, counts=counts, replica=self.replica.name)

    def timed(self, name: str, verdict: Verdict, reason: str, timings: Timings) -> Check:
        owner, (own, other, never) = self.owner.name, map(median, (timings.own, timings.other, timings.never))
        detail = (
            f"{self.prober.name} waited {other:.0f} ms for {self.case.api.noun} that {owner} had sent, and {never:.0f} "
            f"ms for a new one. {owner}'s own repeat took {own:.0f} ms (medians of {len(timings.own)} trials). {reason}"
        )
        return Check(name, verdict, detail.strip(), timings=timings, replica=self.replica.name)


@dataclass(frozen=True)
class Trial:
    subject: str
    first: Sample
    own: Sample
    other: Sample
    never: Sample
    first_here: Sample | None = None
    """The owner's first send of another prompt on the probed replica, if `first` went to a different replica."""

    @property
    def counts(self) -> Counts | None:
        """The cached tokens of each arm, if the replies give them."""
        own, other, never = self.own.cached, self.other.cached, self.never.cached
        if own is None or other is None or never is None:
            return None
        if own == other == 0:  # this is how some servers say "unknown"
            return None
        return Counts(own, other, never)


def counted_leak(trials: Iterable[Trial]) -> Counts | None:
    """The first counts that show a leak. One trial is enough, since a leaking replica may get only some of them."""
    counted = (trial.counts for trial in trials)
    return next((counts for counts in counted if counts and judge.by_counts(counts) is Verdict.LEAK), None)


def timings_of(trials: Iterable[Trial]) -> Timings:
    timings = Timings()
    for trial in trials:
        timings.own.append(trial.own.milliseconds)
        timings.other.append(trial.other.milliseconds)
        timings.never.append(trial.never.milliseconds)
        timings.first.append((trial.first_here or trial.first).milliseconds)
    return timings


@dataclass
class Trials:
    """Runs trials. Each thread has its own."""

    target: Target
    repeats: int
    trials: int
    replicas: int = 1
    _spares: list[tuple[Probe, str, Sample]] = field(default_factory=list)
    """This row's unsent prompts. Their prober has now sent them, so each can open a trial in the other direction."""

    def sends(self, replica: Replica) -> int:
        """How often the owner sends a prompt. If we can't choose the replica, it must reach each of a round robin."""
        return self.repeats if replica is UNSTEERED else 1

    def warm(self, probe: Probe) -> tuple[Sample, Sample]:
        """Has both tenants greet each replica, so that a tenant's own hit on the chat template passes for no leak."""
        owner, prober = (
            [self.target.greet(caller, probe.case, probe.replica.key) for _ in range(self.sends(probe.replica))]
            for caller in (probe.owner, probe.prober)
        )
        return owner[0], prober[0]

    def run(self, probe: Probe) -> Trial:
        """Runs one trial. One that fails is begun anew, since a repeated request would hit its own first try."""
        home = probe.planted_on or probe.replica
        for _ in range(_TRIES_TO_MEET):
            trial = retrying(lambda: self._once(probe))
            arms = (trial.own, trial.other, trial.never, trial.first_here)
            have_met = {arm.replica for arm in arms if arm} == {probe.replica.name}
            if probe.replica is UNSTEERED or (have_met and trial.first.replica == home.name):
                return trial
        raise Failure(f"The two tenants could not be kept on {probe.replica.name}. It may be busy, or gone.")

    def _once(self, probe: Probe) -> Trial:
        def ask(caller: Caller, subject: str) -> Sample:
            return self.target.ask(caller, probe.case, subject, probe.replica.key)

        def sibling() -> str:
            return probe.case.api.sibling(subject, probe.unsent_words or probe.words)

        subject, first = self._plant(probe)
        unsent = sibling()
        arms = [("other", probe.prober, subject), ("never", probe.prober, unsent)]
        shuffler.shuffle(arms)  # so that drift and load favour neither
        arms.insert(_place_of_control(probe), ("own", probe.owner, subject))
        if probe.planted_on:  # with a miss on each side of the control, a replica that speeds up can't pass for a hit
            arms.append(("first_here", probe.owner, probe.case.api.fresh(probe.words)))
        trial = Trial(subject, first, **{name: ask(caller, text) for name, caller, text in arms})
        if probe.replica is not UNSTEERED and not probe.planted_on and not probe.unsent_words:
            self._spares.append((probe.reversed(), unsent, trial.never))
        if counted_leak([trial]):
            # The later of two siblings may hit the earlier one's opening, which can complete a large block.
            rightly_cached = max(ask(probe.prober, sibling()).cached or 0, trial.never.cached or 0, probe.known_tokens)
            return replace(trial, never=replace(trial.never, cached=rightly_cached))
        return trial

    def _plant(self, probe: Probe) -> tuple[str, Sample]:
        """A prompt that only the owner has sent, and its first reply."""
        self._spares = [spare for spare in self._spares[-_MOST_SPARES:] if spare[0] in (probe, probe.reversed())]
        for number, (meant_for, subject, first) in enumerate(self._spares):
            if meant_for == probe:
                del self._spares[number]
                return subject, first
        subject, home = probe.case.api.fresh(probe.words), probe.planted_on or probe.replica
        samples = [self.target.ask(probe.owner, probe.case, subject, home.key) for _ in range(self.sends(home))]
        return subject, samples[0]

    def time(self, name: str, probes: Sequence[Probe], done: Sequence[Trial] = ()) -> Check:
        """Takes the probes in turn until the statistics decide, so that trials go where the doubt is."""
        trials, turns = list(done), cycle(probes)
        for look in LOOKS:
            trials += [self.run(next(turns)) for _ in range(look * self.trials - len(trials))]
            if counts := counted_leak(trials):
                return probes[0].counted(name, counts)
            verdict, reason = judge.by_timing(timings := timings_of(trials), _TESTS * self.replicas)
            if verdict is not Verdict.INCONCLUSIVE or judge.shows_no_cache(timings):
                break
        return probes[0].timed(name, verdict, reason, timings)


def _place_of_control(probe: Probe) -> int:
    if probe.planted_on:  # after the prober's, or it would bring the prompt to this replica
        return ARMS - 1
    if probe.replica is UNSTEERED:  # first: in a round robin, a hit there shows that the prompt has been all round
        return 0
    return shuffler.randrange(ARMS)
