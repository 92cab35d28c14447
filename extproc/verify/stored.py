"""Whether one tenant can reach a response that the other has stored."""

from urllib.parse import quote

from extproc.verify.apis import Json, dig
from extproc.verify.caller import Caller
from extproc.verify.fleet import Replica
from extproc.verify.results import Check, Verdict, worst
from extproc.verify.target import Target, parse

NAME = "stored Responses"
REQUESTS = 12
_PATH = "/v1/responses"


def check(target: Target, model: str, a: Caller, b: Caller, replica: Replica) -> Check:
    body: Json = {"model": model, "input": "Hello", "max_output_tokens": 1}
    body |= {"prompt_cache_key": replica.key} if replica.key else {}
    return worst(Check(NAME, *_one_way(target, body, owner, other)) for owner, other in ((a, b), (b, a)))


def _one_way(target: Target, body: Json, owner: Caller, other: Caller) -> tuple[Verdict, str]:
    made = target.request(owner, "POST", _PATH, body | {"store": True})
    if made.status != 200 or not isinstance(response_id := dig(parse(made.content), "id"), str):
        verdict = Verdict.INCONCLUSIVE if made.status >= 429 else Verdict.NOT_TESTED
        return verdict, f"{owner.name} could not store a response, and got status {made.status}."
    path = f"{_PATH}/{quote(response_id, safe='', errors='replace')}"

    def statuses(caller: Caller, *actions: str) -> dict[str, int]:
        requests = {
            "retrieve": ("GET", path, None),
            "continue": ("POST", _PATH, body | {"previous_response_id": response_id, "store": False}),
            "cancel": ("POST", f"{path}/cancel", None),
        }
        return {action: target.request(caller, *requests[action]).status for action in actions}

    theirs, own = statuses(other, "retrieve", "continue", "cancel"), statuses(owner, "retrieve", "continue")
    # vLLM says 400 where it has found a response that is past cancelling, and 404 where it has found none.
    found = [action for action, status in theirs.items() if status < 300]
    if theirs["cancel"] == 400 and target.request(other, "POST", f"{path}0/cancel").status == 404:
        found.append("cancel")
    if found:
        return Verdict.LEAK, f"{other.name} can {' and '.join(found)} a response that {owner.name} has stored."
    if (highest := max(*theirs.values(), *own.values())) >= 429:
        return Verdict.INCONCLUSIVE, f"A request for a stored response got status {highest}."
    if min(own.values()) >= 300:
        return Verdict.NOT_TESTED, "The store is closed or off: a tenant can't reach even its own response."
    return (
        Verdict.ISOLATED,
        "Each tenant reached its own response, and could not retrieve, continue or cancel the other's.",
    )
