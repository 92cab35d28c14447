"""What an audit did not see. The gaps that could change a reviewer's mind go into the verdict's own paragraph."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from extproc.isolation.endpoints import ENDPOINTS
from extproc.verify.fleet import Fleet
from extproc.verify.options import Options
from extproc.verify.results import Untested
from extproc.verify.survey import Model, chosen_apis

_NO_PROBE = "verify has no probe for them."
_MOST_NAMES = 32


@dataclass(frozen=True)
class Coverage:
    options: Options
    models: Sequence[Model]
    left_out_models: Sequence[str]
    fleet: Fleet
    tried_addresses: Sequence[str]
    probed_paths: Set[str]
    left_out_probes: Sequence[str]
    """The costly probes that were left out after a leak."""
    long_words: int
    stopped: str | None

    def gaps(self) -> list[str]:
        gaps = [f"The audit stopped early. {self.stopped}"] if self.stopped else []
        untried = sorted(self.fleet.seen.difference(self.tried_addresses))
        if not self.tried_addresses:
            advice = f"Try {_some(untried)}" if untried else "Try its addresses"
            gaps.append(f"Direct access to vLLM was not tested. {advice} with --must-be-closed.")
        elif untried:
            gaps.append(f"Direct access to these replicas was not tested: {_some(untried)}.")
        if self._untested_models:
            gaps.append(f"These models were not tested: {_some(self._untested_models)}.")
        if self.options.endpoints:
            gaps.append(f"Only these endpoints were tested: {_some(self.options.endpoints)}.")
        if self._unprobed_endpoints:
            gaps.append(f"The prompt cache was not probed on {_some(self._unprobed_endpoints)}.")
        if self.left_out_probes:
            gaps.append(f"Once a leak was shown, costly probes were left out: {_some(self.left_out_probes)}.")
        return gaps

    def untested(self) -> Iterator[Untested]:
        options = self.options
        if self.stopped:
            yield Untested("all that has no row", "The audit stopped early.")
        if not self.tried_addresses or self.fleet.seen.difference(self.tried_addresses):
            yield Untested("direct access to vLLM", "Each replica's address must be given with --must-be-closed.")
        if self._untested_models:
            reason = (
                "They were left out by --model, closed to one of the tenants, or served no endpoint that was tried."
            )
            yield Untested(f"the models {_some(self._untested_models)}", reason)
        if options.endpoints:
            yield Untested("the other endpoints", "--endpoint leaves them out.")
        for path in self._unprobed_endpoints:
            yield Untested(path, self._why_unprobed(path))
        for name in self.left_out_probes:
            yield Untested(name, "After a leak, this could not change the verdict. --timing runs it anyway.")
        if self.fleet.met and not options.replicas:
            yield Untested("any further replica", "No other answered, but only --replicas can say how many there are.")
        if self.long_words:
            yield Untested(f"prompts of over {self.long_words:,} words", "That is the longest that each replica got.")
        if not options.resume:
            yield Untested("a cache that outlives a restart", "That takes two runs, with --save and --resume.")
        elif len(self.fleet.met) > 1 or len(self.models) > 1:
            yield Untested("the restart, on all replicas but one", "The saved prompts go to one replica of one model.")
        if not options.colleague:
            yield Untested("users within one tenant", "That takes a third key, in KEY_COLLEAGUE.")
        if not options.public_prompts:
            yield Untested("public prompts, if vLLM's plugin has any", "That takes its file, in --public-prompts.")
        yield Untested("LoRA adapters that --model does not name", "They use the caches of their base models.")
        yield Untested("audio, video and media by URL", _NO_PROBE)
        yield Untested("speculative decoding, and what tenants sense of each other's load", _NO_PROBE)

    @property
    def probed_endpoints(self) -> list[str]:
        return [path for path in _salted_paths() if path in self.probed_paths]

    @property
    def _unprobed_endpoints(self) -> list[str]:
        return [path for path in _salted_paths() if path not in self.probed_paths]

    def _why_unprobed(self, path: str) -> str:
        if path not in _paths_with_a_probe(endpoints=()):
            return "saltgate salts this endpoint, but verify has no probe for it."
        if path not in _paths_with_a_probe(self.options.endpoints):
            return "--endpoint leaves it out."
        if self.stopped:
            return "The audit stopped early."
        return "No model served it, its probe failed, or it showed no cache."

    @property
    def _untested_models(self) -> list[str]:
        return [*self.left_out_models, *(model.label for model in self.models if not model.cases)]


def _salted_paths() -> list[str]:
    """The salted paths in the gateway's own table, so that a new route counts as untested until it has a probe."""
    return [endpoint.path for endpoint in ENDPOINTS if endpoint.scoped]


def _paths_with_a_probe(endpoints: Sequence[str]) -> set[str]:
    """The paths that `verify` can probe. `endpoints` are the words of --endpoint, or none for all."""
    return {api.path for api in chosen_apis(endpoints) if api.takes_text}


def _some(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
