"""Clusters."""

from extproc.envoy.message import Extension, Message, by_name, choice, duration, flag, many, number, one, text
from extproc.envoy.model.common import EXTENSIONS, Address, HeaderValueOption, HttpFilter, MirrorPolicy, Named


class AdditionalAddress(Message):
    address = one(Address)


class Endpoint(Message):
    address = one(Address)
    additional_addresses = many(AdditionalAddress)


class LbEndpoint(Message):
    endpoint = one(Endpoint)


class Locality(Message):
    lb_endpoints = many(LbEndpoint)


class LoadAssignment(Message):
    cluster_name = text()
    endpoints = many(Locality)

    @property
    def addresses(self) -> list[Address]:
        found: list[Address] = []
        for locality in self.endpoints:
            for host in locality.lb_endpoints:
                found += [host.endpoint.address, *(extra.address for extra in host.endpoint.additional_addresses)]
        return found


class CommonHttpOptions(Message):
    idle_timeout = duration()


class HttpOptions(Extension):
    kinds = (EXTENSIONS + "upstreams.http.v3.HttpProtocolOptions",)
    common_http_protocol_options = one(CommonHttpOptions)
    http_filters = many(HttpFilter)
    request_mirror_policies = many(MirrorPolicy)


class Threshold(Message):
    max_requests = number()
    max_pending_requests = number()


class CircuitBreakers(Message):
    thresholds = many(Threshold)


class Percent(Message):
    value = number()


class ConsistentHashing(Message):
    hash_balance_factor = number()


class CommonLbConfig(Message):
    healthy_panic_threshold = one(Percent)
    consistent_hashing_lb_config = one(ConsistentHashing)


class LbPolicy(Message):
    typed_extension_config = one(Named)


class LbPolicies(Message):
    policies = many(LbPolicy)


class OriginalDstConfig(Message):
    use_http_header = flag()
    http_header_name = text()


class EdsConfig(Message):
    service_name = text()


class SocketMatch(Message):
    transport_socket = one(Named)


class Payload(Message):
    text = text()


class HttpHealthCheck(Message):
    path = text()
    method = text()
    send = one(Payload)
    request_headers_to_add = many(HeaderValueOption)
    expected_statuses = many(Message)


class HealthCheck(Message):
    http_health_check = one(HttpHealthCheck)
    timeout = duration()
    unhealthy_threshold = number()
    unhealthy_edge_interval = duration()


class Cluster(Message):
    name = text()
    type = choice("STATIC", "STRICT_DNS", "LOGICAL_DNS", "EDS", "ORIGINAL_DST")
    cluster_type = one(Named)
    dns_lookup_family = text()
    load_assignment = one(LoadAssignment)
    eds_cluster_config = one(EdsConfig)
    original_dst_lb_config = one(OriginalDstConfig)
    lb_policy = choice(
        *("ROUND_ROBIN", "LEAST_REQUEST", "RING_HASH", "RANDOM", "reserved", "MAGLEV"),
        *("CLUSTER_PROVIDED", "LOAD_BALANCING_POLICY_CONFIG"),
    )
    load_balancing_policy = one(LbPolicies)
    round_robin_lb_config = one(Message)
    least_request_lb_config = one(Message)
    common_lb_config = one(CommonLbConfig)
    circuit_breakers = one(CircuitBreakers)
    health_checks = many(HealthCheck)
    outlier_detection = one(Message)
    per_connection_buffer_limit_bytes = number()
    filters = many(Named)
    transport_socket = one(Named)
    transport_socket_matches = many(SocketMatch)
    upstream_config = one(Message)
    typed_extension_protocol_options = by_name(Extension)
    # Envoy ignores these once the cluster has HttpOptions.
    http_protocol_options = one(Message)
    http2_protocol_options = one(Message)
    common_http_protocol_options = one(Message)
    upstream_http_protocol_options = one(Message)
    protocol_selection = choice("USE_CONFIGURED_PROTOCOL", "USE_DOWNSTREAM_PROTOCOL")

    @property
    def http_options(self) -> HttpOptions:
        entry = self.typed_extension_protocol_options.get(HttpOptions.kinds[0])
        return HttpOptions.of(self if entry is None else entry)

    @property
    def balancer(self) -> str:
        """The name of its load balancer, such as `maglev`, from either of Envoy's two ways to set one."""
        for policy in self.load_balancing_policy.policies:
            return policy.typed_extension_config.typed_config.family
        return self.lb_policy.lower()
