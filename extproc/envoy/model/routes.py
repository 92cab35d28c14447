"""Route tables."""

from extproc.envoy.message import Extension, Message, by_name, duration, flag, many, number, one, text, texts
from extproc.envoy.model.common import HeaderValueOption, MetadataMatcher, MirrorPolicy, RetryPolicy


class FilterConfig(Extension):
    """A route's entry for a filter, where it is wrapped. Only this form can take a filter out of the chain."""

    kinds = ("envoy.config.route.v3.FilterConfig",)
    disabled = flag()
    config = one(Extension)


class RouteRetryPolicy(RetryPolicy):
    retriable_request_headers = many(Message)
    retriable_status_codes = texts()


class Layer(Message):
    """A route table, a virtual host, a route or a weighted cluster."""

    name = text()
    typed_per_filter_config = by_name(Extension)
    request_headers_to_add = many(HeaderValueOption)
    request_headers_to_remove = texts()
    response_headers_to_add = many(HeaderValueOption)
    response_headers_to_remove = texts()


class HeaderMatcher(Message):
    name = text()


class RouteMatch(Message):
    prefix = text()
    path = text()
    path_separated_prefix = text()
    case_sensitive = flag(default=True)
    headers = many(HeaderMatcher)
    query_parameters = many(Message)
    cookies = many(Message)
    dynamic_metadata = many(MetadataMatcher)
    filter_state = many(Message)

    @property
    def start(self) -> str:
        """What every path that it takes starts with."""
        return self.prefix or self.path or self.path_separated_prefix


class WeightedCluster(Layer):
    cluster_header = text()


class WeightedClusters(Message):
    clusters = many(WeightedCluster)


class Regex(Message):
    regex = text()


class RegexRewrite(Message):
    pattern = one(Regex)
    substitution = text()


class HashedHeader(Message):
    header_name = text()


class HashPolicy(Message):
    header = one(HashedHeader)
    terminal = flag()


class RouteUpgrade(Message):
    connect_config = one(Message)


class RouteAction(Message):
    cluster = text()
    weighted_clusters = one(WeightedClusters)
    request_mirror_policies = many(MirrorPolicy)
    prefix_rewrite = text()
    regex_rewrite = one(RegexRewrite)
    path_rewrite = text()
    path_rewrite_policy = one(Message)
    auto_host_rewrite = flag()
    timeout = duration()
    idle_timeout = duration()
    hash_policy = many(HashPolicy)
    retry_policy = one(RouteRetryPolicy)
    internal_redirect_policy = one(Message)
    internal_redirect_action = text()
    upgrade_configs = many(RouteUpgrade)


class Route(Layer):
    match = one(RouteMatch)
    route = one(RouteAction)
    request_body_buffer_limit = number()


class VirtualHost(Layer):
    routes = many(Route)
    matcher = one(Message)
    retry_policy = one(RouteRetryPolicy)
    request_mirror_policies = many(MirrorPolicy)
    request_body_buffer_limit = number()


class RouteTable(Layer):
    virtual_hosts = many(VirtualHost)
    vhds = one(Message)
    request_mirror_policies = many(MirrorPolicy)
