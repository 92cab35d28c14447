"""What a worker has counted since the supervisor last asked. It is plain memory, so counting can't fail a request."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Tally:
    counts: defaultdict[tuple[str, ...], int] = field(default_factory=lambda: defaultdict(int))
    """By a counter's name and the values of its labels."""
    body_bytes: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def count(self, *name_and_labels: str, by: int = 1) -> None:
        self.counts[name_and_labels] += by

    def hand_over(self) -> "Tally":
        so_far = Tally(self.counts, self.body_bytes, self.seconds)
        self.counts, self.body_bytes, self.seconds = defaultdict(int), [], []
        return so_far
