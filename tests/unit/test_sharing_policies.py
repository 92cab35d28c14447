"""The plugin's policies for turns, preemption and eviction, without vLLM. tests/plugin runs them on its scheduler."""

import random
from dataclasses import dataclass
from itertools import count

import pytest

from saltgate_vllm.sharing import preemption
from saltgate_vllm.sharing.eviction import FLOOR_SECONDS, Eviction
from saltgate_vllm.sharing.ranking import Ranking
from saltgate_vllm.sharing.turns import Turns

STEP = 100
_ids = count()


@dataclass
class Request:
    request_id: str
    num_tokens: int
    num_computed_tokens: int = 0


def queue(turns, tenant, tokens=STEP, weight=1, number=1):
    for _ in range(number):
        turns.append(ticket := turns.open(Request(f"{tenant} {next(_ids)}", tokens), tenant, weight))
    return ticket


def serve(turns, steps):
    """Computes one whole request in each step, and returns whose they were."""
    served = []
    for _ in range(steps):
        request = turns.take().request
        turns.end_step({request.request_id: request.num_tokens}, [])
        served.append(request.request_id.split()[0])
    return served


def running(turns, tenant, number, tokens=10):
    tickets = [turns.open(Request(f"{tenant} {next(_ids)}", tokens, tokens), tenant, 1) for _ in range(number)]
    for ticket in tickets:
        preemption.note_start(ticket, 0, STEP)
    return tickets


def test_tokens_follow_the_weights_whatever_the_requests_sizes():
    turns = Turns(STEP)
    queue(turns, "heavy", tokens=10, weight=3, number=4000)
    queue(turns, "light", tokens=200, number=400)
    served = serve(turns, 3000)
    assert served.count("heavy") * 10 / (served.count("light") * 200) == pytest.approx(3, rel=0.03)


def test_a_newcomer_goes_first_but_its_idle_time_earns_it_only_one_step():
    turns = Turns(STEP)
    queue(turns, "busy", number=1000)
    serve(turns, 500)
    queue(turns, "late", number=100)
    served = serve(turns, 21)
    assert (served[0], served.count("late")) == ("late", 11)


def test_capacity_that_nobody_else_wanted_leaves_no_debt():
    turns = Turns(STEP)
    queue(turns, "early", tokens=50 * STEP, number=3)
    serve(turns, 3)
    queue(turns, "other", number=50)
    queue(turns, "early", number=50)
    assert serve(turns, 10).count("early") == 5


def test_a_tenant_cannot_shed_its_debt_by_letting_its_queue_run_empty():
    turns = Turns(STEP)
    queue(turns, "steady", number=100)
    serve(turns, 1)
    queue(turns, "bursty", tokens=20 * STEP)
    assert serve(turns, 1) == ["bursty"]
    queue(turns, "bursty")
    assert set(serve(turns, 18)) == {"steady"}


def test_one_step_is_shared_among_the_tenants_that_start_in_it():
    turns = Turns(STEP)
    queue(turns, "a", tokens=10, number=5)
    queue(turns, "b", tokens=10, number=5)
    assert sorted(turns.take().request.request_id[0] for _ in range(6)) == list("aaabbb")


def test_the_tenant_that_holds_most_makes_room_until_the_loads_are_even():
    turns = Turns(STEP)
    big, small = running(turns, "big", 5), running(turns, "small", 2)
    own = running(turns, "quiet", 2)
    victims = list(preemption.victims(turns, queue(turns, "quiet"), [*big, *small, *own], preemption.slots))
    assert victims == [big[-1], big[-2]]


def test_a_large_request_takes_no_blocks_from_smaller_tenants():
    turns = Turns(STEP)
    others = running(turns, "a", 2, tokens=50) + running(turns, "b", 2, tokens=50)
    assert list(preemption.victims(turns, queue(turns, "huge", tokens=5000), others, preemption.tokens)) == []


def test_a_tenants_last_request_stays_while_another_tenant_has_none_running():
    turns = Turns(STEP)
    others = running(turns, "a", 1) + running(turns, "b", 1)
    claimant = queue(turns, "quiet")
    assert next(preemption.victims(turns, claimant, others, preemption.slots)) in others
    queue(turns, "shut out")
    assert list(preemption.victims(turns, claimant, others, preemption.slots)) == []


def test_a_request_that_lost_its_work_is_safe_until_it_has_made_that_up():
    turns = Turns(STEP)
    (victim,) = running(turns, "long", 1, tokens=1000)
    preemption.note_preemption(victim, loses_its_turn=False)
    preemption.note_start(victim, cached_tokens=0, step_tokens=STEP)
    claimant = queue(turns, "quiet")
    for computed, expected in [(1900, []), (1901, [victim])]:
        victim.request.num_computed_tokens = computed
        assert list(preemption.victims(turns, claimant, [victim], preemption.slots)) == expected


def test_a_preempted_request_resumes_before_all_but_the_urgent():
    turns = Turns(STEP)
    queue(turns, "busy", number=10)
    serve(turns, 3)
    (victim,) = running(turns, "ahead", 1)
    victim.account.served = turns.clock + 50 * STEP
    turns.prepend(victim, was_preempted=True)
    queue(turns, "quiet", tokens=10)
    assert serve(turns, 3) == ["quiet", "ahead", "busy"]


def test_after_much_has_been_computed_twice_only_short_requests_are_urgent():
    turns = Turns(STEP)
    (victim,) = running(turns, "hog", 1, tokens=20 * STEP)
    turns.prepend(victim, was_preempted=True)
    assert turns.is_urgent(queue(turns, "first", tokens=20 * STEP))
    serve(turns, 2)
    turns.note_start(victim, cached_tokens=0)
    assert not turns.is_urgent(queue(turns, "second", tokens=20 * STEP))
    assert turns.is_urgent(queue(turns, "third", tokens=10))


class Cache:
    """A hundred blocks, of which each write takes one and leaves it idle."""

    def __init__(self):
        self.seconds = 0.0
        self.policy = Eviction(100, 16, lambda: self.seconds)
        self.owners = {}

    def write(self, tenant, number, weight=1, hits=0):
        for _ in range(number):
            self.seconds += 0.01
            (block,) = [len(self.owners)] if len(self.owners) < 100 else self.policy.evict(1)
            holder = self.policy.holder(tenant, weight)
            self.policy.note_lookup(holder, 16 * (1 + hits), 16 * hits)
            self.policy.note_written(holder, [block])
            if tenant == "one-off":
                self.policy.note_useless([block])
            self.policy.note_idle([block])
            self.owners[block] = tenant

    def held(self, tenant):
        return list(self.owners.values()).count(tenant)


@pytest.mark.parametrize(("weight", "floor"), [(1, 25), (3, 37)])
def test_a_floor_is_half_the_weighted_share_and_lasts_ten_minutes(weight, floor):
    cache = Cache()
    cache.write("quiet", 60, weight)
    cache.write("faker", 1000, hits=50)
    assert cache.held("quiet") == floor
    cache.seconds += FLOOR_SECONDS
    cache.write("faker", 100, hits=50)
    assert cache.held("quiet") == 0


def test_above_the_floors_the_tenant_that_seldom_hits_loses_first():
    cache = Cache()
    for _ in range(100):
        cache.write("chat", 1, hits=3)
        cache.write("sweeper", 10)
    assert cache.held("sweeper") <= 30


def test_blocks_that_nobody_can_hit_go_before_any_other():
    cache = Cache()
    cache.write("chat", 95)
    cache.seconds += 10 * FLOOR_SECONDS
    cache.write("one-off", 500)
    assert cache.held("chat") == 95


def test_a_ranking_agrees_with_a_plain_dictionary():
    rng, ranking, plain = random.Random(0), Ranking(), {}
    for _ in range(5000):
        item = rng.randrange(20)
        if rng.random() < 0.3:
            ranking.discard(item)
            plain.pop(item, None)
        else:
            ranking.put(item, key := rng.random())
            plain[item] = key
        assert ranking.first() == min(plain.items(), key=lambda pair: pair[1], default=None)
