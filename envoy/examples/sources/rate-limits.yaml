# Limits requests by the client's address before saltgate, and by tenant after it. Each Envoy counts for itself.
# Behind a load balancer, all clients have its address unless you set xff_num_trusted_hops or use the PROXY protocol.

- before: "# Filters that authenticate"
  text: |
    - name: saltgate.limit_by_address  # before saltgate, so that a flood without a key never reaches it
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit
        stat_prefix: by_address
        rate_limits: [{actions: [{remote_address: {}}]}]
        descriptors:  # an entry without a value gives each address a bucket of its own
          - entries: [{key: remote_address}]
            token_bucket: {max_tokens: 100, tokens_per_fill: 100, fill_interval: 1s}  # EDIT: the burst, and the rate
        max_dynamic_descriptors: 10000  # past this many, the least recently used bucket is forgotten
        token_bucket: {max_tokens: 100, tokens_per_fill: 100, fill_interval: 1s}  # for requests with no address
        always_consume_default_token_bucket: false
        filter_enabled: {default_value: {numerator: 100}, runtime_key: saltgate.by_address.enabled}
        filter_enforced: {default_value: {numerator: 100}, runtime_key: saltgate.by_address.enforced}
        response_headers_to_add: [{header: {key: retry-after, value: "1"}}]
- after: "- name: saltgate.gate"
  text: |
    - name: saltgate.limit_by_tenant  # after saltgate, whose marker names the tenant
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit
        stat_prefix: by_tenant
        rate_limits: [{actions: [{metadata: {descriptor_key: tenant, metadata_key: {key: saltgate, path: [{key: tenant}]}}}]}]
        descriptors:  # an entry without a value gives each tenant a bucket of its own
          - entries: [{key: tenant}]
            token_bucket: {max_tokens: 50, tokens_per_fill: 50, fill_interval: 1s}  # EDIT: the burst, and the rate
        max_dynamic_descriptors: 10000  # past this many, the least recently used bucket is forgotten
        token_bucket: {max_tokens: 50, tokens_per_fill: 50, fill_interval: 1s}  # for requests with no tenant
        always_consume_default_token_bucket: false
        filter_enabled: {default_value: {numerator: 100}, runtime_key: saltgate.by_tenant.enabled}
        filter_enforced: {default_value: {numerator: 100}, runtime_key: saltgate.by_tenant.enforced}
        response_headers_to_add: [{header: {key: retry-after, value: "1"}}]
- before: "# All others, such as a 408"
  text: |
    - filter:
        and_filter:
          filters:
            - *anthropic
            - &limited
              extension_filter:
                name: envoy.access_loggers.extension_filters.cel
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                  expression: response.code_details == 'local_rate_limited'
      body_format_override:
        json_format: {type: error, error: {type: rate_limit_error, message: &slow Too many requests. Send them more slowly.}}
    - filter: *limited
      body_format_override:
        json_format: {error: {message: *slow, type: rate_limit_error, param: null, code: rate_limited}}
