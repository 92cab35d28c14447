"""What Envoy tells us about a request before its body."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

Headers = Mapping[str, Sequence[bytes]]


class Request(Struct, frozen=True):
    headers: Headers
    """Lower-case names, pseudo-headers included, with each value that came. A value need not be UTF-8."""
    has_body: bool
    metadata: Mapping[str, object] = {}
    """Dynamic metadata of the filters before ours, by namespace."""
    attributes: Mapping[str, object] = {}

    def __repr__(self) -> str:
        return "Request(...)"

    @property
    def path(self) -> bytes:
        """The path without its query string."""
        return self.first(":path").partition(b"?")[0]

    @property
    def speaks_anthropic(self) -> bool:
        """Whether a reply must have Anthropic's shape. On /v1/models, which both APIs have, a header tells."""
        path = self.path + b"/"
        return b"/v1/messages/" in path or (b"/v1/models/" in path and "anthropic-version" in self.headers)

    def first(self, name: str) -> bytes:
        """A header's first value, or nothing. It is for headers that Envoy lets through only once."""
        return self.headers.get(name, (b"",))[0]

    def text(self, name: str) -> str | None:
        """A header's value, if there is exactly one and it is non-empty UTF-8."""
        values = self.headers.get(name, ())
        if len(values) != 1 or not values[0]:
            return None
        try:
            return values[0].decode()
        except UnicodeDecodeError:
            return None
