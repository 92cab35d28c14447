"""What listeners, routes and clusters share."""

from extproc.envoy.message import (
    Extension,
    Field,
    Items,
    Message,
    flag,
    many,
    number,
    one,
    text,
)

EXTENSIONS = "envoy.extensions."


class Named(Message):
    """An entry in a list of filters or other extensions."""

    name = text()
    typed_config = one(Extension)


class HttpFilter(Named):
    disabled = flag()


class HeaderValue(Message):
    key = text()
    value = text()


class HeaderValueOption(Message):
    header = one(HeaderValue)


class Mutation(Message):
    append = one(HeaderValueOption)
    remove = text()
    remove_on_match = one(Message)


class DataSource(Message):
    inline_string = text()


class PathSegment(Message):
    key = text()


class ValueMatchers(Message):
    value_matchers: "Field[Items[ValueMatcher]]" = many(lambda: ValueMatcher)


class ValueMatcher(Message):
    bool_match = flag()
    present_match = flag()
    string_match = one(Message)
    or_match = one(ValueMatchers)


class MetadataMatcher(Message):
    filter = text()
    path = many(PathSegment)
    value = one(ValueMatcher)
    invert = flag()

    def is_about(self, namespace: str, key: str) -> bool:
        return self.filter == namespace and [segment.key for segment in self.path] == [key] and not self.invert


class SocketAddress(Message):
    address = text()
    port_value = number()


class Pipe(Message):
    path = text()


class InternalAddress(Message):
    server_listener_name = text()


class Address(Message):
    socket_address = one(SocketAddress)
    pipe = one(Pipe)
    envoy_internal_address = one(InternalAddress)


class RetryPolicy(Message):
    retry_on = text()
    retry_host_predicate = many(Named)
    retry_priority = one(Message)
    host_selection_retry_max_attempts = number()

    @property
    def events(self) -> set[str]:
        return {word.strip() for word in self.retry_on.split(",")}


class MirrorPolicy(Message):
    cluster = text()
    request_headers_mutations = many(Mutation)
