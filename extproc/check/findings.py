"""What a rule and a finding are. Each rule is defined beside the code that applies it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

Autofix = Callable[[], str | None]
"""Changes the config so that a finding goes. It may give a note for the operator."""


class Place(Protocol):
    """A part of a config file."""

    @property
    def place(self) -> str: ...
    @property
    def file(self) -> str: ...
    def line_of(self, name: str) -> int: ...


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
    """The line in the file. A finding about a flag of the command has none."""
    accepted: bool = False
    autofix: Autofix | None = field(default=None, compare=False, repr=False)
    """What `patch` does about it. There is none where only the operator can say what is meant."""


@dataclass(frozen=True)
class Rule:
    name: str
    level: Level
    danger: str
    fix: str

    def at(
        self, where: Place | str, detail: str = "", *, member: str = "", fix: str = "", autofix: Autofix | None = None
    ) -> Finding:
        """A finding of this rule. `member` is the field of `where` whose line is meant. `fix` replaces the rule's."""
        danger = f"{detail} {self.danger}".lstrip()
        fix = (fix or self.fix) + (" `saltgate patch` does that." if autofix else "")
        if isinstance(where, str):
            return Finding(self.level, self.name, where, danger, fix)
        line = where.line_of(member)
        return Finding(self.level, self.name, where.place, danger, fix, where.file, line, autofix=autofix)


RULES: dict[str, Rule] = {}
"""Every rule by its name. A rule enters it when its module is imported."""


def rule(name: str, level: Level, danger: str, fix: str) -> Rule:
    RULES[name] = Rule(name, level, danger, fix)
    return RULES[name]


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """The findings without repeats, the gravest first."""
    return sorted(dict.fromkeys(findings), key=lambda finding: list(Level).index(finding.level))


def is_sound(findings: Iterable[Finding]) -> bool:
    return all(finding.level is Level.WARNING or finding.accepted for finding in findings)


ERROR, UNPROVEN, WARNING = Level
