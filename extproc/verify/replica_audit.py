"""The rows for one model on one replica.

Every endpoint, every mode and each direction is tested, but not every combination of them: where rows put the same
question to one cache and each takes several trials, they take turns with the direction.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from threading import Event

from extproc.verify import long_prompt, public, stored
from extproc.verify.apis import CARRIERS, Case, Mode
from extproc.verify.fleet import Replica
from extproc.verify.optional_apis import GRAMMAR_REMEDY, GRAMMARS, IMAGE_APIS
from extproc.verify.options import Options
from extproc.verify.results import Check, Verdict
from extproc.verify.sequential_test import LEAD, SequentialTest, is_blind
from extproc.verify.shortcuts import Shortcuts
from extproc.verify.survey import Model
from extproc.verify.target import Failure
from extproc.verify.trials import ARMS, Probe, Trials

# Some connectors store only large chunks, and a fast engine's clock needs more than a short prompt.
_MEDIUM_WORDS = 1200
_Plan = list[tuple[Probe, bool]]
"""Each probe, and whether it goes both ways."""


class ReplicaAudit:
    def __init__(self, trials: Trials, options: Options, model: Model, replica: Replica, leak_anywhere: Event) -> None:
        self.trials, self.options, self.model, self.replica = trials, options, model, replica
        self.rows: list[Check] = []
        self.probed_paths: set[str] = set()
        """The endpoints on which the prompt cache was probed."""
        self.shortcuts = Shortcuts(allowed=not options.timing, leak_anywhere=leak_anywhere)
        self.long_words = 0
        """The longest prompt that was tested."""
        self.trusts_counts = False
        self._accepted_words = 0
        self._leaks_prompts = False
        lead_for_each_api = math.ceil(LEAD / max(len(model.generation), 1))
        self._text_test = SequentialTest(trials, self.shortcuts, options.timing, lead_for_each_api)
        self._test = SequentialTest(trials, self.shortcuts, options.timing)

    def run(self) -> None:
        for case in self.model.cases:
            if case.api.count:
                with self._attempt(case.api.name):
                    self.trials.warm(self.probe(case))
        for probe, both_ways in self._text_plan():
            self._row(self._text_test, probe, both_ways)
        optional = self._optional_plan()
        for probe, both_ways in optional:
            if probe.case == self.model.text_case:  # as on an embedding model: a short prompt before the long one
                self._row(self._test, probe, both_ways)
        self._long_prompt()
        self._leaks_prompts = any(row.verdict is Verdict.LEAK for row in self.rows)
        self._time_together()
        for probe, both_ways in optional:
            if probe.case != self.model.text_case:
                self._row(self._test, probe, both_ways)
        self._public_prompts()
        if self._serves_responses:
            with self._attempt(stored.NAME):
                self._add(
                    stored.check(self.trials.target, self.model.name, self.options.a, self.options.b, self.replica)
                )

    def expected_requests(self, has_neighbour: bool) -> int:
        """How many requests this replica's rows take if none of them is in doubt."""
        options, sends = self.options, self.trials.sends(self.replica)
        quick_trials = options.trials if options.timing else LEAD
        with_counts = self._text_test.lead_with_counts if self.model.has_counts and not options.timing else quick_trials
        trials = 0
        for probe, both_ways in self._text_plan():
            trials += (1 + both_ways) * (quick_trials if probe.case.mode is Mode.BARE_STREAM else with_counts)
        trials = max(trials, 2 * options.trials) if trials else 0
        trials += quick_trials * sum(1 + both_ways for _, both_ways in self._optional_plan())
        trials += quick_trials * (2 * len(options.public_prompts) + has_neighbour)
        trials += long_prompt.TRIALS if self.model.text_case else 0
        greetings = 2 * sends * len(self.model.generation)
        first_sends_here = quick_trials * has_neighbour
        return trials * (sends + ARMS) + first_sends_here + greetings + stored.REQUESTS * self._serves_responses

    def probe_from(self, neighbour: Replica, swapped: bool) -> None:
        """Looks for a cache that this replica shares with another."""
        name = "a cache that replicas share"
        if self._leaks_prompts:  # the owner's repeat would hit the other's probe, and pass for a shared cache
            self._add(
                Check(name, Verdict.NOT_TESTED, "This replica leaks by itself, so a hit here shows nothing more.")
            )
        elif case := self.model.text_case:
            probe = replace(self.probe(case), words=self._medium_words, planted_on=neighbour)
            with self._attempt(name):
                row = self._test.one_way(name, probe.reversed() if swapped else probe)
                self._add(
                    replace(row, detail=f"The first send went to another replica, {neighbour.name}. {row.detail}")
                )

    def probe_colleague(self) -> None:
        if not (colleague := self.options.colleague):
            return
        with self._attempt(name := "a colleague of A"):
            self.trials.warm(probe := replace(self.probe(self.model.cases[0]), prober=colleague))
            row = self._test.both_ways(name, probe)
            is_narrow = self.trials.target.scopes.get(self.options.a, set()) & {"user", "session", "request"}
            if row.verdict is Verdict.LEAK and not (self.options.colleague_apart or is_narrow):
                row = replace(row, verdict=Verdict.SHARED, detail=f"{row.detail} Their scope lets them share.")
            self._add(row)

    def probe(self, case: Case) -> Probe:
        return Probe(case, self.options.a, self.options.b, self.options.prompt_words, self.replica)

    @property
    def _serves_responses(self) -> bool:
        return any(case.api.name == "responses" for case in self.model.generation)

    @property
    def _medium_words(self) -> int:
        short = self.options.prompt_words
        return max(min(max(_MEDIUM_WORDS, 3 * short), self._accepted_words), short)

    def _text_plan(self) -> _Plan:
        """Each generation API is probed in both modes, once with a client's own salt, and as a stream without usage."""
        served, modes = self.model.generation, (Mode.WHOLE, Mode.STREAM)
        cases = [replace(case, mode=mode) for case in served for mode in modes]
        carrying = [replace(case, carriers=tuple(CARRIERS)) for case in served]
        if len(carrying) == 1:  # the APIs take turns with the mode, so a single one needs both
            carrying *= 2
        for case, mode in zip(carrying, cycle(modes)):
            cases.append(replace(case, mode=mode))
        bare = [replace(case, mode=Mode.BARE_STREAM) for case in served if case.api.usage_is_optional]
        return [(self.probe(case), True) for case in cases] + self._in_turns(bare)

    def _optional_plan(self) -> _Plan:
        images = [case for case in self.model.optional if case.api in IMAGE_APIS]
        return self._in_turns(images) + [(self.probe(case), True) for case in self.model.optional if case not in images]

    def _in_turns(self, cases: Sequence[Case]) -> _Plan:
        """A probe for each case, in alternating directions. A single case goes both ways."""
        plan = []
        for number, case in enumerate(cases):
            probe = self.probe(case)
            plan.append((probe.reversed() if number % 2 else probe, len(cases) == 1))
        return plan

    def _row(self, test: SequentialTest, probe: Probe, both_ways: bool) -> None:
        case = probe.case
        try:
            row = test.both_ways(case.name, probe) if both_ways else test.one_way(case.name, probe)
        except Failure as failure:
            if failure.is_refusal and len(case.carriers) > 1:
                # To refuse one carrier is safe, but it would hide another that is honoured.
                for carrier in case.carriers:
                    self._row(test, replace(probe, case=replace(case, carriers=(carrier,))), both_ways)
                return
            if failure.is_refusal and (case.carriers or probe.may_lack_cache):
                row = Check(case.name, Verdict.NOT_TESTED, f"The deployment refuses such a request: {failure}")
            else:
                row = Check(case.name, Verdict.INCONCLUSIVE, str(failure))
        if case.api.name == GRAMMARS and row.verdict is Verdict.LEAK:
            verdict = Verdict.LEAK if self.options.strict else Verdict.SHARED
            row = replace(row, verdict=verdict, detail=f"{row.detail} {GRAMMAR_REMEDY}")
        was_measured = row.verdict is not Verdict.NOT_TESTED and (row.counts or row.timings)
        if was_measured and case.api.takes_text:
            self.probed_paths.add(case.api.path)
        self._add(row)

    def _long_prompt(self) -> None:
        case = self.model.text_case
        if case is None or self.shortcuts.leave_out_probe("the long prompt"):
            return
        with self._attempt(f"{case.api.name}, a long prompt"):
            row, self._accepted_words = long_prompt.check(self._test, self.probe(case))
            if row:
                self._add(row)
            if row is None or row.verdict in (Verdict.ISOLATED, Verdict.LEAK):
                self.long_words = self._accepted_words

    def _time_together(self) -> None:
        """Times the trials of all clean text rows together. A row's few show a full hit, and all bound a small gain."""
        clean = self._text_test.clean
        if not clean or self.shortcuts.leave_out_probe("the timing of all text rows together") or self._leaks_prompts:
            return
        for owner in (self.options.a, self.options.b):
            if not (probes := [probe for probe in clean if probe.owner is owner]):
                continue
            with self._attempt(name := f"all text rows timed together, with {owner.name} sending first"):
                row = self.trials.time(name, probes, [trial for probe in probes for trial in clean[probe]])
                if is_blind(row) and self._medium_words > self.options.prompt_words:
                    row = self.trials.time(name, [replace(probe, words=self._medium_words) for probe in probes])
                if is_blind(row):
                    row, self.trusts_counts = replace(row, verdict=Verdict.NOT_TESTED), True
                self._add(row)

    def _public_prompts(self) -> None:
        for number, entry in enumerate(self.options.public_prompts, 1):
            with self._attempt(name := f"public prompt {number}"):
                if case := public.case_for(entry, self.model.generation):
                    self._add(public.check(self._test, name, self.probe(case)))
                elif entry.tenants:
                    self._add(Check(name, Verdict.NOT_TESTED, "It is shared only within the tenants that it lists."))
                else:
                    self._add(Check(name, Verdict.NOT_TESTED, "No endpoint that was tested takes this kind of prompt."))

    def _add(self, row: Check) -> None:
        self.shortcuts.note(row)
        self.rows.append(replace(row, model=self.model.label, replica=self.replica.name))

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self._add(Check(name, Verdict.INCONCLUSIVE, str(failure)))
