"""The statistics of `verify`, on simulated timings."""

import random
from collections import Counter
from itertools import count
from statistics import median
from threading import Event
from typing import NamedTuple

import pytest

from extproc.verify import judge
from extproc.verify.apis import APIS, Api, Case
from extproc.verify.audit import Audit
from extproc.verify.caller import Caller
from extproc.verify.fleet import Replica
from extproc.verify.options import Options
from extproc.verify.prompts import Prompts
from extproc.verify.results import Check, Counts, Timings, Verdict, overall
from extproc.verify.sequential_test import SequentialTest
from extproc.verify.shortcuts import Shortcuts
from extproc.verify.target import Reply, Sample, Target
from extproc.verify.trials import Probe, Trials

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

    def ask(self, caller, _case, prompt, _key=None):
        senders = self.senders.setdefault(prompt, set())
        speed_up = self.own_speed_up if caller in senders else self.leak_speed_up if senders else 1
        senders.add(caller)
        self.load = min(max(self.load * self.random.lognormvariate(0, 0.02), 0.7), 1.5)
        stall = self.random.expovariate(1 / 500) if self.random.random() < 0.05 else 0
        return Sample(None, 500 / speed_up * self.load * self.random.lognormvariate(0, self.jitter) + stall)


class Deployment(Target):
    """The same noise, for a whole audit. The counts, where there are some, never show the leak."""

    def __init__(self, seed, leaks, counts):
        super().__init__("http://simulated.invalid", None)
        self.cache, self.leaks, self.counts = Simulated(seed), leaks, counts

    def request(self, *_):
        return Reply(404, b"")

    def ask(self, caller, case, subject, key=None):
        self.requests += 1
        cached = (subject.words - 16) * (caller in self.cache.senders.get(subject, ()))
        words = subject.words + len(case.preamble.split())
        self.cache.leak_speed_up = self.cache.own_speed_up if self.leaks(caller, words) else 1
        return Sample(cached if self.counts else None, self.cache.ask(caller, case, subject).milliseconds)

    def greet(self, *_):
        return Sample(0 if self.counts else None, 1)


class Numbered(NamedTuple):
    """In place of a prompt, which would take long to make."""

    number: int
    words: int

    def split(self):
        return ["word"] * min(self.words, 2000)


@pytest.fixture(autouse=True)
def numbered_prompts(monkeypatch):
    numbers = count()
    monkeypatch.setattr(Api, "fresh", lambda _, words: Numbered(next(numbers), words))
    monkeypatch.setattr(Api, "sibling", lambda api, _, words: api.fresh(words))
    monkeypatch.setattr("extproc.verify.trials.shuffler", random.Random(0))


def timings(**how):
    probe = Probe(Case(APIS[0], "m"), A, B, 400)
    done = [Trials(Simulated(seed, **how), 1, 15).time("", [probe]) for seed in range(1000)]
    verdicts = Counter(row.verdict for row in done)
    print(dict(verdicts), "median trials:", median(len(row.timings.own) for row in done))
    return verdicts


def audits(number, leaks, counts, endpoints=tuple(api.name for api in APIS)):
    options = Options(A, B, models=["m"], endpoints=endpoints, repeats=1, replicas=1)
    done = [Audit(Deployment(seed, leaks, counts), options, lambda *_: None).run() for seed in range(number)]
    verdicts = Counter(each.verdict for each in done)
    print(dict(verdicts), "median trials:", median(each.requests // 4 for each in done))
    return verdicts


def test_of_1000_sound_systems_none_is_called_leaky_and_few_are_left_in_doubt():
    verdicts = timings()
    assert verdicts[Verdict.LEAK] == 0
    assert verdicts[Verdict.INCONCLUSIVE] < 50


def test_no_twofold_leak_of_1000_is_called_isolated():
    verdicts = timings(leak_speed_up=2)
    assert verdicts[Verdict.ISOLATED] == 0
    assert verdicts[Verdict.LEAK] > 950


@pytest.mark.parametrize("counts", [True, False], ids=["counts", "counts hidden"])
def test_whole_audits_of_sound_systems(counts):
    verdicts = audits(100, lambda caller, words: False, counts)
    assert verdicts[Verdict.LEAK] == 0
    assert verdicts[Verdict.INCONCLUSIVE] < 5


LEAKS = {
    "one way": lambda caller, words: caller is A,
    "long only": lambda caller, words: words > 512,
    "one way and long only": lambda caller, words: caller is A and words > 512,
}


@pytest.mark.parametrize("counts", [True, False], ids=["counts for each tenant", "counts hidden"])
@pytest.mark.parametrize("leak", LEAKS)
def test_whole_audits_of_leaking_systems_with_one_api(leak, counts):
    verdicts = audits(50, LEAKS[leak], counts, ["messages"])
    assert verdicts[Verdict.ISOLATED] == 0
    assert verdicts[Verdict.LEAK] > 45


class TwoReplicas:
    """After a request to one, the other's next requests are slowed by these factors, as on a host that they share."""

    def __init__(self, seed, slowdowns, shared_cache):
        self.random, self.slowdowns, self.shared_cache = random.Random(seed), slowdowns, shared_cache
        self.replica, self.ahead, self.senders = None, iter(()), {}

    def ask(self, caller, _case, prompt, key):
        if key != self.replica:
            self.replica, self.ahead = key, iter(self.slowdowns)
        senders = self.senders.setdefault(prompt, set())
        hits = {"none": False, "salted": caller in senders, "leaking": bool(senders)}[self.shared_cache]
        senders.add(caller)
        time = (100 if hits else 1000) * next(self.ahead, 1) * self.random.lognormvariate(0, 0.05)
        return Sample(None, time, replica=key)


@pytest.mark.parametrize("always_time", [False, True], ids=["quick first", "timed in full"])
@pytest.mark.parametrize("slowdowns", [(), (1.4,), (1.4, 1.4), (1.6, 1.4, 1.2), (0.7, 0.8, 0.9)], ids=str)
@pytest.mark.parametrize(
    ("shared_cache", "verdict"), [("none", Verdict.NOT_TESTED), ("salted", Verdict.ISOLATED), ("leaking", Verdict.LEAK)]
)
def test_across_replicas_a_late_place_in_the_trial_passes_for_no_hit(shared_cache, verdict, slowdowns, always_time):
    probe = Probe(Case(APIS[0], "m"), A, B, 400, Replica("one", "one"), planted_on=Replica("two", "two"))
    for seed in range(5):
        trials = Trials(TwoReplicas(seed, slowdowns, shared_cache), 1, 15)
        row = SequentialTest(trials, Shortcuts(False, Event()), always_time).one_way("", probe)
        assert row.verdict is verdict, row.detail


def test_in_a_quick_probe_a_fast_owner_does_not_make_a_hit_look_like_a_miss():
    assert judge.lead_of_misses(Timings(own=[100], other=[100], never=[500], first=[100]), 0.5) == -1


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
    assert judge.by_counts(Counts(own, other, never)) is verdict


def test_a_hit_on_the_probers_own_opening_is_no_leak_however_large_the_blocks(monkeypatch):
    class LargeBlocks:
        def __init__(self):
            self.sent = set()

        def ask(self, caller, _case, prompt, _key):
            parts = {(caller, prompt[0]), (caller, prompt)}
            cached = 128 * len(parts & self.sent)
            self.sent |= parts
            return Sample(cached, 1)

    monkeypatch.setattr(Api, "sibling", lambda api, prompt, words: (prompt[0], api.fresh(words)))
    trials = Trials(LargeBlocks(), 1, 15)
    counts = [trials.run(Probe(Case(APIS[0], "m"), A, B, 400)).counts for _ in range(20)]
    assert {each.other for each in counts} == {0, 128}
    assert {judge.by_counts(each) for each in counts} == {Verdict.ISOLATED}


def test_closed_doors_alone_are_not_isolation():
    assert overall([Check("", Verdict.NOT_TESTED, "")], [Check("", Verdict.ISOLATED, "")]) is Verdict.INCONCLUSIVE


def test_a_sibling_shares_only_its_opening():
    prompt = Prompts(400).fresh()
    sibling = Prompts(100).sibling(prompt).split()
    assert (len(sibling), sibling[:6]) == (100, prompt.split()[:6])
    assert sibling[:20] != prompt.split()[:20]
