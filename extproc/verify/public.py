"""Whether sharing ends where a public prompt does. The vLLM plugin shares the cache of those prompts on purpose."""

from collections.abc import Sequence
from dataclasses import replace

from extproc.common.public_prompts import Entry
from extproc.verify.apis import Api, Case, Json
from extproc.verify.fleet import UNSTEERED
from extproc.verify.prompts import Prompts
from extproc.verify.results import Check, Verdict
from extproc.verify.sequential_test import SequentialTest
from extproc.verify.trials import Probe

_CONFIRMATIONS = 3


def case_for(entry: Entry, served: Sequence[Case]) -> Case | None:
    """A case whose prompts are the entry and a question. No two questions open alike, so the edge shows exactly."""
    if (case := next((case for case in served if entry.suits(case.api.path)), None)) is None:
        return None
    api = case.api

    def fields(question: str) -> Json:
        return api.fields(question) | entry.followed_by(question, api.path)

    noun = "the public prompt with a private question"
    return replace(case, api=Api(api.name, api.path, fields, api.count, make=_question, noun=noun))


def _question(words: int) -> str:
    return Prompts(words).fresh()


def check(test: SequentialTest, name: str, probe: Probe) -> Check:
    _, greeting = test.trials.warm(probe)
    if probe.replica is UNSTEERED:  # the unsent prompt may reach a replica that lacks the public text
        probe = replace(probe, known_tokens=test.trials.warm(probe)[0].cached or 0)
    row = test.both_ways(name, probe)
    if row.verdict is Verdict.ISOLATED and row.counts and row.counts.other > row.counts.never:
        # One block more is within the usual slack, but here it would hold the first words of a question.
        again = [test.trials.run(probe).counts for _ in range(_CONFIRMATIONS)]
        if all(counts and counts.other > counts.never for counts in again):
            reason = "The cache is shared one block past the public text, in every trial."
            return replace(row, verdict=Verdict.LEAK, detail=f"{row.detail} {reason}")
    if greeting.cached == 0:
        return replace(row, detail=f"{row.detail} The public text itself was not shared. Check that the plugin has it.")
    return row
