"""The order of an audit, on one rule: a miss is evidence only if the probe could have hit.

It finds the models and their endpoints (survey.py), and then their replicas (fleet.py). It probes the replicas side by
side (replica_audit.py), and tries the ways around the salt (exposure.py). Whatever stops it, it gives what it has seen.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from threading import Event

from extproc.common.address import Address
from extproc.verify import exposure, gaps, restart
from extproc.verify.fleet import UNSTEERED, Fleet, Job, side_by_side
from extproc.verify.options import Options
from extproc.verify.replica_audit import ReplicaAudit
from extproc.verify.results import Check, Result, Untested, Verdict, overall
from extproc.verify.survey import Model, choose_models, chosen_apis, try_endpoints
from extproc.verify.target import Failure, GaveUp, Target, printable
from extproc.verify.trials import Probe, Trials

_TRUE_COUNTS = "the cached-token counts are true, since the clock can't tell a hit from a miss"


class Audit:
    """One run of `verify`. It calls `announce` with the number of requests that it expects to send."""

    def __init__(self, target: Target, options: Options, announce: Callable[[int], None]) -> None:
        self.target, self.options, self.announce = target, options, announce
        self.saved = restart.load(options.resume, options.b) if options.resume else None
        self.fleet = Fleet(options.replicas or 0)
        self.models: list[Model] = []
        self.left_out: list[str] = []
        self.leak_anywhere = Event()
        """Set once a cache has been shown to leak."""
        self.replica_audits: list[ReplicaAudit] = []
        self.cache: list[Check] = []
        self.exposure: list[Check] = []
        self.addresses: dict[str, Check] = {}
        """A row for each address that must be closed."""

    def run(self) -> Result:
        started, clock, stopped = datetime.now(UTC), time.monotonic(), None
        try:
            self._try_addresses()
            self._survey()
            self._resume()  # before the rest, while the restarted caches are still empty
            self._find_replicas()
            self._announce_plan()
            side_by_side([({audit.replica.name}, audit.run) for audit in self.replica_audits])
            side_by_side(self._across_replicas())
            for audit in self.replica_audits[:1]:
                audit.probe_colleague()
            self._try_ways_around()
            self._save()
        except (Failure, GaveUp) as failure:
            stopped = str(failure)
        except KeyboardInterrupt:
            stopped = "It was interrupted."
        self.target.is_stopped = True
        return self._result(started, time.monotonic() - clock, stopped)

    @property
    def _served(self) -> list[Model]:
        return [model for model in self.models if model.cases]

    def _trials(self) -> Trials:
        count = max(sum(len(model.replicas) for model in self.models), 1)
        return Trials(self.target, self.options.repeats, self.options.trials, count)

    def _try_addresses(self) -> None:
        def try_one(address: Address) -> None:
            self.addresses[str(address)] = exposure.closed_port(address)

        side_by_side([({str(address)}, partial(try_one, address)) for address in self.options.must_be_closed])

    def _survey(self) -> None:
        a, b, apis = self.options.a, self.options.b, chosen_apis(self.options.endpoints)
        names, left_out = choose_models(self.target, a, b, self.options.models)
        self.left_out = list(map(printable, left_out))
        for name in names:
            self.models.append(try_endpoints(self.target, a, b, name, apis))
        if self.options.colleague and self._served:  # a wrong key should show now, and not at the end
            self.target.greet(self.options.colleague, self._served[0].cases[0])

    def _find_replicas(self) -> None:
        options, fleet = self.options, self.fleet
        for model in self._served:
            model.replicas = fleet.find(self.target, model.cases[0], options.a, options.b) or [UNSTEERED]
        for model in self._served:
            for replica in model.replicas:
                self.replica_audits.append(ReplicaAudit(self._trials(), options, model, replica, self.leak_anywhere))
        known = max(fleet.stated, len(fleet.seen))
        if self.replica_audits and max(len(fleet.met), 1) < known:
            remedy = "" if fleet.met else " Use two audit tenants, behind a listener with affinity."
            detail = f"Both tenants could be sent to only {len(fleet.met)} of {known} replicas.{remedy}"
            self.cache.append(Check("every replica is tested", Verdict.INCONCLUSIVE, detail))

    def _announce_plan(self) -> None:
        probes = sum(audit.expected_requests(len(audit.model.replicas) > 1) for audit in self.replica_audits)
        self.announce(self.target.requests + probes + sum(map(exposure.requests, self._served)))

    def _across_replicas(self) -> list[Job]:
        """The probes for a cache that replicas share. Each replica is asked for what the one before it was sent."""
        jobs: list[Job] = []
        for audit in self.replica_audits:
            ring = audit.model.replicas
            if len(ring) > 1:
                place = ring.index(audit.replica)
                work = partial(audit.probe_from, ring[place - 1], swapped=place % 2 == 1)
                jobs.append(({audit.replica.name, ring[place - 1].name}, work))
        return jobs

    def _try_ways_around(self) -> None:
        for model in self._served:
            with self._attempt(self.exposure, "the ways around the salt"):
                for row in exposure.ways_around(self.target, self.options.b, model):
                    self.exposure.append(replace(row, model=model.label))

    def _restart_probes(self, model: Model) -> list[Probe]:
        return [Probe(case, self.options.a, self.options.b, self.options.prompt_words) for case in model.generation]

    def _save(self) -> None:
        if self.options.save:
            with self._attempt(self.cache, "saving prompts for the restart"):
                generating = [model for model in self.models if model.generation]
                probes = self._restart_probes(generating[0]) if generating else []
                restart.save(self.options.save, self._trials(), probes)

    def _resume(self) -> None:
        if not (self.saved and self.options.resume):
            return
        model = next((model for model in self.models if model.name == self.saved.model and model.generation), None)
        if model is None:
            raise GaveUp(f"The saved prompts are for {printable(self.saved.model)}, which this run can't test.")
        self.saved.used = True
        restart.write(self.options.resume, self.saved)
        for probe in self._restart_probes(model):
            name = f"{probe.case.api.name}, after the restart"
            with self._attempt(self.cache, name):
                self.cache.append(replace(restart.resume(name, self._trials(), probe, self.saved), model=model.label))
        if any(row.verdict is Verdict.LEAK for row in self.cache):
            self.leak_anywhere.set()

    @contextmanager
    def _attempt(self, rows: list[Check], name: str) -> Iterator[None]:
        """Turns a failure inside the block into an inconclusive row."""
        try:
            yield
        except Failure as failure:
            rows.append(Check(name, Verdict.INCONCLUSIVE, str(failure)))

    def _assumptions(self) -> list[str]:
        assumptions = [_TRUE_COUNTS] if any(audit.trusts_counts for audit in self.replica_audits) else []
        if self.fleet.stated != 1 and any(audit.replica is UNSTEERED for audit in self.replica_audits):
            assumptions.append("A's and B's requests reach the same replica, which was not seen")
        return assumptions

    def _result(self, started: datetime, seconds: float, stopped: str | None) -> Result:
        options, callers, assumptions = self.options, (self.options.a, self.options.b), self._assumptions()
        cache = [*self.cache, *(row for model in self.models for row in model.unserved)]
        cache += [row for audit in self.replica_audits for row in audit.rows]
        if stopped:
            cache.append(Check("the audit runs to its end", Verdict.INCONCLUSIVE, stopped))
        tried = sorted(self.addresses)
        exposed = [*self.exposure, *exposure.unsalted(self.target, callers), *(self.addresses[name] for name in tried)]
        long_words = min((audit.long_words for audit in self.replica_audits if audit.model.text_case), default=0)
        left_out_probes = [name for audit in self.replica_audits for name in audit.shortcuts.left_out]
        coverage = gaps.Coverage(
            options=options,
            models=self.models,
            left_out_models=self.left_out,
            fleet=self.fleet,
            tried_addresses=tried,
            probed_paths={path for audit in self.replica_audits for path in audit.probed_paths},
            left_out_probes=list(dict.fromkeys(left_out_probes)),
            long_words=long_words,
            stopped=stopped,
        )
        untested = [Untested(row.name, row.detail, row.model) for row in cache if row.verdict is Verdict.NOT_TESTED]
        tested = [model.label for model in self._served]
        return Result(
            verdict=overall(cache, exposed, assumptions if options.strict else ()),
            url=self.target.url,
            model=next(iter(tested), None),
            models=tested,
            started=started.isoformat(timespec="seconds"),
            seconds=round(seconds, 1),
            requests=self.target.requests,
            prompt_words=options.prompt_words,
            long_prompt_words=long_words,
            repeats=options.repeats,
            cache=cache,
            exposure=exposed,
            assumptions=assumptions,
            gaps=coverage.gaps(),
            untested=[*coverage.untested(), *untested],
            replicas=sorted(self.fleet.met),
            stated_replicas=options.replicas,
            endpoints=coverage.probed_endpoints,
            tenants={caller.name: caller.description for caller in callers},
            saltgate_seen=bool(self.target.scopes),
            strict=options.strict,
        )
