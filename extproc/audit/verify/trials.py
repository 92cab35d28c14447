"""The experiments on the cache. Each has three arms: A's own prompt, that prompt from another, and one never sent."""

from dataclasses import dataclass

from extproc.audit.verify import judge
from extproc.audit.verify.apis import Case
from extproc.audit.verify.prompts import Prompts, shuffler
from extproc.audit.verify.results import Check, Counts, Timings, Verdict
from extproc.audit.verify.target import Caller, Sample, Target

LOOKS = (1, 2, 4)
"""The timings are judged after these multiples of --trials, until they decide."""


@dataclass(frozen=True)
class Trials:
    target: Target
    a: Caller
    b: Caller
    prompts: Prompts
    repeats: int

    def plant(self, case: Case, prompt: str) -> list[Sample]:
        """A sends the prompt often enough to reach each replica."""
        return [self.target.ask(self.a, case, prompt) for _ in range(self.repeats)]

    def warm(self, case: Case) -> None:
        """Gives B its own hit on the chat template's opening, on each replica, so that it can't pass for a leak."""
        for _ in range(self.repeats):
            self.target.ask(self.b, case, "Hello")

    @property
    def requests_to_count(self) -> int:
        return self.repeats + 3

    def count(self, case: Case) -> Check | None:
        """None where the replies have no counts."""
        prompt = self.prompts.fresh()
        self.plant(case, prompt)
        # Before the probe: in a round robin, a hit here shows that the prompt has been all the way round.
        own = self.target.ask(self.a, case, prompt)
        return None if own.cached is None else self.probe(case, case.name, own.cached, prompt)

    def probe(self, case: Case, name: str, own: int, prompt: str) -> Check | None:
        other = self.target.ask(self.b, case, prompt).cached
        never = self.target.ask(self.b, case, self.prompts.sibling(prompt)).cached
        if other is None or never is None:
            return None
        counts = Counts(own, other, never)
        return Check(name, *judge.by_counts(counts), counts=counts)

    def requests_to_time(self, trials: int) -> int:
        return trials * (self.repeats + 3)

    def time(self, case: Case, trials: int, cases: int) -> Check:
        timings = Timings()
        for look in LOOKS:
            while len(timings.own) < look * trials:
                prompt = self.prompts.fresh()
                timings.first.append(self.plant(case, prompt)[0].milliseconds)
                self.race(case, timings, own=prompt, other=prompt)
            verdict, detail = judge.by_timing(timings, cases * len(LOOKS))
            no_sign_of_a_cache = (timings.p_control or 0) > 0.05
            if verdict is not Verdict.INCONCLUSIVE or no_sign_of_a_cache:
                break
        return Check(f"{case.name}, timed", verdict, detail, timings=timings)

    def race(self, case: Case, timings: Timings, own: str, other: str) -> None:
        """One sample for each arm, in random order, so that drift and load favour none."""
        arms = [
            (timings.own, self.a, own),
            (timings.other, self.b, other),
            (timings.never, self.b, self.prompts.fresh()),
        ]
        shuffler.shuffle(arms)
        for times, caller, prompt in arms:
            times.append(self.target.ask(caller, case, prompt).milliseconds)
