"""What a rule and a finding are. Each rule is defined beside the code that applies it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from extproc.envoy.message import Field, Message

Mend = Callable[[], str | None]
"""Changes the config so that a finding goes. It may give a note for the operator."""


class Level(StrEnum):
    ERROR = "error"
    UNPROVEN = "unproven"
    """It may be safe, but the config doesn't show it. It fails the check until the operator accepts it."""
    WARNING = "warning"


@dataclass(frozen=True)
class Finding:
    level: Level
    rule: str
    place: str
    danger: str
    fix: str
    file: str | None = None
    line: int | None = None
    """None where the finding is about a flag of the command."""
    accepted: bool = False
    mend: Mend | None = field(default=None, compare=False, repr=False)
    """None where only the operator can say what is meant."""


@dataclass(frozen=True)
class Rule:
    name: str
    level: Level
    danger: str
    fix: str

    def at(
        self,
        where: Message | str,
        detail: str = "",
        *,
        member: Field[Any] | None = None,
        fix: str = "",
        mend: Mend | None = None,
    ) -> Finding:
        """`member` is the field of `where` whose line is meant. `fix` replaces the rule's own."""
        danger = f"{detail} {self.danger}".lstrip()
        fix = (fix or self.fix) + (" `saltgate patch` does that." if mend else "")
        if isinstance(where, str):
            return Finding(self.level, self.name, where, danger, fix)
        line = where.line_of(member.name) if member else where.position.line
        return Finding(self.level, self.name, where.place, danger, fix, where.position.origin.file, line, mend=mend)


RULES: dict[str, Rule] = {}
"""Complete once the requirements and extproc.engine's modules are imported."""


def rule(name: str, level: Level, danger: str, fix: str) -> Rule:
    RULES[name] = Rule(name, level, danger, fix)
    return RULES[name]


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Each once, the gravest first."""
    return sorted(dict.fromkeys(findings), key=lambda finding: list(Level).index(finding.level))


def is_sound(findings: Iterable[Finding]) -> bool:
    return all(finding.level is Level.WARNING or finding.accepted for finding in findings)


ERROR, UNPROVEN, WARNING = Level
