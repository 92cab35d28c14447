"""`--accept RULE[:PLACE]`: the operator's word that something unproven is safe."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from extproc.check.findings import RULES, UNPROVEN, Finding
from extproc.common.problem import Problem


@dataclass(frozen=True)
class Acceptance:
    rule: str
    place: str | None

    @classmethod
    def parse(cls, text: str) -> "Acceptance":
        name, colon, place = text.partition(":")
        if name not in RULES or RULES[name].level is not UNPROVEN:
            cause = f"has the level {RULES[name].level}" if name in RULES else "is no rule"
            names = ", ".join(sorted(each.name for each in RULES.values() if each.level is UNPROVEN))
            raise Problem(f"--accept: {name!r} {cause}. Only what is unproven can be accepted: {names}.")
        if colon and not place:
            raise Problem(f"--accept: {text!r} has no place after its colon.")
        return cls(name, place or None)

    def covers(self, finding: Finding) -> bool:
        """The place is given whole, by its last steps, or by the name in the square brackets that it ends with."""
        return finding.rule == self.rule and (
            self.place is None or f".{finding.place}".endswith((f".{self.place}", f"[{self.place}]"))
        )

    def __str__(self) -> str:
        return f"{self.rule}:{self.place}" if self.place else self.rule


def apply(accepted: Sequence[Acceptance], findings: Iterable[Finding]) -> list[Finding]:
    return [replace(finding, accepted=any(each.covers(finding) for each in accepted)) for finding in findings]


def unused(accepted: Iterable[Acceptance], findings: Sequence[Finding]) -> list[str]:
    return [str(each) for each in accepted if not any(map(each.covers, findings))]
