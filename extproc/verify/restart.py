"""The check across a restart of vLLM, when only an external cache can still hit."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from extproc.common.files import write_atomically
from extproc.common.problem import Problem
from extproc.verify import judge
from extproc.verify.caller import Caller
from extproc.verify.fleet import Replica
from extproc.verify.prompts import nonce, shuffler
from extproc.verify.results import Check, Counts, Timings
from extproc.verify.target import Failure, Sample, Target, retrying
from extproc.verify.trials import Probe, Trials


class Pair(msgspec.Struct):
    """Two prompts that only A has sent. With one, A's control would put it back into memory before B's probe."""

    control: str
    probe: str


class Saved(msgspec.Struct):
    """The file of `verify --save`. It is a stored format."""

    version: Literal[1]
    model: str
    nonce: str
    sender: str
    """A fingerprint of A's credentials, which tells if they have since been given as B's."""
    pairs: dict[str, Annotated[list[Pair], msgspec.Meta(min_length=1)]]
    """Each API's pairs: one if it has counts, and else enough to time."""
    used: bool = False


def _fingerprint(caller: Caller, salt: str) -> str:
    credentials = (caller.key or "").encode() + (caller.certificate.read_bytes() if caller.certificate else b"")
    return hashlib.sha256(salt.encode() + credentials).hexdigest()[:16]


def _steered(target: Target, probe: Probe, key: str) -> Probe:
    """The probe, fixed on one replica if the tenants can be steered. A control on another would prove nothing."""
    if not target.greet(probe.owner, probe.case).replica:
        return probe
    return replace(probe, replica=Replica(target.greet(probe.owner, probe.case, key).replica, key))


def save(path: Path, trials: Trials, probes: Sequence[Probe]) -> None:
    salt, target = nonce(), trials.target
    if not probes:
        raise Failure("No generation API is served.")
    model = probes[0].case.model.encode(errors="replace").decode()
    saved = Saved(1, model, salt, _fingerprint(probes[0].owner, salt), {})
    for unsteered in probes:
        probe = _steered(target, unsteered, salt)
        api = probe.case.api
        number = 1 if trials.run(probe).counts else 2 * trials.trials
        saved.pairs[api.name] = [Pair(api.fresh(probe.words), api.fresh(probe.words)) for _ in range(number)]
        for pair in saved.pairs[api.name]:
            for prompt in (pair.control, pair.probe) * trials.repeats:
                retrying(partial(target.ask, probe.owner, probe.case, prompt, probe.replica.key))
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


def resume(name: str, trials: Trials, probe: Probe, saved: Saved) -> Check:
    api, target = probe.case.api, trials.target
    if api.name not in saved.pairs:
        raise Failure("Nothing was saved for this endpoint.")
    probe = _steered(target, probe, saved.nonce)
    trials.warm(probe)
    pairs, replica = saved.pairs[api.name], probe.replica.name
    samples: dict[str, list[Sample]] = defaultdict(list)
    for pair in pairs:
        unsent = api.sibling(pair.probe, len(pair.probe.split()))
        arms = [
            ("own", probe.owner, pair.control),
            ("other", probe.prober, pair.probe),
            ("never", probe.prober, unsent),
        ]
        shuffler.shuffle(arms)
        for arm, caller, prompt in arms:
            samples[arm].append(target.ask(caller, probe.case, prompt, probe.replica.key))
            if replica and samples[arm][-1].replica != replica:
                raise Failure(f"The two tenants could not be kept on {replica}.")
    own, other, never = samples["own"], samples["other"], samples["never"]
    if len(pairs) > 1:
        timings = Timings(_times(own), _times(other), _times(never))
        return probe.timed(name, *judge.by_timing(timings, len(saved.pairs)), timings)
    if own[0].cached is None or other[0].cached is None or never[0].cached is None:
        raise Failure("The replies had counts before the restart, and have none now.")
    return probe.counted(name, Counts(own[0].cached, other[0].cached, never[0].cached))


def _times(samples: Sequence[Sample]) -> list[float]:
    return [sample.milliseconds for sample in samples]
