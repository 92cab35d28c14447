"""The work on one body, which runs on the event loop or in a helper: the rules, and the hashes for routing."""

from msgspec import Struct

from extproc.isolation import rules
from extproc.isolation.admission import Admission
from extproc.isolation.body import Body, LazyBody, Unusual
from extproc.isolation.decision import Decision
from extproc.isolation.salt import Secret
from extproc.isolation.scope import Scope
from extproc.routing import prompt as prompts
from extproc.routing.starts import Starts, fixed_name, starts_of


class Rewritten(Struct, frozen=True):
    decision: Decision
    name: str | None = None
    """The conversation's name, where it is settled."""
    starts: Starts | None = None
    """What the worker chooses a name by, where it isn't."""


def rewrite(content: bytes, admission: Admission, secret: Secret) -> Rewritten:
    try:
        return rewrite_as(LazyBody, content, admission, secret)
    except Unusual:
        return rewrite_as(Body, content, admission, secret)


def rewrite_as(parser: type[Body], content: bytes, admission: Admission, secret: Secret) -> Rewritten:
    """Parses a body, applies the rules, and reads what names its conversation.

    Routing reads the body before the rules, so it sees media as they were sent and can undo no rule.
    """
    body = parser(content)
    can_hit = admission.scope not in (None, Scope.request)
    prompt = prompts.read(body, admission) if can_hit else prompts.Prompt()
    decision = rules.apply(body, admission, secret, prompt.opening if admission.endpoint.stores else b"")
    if decision.seed is None or not prompt.pieces:
        return Rewritten(decision)
    if prompt.is_clients_name or admission.identity.policy.audit:
        return Rewritten(decision, name=fixed_name(prompt, decision.seed))
    return Rewritten(decision, starts=starts_of(prompt, decision.seed, len(content)))
