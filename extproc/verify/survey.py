"""Finds out which models there are to test, and which endpoints each of them serves."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from extproc.verify.apis import APIS, Api, Case, dig
from extproc.verify.caller import Caller
from extproc.verify.fleet import Replica
from extproc.verify.optional_apis import OPTIONAL_APIS
from extproc.verify.results import Check, Verdict
from extproc.verify.target import Failure, GaveUp, Target, parse, printable

_NOT_SERVED = (404, 405, 501)
_MOST_MODELS = 20


@dataclass
class Model:
    name: str
    generation: list[Case] = field(default_factory=list)
    optional: list[Case] = field(default_factory=list)
    unserved: list[Check] = field(default_factory=list)
    has_counts: bool = False
    replicas: list[Replica] = field(default_factory=list)

    @property
    def label(self) -> str:
        return printable(self.name)

    @property
    def cases(self) -> list[Case]:
        return [*self.generation, *self.optional]

    @property
    def text_case(self) -> Case | None:
        """The first case that takes an ordinary prompt."""
        return next((case for case in self.cases if case.api.takes_text), None)


def choose_models(target: Target, a: Caller, b: Caller, named: Sequence[str]) -> tuple[list[str], list[str]]:
    """The models to test, and the base models that are listed and left out."""
    replies = {caller: target.request(caller, "GET", "/v1/models") for caller in (a, b)}
    of_a, of_b = (_listed(reply.content) for reply in replies.values())
    listed = of_a | of_b
    bases = [name for name, is_base in listed.items() if is_base]
    common = [name for name in listed if name in of_a and name in of_b]
    chosen = list(dict.fromkeys(named)) or [name for name in common if listed[name]] or common
    if not chosen:
        for caller, reply in replies.items():
            if reply.status != 200:
                remedy = "Check the key or token." if reply.status == 401 else "Name the models with --model."
                raise GaveUp(f"{caller.name} got status {reply.status} from /v1/models. {remedy}")
        raise GaveUp("/v1/models lists no model that both A and B may call. Name one with --model.")
    if len(chosen) > _MOST_MODELS and not named:
        raise GaveUp(f"/v1/models lists over {_MOST_MODELS} models. Name those to test with --model.")
    tested = set(chosen)
    return chosen, [name for name in bases if name not in tested]


def _listed(content: bytes) -> dict[str, bool]:
    """For each model, whether it is a base model. An adapter has a parent."""
    entries = dig(parse(content), "data")
    return {
        name: not dig(entry, "parent")
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(name := dig(entry, "id"), str)
    }


def chosen_apis(endpoints: Sequence[str]) -> list[Api]:
    return [api for api in (*APIS, *OPTIONAL_APIS) if not endpoints or api.name.split()[0] in endpoints]


def try_endpoints(target: Target, a: Caller, b: Caller, name: str, apis: Sequence[Api]) -> Model:
    model = Model(name)
    for api in apis:
        case = Case(api, name)
        try:
            sample = target.greet(b, case)
            if api in APIS or not model.cases:
                target.greet(a, case)
        except Failure as failure:
            if failure.status is None and api in APIS:
                raise
            if failure.status in _NOT_SERVED or (failure.is_refusal and api not in APIS):
                verdict, detail = Verdict.NOT_TESTED, f"The deployment does not serve this: {failure}"
            else:
                verdict, detail = Verdict.INCONCLUSIVE, str(failure)
            model.unserved.append(Check(api.name, verdict, detail, model=model.label))
        else:
            (model.generation if api in APIS else model.optional).append(case)
            model.has_counts |= sample.cached is not None
    return model
