"""Holds a config against every requirement."""

from collections.abc import Sequence

from extproc.check.findings import Finding, in_order
from extproc.envoy import requirements
from extproc.envoy.config import Config
from extproc.envoy.survey import Survey


def check(config: Config, named: Sequence[str] = ()) -> list[Finding]:
    """All the findings on a config. `named` are vLLM's clusters, if the operator says which they are."""
    survey = Survey(config, named)
    return in_order(finding for requirement in requirements.ALL for finding in requirement(survey))
