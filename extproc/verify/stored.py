"""Whether one tenant can reach a response that the other has stored."""

from urllib.parse import quote

from extproc.verify.apis import Json, dig
from extproc.verify.fleet import Spot
from extproc.verify.results import Check, Verdict
from extproc.verify.target import Caller, Target, parse

NAME = "stored Responses"
REQUESTS = 12
_PATH = "/v1/responses"


def check(target: Target, a: Caller, b: Caller, spot: Spot) -> Check:
    verdicts = [_one_way(target, owner, other, spot) for owner, other in ((a, b), (b, a))]
    order = (Verdict.LEAK, Verdict.INCONCLUSIVE, Verdict.NOT_TESTED, Verdict.ISOLATED)
    return Check(NAME, *min(verdicts, key=lambda each: order.index(each[0])), replica=spot.replica)


def _one_way(target: Target, owner: Caller, other: Caller, spot: Spot) -> tuple[Verdict, str]:
    body: Json = {"model": target.model, "input": "Hello", "max_output_tokens": 16}
    body |= {"prompt_cache_key": spot.key} if spot.key else {}
    made = target.request(owner, "POST", _PATH, body | {"store": True})
    if made.status != 200 or not isinstance(response_id := dig(parse(made.content), "id"), str):
        unclear = made.status >= 429
        return Verdict.INCONCLUSIVE if unclear else Verdict.NOT_TESTED, f"to store one gave status {made.status}"
    path = f"{_PATH}/{quote(response_id, safe='', errors='replace')}"

    def statuses(caller: Caller, *ways: str) -> dict[str, int]:
        requests = {
            "retrieve": ("GET", path, None),
            "continue": ("POST", _PATH, body | {"previous_response_id": response_id, "store": False}),
            "cancel": ("POST", f"{path}/cancel", None),
        }
        return {way: target.request(caller, *requests[way]).status for way in ways}

    theirs, own = statuses(other, "retrieve", "continue", "cancel"), statuses(owner, "retrieve", "continue")
    # vLLM says 400 where it has found a response that is past cancelling, and 404 where it has found none.
    found = [way for way, status in theirs.items() if status < 300]
    if theirs["cancel"] == 400 and target.request(other, "POST", f"{path}0/cancel").status == 404:
        found.append("cancel")
    if found:
        return Verdict.LEAK, f"{other.name} can {' and '.join(found)} a response of {owner.name}'s"
    if max(*theirs.values(), *own.values()) >= 429:
        return Verdict.INCONCLUSIVE, f"a request got status {max(*theirs.values(), *own.values())}"
    if min(own.values()) >= 300:
        return Verdict.NOT_TESTED, "the store is closed or off: even the owner can't reach a response"
    return (
        Verdict.ISOLATED,
        "both ways; the owner reaches its response, and the other can't retrieve, continue or cancel it",
    )
