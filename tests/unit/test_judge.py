"""The statistics of `verify`, on simulated timings."""

import random
from collections import Counter

import pytest

from extproc.audit.verify import judge
from extproc.audit.verify.apis import APIS, Case
from extproc.audit.verify.prompts import Prompts
from extproc.audit.verify.results import Check, Counts, Timings, Verdict, overall
from extproc.audit.verify.target import Caller, Sample
from extproc.audit.verify.trials import Trials

A, B = Caller("A"), Caller("B")


class Simulated:
    """A cache behind noise of every kind: jitter, a drifting load, and rare long stalls."""

    def __init__(self, seed, leak_speed_up=1):
        self.random = random.Random(seed)
        self.own_speed_up = max(leak_speed_up, self.random.uniform(2, 10))
        self.leak_speed_up = leak_speed_up
        self.jitter = self.random.uniform(0.02, 0.3)
        self.load = 1
        self.senders = {}

    def ask(self, caller, _case, prompt):
        senders = self.senders.setdefault(prompt, set())
        speed_up = self.own_speed_up if caller in senders else self.leak_speed_up if senders else 1
        senders.add(caller)
        self.load = min(max(self.load * self.random.lognormvariate(0, 0.02), 0.7), 1.5)
        stall = self.random.expovariate(1 / 500) if self.random.random() < 0.05 else 0
        return Sample(None, 500 / speed_up * self.load * self.random.lognormvariate(0, self.jitter) + stall, None)


class Numbered:
    count = 0

    def fresh(self):
        self.count += 1
        return self.count


@pytest.fixture
def audits(monkeypatch):
    def run(**how):
        monkeypatch.setattr("extproc.audit.verify.trials.shuffler", random.Random(0))
        trials = (Trials(Simulated(seed, **how), A, B, Numbered(), repeats=1) for seed in range(1000))
        verdicts = Counter(each.time(Case(APIS[0]), 15, cases=3).verdict for each in trials)
        print(dict(verdicts))
        return verdicts

    return run


def test_no_sound_system_of_1000_is_called_leaky(audits):
    verdicts = audits()
    assert verdicts[Verdict.LEAK] == 0
    assert verdicts[Verdict.ISOLATED] > 500


def test_no_twofold_leak_of_1000_is_called_isolated(audits):
    verdicts = audits(leak_speed_up=2)
    assert verdicts[Verdict.ISOLATED] == 0
    assert verdicts[Verdict.LEAK] > 950


def around(milliseconds, spread=1):
    return [milliseconds + spread * step for step in range(-7, 8)]


@pytest.mark.parametrize(
    ("timings", "verdict"),
    [
        (Timings(around(100), around(500), around(500), around(500)), Verdict.ISOLATED),
        (Timings(around(500), around(500), around(500), around(500)), Verdict.INCONCLUSIVE),
        (Timings(around(100), around(500), around(500), first=around(100)), Verdict.INCONCLUSIVE),
        (Timings(around(300), around(500, 20), around(500, 20), around(500)), Verdict.INCONCLUSIVE),
        (Timings(around(100), [100, 101, *around(500)[2:]], around(500), around(500)), Verdict.INCONCLUSIVE),
    ],
    ids=["sound", "no cache", "A is merely served faster", "a large p with a loose bound", "a leak now and then"],
)
def test_isolated_needs_a_control_and_a_bound(timings, verdict):
    assert judge.by_timing(timings, tests=1)[0] is verdict


@pytest.mark.parametrize(
    ("own", "other", "never", "verdict"),
    [
        (512, 128, 128, Verdict.ISOLATED),
        (512, 128, 0, Verdict.LEAK),
        (0, 512, 0, Verdict.LEAK),
        (128, 128, 128, Verdict.INCONCLUSIVE),
    ],
)
def test_b_is_judged_against_a_prompt_that_nobody_sent(own, other, never, verdict):
    assert judge.by_counts(Counts(own, other, never))[0] is verdict


def test_closed_doors_alone_are_not_isolation():
    assert overall([Check("", Verdict.NOT_TESTED, "")], [Check("", Verdict.ISOLATED, "")]) is Verdict.INCONCLUSIVE


def test_a_sibling_shares_only_its_opening():
    prompt = Prompts(400).fresh()
    sibling = Prompts(100).sibling(prompt).split()
    assert (len(sibling), sibling[:6]) == (400, prompt.split()[:6])
    assert sibling[:20] != prompt.split()[:20]
