"""The order of an audit, on one rule: a miss is evidence only if the probe could have hit."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from extproc.address import Address
from extproc.verify import exposure, judge, restart, stored
from extproc.verify.apis import APIS, CARRIERS, Api, Case, Mode
from extproc.verify.fleet import Spot, find_spots
from extproc.verify.inquiry import LEAD, Inquiry
from extproc.verify.others import GRAMMAR_REMEDY, GRAMMARS, OTHERS
from extproc.verify.results import Check, Result, Untested, Verdict, overall
from extproc.verify.target import Caller, Failure, GaveUp, Target, retrying
from extproc.verify.trials import Probe, Trials

_NOT_SERVED = (404, 405, 501)
_REFUSED = (400, 403, 413, 415, 422)
_LONG_WORDS = 1200  # some connectors store only large chunks
_MOST_MODELS = 5
_TRUE_COUNTS = "the cached-token counts are true, since the clock can't tell a hit from a miss"
_NEVER_TESTED = (
    Untested("audio, video and media by URL", "verify has no probe for them"),
    Untested("speculative decoding, and what tenants sense of each other's load", "verify has no probe for them"),
)


@dataclass(frozen=True)
class Options:
    a: Caller
    b: Caller
    colleague: Caller | None = None
    colleague_apart: bool = False
    endpoints: Sequence[str] = ()
    """Empty for all."""
    timing: bool = False
    trials: int = 15
    repeats: int = 4
    prompt_words: int = 400
    must_be_closed: Sequence[Address] = ()
    save: Path | None = None
    resume: Path | None = None
    strict: bool = False
    replicas: int | None = None


class Audit:
    """`announce` gets a number of requests that are about to be sent, and perhaps a sentence about them."""

    def __init__(self, target: Target, options: Options, announce: Callable[[int, str], None]) -> None:
        self.target, self.options, self.announce = target, options, announce
        self.trials = Trials(target, options.repeats, options.trials, announce)
        self.inquiry = Inquiry(self.trials, options.timing)
        self.saved = restart.load(options.resume, options.b) if options.resume else None
        self.spots = [Spot()]
        self.long_words = max(_LONG_WORDS, 3 * options.prompt_words)
        self.cache: list[Check] = []
        self.exposure: list[Check] = []
        self.assumptions: list[str] = []
        self.untested: list[Untested] = []

    def run(self) -> Result:
        started, clock, options = datetime.now(UTC), time.monotonic(), self.options
        if self.saved:
            self.target.model = self.target.model or self.saved.model
        try:
            self._probe()
        except (Failure, GaveUp) as failure:
            self.cache.append(Check("the deployment answers", Verdict.INCONCLUSIVE, str(failure)))
            self.untested.append(Untested("all that has no row", "the deployment stopped answering"))
        self.exposure += exposure.unsalted(self.target, (options.a, options.b))
        self.exposure += map(exposure.closed_port, options.must_be_closed)
        rows = [Untested(each.name, each.detail) for each in self.cache if each.verdict is Verdict.NOT_TESTED]
        return Result(
            overall(self.cache, self.exposure, self.assumptions if options.strict else ()),
            self.target.url,
            self.target.model and self.target.model.encode(errors="replace").decode(),
            started.isoformat(timespec="seconds"),
            round(time.monotonic() - clock, 1),
            self.target.requests,
            options.prompt_words,
            options.repeats,
            self.cache,
            self.exposure,
            self.assumptions,
            [*rows, *self.untested, *_NEVER_TESTED],
            [spot.replica for spot in self.spots if spot.replica],
            self.long_words,
            {caller.name: caller.description for caller in (options.a, options.b)},
            bool(self.target.scopes),
            options.strict,
            options.replicas,
        )

    def _probe(self) -> None:
        self.target.find_model(self.options.a)
        apis, others = ([case for api in each if (case := self._served(api))] for each in (APIS, OTHERS))
        if not (served := [*apis, *others]):
            return
        if self.target.other_models:
            self.untested.append(Untested("prompts to the other models", "--model chooses one"))
        self.inquiry.lead_with_counts = math.ceil(LEAD / max(len(apis), 1))
        self._resume(apis)  # first, while the restarted caches are still empty
        self._find_fleet(served[0])
        text = [case for case in served if case.api.make is None]
        self._find_long(text)
        self.untested += [
            Untested(f"{case.api.name}, long", "it gets short prompts only") for case in text if case in others
        ]
        if self.saved and len(self.spots) > 1:
            self.untested.append(Untested("the restart, on all replicas but one", "the saved prompts go to one"))
        self._announce_plan(apis, others)
        for spot in self.spots:
            self._on_replica(apis, others, spot)
        self._across_replicas(text)
        self._colleague(served[0])
        with self._attempt(self.exposure, "the ways around the salt"):
            b, basic = self.options.b, apis or others
            self.exposure.append(exposure.keyless(self.target, basic, b.certificate is not None))
            self.exposure.append(exposure.closed_endpoints(self.target, b))
            self.exposure.append(exposure.quoted_salt(self.target, b, basic))
        if self.options.save:
            with self._attempt(self.cache, "saving prompts for the restart"):
                restart.save(self.options.save, self.trials, [self._first_probe(case, Spot()) for case in apis])

    def _served(self, api: Api) -> Case | None:
        chosen = self.options.endpoints
        if chosen and not {api.name, api.name.split()[0]} & set(chosen):
            self.untested.append(Untested(api.name, "--endpoint leaves it out"))
            return None
        # An embedding or a vision model is often another than the first.
        models = [None] if api in APIS else [None, *self.target.other_models[:_MOST_MODELS]]
        for case in (Case(api, model=model) for model in models):
            try:
                for caller in (self.options.b, self.options.a):
                    self.target.greet(caller, case)
                return case
            except Failure as error:
                if error.status is None and api in APIS:
                    raise
                failure = error
        absent = failure.status in (_NOT_SERVED if api in APIS else _NOT_SERVED + _REFUSED)
        verdict, cause = (Verdict.NOT_TESTED, ": it is not served") if absent else (Verdict.INCONCLUSIVE, "")
        self.cache.append(Check(api.name, verdict, f"{failure}{cause}"))
        return None

    def _find_fleet(self, case: Case) -> None:
        options, expected = self.options, self.options.replicas or 0
        spots, seen = find_spots(self.target, case, options.a, options.b, expected)
        self.spots = spots or self.spots
        self.trials = self.inquiry.trials = replace(self.trials, replicas=len(self.spots))
        known = max(expected, len(seen))
        if max(len(spots), 1) < known:
            remedy = "" if spots else " Use two audit tenants, behind a listener with affinity."
            detail = f"the tenants met on {len(spots)} of {known} replicas.{remedy}"
            self.cache.append(Check("every replica is tested", Verdict.INCONCLUSIVE, detail))
        elif not spots and not expected:
            unseen = "" if self.target.scopes else ", and nothing shows that saltgate is on the path"
            self.assumptions.append(f"A's and B's requests reach the same replica, which was not seen{unseen}")
        if spots and not expected:
            self.untested.append(Untested("any further replica", "none answered; --replicas N says how many there are"))

    def _find_long(self, text: Sequence[Case]) -> None:
        """The longest that the model accepts, down from the planned length."""
        planned, short = self.long_words, self.options.prompt_words
        while text and self.long_words > short:
            try:
                retrying(lambda: self.target.ask(self.options.a, text[0], text[0].api.fresh(self.long_words + 50)))
                break
            except Failure as failure:
                if failure.status not in _REFUSED:
                    raise
                self.long_words = max(self.long_words * 3 // 4, short)
        if self.long_words < planned:
            self.untested.append(Untested(f"prompts of over {self.long_words} words", "the model refuses them"))

    def _announce_plan(self, apis: Sequence[Case], others: Sequence[Case]) -> None:
        rows = len([*_variants(apis), *apis, *others]) * len(self.spots)
        trials = 2 * rows * self.inquiry.lead_with_counts
        total = trials * self.trials.requests(self.spots[0]) + stored.REQUESTS + exposure.requests(len(apis))
        self.announce(
            self.target.requests + total,
            f"Sending about {total} more requests, one at a time, each for one token after at most "
            f"{self.long_words} words. More follow wherever there are no counts, or the clock leaves doubt.",
        )

    def _on_replica(self, apis: Sequence[Case], others: Sequence[Case], spot: Spot) -> None:
        where, rows_before = f", on {spot.replica}" if len(self.spots) > 1 else "", len(self.cache)
        for case in _variants(apis):
            self._row(self._first_probe(case, spot), where)
        for number, case in enumerate(apis if self.long_words > self.options.prompt_words else ()):
            case = replace(case, mode=(Mode.WHOLE, Mode.STREAM)[number % 2])
            self._row(replace(self._first_probe(case, spot), words=self.long_words), f", long{where}")
        if all(check.verdict is not Verdict.LEAK for check in self.cache[rows_before:]):
            self._time_together(spot, where)
        for case in others:
            self._row(self._first_probe(case, spot), where)
        if any(case.api.name == "responses" for case in apis):
            with self._attempt(self.cache, stored.NAME + where):
                check = stored.check(self.target, self.options.a, self.options.b, spot)
                self.cache.append(replace(check, name=check.name + where))

    def _first_probe(self, case: Case, spot: Spot) -> Probe:
        return Probe(case, self.options.a, self.options.b, self.options.prompt_words, spot)

    def _row(self, probe: Probe, suffix: str) -> None:
        case, name = probe.case, probe.case.name + suffix
        try:
            if case.mode is Mode.WHOLE and case.api.count and probe.words == self.options.prompt_words:
                self.trials.warm(probe)
            check = self.inquiry.both_ways(name, probe, may_lack_cache=case.api not in APIS or bool(probe.planted_on))
        except Failure as failure:
            if len(case.carriers) > 1 and failure.status in _REFUSED:
                # To refuse one carrier is safe, but it would hide another that is honoured.
                for carrier in case.carriers:
                    self._row(replace(probe, case=replace(case, carriers=(carrier,))), suffix)
                return
            refused = failure.status in _REFUSED and (case.carriers or case.api not in APIS)
            verdict, cause = (Verdict.NOT_TESTED, "it is refused: ") if refused else (Verdict.INCONCLUSIVE, "")
            check = Check(name, verdict, f"{cause}{failure}", replica=probe.spot.replica)
        if case.api.name == GRAMMARS and check.verdict is Verdict.LEAK:
            verdict = Verdict.LEAK if self.options.strict else Verdict.SHARED
            check = replace(
                check, verdict=verdict, detail=f"{check.detail}. The grammar cache is shared. {GRAMMAR_REMEDY}"
            )
        self.cache.append(check)

    def _time_together(self, spot: Spot, where: str) -> None:
        """A row's few trials show a full hit. All of a replica's together also bound a small speed-up."""
        for owner in (self.options.a, self.options.b):
            ours = [probe for probe in self.inquiry.clean if (probe.spot, probe.owner) == (spot, owner)]
            if not ours:
                continue
            name = f"all cases, {ours[0].direction}{where}"
            with self._attempt(self.cache, name):
                for words in sorted({probe.words for probe in ours}):  # long prompts only if the clock needs them
                    check = self.inquiry.time(name, [probe for probe in ours if probe.words == words])
                    blind = (
                        check.verdict is Verdict.INCONCLUSIVE and check.timings and judge.shows_no_cache(check.timings)
                    )
                    if not blind:
                        break
                if blind:
                    check = replace(check, verdict=Verdict.NOT_TESTED)
                    self.assumptions += [] if _TRUE_COUNTS in self.assumptions else [_TRUE_COUNTS]
                self.cache.append(check)

    def _across_replicas(self, text: Sequence[Case]) -> None:
        pairs = zip(self.spots, [*self.spots[1:], self.spots[0]], strict=True)
        for home, spot in pairs if text and len(self.spots) > 1 else ():
            probe = replace(self._first_probe(text[0], spot), words=self.long_words, planted_on=home)
            self._row(probe, f", long, from {home.replica} to {spot.replica}")

    def _resume(self, apis: Sequence[Case]) -> None:
        if not (self.saved and self.options.resume):
            self.untested.append(Untested("a cache that outlives a restart", "it takes --save and --resume"))
            return
        self.saved.used = True
        restart.write(self.options.resume, self.saved)
        for case in apis:
            with self._attempt(self.cache, f"{case.api.name}, after the restart"):
                if case.api.name not in self.saved.pairs:
                    raise Failure("nothing was saved for this endpoint")
                self.cache.append(restart.resume(self.trials, self._first_probe(case, Spot()), self.saved))

    def _colleague(self, case: Case) -> None:
        if not (colleague := self.options.colleague):
            self.untested.append(Untested("users within one tenant", "it takes KEY_COLLEAGUE"))
            return
        with self._attempt(self.cache, name := "a colleague of A"):
            self.trials.warm(probe := replace(self._first_probe(case, self.spots[0]), prober=colleague))
            check = self.inquiry.both_ways(name, probe)
            narrow = self.target.scopes.get(self.options.a, set()) & {"user", "session", "request"}
            allowed = check.verdict is Verdict.LEAK and not (self.options.colleague_apart or narrow)
            self.cache.append(replace(check, name=name, verdict=Verdict.SHARED if allowed else check.verdict))

    @contextmanager
    def _attempt(self, checks: list[Check], name: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            checks.append(Check(name, Verdict.INCONCLUSIVE, str(failure)))


def _variants(apis: Sequence[Case]) -> list[Case]:
    return [
        Case(case.api, mode, carriers)
        for case in apis
        for mode in case.api.modes
        for carriers in ((), tuple(CARRIERS))
        if not (carriers and mode is Mode.BARE_STREAM)
    ]
