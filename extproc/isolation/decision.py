"""What the rules work on, and what they give."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from extproc.isolation.admission import Admission
from extproc.isolation.body import Body
from extproc.isolation.salt import Secret
from extproc.isolation.scope import Scope


class Draft(Struct):
    """A request on its way through the rules."""

    body: Body
    admission: Admission
    secret: Secret
    opening: bytes
    """What all turns of its conversation begin with, if vLLM may store its response."""
    scope: Scope | None = None
    salt: str | None = None
    headers: dict[str, str] = {}
    marker: dict[str, str | bool] = {}
    dropped: set[str] = set()
    unscoped_media: int = 0
    seed: bytes | None = None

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
    seed: bytes | None = None
    """What routing/ derives the conversation's name from. Without it, the request gets no name from there."""

    def __repr__(self) -> str:
        return "Decision(...)"


class Answer(Struct, frozen=True):
    """The sidecar's own reply, in JSON. vLLM gets nothing."""

    body: bytes
