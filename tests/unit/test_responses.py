import json

import pytest

from extproc.isolation.identity import Policy, Tenants
from extproc.isolation.refusal import Refusal
from tests.common import KEYED
from tests.unit.rules import SECRET, TENANTS, admission, decide

AFFINITY = "x-saltgate-affinity"


def post(document, **how):
    return decide(json.dumps(document).encode(), admission("/v1/responses", open="stored_responses", **how), SECRET)


def create(**how):
    return json.loads(post({"input": "a", "request_id": "resp_mine"}, **how).body)["request_id"]


def bodiless(method, template):
    def send(response_id, **how):
        how = {"open": "stored_responses", "headers": {":method": method}, "has_body": False, **how}
        return decide(b"{}", admission(template.format(response_id), **how), SECRET)

    return send


WAYS = {
    "retrieve": bodiless("GET", "/v1/responses/{}?stream=true"),
    "cancel": bodiless("POST", "/v1/responses/{}/cancel"),
    "continue": lambda response_id, **how: post({"input": "b", "previous_response_id": response_id}, **how),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def reaches(way, response_id, **how):
    try:
        return way(response_id, **how).marker["pinned"]
    except Refusal as refusal:
        assert refusal.args == (404, "response_not_found", "You have no stored response with this id.")
        return False


@each_way
def test_the_pinned_ids_stay_valid_for_their_owners(way):
    callers = ("acme", "alice", "bob", "globex", "globex-alice")
    ids = KEYED["response_ids"]
    assert [who for who in callers if reaches(way, ids["acme"], who=who)] == ["acme", "alice", "bob"]
    assert [who for who in callers if reaches(way, ids["alice"], who=who)] == ["alice"]


@each_way
@pytest.mark.parametrize(
    ("how", "colleague"),
    [({}, True), ({"scope": "none"}, True), ({"scope": "user"}, False), ({"headers": {"x-cache-session": "s"}}, False)],
)
def test_the_owner_is_the_tenant_or_from_scope_user_on_the_user(way, how, colleague):
    response_id = create(who="alice", **how)
    assert [reaches(way, response_id, who=who) for who in ("alice", "bob", "globex-alice")] == [True, colleague, False]


@each_way
def test_a_raised_epoch_or_another_deployment_abandons_the_responses(way):
    assert not reaches(way, create(), known=Tenants({"acme": Policy(epoch=1)}, TENANTS.keys))
    assert not reaches(way, create(), deployment="staging")


@each_way
def test_a_forged_or_malformed_id_is_the_same_404(way):
    good = create()
    changed = [good[:at] + ("1" if good[at] == "0" else "0") + good[at + 1 :] for at in range(len(good))]
    assert not any(
        reaches(way, each)
        for each in (*changed, good.upper(), good + "0", good + "\n", f"%72{good[1:]}", "é", 7, [good])
    )


@each_way
def test_every_follow_up_goes_where_the_response_was_made(way):
    first = post({"input": "a"})
    second = WAYS["continue"](json.loads(first.body)["request_id"])
    assert way(json.loads(second.body)["request_id"]).set_headers[AFFINITY] == first.set_headers[AFFINITY]
    assert first.marker["pinned"]


def test_each_response_has_a_new_id():
    assert len({create() for _ in range(10)}) == 10


@pytest.mark.parametrize("header", [{"x-cache-scope": "request"}, {"x-cache-store": "false"}])
def test_what_must_not_be_kept_is_not_stored_but_can_continue_a_response(header):
    decision = post({"store": True, "previous_response_id": create()}, headers=header)
    assert (json.loads(decision.body)["store"], decision.marker["pinned"]) == (False, True)


def test_a_request_that_stores_nothing_is_balanced_like_any_other():
    assert "pinned" not in post({"input": "a", "store": False}).marker


@pytest.mark.parametrize(
    "document",
    [{"conversation": "c"}, {"prompt": {"id": "p"}}, {"input": [{"type": "item_reference"}]}, {"input": [{"id": "m"}]}],
)
def test_the_other_ways_to_name_something_stored_are_refused(document):
    with pytest.raises(Refusal, match="refused_field"):
        post(document)


@pytest.mark.parametrize("way", ["retrieve", "cancel"])
def test_it_is_closed_until_opened(way):
    with pytest.raises(Refusal, match="add stored_responses"):
        WAYS[way](create(), open="models")
