"""The check across a restart of vLLM, when only an external cache can still hit."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from extproc.audit.verify import judge
from extproc.audit.verify.apis import Case
from extproc.audit.verify.prompts import nonce
from extproc.audit.verify.results import Check, Timings
from extproc.audit.verify.target import Caller, Failure
from extproc.audit.verify.trials import Trials
from extproc.files import write_atomically
from extproc.problem import Problem


class Pair(msgspec.Struct):
    """Two prompts that only A has sent. With one, A's control would put it back into memory before B's probe."""

    control: str
    probe: str


class Saved(msgspec.Struct):
    """A stored format."""

    version: Literal[1]
    model: str
    nonce: str
    sender: str
    """Tells if A has since been given as B."""
    pairs: dict[str, Annotated[list[Pair], msgspec.Meta(min_length=1)]]
    """By API: one where it has counts, else enough to time."""
    used: bool = False


def _fingerprint(caller: Caller, salt: str) -> str:
    credentials = (caller.key or "").encode() + (caller.certificate.read_bytes() if caller.certificate else b"")
    return hashlib.sha256(salt.encode() + credentials).hexdigest()[:16]


def save(path: Path, trials: Trials, wanted: dict[Case, int]) -> None:
    salt = nonce()
    saved = Saved(1, trials.target.find_model(trials.a), salt, _fingerprint(trials.a, salt), {})
    for case, number in wanted.items():
        saved.pairs[case.api.name] = [Pair(trials.prompts.fresh(), trials.prompts.fresh()) for _ in range(number)]
        for pair in saved.pairs[case.api.name]:
            trials.plant(case, pair.control)
            trials.plant(case, pair.probe)
    write(path, saved)


def write(path: Path, saved: Saved) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(saved)) + b"\n")


def load(path: Path, b: Caller) -> Saved:
    try:
        saved = msgspec.json.decode(path.read_text("utf-8-sig"), type=Saved)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Problem(f"{path} is not a file from `verify --save` of this or an earlier release: {error}") from None
    if saved.used:
        raise Problem(f"{path} has been resumed already, so B would hit its own probes. Run --save again.")
    if saved.sender == _fingerprint(b, saved.nonce):
        raise Problem(f"B has the credentials that A had for {path}. Swap them back.")
    return saved


def resume(trials: Trials, case: Case, pairs: list[Pair], tests: int) -> Check:
    name = f"{case.api.name}, after the restart"
    if len(pairs) > 1:
        timings = Timings()
        for pair in pairs:
            trials.race(case, timings, own=pair.control, other=pair.probe)
        return Check(f"{name}, timed", *judge.by_timing(timings, tests), timings=timings)
    own = trials.target.ask(trials.a, case, pairs[0].control).cached
    if own is None or (check := trials.probe(case, name, own, pairs[0].probe)) is None:
        raise Failure("the replies had counts before the restart, and have none now")
    return check
