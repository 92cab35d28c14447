"""What the rules work on, and what they give."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from extproc.isolation.admission import Admission
from extproc.isolation.body import Body
from extproc.isolation.salt import Secret
from extproc.isolation.scope import Scope


class Opening(Struct, frozen=True):
    """Two names for a conversation that is still shorter than its system prompt."""

    head: str
    """By the first 2 KiB, which it may share with others."""
    first_turn: str


class Starts(Struct, frozen=True):
    """The names that a conversation could have, shortest start first."""

    names: list[str]
    last_piece: int | None
    """Its size, or None where the prompt goes on past the last name."""
    opening: Opening | None = None


class Draft(Struct):
    """A request on its way through the rules."""

    body: Body
    admission: Admission
    secret: Secret
    scope: Scope | None = None
    salt: str | None = None
    headers: dict[str, str] = {}
    marker: dict[str, str | bool] = {}
    dropped: set[str] = set()
    unscoped_media: int = 0
    stores_response: bool = False
    starts: Starts | None = None

    @property
    def keep_out(self) -> bool:
        """Whether nothing of this request may be stored outside vLLM's own cache."""
        return self.scope is Scope.request or not self.admission.requested.store

    def __repr__(self) -> str:
        return "Draft(...)"


class Decision(Struct, frozen=True):
    """The request may go to vLLM, with these changes."""

    body: bytes | None
    set_headers: Mapping[str, str]
    remove_headers: Sequence[str]
    marker: Mapping[str, str | bool]
    """What the gates look for, and what Envoy may log."""
    dropped: Sequence[str]
    unscoped_media: int = 0
    starts: Starts | None = None
    """Where the worker may choose another name for the conversation."""

    def __repr__(self) -> str:
        return "Decision(...)"


class Answer(Struct, frozen=True):
    """The sidecar's own reply, in JSON. vLLM gets nothing."""

    body: bytes
