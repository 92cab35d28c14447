"""What the operator asks of an audit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from extproc.common.address import Address
from extproc.common.public_prompts import Entry
from extproc.verify.caller import Caller


@dataclass(frozen=True)
class Options:
    a: Caller
    b: Caller
    colleague: Caller | None = None
    colleague_apart: bool = False
    models: Sequence[str] = ()
    """Empty for every base model."""
    endpoints: Sequence[str] = ()
    """Empty for all."""
    timing: bool = False
    trials: int = 15
    repeats: int = 4
    prompt_words: int = 400
    public_prompts: Sequence[Entry] = ()
    must_be_closed: Sequence[Address] = ()
    save: Path | None = None
    resume: Path | None = None
    strict: bool = True
    replicas: int | None = None
