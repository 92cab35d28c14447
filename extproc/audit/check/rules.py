"""What a rule and a finding are. Each rule is defined beside the code that applies it."""

from dataclasses import dataclass
from enum import StrEnum

from extproc.audit.check.view import View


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


@dataclass(frozen=True)
class Rule:
    name: str
    level: Level
    danger: str
    fix: str

    def at(self, where: View | str, detail: str = "", field: str = "") -> Finding:
        """`field` names the field of `where` whose line is meant."""
        danger = f"{detail} {self.danger}".lstrip()
        if isinstance(where, str):
            return Finding(self.level, self.name, where, danger, self.fix)
        return Finding(
            self.level, self.name, where.place or "bootstrap", danger, self.fix, where.source.file, where.line_of(field)
        )


RULES: dict[str, Rule] = {}
"""Complete once run.py and engine.py are imported."""


def rule(name: str, level: Level, danger: str, fix: str) -> Rule:
    RULES[name] = Rule(name, level, danger, fix)
    return RULES[name]


ERROR, UNPROVEN, WARNING = Level
