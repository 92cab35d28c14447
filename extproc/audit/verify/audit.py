"""The order of an audit."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from extproc.address import Address
from extproc.audit.verify import exposure, restart
from extproc.audit.verify.apis import APIS, CARRIERS, Api, Case, Mode
from extproc.audit.verify.prompts import Prompts
from extproc.audit.verify.results import Check, Result, Verdict, overall
from extproc.audit.verify.target import Caller, Failure, Target
from extproc.audit.verify.trials import LOOKS, Trials

_NOT_SERVED = (404, 405, 501)
_REFUSED = (400, 403, 422)


@dataclass(frozen=True)
class Options:
    a: Caller
    b: Caller
    colleague: Caller | None = None
    colleague_apart: bool = False
    apis: Sequence[Api] = APIS
    timing: bool = False
    trials: int = 15
    repeats: int = 4
    prompt_words: int = 400
    must_be_closed: Sequence[Address] = ()
    save: Path | None = None
    resume: Path | None = None


class Audit:
    """`announce` gets a number of requests that are about to be sent, and a sentence about them."""

    def __init__(self, target: Target, options: Options, announce: Callable[[int, str], None]) -> None:
        self.target = target
        self.options = options
        self.announce = announce
        self.trials = Trials(target, options.a, options.b, Prompts(options.prompt_words), options.repeats)
        self.saved = restart.load(options.resume, options.b) if options.resume else None
        self.cache: list[Check] = []
        self.exposure: list[Check] = []

    def run(self) -> Result:
        started, clock = datetime.now(UTC), time.monotonic()
        if self.saved:
            self.target.model = self.target.model or self.saved.model
        self._announce_plan()
        with _attempt(self.cache, "the deployment answers"):
            self.target.find_model(self.options.a)
            if served := [api for api in self.options.apis if self._serves(api)]:
                self._resume(served)
                uncounted = self._count(served)
                self._time(served, uncounted)
                self._colleague(Case(served[0]), counted=Case(served[0]) not in uncounted)
                self._expose(served)
                self._save(served, uncounted)
        self.exposure += map(exposure.closed_port, self.options.must_be_closed)
        return Result(
            overall(self.cache, self.exposure),
            self.target.url,
            self.target.model,
            started.isoformat(timespec="seconds"),
            round(time.monotonic() - clock, 1),
            self.target.requests,
            self.options.prompt_words,
            self.options.repeats,
            self.cache,
            self.exposure,
        )

    def _announce_plan(self) -> None:
        options, apis = self.options, self.options.apis
        total = (self.target.model is None) + len(apis) * options.repeats + exposure.requests(len(apis))
        total += len(_counted_cases(apis)) * self.trials.requests_to_count
        total += len(self._always_timed(apis)) * self.trials.requests_to_time(options.trials)
        total += (1 + options.repeats + self.trials.requests_to_count) if options.colleague else 0
        total += 2 * options.repeats * len(apis) if options.save else 0
        total += 3 * sum(len(self.saved.pairs.get(api.name, ())) for api in apis) if self.saved else 0
        self.announce(
            total,
            f"Sending {total} requests, one at a time, each for one token after at most {options.prompt_words} words. "
            f"A timing that is unclear runs up to {LOOKS[-1]} times as long.",
        )

    def _serves(self, api: Api) -> bool:
        try:
            self.trials.warm(Case(api))
        except Failure as failure:
            if failure.status is None:
                raise
            absent = failure.status in _NOT_SERVED
            verdict, cause = (
                (Verdict.NOT_TESTED, ": no such endpoint or model") if absent else (Verdict.INCONCLUSIVE, "")
            )
            self.cache.append(Check(api.name, verdict, f"{failure}{cause}"))
            return False
        return True

    def _resume(self, served: Sequence[Api]) -> None:
        if not (self.saved and self.options.resume):
            return
        self.saved.used = True
        restart.write(self.options.resume, self.saved)
        for api in served:
            with _attempt(self.cache, f"{api.name}, after the restart"):
                if api.name not in self.saved.pairs:
                    raise Failure("nothing was saved for this endpoint")
                self.cache.append(restart.resume(self.trials, Case(api), self.saved.pairs[api.name], len(served)))

    def _count(self, served: Sequence[Api]) -> list[Case]:
        """Returns the cases that counts can't judge."""
        found: dict[Case, Check | None] = {}
        for case in _counted_cases(served):
            found |= self._count_case(case)
        # Responses says 0 for "unknown". Where other endpoints hide their counts, its zeros mean nothing.
        hidden = None in found.values() or all(api.name == "responses" for api in served)
        uncounted = [case for case, check in found.items() if check is None or (hidden and _all_zero(check))]
        self.cache += [check for case, check in found.items() if check and case not in uncounted]
        return uncounted

    def _count_case(self, case: Case) -> dict[Case, Check | None]:
        try:
            return {case: self.trials.count(case)}
        except Failure as failure:
            if not case.carriers or failure.status not in _REFUSED:
                return {case: Check(case.name, Verdict.INCONCLUSIVE, str(failure))}
            if len(case.carriers) == 1:
                return {case: Check(case.name, Verdict.NOT_TESTED, f"the carrier is refused: {failure}")}
        # To refuse one carrier is safe, but it would hide another that is honoured.
        more = len(case.carriers) * self.trials.requests_to_count
        self.announce(more, f"{case.name}: refused, so up to {more} more requests try each alone.")
        singles = (replace(case, carriers=(carrier,)) for carrier in case.carriers)
        return {each: check for single in singles for each, check in self._count_case(single).items()}

    def _always_timed(self, apis: Sequence[Api]) -> list[Case]:
        return [
            Case(api, mode) for api in apis for mode in api.modes if self.options.timing or mode is Mode.BARE_STREAM
        ]

    def _time(self, served: Sequence[Api], uncounted: list[Case]) -> None:
        planned = self._always_timed(served)
        if extra := [case for case in uncounted if case not in planned]:
            more = len(extra) * self.trials.requests_to_time(self.options.trials)
            self.announce(more, f"{len(extra)} cases have no cached-token counts, so {more} more requests time them.")
        for case in planned + extra:
            with _attempt(self.cache, f"{case.name}, timed"):
                self.cache.append(self.trials.time(case, self.options.trials, len(planned + extra) + 1))

    def _colleague(self, case: Case, counted: bool) -> None:
        if not self.options.colleague:
            return
        name, trials = "a colleague of A", replace(self.trials, b=self.options.colleague)
        with _attempt(self.cache, name):
            scope = self.target.ask(self.options.a, case, "Hello").scope
            trials.warm(case)
            check = (counted and trials.count(case)) or trials.time(case, self.options.trials, len(self.cache) + 1)
            must_be_apart = self.options.colleague_apart or scope in ("user", "session", "request")
            allowed = check.verdict is Verdict.LEAK and not must_be_apart
            self.cache.append(replace(check, name=name, verdict=Verdict.SHARED if allowed else check.verdict))

    def _expose(self, served: Sequence[Api]) -> None:
        with _attempt(self.exposure, "the ways around the salt"):
            self.exposure.append(exposure.keyless(self.target, served, self.options.b.certificate is not None))
            self.exposure.append(exposure.closed_endpoints(self.target, self.options.b))
            self.exposure.append(exposure.quoted_salt(self.target, self.options.b, served))

    def _save(self, served: Sequence[Api], uncounted: list[Case]) -> None:
        if self.options.save:
            wanted = {Case(api): 2 * self.options.trials if Case(api) in uncounted else 1 for api in served}
            if more := 2 * self.options.repeats * (sum(wanted.values()) - len(wanted)):
                self.announce(more, f"Without counts, {more} more requests plant prompts to time after the restart.")
            with _attempt(self.cache, "saving prompts for the restart"):
                restart.save(self.options.save, self.trials, wanted)


def _counted_cases(apis: Sequence[Api]) -> list[Case]:
    modes = (Mode.WHOLE, Mode.STREAM)
    return [Case(api, mode, carriers) for api in apis for mode in modes for carriers in ((), tuple(CARRIERS))]


def _all_zero(check: Check) -> bool:
    return check.counts is not None and check.counts.own == check.counts.other == 0


@contextmanager
def _attempt(checks: list[Check], name: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        checks.append(Check(name, Verdict.INCONCLUSIVE, str(failure)))
