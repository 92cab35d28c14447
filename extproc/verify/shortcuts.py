"""The costly probes that an audit leaves out once a cache has been shown to leak.

One leak decides the verdict, and no later row can take it back. So from then on:

- No replica gets the long prompt, or a timing of all its text rows together.
- A replica that has a leak of its own gets no more full timings. The others still do, so that each one that leaks
  plainly is named.

The quick probes always run. Only a row that counts as a leak starts this, so an audit that ends as isolated has left
nothing out.
"""

from dataclasses import dataclass, field
from threading import Event

from extproc.verify.results import Check, Verdict


@dataclass
class Shortcuts:
    """Decides what to leave out on one replica, and records it."""

    allowed: bool
    leak_anywhere: Event
    """Set once any replica has shown a leak."""
    left_out: list[str] = field(default_factory=list)
    _leak_here: bool = False

    def note(self, row: Check) -> None:
        if row.verdict is Verdict.LEAK:
            self._leak_here = True
            self.leak_anywhere.set()

    def leave_out_probe(self, name: str) -> bool:
        """Whether to leave out a costly probe. If so, its name is recorded."""
        return self._leave_out(name, self.leak_anywhere.is_set())

    def leave_out_timing(self) -> bool:
        """Whether to leave out the full timing of a row that its quick probe left in doubt."""
        return self._leave_out("the full timing of rows in doubt", self._leak_here)

    def _leave_out(self, name: str, is_decided: bool) -> bool:
        if not (self.allowed and is_decided):
            return False
        self.left_out.append(name)
        return True
